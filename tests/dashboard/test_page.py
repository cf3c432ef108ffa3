"""The dashboard in a real browser, against real servers."""

from contextlib import closing

import gymnasium
import pytest
from playwright.sync_api import expect

from liveloop import Client
from liveloop.gym import drive
from liveloop_core.log.events import add_event
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.versions.decisions import Decision
from liveloop_server.access import Access
from liveloop_server.release import moving
from tests.control.live import training
from tests.dashboard.browsing import HTML, figures_in, follow, overflow_on_a_phone, poll, press, tile
from tests.diffusion import pipelines
from tests.releases import bandit
from tests.serving import POLICY, ok
from tests.waiting import wait_for

POLE = {"kind": "control", "env": "CartPole-v1", "hidden_size": 8}


def step(server, **fields):
    steps = [{"observation": [0, 0, 0, 0]} | fields]
    return ok(server.http.post(f"/v1/policies/{POLICY}/act", json={"steps": steps}))["steps"][0]


def test_html_stays_text(server, visit):
    answer = server.chat(
        messages=[{"role": "user", "content": HTML}],
        structured_outputs={"choice": [f"{HTML}a", f"{HTML}b"]},
        max_tokens=100,
        user=HTML + "u" * 190,
        metadata={"task": HTML, "episode_id": HTML},
    )
    ok(server.reward(id=answer["id"], correction=HTML))
    moving.pause(server.policy, Decision("paused", HTML, reason=HTML, evidence={HTML: HTML}))
    page = visit(server)
    row = page.locator("#recent li")
    expect(row.locator(".answer")).to_have_text(answer["choices"][0]["message"]["content"])
    expect(row.locator("bdi")).to_have_text([HTML, HTML + "u" * 190, HTML])
    page.get_by_text("Evidence").click()
    for part in ("#recent .input", ".correction", "#decisions li > p", "#decisions pre"):
        expect(page.locator(part)).to_contain_text(HTML)
    page.get_by_label("Message").fill(HTML)
    press(page, "Send")
    expect(page.locator(".asked")).to_have_text(HTML)
    expect(page.get_by_label("Good answer")).to_be_visible()
    expect(page.locator("main img, main script")).to_have_count(0)
    assert not overflow_on_a_phone(page)


def test_a_newcomer_chats_presses_a_thumb_and_sees_the_count_move(server, visit):
    page = visit(server, may_fail="/chat/completions$")
    count, message = page.locator(".progress b"), page.get_by_label("Message")
    expect(count).to_have_text("0")
    page.get_by_text("Options").click()
    page.get_by_label("Most tokens").fill("8")
    for turn, thumb in enumerate(("Good answer", "Bad answer")):
        message.fill(f"hello {turn}")
        message.press("Enter")
        page.get_by_label(thumb).nth(turn).press("Enter")
        expect(count).to_have_text(str(turn + 1))
        expect(page.get_by_label(thumb).nth(turn)).to_be_focused()
    second, first = ok(server.http.get(f"/admin/policies/{POLICY}/inferences"))["inferences"]
    assert [own["choices"][0]["reward"] for own in (first, second)] == [1, 0]
    assert page.locator(".turn .answer").first.text_content() == first["choices"][0]["text"]
    assert "hello 0" in second["input"]

    message.fill("x" * 300)
    message.press("Enter")
    expect(page.locator(".turn .error")).to_contain_text("context holds 256 tokens")


def test_a_comparison_and_its_rollback_are_shown(start_server, visit):
    server = start_server(**bandit.BANDIT)
    bandit.become_good(server, bandit.publish(server, lean=9), lambda: bandit.pull(server))
    page = visit(server)
    panel = page.locator("#trial")
    expect(panel).to_contain_text("The last good version is 1.")
    server.wait_for_version(bandit.publish(server, lean=-9))
    bandit.until(server, "compared", lambda: bandit.pull(server, 1))
    wait_for(lambda: server.policy.versions.split.comparison, "the comparison")
    poll(page)
    expect(panel).to_contain_text("What is live against version 1")
    expect(panel).to_contain_text("too few units")

    bandit.pull(server, 32)  # which are too few for a verdict
    wait_for(lambda: bandit.watch(server)["comparison"]["reward"]["difference"], "a difference")
    poll(page)
    expect(panel.locator(".difference b")).to_have_text("\u22121")
    expect(page.locator("#recent .pill.warn").first).to_contain_text("earlier")
    assert not overflow_on_a_phone(page)

    bandit.until(server, "rolled_back", lambda: bandit.pull(server))
    poll(page)
    expect(panel).to_contain_text("Version 2 was rolled back to 1: it earns less than version 1")
    expect(panel).not_to_contain_text("What is live against")
    expect(page.locator("#decisions .pill")).to_have_text(["rolled back", "compared"])


