"""Shuffled, repeated, retried and lost steps, with crashes at any write, against a slow reference."""

import random
from collections import Counter
from contextlib import suppress
from itertools import zip_longest

import pytest

from liveloop_core.formats import decode
from liveloop_core.log.returns import describe_returns
from liveloop_proto.v1.ledger_pb2 import StepOutcomes
from liveloop_trainer.steps import segmenting
from tests.control.stepping import HINDSIGHT, ROW, StepJoin, again, column, logged, step
from tests.core.helpers import KEYS
from tests.trainer.joining import PAST_WINDOW, clock_ahead

LENGTH = 4


class Crash(Exception):
    pass


def play(name, chance):
    """Per step: the try that the caller received, and those that were logged."""
    steps, received, version, length = [], None, 0, chance.randint(1, 20)
    ending, is_greedy = chance.choice(["terminated", "truncated", None]), chance.random() < 0.15
    for number in range(length + 1):
        version += chance.random() < 0.15
        columns = {"version": version, "deterministic": is_greedy, "reward": chance.randint(-5, 5)}
        columns |= {"overridden": number > 0 and chance.random() < 0.1}
        columns |= {ending: True} if ending and number == length else {}
        tries = [step(name, number, received, **columns)]
        tries += [again(tries[0]) for _ in range(chance.choice([0, 0, 0, 1, 2]))]
        received = chance.choice(tries)
        steps.append((received, tries if chance.random() > 0.03 else []))
    return steps


def ends(row):
    return row.get("terminated") or row.get("truncated")


def expect(steps, is_hindsight):
    """The fate of every attempt, and the attempts of each segment's actions."""
    fates, segments = {}, [[]]
    for (received, tries), (following, next_tries) in zip_longest(steps, steps[1:], fillvalue=(None, [])):
        if tries and not ends(received):
            fates |= {row["attempt"]: "greedy" if row["deterministic"] else "retried" for row in tries}
        if not tries or ends(received) or received["deterministic"]:
            continue
        if not next_tries:
            fates[tries[-1]["attempt"]] = "no_reward"
            segments.append([])
        elif is_hindsight and not all(tries for _, tries in steps[: received["step"]]):
            fates[received["attempt"]] = "cut_off"
        else:
            fates[received["attempt"]] = "overridden" if following["overridden"] else "trained"
            segments[-1].append(received["attempt"])
            is_whole = len(segments[-1]) == LENGTH or following["version"] != received["version"]
            if is_whole and not is_hindsight:
                segments.append([])
    return fates, [each for each in segments if "trained" in map(fates.get, each)]


def deliver(episodes, chance):
    rows = [row for turn in zip_longest(*episodes) for each in turn if each for row in each[1]]
    records = []
    while rows:
        size = chance.randint(1, 8)
        records, rows = [*records, logged(*rows[:size])], rows[size:]
        records[-1].created_ms = len(records)
    records += chance.sample(records, len(records) // 5)
    disorder = chance.choice([0, 5, 1000])
    keys = [at + chance.uniform(0, disorder) for at in range(len(records))]
    return [records[at] for at in sorted(range(len(records)), key=keys.__getitem__)]


class Crashing(StepJoin):
    """Any write may be the trainer's last, whether it arrives or not."""

    def work(self, chance, trained, after=0):
        write, batch = self.lease.apply, None

        def apply(*changes):
            if chance.random() < 0.15:
                raise Crash
            applied = write(*changes)
            trained.extend(sample.answer.record for sample in (batch.samples if batch else []))
            if chance.random() < 0.15:
                raise Crash
            return applied

        with pytest.MonkeyPatch.context() as patch, suppress(Crash), clock_ahead(after):
            patch.setattr(self.lease, "apply", apply)
            self.restart()
            self.joiner().step()
            self.batches.bound()
            if chance.random() < 0.4 and (batch := self.batches.next()):
                self.commit(batch)


@pytest.mark.parametrize("seed", range(24))
def test_every_step_meets_the_references_fate_once(redis, monkeypatch, seed):
    chance, is_hindsight, may_outrun = random.Random(seed), seed % 3 == 1, seed % 3 == 2
    monkeypatch.setattr(segmenting, "SPILL_BYTES", 2 * ROW.itemsize)
    monkeypatch.setattr("liveloop_trainer.join.joiner._BLOCK_MS", None)
    train = {"segment_length": LENGTH, "batch_size": 6 if may_outrun or is_hindsight else 500, "max_wait": 0}
    join = Crashing(redis, train=train, capture={"retention": "1d"}, **HINDSIGHT if is_hindsight else {})
    episodes, trained = [play(f"é {number}", chance) for number in range(8)], []
    for record in deliver(episodes, chance):
        join.send(record)
        if chance.random() < 0.5:
            join.work(chance, trained)
    join.run()
    for _ in range(3):
        join.work(chance, trained, PAST_WINDOW)
    join.restart()
    join.run(after=PAST_WINDOW)
    trained += [sample.answer.record for sample in join.train()]

    expected = [expect(steps, is_hindsight) for steps in episodes]
    fates = {attempt: fate for own, _ in expected for attempt, fate in own.items()}
    segments = sorted(segment for _, own in expected for segment in own)
    notes = [decode(StepOutcomes, fields[b"outcomes"]) for _, fields in redis.xrange(KEYS.outcomes)]
    met = [(attempt, each.fate) for note in notes for each in note.fates for attempt in each.attempts]
    same = {"outrun": "trained"} if may_outrun else {}
    assert sorted((attempt, same.get(fate, fate)) for attempt, fate in met) == sorted(
        pair for pair in fates.items() if pair[1] != "greedy"
    )
    assert join.books() == Counter(fate for _, fate in met) + Counter(greedy=len(fates) - len(met))
    outrun = {attempt for attempt, fate in met if fate == "outrun"}
    assert sorted(column(record, "attempt")[:-1] for record in trained) == list(
        filter(outrun.isdisjoint, segments)
    )
    rewards = {received["attempt"]: received["reward"] for steps in episodes for received, _ in steps}
    for record in trained:  # a step's reward came with the attempt that the caller received next
        attempts = column(record, "attempt")[1:-1]
        assert record.outputs[0].rewards[:-1] == [rewards[attempt] for attempt in attempts]
    whole = [steps for steps in episodes if all(tries for _, tries in steps) and ends(steps[-1][0])]
    returns = [sum(row["reward"] for row, _ in s[1:]) for s in whole if not s[0][0]["deterministic"]]
    found = describe_returns(redis, KEYS)
    assert (found["finished"], found["total_return"]) == (len(returns), sum(returns))
    assert not redis.exists(KEYS.open, KEYS.silent) and not redis.keys(KEYS.shelf("*"))
    assert not join.ledger.books().counts["ready"]
