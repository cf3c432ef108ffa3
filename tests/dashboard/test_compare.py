"""The comparison of two versions, and the page of one, in a real browser."""

import base64
import random
import re
from functools import cache

import numpy as np
import pytest
from playwright.sync_api import expect

from liveloop_policies.diffusion.media import MP4, PNG, encode_mp4, encode_png
from tests.comparing.helpers import collect_version, with_versions
from tests.dashboard.browsing import HTML, overflow_on_a_phone, press
from tests.diffusion.pipelines import training
from tests.releases.unchanged import publish_unchanged
from tests.serving import POLICY


@pytest.fixture(scope="module")
def tuned(start_shared_server, probing_scorer):
    """Version 3 is live, and version 1 is no longer stored."""
    server = start_shared_server(train={"batch_size": 2})
    with_versions(server, probing_scorer, 3)
    collect_version(server, 1)
    return server


def test_the_base_model_is_compared_with_the_live_one_and_the_pick_makes_a_version(tuned, visit):
    page = visit(tuned, f"#{POLICY}/compare")
    prompt = page.get_by_label("Prompt", exact=True)
    page.get_by_text("System prompt and options").press("Enter")
    page.get_by_label("Most tokens").fill("12")
    prompt.fill(HTML)
    # Before the poll that follows a change of address, which must leave the answers alone.
    ask_at_once = """async (prompt) => {
      location.hash += "?a=0";
      await new Promise((done) => addEventListener("hashchange", done, { once: true }));
      prompt.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
    }"""
    with page.expect_response("**/compare") as response:
        prompt.evaluate(ask_at_once)
    reply = response.value.json()
    expect(page.locator(".side h2")).to_have_text(["Base model", "Version 3"])
    assert page.locator(".side .said").all_text_contents() == [own["text"] for own in reply["answers"]]
    assert page.locator(".side mark").count()
    for name, rewards in (("Base model", [1, 0]), ("Version 3", [0, 1])):
        button = page.get_by_role("button", name=f"{name} is better")
        button.press("Enter")
        expect(button).to_have_attribute("aria-pressed", "true")
        expect(button).to_be_focused()
        assert [choice["reward"] for choice in tuned.inference(reply["id"])["choices"]] == rewards
    expect(prompt).to_have_value(HTML)
    page.get_by_role("button", name="Take it back").press("Enter")
    expect(button).to_have_attribute("aria-pressed", "false")
    expect(button).to_be_focused()
    page.keyboard.press("Enter")
    expect(button).to_have_attribute("aria-pressed", "true")
    assert not overflow_on_a_phone(page)

    asked = tuned.chat(messages=[{"role": "user", "content": HTML}], temperature=0)["id"]
    page.goto(f"{tuned.url}/#{POLICY}/compare?a=1")
    expect(page.locator(".asking .error")).to_contain_text("Version 1 is no longer stored")
    with training(tuned):
        tuned.wait_for_version(4)

    page.goto(f"{tuned.url}/#{POLICY}/versions/4")
    sources = page.get_by_role("region", name="What it learned from")
    expect(sources.locator(".kinds > div")).to_have_text(["New answers2", "Picks in Compare1"])
    expect(sources.locator(".examples a")).to_have_text([HTML])
    expect(sources.locator(".pill")).to_have_text(re.compile("picked|passed over"))
    expect(page.locator(".told")).to_contain_text("from a batch of 2 answers")
    expect(page.locator(".changed .examples a")).to_have_text([HTML])
    assert not overflow_on_a_phone(page)
    press(page, "Since the base model")
    with page.expect_response("**/compare") as response:
        page.locator(".changed .examples a").press("Enter")
    assert response.value.request.post_data_json["inference_id"] == asked
    expect(page.locator(".asking .conversation .text")).to_have_text(HTML)
    expect(page.locator(".side h2")).to_have_text(["Base model", "Version 4"])
    assert tuned.status()["rewards"]["accepted"] == 1