def test_the_charts_show_a_real_training_run(start_server, visit):
    server = start_server(**POLE, train={"batch_size": 256})
    with training(server), Client(server.url) as client, closing(gymnasium.make_vec(POLE["env"], 16)) as envs:
        for version in (1, 2, 3):
            list(drive(client, POLICY, envs, steps=640, seed=version))
            wait_for(lambda version=version: server.status()["version"] >= version, "a version")
    history = ok(server.http.get(f"/admin/policies/{POLICY}/history"))["history"]
    returns = [point["return"] for point in history if point["return"]]
    assert all(point["reward"]["mean"] == 1 for point in history)
    assert sum(own["count"] for own in returns) == history[-1]["episodes"]
    ok(server.act("rollback", to=1))

    page = visit(server)
    panel, readout = page.locator("#reward"), page.locator("#reward .readout b")
    expect(panel.locator("h2")).to_have_text("Episode return")
    assert figures_in(readout) == pytest.approx([returns[-1]["mean"]], 0.01)
    panel.get_by_role("img").press("Home")
    assert figures_in(readout) == pytest.approx([returns[0]["mean"]], 0.01)
    expect(panel.locator("path.band")).to_be_visible()
    expect(panel.locator(".mark.bad text")).to_have_text("back to v1")
    figures = [[point[name] for point in history] for name in ("kl", "entropy", "parity_error")]
    newest = [[value for value in own if value is not None][-1] for own in figures]
    assert figures_in(page.locator("#updates b")) == pytest.approx(newest, 0.05)
    assert "NaN" not in page.content()
    expect(page.locator("#playground")).to_be_hidden()
    assert not overflow_on_a_phone(page)


def test_polling_leaves_a_selection_alone_and_a_step_opens(start_server, visit):
    server = start_server(**POLE)
    step(server, episode_id="chosen", step=0)
    page = visit(server)
    page.locator("#recent bdi").first.select_text()
    *_, last = [step(server) for _ in range(12)]
    poll(page)
    expect(tile(page, "Logged")).to_have_text("13")
    assert page.evaluate("getSelection().toString()") == "chosen"
    page.evaluate("getSelection().removeAllRanges()")
    poll(page)
    expect(page.locator("#recent li")).to_have_count(12)

    page.locator("#recent .input").first.click()
    expect(page.locator(".given pre")).to_have_text("[0,0,0,0]")
    expect(page.locator(".made .answer")).to_have_text(str(last["action"]))
    expect(page.locator(".review button")).to_have_text(["Good", "Bad", "Other score", "Withdraw"])
    page.goto(f"{server.url}/#{POLICY}/explore?episode_id=chosen")
    page.locator(".found .question").click()
    expect(page.locator(".made")).to_contain_text("cannot be rated alone")


def test_the_key_is_asked_for_and_kept_in_the_tab_alone(start_server, visit):
    server = start_server(access=Access(api_key="for-clients", admin_key="for-admins"))
    page = visit(server, may_fail="/admin/policies$")
    field = page.get_by_label("Admin key")
    for wrong, said in {"for-clients": "was refused", "ключ": "only ASCII"}.items():
        field.fill(wrong)
        field.press("Enter")
        expect(page.locator("#refusal")).to_contain_text(said)
        expect(page.locator("main")).to_be_hidden()
    field.fill("for-admins")
    field.press("Enter")
    page.get_by_label("Message").fill("hello")
    press(page, "Send")
    press(page, "Good answer")
    page.reload()
    expect(tile(page, "Rewards")).to_have_text("1")
    assert page.evaluate("Object.values(sessionStorage)") == ["for-admins"]
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    assert "for-admins" not in page.url + page.content()
    press(page, "Forget key")
    expect(field).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0
    assert "hello" not in page.content()


