"""The addresses, the Explore view and an inference's page, in a real browser."""

from urllib.parse import quote, urlencode

import pytest
from playwright.sync_api import expect

from liveloop_server.explore import pacing
from tests.dashboard.browsing import HTML, figures_in, follow, overflow_on_a_phone, poll, press
from tests.pictures.models import about, build_seeing_model, plain
from tests.serving import POLICY, ok
from tests.waiting import wait_for

EXPLORE = f"#{POLICY}/explore"
REWARDS = [7, 2, 11, 0, 5, 9, 1, 10, 3, 8, 6, 4]


def ask(server, text, **fields):
    return server.chat(**{"messages": [{"role": "user", "content": text}], "max_tokens": 2} | fields)


@pytest.fixture(scope="module")
def site(shared_server):
    """Each question of the task "sums" names its own reward."""
    for reward in REWARDS:
        metadata = {"task": "sums", "prompt": "new" if reward % 3 else "old"}
        answer = ask(shared_server, f"sum {reward}?", user="bob" if reward % 2 else "ann", metadata=metadata)
        ok(shared_server.reward(id=answer["id"], value=reward))
    ok(shared_server.reward(id=ask(shared_server, "a poem", metadata={"task": "poems"})["id"], value=-1))
    wait_for(lambda: shared_server.status()["verdict"]["units"]["base"] == 13, "the rewards to be counted")
    return shared_server


def expect_sums(page, rewards):
    expect(page.locator(".found .question")).to_have_text([f"sum {reward}?" for reward in rewards])


def test_an_address_that_names_nothing_opens_nothing_else(site, visit):
    page = visit(site, "#" + quote(HTML, safe=""), may_fail="/inferences/nonsense")
    said = page.locator(".missing p")
    expect(said).to_have_text(f"This server has no policy named “{HTML}”.")
    expect(page.locator("header button")).to_have_count(0)
    for fragment, reason in {
        "%E0%A4": "no policy named “%E0%A4”",
        f"{POLICY}/constructor": "no page at this address",
        f"{POLICY}/versions/1": "no version “1”. Its newest is 0",
        f"{POLICY}/explore/more": "no page at this address",
        f"{POLICY}/versions/-1": "no version “-1”",
        f"{POLICY}/inferences/nonsense": "No such inference",
    }.items():
        page.goto(f"{site.url}/#{fragment}")
        expect(said).to_contain_text(reason)
        expect(page.locator("#overview")).to_be_hidden()
    follow(page, f"Open {POLICY}")
    expect(page.locator("#overview")).to_be_visible()


def test_filters_and_pages_are_in_the_address(site, visit):
    page = visit(site, f"{EXPLORE}?limit=5")
    task = page.get_by_label("Task", exact=True)
    task.fill("sums")
    page.get_by_label("Order").select_option("Worst first")
    expect_sums(page, range(5))
    expect(page.locator(".results h2")).to_have_text("Inferences 1 to 5")  # and not as if that were all
    follow(page, "Next")
    expect_sums(page, range(5, 10))
    assert figures_in(page.locator(".found .rank")) == [6, 7, 8, 9, 10]
    second_page = page.url
    follow(page, "Previous")
    expect_sums(page, range(5))

    page.locator(".found").get_by_role("link", name="ann").first.click()
    expect_sums(page, [0, 2, 4, 6, 8])
    page.get_by_label("Metadata", exact=True).fill("prompt=new")
    page.get_by_label("Reward at least", exact=True).fill("3")
    page.get_by_label("Reward at most", exact=True).fill("9.5")
    page.get_by_label("Since", exact=True).fill("2001-02-03T04:05")
    page.get_by_label("Made by version", exact=True).fill("0")
    page.keyboard.press("Enter")
    expect_sums(page, [4, 8])
    page.get_by_role("combobox", name="Fate").select_option("trained")
    expect(page.locator(".results")).to_contain_text("Nothing in the log or the archive matches")
    press(page, "Remove Fate: trained")
    expect_sums(page, [4, 8])
    expect(page.get_by_label("Since", exact=True)).to_have_value("2001-02-03T04:05")
    press(page, "Clear all")
    expect(page.locator(".found .question").first).to_have_text("a poem")
    expect(task).to_have_value("")
    page.go_back()
    expect_sums(page, [4, 8])
    expect(task).to_have_value("sums")
    page.go_forward()
    expect(task).to_have_value("")

    page.goto(second_page)
    page.reload()  # as someone who was sent the address
    expect_sums(page, range(5, 10))
    follow(page, "Next")
    expect_sums(page, [10, 11])
    expect(page.get_by_role("link", name="Next")).to_have_count(0)


