"""What an operator sees of steps: one by its id, the status, and the diagnosis."""

from collections import Counter

import pytest

from liveloop import Client
from liveloop_core.log.ids import InferenceId, StepIds
from liveloop_core.log.ledger import Books
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_policies.families import make_scorer
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.monitoring.diagnosis import Evidence, diagnose
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.loop import TrainingLoop
from liveloop_trainer.steps.batches import StepBatches
from liveloop_trainer.steps.joiner import StepJoiner
from tests.control.stepping import control_config
from tests.serving import POLICY, Server, ok, refusal
from tests.trainer.joining import AnyScorer
from tests.waiting import wait_for

SETTINGS = {
    "kind": "control",
    "network": "lstm",
    "hidden_size": 3,
    "observation_space": {
        "type": "dict",
        "spaces": {"at": {"type": "box", "shape": [1, 2]}, "gear": {"type": "discrete", "n": 3}},
    },
    "action_space": {"type": "box", "shape": [2], "low": -0.5, "high": 0.5},
    "train": {"batch_size": 2},
}
SEEN = {"at": [[0.5, -1.0]], "gear": 2}


@pytest.fixture
def server(redis, shared_redis, store, tmp_path):
    server = Server("", shared_redis.url, store, tmp_path / "spool.sqlite", grpc=True, **SETTINGS)
    wait_for(server.is_ready, "the server")
    yield server
    server.close()


def act(server, **fields):
    body = {"steps": [{"observation": SEEN} | fields]}
    return ok(server.http.post(f"/v1/policies/{POLICY}/act", json=body))["steps"][0]


def train(server, redis):
    """Join what was logged, and enter any batch in the books as version 7."""
    server.status()
    lease, config = Lease(redis, POLICY), server.policy.config
    redis.set(lease.keys.lease, lease.token)
    StepJoiner(lease, config, config.segmentation, lambda _: None).step()
    batches = StepBatches(lease, POLICY, config, config.segmentation, AnyScorer(), lambda _: True)
    if batch := batches.next():
        batches.consume(change := Change(), batch, ["trained"] * len(batch.samples), 7)
        lease.apply(change)


def test_a_step_is_looked_up_from_its_arrival_to_its_fate(server, redis):
    first = act(server, episode_id="e", step=0, task="hill")
    shown = server.inference(first["id"])
    assert {name: shown[name] for name in ("id", "action", "logprob", "policy_version")} == {
        name: pytest.approx(first[name]) for name in ("id", "action", "logprob", "policy_version")
    }
    assert (shown["episode_id"], shown["step"], shown["task"], shown["observation"]) == ("e", 0, "hill", SEEN)
    assert (shown["state"], shown["reward"], shown["fate"]) == ([0] * 12, None, "waiting")
    assert [min(0.5, max(-0.5, each)) for each in shown["sampled_action"]] == shown["action"]

    second = act(server, episode_id="e", step=1, reward=2.5, state=first["state"])
    train(server, redis)
    assert [server.inference(first["id"])[name] for name in ("reward", "fate")] == [2.5, "waiting"]
    assert any(server.inference(second["id"])["state"])

    end = act(server, episode_id="e", step=2, reward=1, state=second["state"], terminated=True)
    train(server, redis)
    shown = server.inference(second["id"])
    assert (shown["reward"], shown["fate"], shown["trained_into"]) == (1, "trained", 7)
    ending = server.inference(end["id"])
    assert (ending["episode_end"], ending["action"], ending["fate"]) == ("terminated", None, None)
    status = server.status()
    assert status["inferences"] == {"logged": 2, "waiting": 0, "trained": 2, "dropped": {}}
    assert status["episodes"] == {"finished": 1, "total_return": 3.5, "recent_mean_return": 3.5}
    with Client(f"grpc://{server.grpc_address}") as client:
        assert client.inference(second["id"]) == shown
        assert all(client.status(POLICY)[name] == status[name] for name in ("episodes", "backlog", "graders"))


def test_the_trainer_audits_segments_and_reports_in_steps(server, redis):
    reply = {"state": None}
    for number in range(5):
        fields = {"reward": number, "state": reply["state"]} if number else {}
        reply = act(server, episode_id="e", step=number, truncated=number == 4, **fields)
    server.status()
    lease, config = Lease(redis, POLICY), server.policy.config
    redis.set(lease.keys.lease, lease.token)
    training = TrainingLoop(Learner(make_scorer(config), config.train), server.policy.registry, lease, config)
    training._intake.join_once()
    assert training.step()
    status = server.status()
    assert status["last_audit"]["passed"] and status["last_audit"]["actions"] == 4
    assert status["last_update"]["samples"] == sum(status["last_update"]["fates"].values()) == 4
    assert not status["inferences"]["waiting"] and not status["backlog"]["ready"]


def test_a_lone_step_is_rewarded_and_looked_up_by_its_id(server, redis):
    steps = [act(server), act(server)]
    for value, step in enumerate(steps):
        ok(server.reward(id=step["id"], value=value))
    train(server, redis)
    shown = server.inference(steps[1]["id"])
    assert (shown["reward"], shown["fate"], shown["trained_into"]) == (1, "trained", 7)
    assert (shown["observation"], shown["episode_id"]) == (SEEN, None)


def test_feedback_that_cannot_count_is_refused_with_the_reason(server):
    in_episode, alone = act(server, episode_id="e", step=0), act(server)
    for target in ({"id": in_episode["id"]}, {"policy": POLICY, "episode_id": "e"}):
        assert "next step's `reward`" in refusal(server.reward(**target, value=1), 400)["message"]
    assert "send a value" in refusal(server.reward(id=alone["id"], correction="left"), 400)["message"]
    record_id, _ = InferenceId.parse(in_episode["id"]).place()
    for unknown in (record_id, StepIds(POLICY, 1).texts()[0]):
        refusal(server.http.get(f"/admin/inferences/{unknown}"), 404)


def sentence(counts, **changes):
    books = Books(Counter({"logged": 100} | counts))
    return diagnose(Evidence(control_config(), books, books, Release(), [], True, None, None, **changes))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({}, "waits until its segment is whole"),
        ({"ready": 64}, "64 of 1024 steps are ready"),
        ({"dropped:greedy": 90}, "90% of steps are deterministic"),
        ({"dropped:retried": 90, "trained": 10}, "90% of steps repeat another step"),
        ({"dropped:overridden": 90, "trained": 10}, "90% of actions are overridden"),
        ({"dropped:no_reward": 90, "trained": 10}, "it comes with the next step"),
        ({"dropped:outrun": 90, "trained": 10}, "it skips 90% for fresher ones: pace the simulator"),
        ({"trained": 10}, "10 steps trained on, and version 0 is live. Recent episodes return 21.5 "),
    ],
)
def test_the_diagnosis_speaks_of_steps(counts, expected):
    assert expected in sentence(counts, episodes={"recent_mean_return": 21.5})
