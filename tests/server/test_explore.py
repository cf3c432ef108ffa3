"""The share of greedy requests that is sampled instead."""

import random

import pytest

from liveloop_core.log.ids import InferenceId
from tests.serving import largest_gap, ok


def record_of(server, answer):
    server.books()  # which waits for the outbox
    return server.policy.ledger.look_up(answer["id"], server.policy.config.rewards)[0]


def explored(server, **fields):
    return not InferenceId.parse(server.chat(max_tokens=1, temperature=0, **fields)["id"]).greedy


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}])
def test_an_explored_request_is_an_ordinary_sample(start_server, reference, greedy):
    server = start_server(explore={"share": 1, "temperature": 1.5})
    answer = server.chat(seed=0, **greedy)
    inference = server.inference(answer["id"])
    assert [inference["sampling"][name] for name in ("temperature", "top_k", "top_p")] == [1.5, 0, 1]
    assert largest_gap(inference, reference) < 1e-4
    assert ok(server.reward(id=answer["id"], value=1))["reason"] is None
    assert not explored(server, metadata={"capture": "false"})


def test_records_and_ids_agree_on_the_share(start_server):
    server = start_server(explore={"share": 0.25})
    random.seed(0)
    answers = [server.chat(max_tokens=1, temperature=0) for _ in range(80)]
    greedy = [InferenceId.parse(answer["id"]).greedy for answer in answers]
    assert 5 <= greedy.count(False) <= 40
    for answer, is_greedy in zip(answers, greedy, strict=True):
        record = record_of(server, answer)
        assert (record.assignment.explore_probability, record.outputs[0].deterministic) == (0.25, is_greedy)
        assert ok(server.reward(id=answer["id"], value=1))["reason"] is None
    sampled = record_of(server, server.chat(temperature=0.7))
    assert (sampled.assignment.explore_probability, sampled.language.sampling.temperature) == (1, 0.7)


def test_an_episode_explores_throughout_or_not_at_all(start_server):
    server = start_server(explore={"share": 0.5})
    turns = [[explored(server, metadata={"episode_id": f"e{at}"}) for _ in range(4)] for at in range(10)]
    assert set(map(sum, turns)) == {0, 4}


def test_it_is_off_by_default(server):
    record = record_of(server, server.chat(temperature=0))
    assert (record.assignment.explore_probability, record.outputs[0].deterministic) == (0, True)
