"""Random traffic in random order, with duplicates and crashes, against a slow model of the rules."""

import random
from collections import Counter
from contextlib import suppress

import pytest

from liveloop_core.redis.keys import RECORDS_GROUP
from liveloop_policies.contents import Contents
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.archiving.archiver import Archiver
from tests.core.helpers import KEYS, correction, discard, pick, record, reward
from tests.trainer.joining import PAST_RETENTION, PAST_WINDOW, Join, lesson

NAMES = ["reward", "cost"]


def random_records(rng):
    def one(**context):
        return record(rng.choice([1, 1, 3]), rng.random() < 0.25, int(rng.random() > 0.1), **context)

    def group():
        return rng.choice([{}, {"group_id": "sized", "group_size": 3}, {"group_id": "open"}])

    records = [one(**group()) for _ in range(12)]
    for name in "abc":
        context = group()
        records += [one(episode_id=name, step=step, **context) for step in range(rng.randint(1, 4))]
    return records


def random_feedback(rng, records):
    made = rng.choice(records)
    choices = range(len(made.outputs))
    index, value, name = rng.choice([None, *choices]), rng.choice([-1, 0, 1, 2.5]), rng.choice(NAMES)
    kind = rng.random()
    if kind < 0.15:
        return reward(rng.choice("abc"), value, name) if kind < 0.13 else discard(rng.choice("abc"))
    if kind < 0.3:
        shown = rng.sample(choices, rng.randint(1, len(choices)))
        return pick(made, shown[0], shown)
    if kind > 0.7:
        return correction(made, rng.choice(["a", "1 b"]), rng.choice(choices) if len(choices) > 1 else None)
    return discard(made, index) if kind < 0.4 else reward(made, value, name, index)


def told(accepted, target, index, config):
    """Replays the accepted feedback in the order in which it was given: (value, discarded, correction)."""
    values, discarded, text = {}, False, None
    for item in sorted(accepted, key=lambda item: item.received_us):
        for slot in item.slots if (item.inference_id or item.episode_id) == target else ():
            if slot.HasField("index") and slot.index != index:
                continue
            if slot.discard:
                discarded, text = True, None
            elif slot.correction:
                discarded, text = False, slot.correction
            elif slot.name in (config.weights or NAMES):
                values[slot.name], discarded = slot.value * config.weights.get(slot.name, 1), False
    return (sum(values.values()) if values and not discarded else None), discarded, text


def expected_outcome(made, index, records, accepted, config):
    """Why the choice is dropped, or its reward and correction."""
    if not made.outputs[index].delivered:
        return "undelivered"
    episode = made.context.episode_id
    own, discarded, text = told(accepted, made.id, index, config)
    overall, episode_discarded, _ = told(accepted, episode, None, config)
    if discarded or episode_discarded:
        return "discarded"
    ratings = [] if own is None else [own]
    for later in sorted(records, key=lambda later: later.context.step):
        if episode and later.context.episode_id == episode and later.context.step > made.context.step:
            values = [told(accepted, later.id, at, config)[0] for at in range(len(later.outputs))]
            if values := [value for value in values if value is not None]:
                ratings.append(sum(values) / len(values))
    parts = ratings[:1] + ([] if overall is None else [overall])
    if parts:
        return pytest.approx(sum(parts)), text
    if config.missing != "drop":
        return config.missing, text
    unrated = "greedy" if made.outputs[index].deterministic else "no_reward"
    return (None, text) if text else unrated


def in_random_order(rng, records, feedback, closes_early):
    items = records + feedback
    items += rng.choices(items, k=len(items) // 3)
    rng.shuffle(items)
    if closes_early:
        # An episode that closes before all its turns are logged is cut in two, which has tests of its own.
        items.sort(key=lambda item: not (isinstance(item, Record) and item.context.episode_id))
    return items


def learned_from(ready):
    """Each choice's reward and correction once all these are trained on. None may count twice."""
    learned = {}
    for choice in ready:
        value, text = lesson(choice)
        old_value, old_text = learned.get((choice.inference_id, choice.index), (None, None))
        assert text is None or text != old_text
        if choice.HasField("learned_reward"):
            assert choice.learned_reward == old_value != value
        elif value is None:
            assert text
            value = old_value
        else:
            assert old_value is None
        learned[choice.inference_id, choice.index] = value, text or old_text
    return learned


class Crash(Exception):
    pass


def crash(_):
    raise Crash


@pytest.mark.parametrize("seed", range(36))
def test_every_choice_gets_one_fate_and_the_right_reward_and_correction(redis, store, seed):
    rng = random.Random(seed)
    timing = [{}, {"settle": "30m"}, {"missing": -0.5}][seed % 3]
    weights = [{}, {"reward": 2.0, "cost": -1.0}, {"cost": 3.0}, {}][seed % 4]
    capture = {"retention": "1s"} if seed >= 24 else {}
    join = Join(redis, rewards=timing | {"weights": weights}, train={"batch_size": 4}, capture=capture)
    records = random_records(rng)
    feedback = [random_feedback(rng, records) for _ in range(40)]

    accepted, ready = [], []
    for item in in_random_order(rng, records, feedback, closes_early=not timing):
        (verdict,) = join.send(item)
        assert verdict in ("accepted", "untrainable")
        if not isinstance(item, Record):
            accepted.append(item)
        if (chance := rng.random()) < 0.2:
            join.run()
        elif chance < 0.3:
            with suppress(Crash):
                join.joiner(crash).step()
        elif chance < 0.4:
            ready += join.take()
        assert join.ledger.books().waiting >= 0
    join.run(after=PAST_WINDOW)
    ready += join.take(after=PAST_RETENTION)

    expected = {
        (made.id, index): expected_outcome(made, index, records, accepted, join.config.rewards)
        for made in records
        for index in range(len(made.outputs))
    }
    learned = learned_from(ready)
    for key, (_, text) in learned.items():  # what was trained on stays so, and an edit is not taken back
        value, last_text = (None, None) if isinstance(expected[key], str) else expected[key]
        expected[key] = value, last_text or text
    fates = [outcome if isinstance(outcome, str) else "trained" for outcome in expected.values()]
    assert join.fates(*records) == fates
    trained = {key: outcome for key, outcome in expected.items() if not isinstance(outcome, str)}
    assert learned == trained
    books = join.ledger.books()
    assert books.counts["trained"] == len(trained)
    assert books.dropped == Counter(outcome for outcome in expected.values() if isinstance(outcome, str))
    assert (books.counts["logged"], books.waiting, books.counts["ready"]) == (len(expected), 0, 0)

    join.run(after=PAST_RETENTION)
    assert redis.xpending(KEYS.records, RECORDS_GROUP)["pending"] == 0
    Archiver(join.lease, store, join.config, Contents()).tend()
    streams = (KEYS.records, KEYS.rewards, KEYS.ready, KEYS.unarchived)
    assert [redis.xlen(stream) for stream in streams] == [0] * 4
    lasting = {key.decode() for key in redis.scan_iter() if redis.ttl(key) < 0}
    assert lasting <= {*streams, KEYS.counts, KEYS.lease, KEYS.archive}
