"""What an operator comes to the dashboard for, from start to end, with a real trainer."""

from playwright.sync_api import expect

from tests.control.live import training
from tests.dashboard.browsing import figures_in, follow, poll, press, tile
from tests.serving import POLICY, ok
from tests.waiting import wait_for

BATCH = 8


def teach(server, task, rewards):
    """Whole batches of rated answers, each of whose questions names its reward. Returns their ids."""
    trained = server.books()["trained"]
    ids = {}
    for reward in rewards:
        messages = [{"role": "user", "content": f"{task} {reward}?"}]
        ids[reward] = server.chat(messages=messages, metadata={"task": task})["id"]
    for reward, inference_id in ids.items():
        ok(server.reward(id=inference_id, value=reward))
    wait_for(lambda: server.books()["trained"] == trained + len(ids), "the trainer")
    return ids


def test_the_worst_answer_is_corrected_compared_and_rolled_back(start_server, visit):
    server = start_server(train={"batch_size": BATCH})
    with training(server):
        sums = teach(server, "sums", [7 * at % 16 for at in range(16)])
        teach(server, "poems", range(-BATCH, 0))  # worse still, but of another task
        before = server.status()["latest_version"]

        page = visit(server)
        follow(page, "Explore")
        page.get_by_label("Task", exact=True).fill("sums")
        page.get_by_label("Order").select_option("Worst first")
        expect(page.locator(".found > li")).to_have_count(16)
        page.get_by_label("Page size").select_option("10")
        expect(page.locator(".found .question")).to_have_text([f"sums {reward}?" for reward in range(10)])
        assert figures_in(page.locator(".found .reward")) == list(range(10))

        follow(page, "sums 0?")
        press(page, "Write a correction")
        page.get_by_label("What it should have said").fill("yes and no")
        press(page, "Save correction")
        expect(page.locator(".made .correction")).to_have_text("yes and no")
        learner = page.locator(".learning").get_by_role("link")
        expect(learner).to_have_text(f"Version {before + 1}")
        assert server.inference(sums[0])["trained_into"] == before + 1
        learner.click()
        taught = page.get_by_role("region", name="What it learned from").get_by_role("listitem")
        expect(taught.filter(has_text="corrected")).to_contain_text("sums 0?yes and no")

        live = before + 1
        server.wait_for_version(live)
        poll(page)
        follow(page, "Compare")
        expect(page.get_by_label("Second version")).to_contain_text(f"Version {live} (live)")
        page.get_by_text("System prompt and options").click()
        page.get_by_role("spinbutton", name="Most tokens").fill("4")
        page.get_by_role("textbox", name="Prompt", exact=True).fill("sums 0?")
        press(page, "Compare")
        expect(page.locator(".side h2")).to_have_text(["Base model", f"Version {live}"])
        for version, side in zip((0, live), page.locator(".side").all(), strict=True):
            messages = [{"role": "user", "content": "sums 0?"}]
            asked = {"messages": messages, "temperature": 0, "metadata": {"capture": "false"}}
            (choice,) = server.chat(model=f"{POLICY}@{version}", **asked)["choices"]
            assert side.locator("p.said").text_content() == choice["message"]["content"]

        follow(page, "Overview")
        earlier = server.status()["previous_version"]
        press(page, f"Roll back to version {earlier}", confirm="Roll back")
        expect(page.locator("#outcome")).to_contain_text(f"Rolled back to version {earlier}")
        for task in ("more", "still more"):
            teach(server, task, range(BATCH))
        assert server.status()["latest_version"] == live + 2
        assert server.chat()["policy_version"] == earlier
        poll(page)
        expect(page.locator("#summary")).to_contain_text(f"the newest is {live + 2}")
        expect(tile(page, "Live version")).to_have_text(str(earlier))
        expect(page.locator("#outcome")).to_contain_text(f"Version {earlier} is pinned")
