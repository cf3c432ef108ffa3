"""The join and the canary agree on when an episode's rewards are final."""

import random
from collections import Counter

import pytest

from liveloop_core.config import CanaryConfig
from liveloop_core.formats import decode
from liveloop_core.gates.canary.cohort import Cohort
from liveloop_core.redis.connection import entry_time_ms
from liveloop_proto.v1.ledger_pb2 import Slot
from liveloop_proto.v1.record_pb2 import EPISODE_END_TERMINATED, RecordBatch
from tests.core.helpers import KEYS, correction, discard, record, reward
from tests.trainer.joining import Join

WINDOW_MS = 100_000
GRADER = {"functions": {"test": {"call": "a:b"}}}
NO_OPINION = {}
FAILURE = {"discard": True}


def draw_rewards_config(chance):
    names = chance.choice(
        [{}, {}, {"weights": {"thumb": 1, "flag": 0}}, GRADER, GRADER | {"weights": {"test": 1, "thumb": 1}}]
    )
    missing = chance.choice(["drop"] * 7 + [0])
    return names | {"window": WINDOW_MS / 1000, "settle": chance.choice([0, 5, 200]), "missing": missing}


def draw_turns(chance):
    """One request, or the turns of an episode in the order that they are logged."""
    if chance.random() < 0.4:
        lone = record(n=chance.randint(1, 3))
        for output in lone.outputs[1:]:
            output.delivered = int(chance.random() < 0.6)
        return [lone]
    turns = [
        record(
            n=chance.randint(1, 2),
            greedy=chance.random() < 0.3,
            delivered=int(chance.random() < 0.8),
            episode_id="e",
            step=step,
        )
        for step in range(chance.randint(1, 3))
    ]
    if chance.random() < 0.7:
        turns[-1].context.episode_end = EPISODE_END_TERMINATED
    chance.shuffle(turns)
    return turns


def draw_feedback(chance, turns, has_grader):
    items = []
    for turn in turns:
        for index in range(len(turn.outputs)):
            items += [reward(turn, 1, name, index) for name in ("thumb", "flag") if chance.random() < 0.55]
            if has_grader and chance.random() < 0.9:
                grade = reward(turn, 1, "test", index)
                said = chance.choice([{"value": 1}, {"value": 0}, NO_OPINION, FAILURE])
                grade.slots[0].CopyFrom(Slot(index=index, name="test", **said))
                items.append(grade)
            if chance.random() < 0.25:
                items.append(correction(turn, "better", index))
            if chance.random() < 0.1:
                items.append(discard(turn, index))
    if turns[0].context.episode_id and chance.random() < 0.4:
        items.append(chance.choice([reward("e", 1, "thumb"), reward("e", 1, "flag"), discard("e")]))
    return items


def canary_of(join):
    """A cohort that has been given all of the log."""
    cohort = Cohort(KEYS, join.config.rewards, CanaryConfig())
    for entry, fields in join.client.xrange(KEYS.records):
        (logged,) = decode(RecordBatch, fields[b"batch"]).records
        for target in cohort.add_record(entry.decode(), logged, True):
            cohort.hear(target, join.client.hgetall(target))
    return cohort


def telling_times(join):
    """From the end of the log on: each time at which something may close, and the moment before it."""
    entries = join.client.xrange(KEYS.records) + join.client.xrange(KEYS.rewards)
    logged = {entry_time_ms(entry.decode()) for entry, _ in entries}
    delays = (0, int(join.config.rewards.settle * 1000), WINDOW_MS)
    times = {ms + delay - early for ms in logged for delay in delays for early in (0, 1)}
    return sorted(ms for ms in times if ms >= max(logged))


@pytest.mark.parametrize("seed", range(4))
def test_the_join_and_the_canary_close_an_episode_at_the_same_time(redis, monkeypatch, seed):
    chance = random.Random(seed)
    endings = Counter()
    monkeypatch.setattr("liveloop_trainer.join.joiner._BLOCK_MS", None)
    for _ in range(100):
        redis.flushall()
        join = Join(redis, rewards=draw_rewards_config(chance))
        turns = draw_turns(chance)
        feedback = draw_feedback(chance, turns, bool(join.config.rewards.graders))
        join.send(*turns, *feedback)
        joiner = join.joiner()
        cohort = canary_of(join)
        times = telling_times(join)
        for now_ms in times:
            monkeypatch.setattr("liveloop_trainer.join.joiner.server_time_ms", lambda *_, ms=now_ms: ms)
            joiner.step()
            is_closed = redis.hexists(KEYS.inference(turns[0].id), "closed")
            assert bool(list(cohort.close(now_ms))) == is_closed, (join.config.rewards, turns, feedback)
            if is_closed:
                endings["early" if now_ms < times[0] + WINDOW_MS / 2 else "with the window"] += 1
                break
    assert endings.total() == 100 and min(endings["early"], endings["with the window"]) >= 10


@pytest.mark.parametrize("is_greedy", [False, True])
def test_the_canary_waits_for_a_greedy_answer_as_for_a_sampled_one(redis, is_greedy):
    join = Join(redis, rewards={"window": WINDOW_MS / 1000})
    made = record(greedy=is_greedy)
    join.run(made)
    assert join.outcomes(made) == ["greedy" if is_greedy else "waiting"]
    now_ms = telling_times(join)[0] + WINDOW_MS // 2
    assert not list(canary_of(join).close(now_ms))
    join.run(reward(made, 0.5))
    assert [metrics["reward"] for _, metrics in canary_of(join).close(now_ms)] == [0.5]