def test_pictures_and_videos_are_shown_and_play_on(start_server, visit, tmp_path):
    kinds = {"still": "flux", "motion": "wan"}
    stages = {name: pipelines.table(pipelines.build(kind, tmp_path / kind)) for name, kind in kinds.items()}
    access = Access(api_key="for-clients", admin_key="for-admins")
    server = start_server(others=stages, kind="workflow", stages=list(stages), access=access)
    for level, name in enumerate(stages):  # more batches than there is room for
        change = Change()
        for at in range(1200):
            reward = {"mean": level + at % 2, "low": -1, "high": 3, "count": 4}
            add_event(change, Keys(name).history, {"time_ms": 3_600_000 * at, "reward": reward})
        apply(server.policy.client, Keys(name), [change])
    page = visit(server, may_fail="/admin/policies$|/content|/videos$")
    page.get_by_label("Admin key").fill("for-admins")
    press(page, "Open")
    expect(page.locator("#reward .legend")).to_have_text(list(stages))
    assert figures_in(page.locator("#reward .readout b")) == pytest.approx([0.5, 1.5], abs=0.17)
    expect(page.locator("#reward .readout")).to_contain_text("\u22121 to 3 · mean of")
    page.get_by_label("Prompt").fill(HTML)
    press(page, "Send")
    press(page, "Good answer")
    expect(page.locator("#recent .fate")).to_contain_text("reward 1")
    expect(page.locator("#recent .input")).to_have_text(HTML)
    video = page.locator("#recent video").element_handle()
    assert video.evaluate("async (video) => (await video.play(), video.videoWidth)") == 16
    with Client(server.url, api_key="for-clients", admin_key="for-admins") as client:
        client.video(client.create_video(POLICY, "blue sky").id, wait=True)
        poll(page)
        expect(tile(page, "Logged")).to_have_text("2")
        assert video.evaluate(
            "(video) => video.isConnected && !video.paused && video.src.startsWith('blob:')"
        )
        video.evaluate("(video) => video.pause()")
        expect(page.locator("#recent li")).to_have_count(2)
    assert not overflow_on_a_phone(page)

    page.locator("#recent .input").last.click()
    expect(page.locator(".given .text")).to_have_text(HTML)
    expect(page.locator(".made video")).to_have_js_property("videoWidth", 16)
    expect(page.locator(".learning .label")).to_contain_text(list(stages))
    follow(page, "Explore")
    expect(page.locator(".found video").first).to_have_js_property("videoWidth", 16)
    assert not overflow_on_a_phone(page)
    follow(page, "Overview")

    page.get_by_label("Policy").select_option("motion")
    expect(page).to_have_title("motion · liveloop")
    page.get_by_label("Prompt").fill("blue sky")
    press(page, "Send")
    expect(page.locator(".turn .error")).to_contain_text("needs “Image to start from”, under Options")
    page.get_by_text("Options", exact=True).click()
    upload = {"name": "wall.png", "mimeType": "image/png", "buffer": pipelines.as_file()}
    page.get_by_label("Image to start from").set_input_files(upload)
    press(page, "Send")
    expect(page.locator(".turn video")).to_have_js_property("videoWidth", 16)

    page.get_by_label("Policy").select_option("still")
    expect(page).to_have_title("still · liveloop")
    page.get_by_label("Prompt").fill("a red wall")
    press(page, "Send")
    page.locator("#recent fetched-media").scroll_into_view_if_needed()
    for picture in (".turn img", "#recent img"):
        expect(page.locator(picture)).to_have_js_property("naturalWidth", 16)
    server.policy.registry.store.delete_folder("still/samples")
    page.reload()
    page.locator("#recent fetched-media").scroll_into_view_if_needed()
    expect(page.locator("#recent .error")).to_contain_text("Its file has expired")