def test_a_poll_leaves_the_list_and_what_is_typed_alone(site, visit):
    page = visit(site, f"{EXPLORE}?q=SUM+1")
    expect_sums(page, [10, 1, 11])
    expect(page.locator(".found mark")).to_have_text(["sum 1"] * 3)
    least = page.get_by_label("Reward at least", exact=True)
    least.press_sequentially("-")  # which is no number yet
    ask(site, "sum 100?")
    poll(page)
    expect(page.locator(".results")).to_contain_text("1 more logged since")
    expect_sums(page, [10, 1, 11])
    page.keyboard.type("2")
    expect(least).to_have_value("-2")
    press(page, "Refresh")
    expect_sums(page, [100, 10, 1, 11])
    expect(least).to_have_value("-2")


def test_a_search_that_is_answered_in_parts_goes_on_by_itself(site, visit, monkeypatch):
    monkeypatch.setattr(pacing, "SECONDS", 0)
    monkeypatch.setattr(pacing, "LEAST_STEPS", 1)
    page = visit(site, f"{EXPLORE}?task=sums&sort=best&limit=3")
    expect_sums(page, [11, 10, 9])
    asked = page.evaluate("performance.getEntriesByType('resource').map((own) => own.name)")
    assert any("cursor=" in url for url in asked)


def test_a_bad_filter_says_why_and_can_be_removed(site, visit):
    page = visit(site, f"{EXPLORE}?min_reward=11&max_reward=2", may_fail="max_reward=2")
    expect(page.locator(".results .error")).to_contain_text("min_reward is above max_reward")
    press(page, "Remove Reward at most: 2")
    expect_sums(page, [11])


def test_an_answer_is_reviewed_by_keyboard(site, visit):
    first, second = (ask(site, f"review {at}", metadata={"task": "reviews"})["id"] for at in (1, 2))
    page = visit(site, f"{EXPLORE}?task=reviews", may_fail="/review$")
    page.get_by_role("link", name="review 2").press("Enter")
    page.get_by_role("button", name="Bad").press("Enter")
    expect(page.get_by_role("button", name="Bad")).to_have_attribute("aria-pressed", "true")
    # The rewards run from -1 to 11, and the two most extreme at each end are left out.
    assert site.inference(second)["choices"][0]["review"]["value"] == 1
    page.get_by_role("button", name="Other score").press("Enter")
    expect(page.locator(".review form")).to_contain_text("Good is a reward of 9, and Bad 1.")
    page.get_by_role("spinbutton", name="Reward").fill("4.5")
    page.keyboard.press("Enter")
    expect(page.locator(".made .pill.accent")).to_have_text("reward 4.5")
    expect(page.get_by_role("button", name="Other score")).to_be_focused()
    page.get_by_role("button", name="Comment").press("Enter")
    page.keyboard.type("too short")
    page.get_by_role("button", name="Save comment").press("Enter")
    expect(page.locator(".made .feedback")).to_have_text("too short")

    page.get_by_role("link", name="Next").press("Enter")
    expect(page.locator(".conversation")).to_contain_text("review 1")
    page.get_by_role("button", name="Write a correction").press("Enter")
    field = page.get_by_label("What it should have said")
    expect(field).to_be_focused()
    field.fill("x" * 65_537)
    page.get_by_role("button", name="Save correction").press("Enter")
    expect(page.locator(".review .error")).to_contain_text("Nothing was changed")
    assert len(field.input_value()) == 65_537
    field.fill("yes")
    with page.expect_response(lambda response: first in response.url):
        poll(page)
    page.keyboard.type(" and no")
    page.get_by_role("button", name="Save correction").press("Enter")
    expect(page.locator(".made .correction")).to_have_text("yes and no")
    expect(page.get_by_role("button", name="Write a correction")).to_be_focused()
    expect(page.locator(".learning")).to_contain_text("No trainer is running")

    page.get_by_role("link", name="Back to the results").press("Enter")
    expect(page.get_by_role("link", name="review 1")).to_be_focused()
    expect(page.locator(".found .remark")).to_have_text(["feedback: too short", "corrected to yes and no"])
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Withdraw", exact=True).press("Enter")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".learning")).to_contain_text("It is withdrawn")
    (choice,) = site.inference(first)["choices"]
    assert (choice["fate"], choice["correction"]) == ("discarded", None)