def test_full_weights_say_at_once_that_they_cannot_be_compared(start_server, visit):
    server = start_server(train={"lora_rank": 0}, release={"mode": "manual"})
    publish_unchanged(server.policy)
    page = visit(server, f"#{POLICY}/compare", may_fail="/lineage$")  # a 409 would fail the test
    expect(page.locator("#view")).to_contain_text("holds one version at a time")
    page.goto(f"{server.url}/#{POLICY}/versions/1")
    expect(page.locator(".changed")).to_contain_text("holds one version at a time")
    expect(page.locator("#view").get_by_role("link", name="Compare")).to_have_count(0)


def longest_common(a, b):
    @cache
    def after(i, j):
        if i == len(a) or j == len(b):
            return 0
        return 1 + after(i + 1, j + 1) if a[i] == b[j] else max(after(i + 1, j), after(i, j + 1))

    return after(0, 0)


def test_the_fewest_words_are_marked_in_any_script(tuned, visit):
    page = visit(tuned, f"#{POLICY}/compare")

    def marked(*pairs):
        script = """async (pairs) => {
          const { differences } = await import("./dashboard/diff.js");
          return pairs.map((pair) => differences(...pair));
        }"""
        found = page.evaluate(script, [list(pair) for pair in pairs])
        assert [["".join(run["text"] for run in side) for side in own] for own in found] == list(
            map(list, pairs)
        )
        return [[[run["text"] for run in side if run["isChanged"]] for side in own] for own in found]

    assert marked(
        ("我喜欢苹果。", "我喜欢香蕉。"),
        ("مرحبا بالعالم", "مرحبا صديقي"),
        ("hi 👩‍👩‍👧!", "hi 👩‍👧!"),
        ("", " a"),
    ) == [
        [["苹果"], ["香蕉"]],
        [["بالعالم"], ["صديقي"]],
        [["👩‍👩‍👧"], ["👩‍👧"]],
        [[], [" a"]],
    ]
    chance = random.Random(0)
    words = [[chance.choices("abc", k=chance.randrange(20)) for _ in range(2)] for _ in range(50)]
    for (a, b), sides in zip(words, marked(*([" ".join(a), " ".join(b)] for a, b in words)), strict=True):
        counts = [len(" ".join(side).split()) for side in sides]
        assert counts == [len(own) - longest_common(a, b) for own in (a, b)]
    # Past the limit on the words that are aligned, the rest is marked.
    ((first, _),) = marked(("x " + "a " * 4000 + "x", "y " + "a " * 4000 + "y"))
    assert [len(run.split()) for run in first] == [1, 1002]


@pytest.mark.parametrize("kind", [PNG, MP4])
def test_the_map_is_bright_only_where_and_when_the_two_differ(tuned, visit, kind):
    plain = np.zeros((5, 32, 32, 3), np.uint8)
    changed = plain.copy()
    changed[-1, :, 16:] = 204
    files = [encode_png(own[-1:]) if kind == PNG else encode_mp4(own, 8) for own in (plain, changed)]
    page = visit(tuned, f"#{POLICY}/compare")
    script = """async ([files, type]) => {
      const [{ overlay }, { render }, { objectUrl }] = await Promise.all(
        ["overlay", "dom", "files"].map((name) => import(`./dashboard/${name}.js`)));
      const sides = files.map((file, at) => ({ url: objectUrl(file, type), name: `v${at}` }));
      render(document.body.appendChild(document.createElement("div")), overlay(sides, type));
    }"""
    page.evaluate(script, [[base64.b64encode(file).decode() for file in files], kind])
    caption = page.locator("media-overlay figcaption")
    if kind == MP4:
        expect(caption).to_contain_text("differ by 0%")
        page.get_by_label("Moment of the videos").press("End")
    expect(caption).not_to_contain_text("differ by 0%")
    expect(caption).to_contain_text("differ by")
    read = (
        "(map) => [...map.getContext('2d').getImageData(0, 16, 32, 1).data].filter((_, at) => at % 4 === 0)"
    )
    row = page.locator("canvas.map").evaluate(read)
    assert [row[4], row[28]] == pytest.approx([0, 204], abs=8)
