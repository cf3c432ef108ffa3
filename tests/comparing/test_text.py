"""Comparing two versions of a language policy, through a real server."""

import math
from statistics import fmean

import pytest

from liveloop import Client
from liveloop_core.gates.decline.sampling import is_watched
from liveloop_server.comparing.logprob_change import LogprobChange
from liveloop_server.release.holdback import _is_served
from liveloop_server.versions import MAX_FIXED
from tests.comparing.helpers import collect_version, compare, logged_record, post_compare, with_versions
from tests.serving import ENDLESS, POLICY, ok, plain_version, refusal
from tests.tiny_models import reference_logprobs
from tests.waiting import wait_for

CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "hello"},
    {"role": "assistant", "content": "world"},
    {"role": "user", "content": "again"},
]


def texts(reply):
    return [answer["text"] for answer in reply["answers"]]


def test_each_side_is_what_its_version_says_with_that_seed(server, probing_scorer):
    with_versions(server, probing_scorer)

    def said(version, **fields):
        reply = server.chat(model=f"{POLICY}@{version}", seed=1, max_tokens=12, **fields)
        return reply["choices"][0]["message"]["content"]

    with Client(server.url) as client:
        typed = client.compare(POLICY, "hello", system="be brief", seed=1, max_tokens=12)
        assert [answer["version"] for answer in typed["answers"]] == [0, 1]
        assert texts(typed) == [said(version, messages=CHAT[:2], temperature=0) for version in (0, 1)]
        assert client.pick(typed["id"], 1).status == "accepted"
    again = compare(server, inference_id=server.chat(messages=CHAT)["id"], temperature=1, a=1, b=0)
    assert texts(again) == [said(version, messages=CHAT, temperature=1) for version in (1, 0)]
    choices = server.inference(again["id"])["choices"]
    assert [choice["versions"] for choice in choices] == [[{"start": 0, "version": own}] for own in (1, 0)]

    # Neither a canary, the holdback nor the watch takes it for traffic.
    record = logged_record(server, again["id"])
    assert not (is_watched(record) or record.assignment.trial) and _is_served(record.assignment) is None

    # A choice stays among its options, and equal answers leave nothing to pick.
    logged = server.books()["logged"] + 1
    forced = compare(server, inference_id=server.chat(structured_outputs={"choice": ["yes"]})["id"])
    assert (texts(forced), forced["same"], forced["id"]) == (["yes", "yes"], True, None)
    assert server.books()["logged"] == logged

    for item in ({"value": 1}, {"correction": "a", "index": 0}, {"chosen": 0, "shown": [0]}):
        assert "send chosen" in refusal(server.reward(id=typed["id"], **item), 400)["message"]
    forged = server.reward(id=server.chat()["id"], value=1, name="comparison:pick")
    assert "is a comparison's" in refusal(forged, 400)["message"]


def test_a_comparison_goes_with_the_user_or_the_episode_whose_prompt_it_has(server, probing_scorer):
    with_versions(server, probing_scorer)
    cases = [
        ({"user": "ann"}, {"user": "ann"}),
        ({"user": "app", "safety_identifier": "bob"}, {"user": "bob"}),
        ({"metadata": {"episode_id": "e"}}, {"episode_id": "e"}),
    ]
    kept = compare(server, temperature=1)["id"]
    for labels, subject in cases:
        source = server.chat(**labels)["id"]
        made = compare(server, inference_id=source, temperature=1)["id"]
        ok(server.reward(id=made, chosen=0))
        assert ok(server.act("delete", **subject))["deleted"] == 3
        refusal(server.http.get(f"/admin/inferences/{made}"), 404)
        assert refusal(post_compare(server, inference_id=source), 404)["param"] == "inference_id"
    pages = server.policy.queries.record_pages(0, math.inf)
    assert [record.id for page in pages for record in page] == [kept]


def test_it_evicts_no_version_that_callers_name_and_says_which_is_gone(server, probing_scorer):
    live = with_versions(server, probing_scorer, MAX_FIXED + 2).version
    named = list(range(live - MAX_FIXED, live))
    for version in named:
        server.chat(model=f"{POLICY}@{version}")
    compare(server, b=named[0] - 1)
    ok(server.act("changes", b=named[0] - 1))
    wait_for(lambda: server.policy.versions.held() == [*named, live], "the two to be let go")

    collect_version(server, 1)
    assert refusal(post_compare(server, a=1), 404)["code"] == "version_collected"
    refusal(post_compare(server, b=99), 404)
    assert "both version" in refusal(post_compare(server, a=live), 400)["message"]
    assert refusal(post_compare(server, max_tokens=0), 400)["param"] == "max_tokens"
    assert refusal(post_compare(server, prompt="x" * 999), 400)["code"] == "context_length_exceeded"
    assert "exactly one" in refusal(server.act("compare"), 400)["message"]
    compare(server)  # no refusal has kept its place


def test_a_policy_that_cannot_hold_two_says_so(start_server):
    spaces = {
        "observation_space": {"type": "box", "shape": [1]},
        "action_space": {"type": "discrete", "n": 2},
    }
    server = start_server(train={"lora_rank": 0}, others={"arm": {"kind": "control"} | spaces})
    for route, body in (("compare", {"prompt": "a"}), ("changes", {})):
        assert "lora_rank = 0" in refusal(server.act(route, b=1, **body), 409)["message"]
        refused = server.http.post(f"/admin/policies/arm/{route}", json=body)
        assert "control policy" in refusal(refused, 400)["message"]


def test_changes_are_those_of_plain_models_and_give_way(
    server, probing_scorer, folder, reference, monkeypatch
):
    asked = [[{"role": "user", "content": text}] for text in ("one", "two", "three", "three")]
    ids = [server.chat(messages=own, temperature=0.5, logit_bias=ENDLESS)["id"] for own in asked]
    choice = server.chat(structured_outputs={"choice": ["yes", "no"]})["id"]
    tuned = plain_version(folder, with_versions(server, probing_scorer))
    compare(server, prompt="no user asked this", temperature=1)
    logged = server.books()["logged"]

    reply = ok(server.act("changes"))
    found = {own["id"]: own for own in reply["inferences"]}
    assert found.keys() == {choice, *ids} - {ids[2]}
    assert [own["change"] for own in found.values()] == sorted(own["change"] for own in found.values())[::-1]
    for inference_id, text in ((ids[0], "one"), (ids[1], "two")):
        record = logged_record(server, inference_id)
        tokens = list(record.language.prompt_token_ids), list(record.outputs[0].language.token_ids)
        pairs = zip(*(reference_logprobs(model, *tokens) for model in (reference, tuned)), strict=True)
        gains = [new - old for old, new in pairs]
        own = found[inference_id]
        assert own["prompt"] == text
        assert [own["change"], own["gain"]] == pytest.approx([fmean(map(abs, gains)), fmean(gains)], abs=1e-4)
    assert server.books()["logged"] == logged

    monkeypatch.setattr(LogprobChange, "seconds", 0.1)
    with server.policy.capacity.taken(1):  # as a request does
        busy = ok(server.act("changes"))
    assert (busy["measured"], busy["cut_short"]) == (0, True)
