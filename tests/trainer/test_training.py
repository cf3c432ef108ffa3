"""The daemon, through a real Redis and store."""

import json
import math

import pytest

from liveloop_core.config import RewardsConfig
from liveloop_core.log.writer import Log
from liveloop_core.versions.publishing import KEPT_OPTIMIZER_STATES
from tests.core.helpers import POLICY


def test_each_full_batch_becomes_a_version_that_a_server_can_verify(loop):
    with loop.trainer():
        records = loop.send(loop.serving.records(10), range(10))
        books = loop.settle(waiting=2)
        assert loop.diagnosis() == (
            "Training: 8 answers trained on, and version 2 is live. No change in the reward is shown so far."
        )
    assert not loop.ledger.trainer_is_running()
    assert (books.counts["trained"], books.dropped) == (8, {})
    states = [loop.ledger.look_up(made.id, RewardsConfig())[1][0] for made in records]
    assert sorted(state.trained_into or 0 for state in states) == [0, 0, 1, 1, 1, 1, 2, 2, 2, 2]
    assert [state.reward for state in states] == list(range(10))
    manifest = loop.registry.manifest(2)
    report = json.loads(manifest.report)
    assert report == loop.report()
    assert (manifest.parent, report["version"], report["fates"]) == (1, 2, {"trained": 4})
    assert report["parity_error"] < 1e-4
    loop.serve(2)


@pytest.mark.parametrize("train", [{"algorithm": "reinforce"}, {}], ids=["policy gradient", "fit"])
def test_a_small_batch_is_trained_on_after_max_wait_at_a_smaller_rate(loop, train):
    """A fit's rate goes by the root of how full a minibatch is, which holds each answer twice."""
    loop.send(loop.serving.records(2))
    with loop.trainer(batch_size=8, max_wait="50ms", **train):
        loop.settle()
    assert (loop.report()["samples"], loop.report()["version"]) == (2, 1)
    assert loop.report()["learning_rate"] == pytest.approx(3e-3 / 4 if train else 3e-3 / 2)


def test_a_constant_reward_publishes_nothing(loop):
    with loop.trainer():
        loop.send(loop.serving.records(4), [1] * 4)
        assert loop.settle().dropped == {"no_signal": 4}
        assert loop.diagnosis().startswith("Every reward is 1: nothing to compare so far")
    assert (loop.registry.release().latest, loop.store.names(f"{POLICY}/weights")) == (0, [])


def test_a_rejected_update_publishes_nothing(loop):
    with loop.trainer(reject_kl=1e-9):
        loop.train()
        assert loop.diagnosis().startswith("The last update was rejected: it moved the policy")
    assert (loop.registry.release().latest, loop.ledger.books().dropped) == (0, {"rejected": 4})


def test_at_a_learning_rate_of_zero_answers_are_audited_under_the_versions_that_made_them(loop):
    with loop.trainer():
        loop.train(), loop.train()
    loop.serve(1), loop.serve(2)
    with loop.trainer(learning_rate=0, batch_size=6):
        loop.send([made for version in range(3) for made in loop.serving.records(2, version, top_k=9)])
        assert loop.settle().dropped == {"audit_only": 6}
    assert (loop.report()["outcome"], loop.registry.release().latest) == ("audited", 2)
    assert loop.report()["parity_error"] < 1e-4


@pytest.mark.parametrize("error", [0, 0.25])
def test_arrivals_are_audited_without_a_reward(loop, error):
    (made,) = loop.serving.records(1)
    made.outputs[0].logprobs[:] = [logprob - error for logprob in made.outputs[0].logprobs]
    Log(loop.client).append([(POLICY, made)])
    with loop.trainer():
        audit = loop.wait(lambda: loop.report("audit"), "an audit")
        assert ("The parity audit fails" in loop.diagnosis()) == bool(error)
    assert (audit["passed"], audit["actions"]) == (not error, 3)
    assert audit["parity_error"] == pytest.approx(error, abs=1e-4)


def test_answers_that_name_the_wrong_version_are_not_trained_on_and_training_recovers(loop):
    with loop.trainer():
        loop.train()
    loop.serve(1)
    mislabelled = loop.serving.records(4, 1)
    for made in mislabelled:
        made.version = made.outputs[0].spans[0].version = 0
    with loop.trainer():
        loop.send(mislabelled)
        assert loop.settle().dropped == {"parity_failed": 4}
        loop.train(1)
    assert loop.registry.release().latest == 2


@pytest.mark.parametrize(("spoiled", "outcome"), [(1, "published"), (4, "invalid")])
def test_answers_that_cannot_be_scored_are_invalid(loop, spoiled, outcome):
    records = loop.serving.records(4)
    records[0].outputs[0].logprobs[0] = math.nan
    for made in records[1:spoiled]:
        made.language.prompt_token_ids.append(1_000_000)
    with loop.trainer():
        loop.send(records)
        assert loop.settle().dropped == {"invalid": spoiled}
        assert ("cannot be read or scored" in loop.diagnosis()) == (outcome == "invalid")
    assert loop.report()["outcome"] == outcome


def test_old_optimizer_states_are_collected_and_their_versions_can_still_be_trained_from(loop):
    with loop.trainer():
        for _ in range(KEPT_OPTIMIZER_STATES + 1):
            loop.train()
        loop.roll_back(1)
        loop.train()
    assert not loop.store.exists(loop.registry.manifest(1).optimizer.path)
    assert len(loop.store.names(f"{POLICY}/optimizer")) == KEPT_OPTIMIZER_STATES
    assert loop.registry.manifest(KEPT_OPTIMIZER_STATES + 2).parent == 1