def test_every_choice_opens_and_hostile_text_stays_text(site, visit):
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": HTML if at == 3 else f"<b>{at}"} for at, role in enumerate(roles)]
    label = f"{HTML}#?/%&=" + "u" * 100
    answer = site.chat(messages=messages, n=6, user=label, metadata={"task": HTML, "<i>": label})
    ok(site.reward(id=answer["id"], index=5, correction=HTML))
    ok(site.reward(id=answer["id"], index=5, feedback=HTML))
    page = visit(site)
    follow(page, "and 2 more")
    expect(page.locator(".conversation .role")).to_have_text(roles)
    expect(page.locator(".conversation .text")).to_have_text([own["content"] for own in messages])
    shown = page.locator(".made .answer").all_text_contents()
    assert shown == [own["message"]["content"] or "(empty)" for own in answer["choices"]]
    last = page.get_by_role("region", name="Answer 6 of 6")
    expect(last.locator(".correction, .feedback")).to_have_text([HTML, HTML])
    last.get_by_role("button", name="Good").click()
    expect(last).to_contain_text("Reviewed")
    reviews = [own["review"] for own in site.inference(answer["id"])["choices"]]
    assert [own and own["value"] for own in reviews] == [None] * 5 + [9]
    expect(page.locator("main :is(img, script, i)")).to_have_count(0)
    assert not overflow_on_a_phone(page)

    page.locator(".facts").get_by_role("link", name=label).last.click()
    expect(page.locator(".chip bdi")).to_have_text(f"Metadata: <i>={label}")
    expect(page.locator(".found .question")).to_have_text(HTML)
    page.goto(f"{site.url}/{EXPLORE}?{urlencode({'q': 'alert(1)>', 'user': label})}")
    expect(page.locator(".question mark")).to_have_text("alert(1)>")
    expect(page.locator(".found bdi")).to_have_text([HTML, label, label])
    expect(page.locator("main :is(img, script, i)")).to_have_count(0)
    press(page, "Filters")
    assert not overflow_on_a_phone(page)


def test_good_and_bad_follow_any_scale_and_json_never_becomes_an_element(site, visit):
    page = visit(site, "#nowhere")
    ends = """async (scales) => {
      const { scaleOf } = await import("./dashboard/scale.js");
      return scales.map((scale) => scaleOf({ verdict: { scale } })).map(({ bad, good }) => [bad, good]);
    }"""
    scales = [None, [0.25, 0.5], [1, 1], [1, 5], [-1, 1], [-9, -2], [5, 5], [-1, -1]]
    assert page.evaluate(ends, scales) == [[0, 1]] * 3 + [[1, 5], [-1, 1], [-9, -2], [0, 5], [-1, 0]]
    drawn = """async (json) => {
      const { render } = await import("./dashboard/dom.js");
      const parent = document.createElement("p");
      render(parent, json);
      return parent.childElementCount;
    }"""
    assert page.evaluate(drawn, {"tag": "a", "attributes": {"href": "/"}, "children": ["x"]}) == 0


def test_a_chats_pictures_are_shown_in_their_order(start_server, visit, tmp_path):
    build_seeing_model(tmp_path / "seeing")
    server = start_server(model=tmp_path / "seeing")
    answer = server.chat(messages=about(plain("red"), plain("blue", (16, 32))))
    page = visit(server, f"#{POLICY}/inferences/{answer['id']}")
    pictures = page.locator(".from-user img")
    expect(pictures.first).to_have_js_property("naturalWidth", 32)
    expect(pictures.nth(1)).to_have_js_property("naturalWidth", 16)
