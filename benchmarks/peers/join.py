"""Records joined with their rewards a second, beside only reading and acknowledging the same streams.

The servers' own `Log` fills a real Redis, off the clock. Then one thread of redis-py drains it: the trainer's
join until every answer is in the `ready` stream, or a loop of XREADGROUP and XACK, 256 entries of each stream
at a time. An answer has a prompt of 200 tokens, 50 of its own, and one reward that names its id. Steps are an
MLP's on CartPole's spaces, 256 to a record, and hold their rewards.
"""

import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.peers.pairs import Figures, Report, parser_for
from liveloop_core.config import ControlConfig, LanguageConfig, PolicyConfig
from liveloop_core.log import step_rows
from liveloop_core.log.ids import InferenceId, StepIds
from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import Redis, connect
from liveloop_core.redis.keys import RECORDS_GROUP, Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.units import now_ms
from liveloop_policies.control.blueprint import Blueprint
from liveloop_proto.v1.ledger_pb2 import Reward, Slot
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.join.joiner import Joiner
from liveloop_trainer.steps.joiner import StepJoiner
from tests.redis_server import RedisServer

Items = Sequence[Record | Reward]
Drain = Callable[[], None]

_POLICY = "policy"
_KEYS = Keys(_POLICY)
_PER_READ, _PROMPT, _ANSWER, _VOCABULARY = 256, 200, 50, 50_000
_ENVIRONMENTS, _EPISODE_STEPS = 256, 100
_LANGUAGE = LanguageConfig(kind="language", model="unused")
_CONTROL = ControlConfig(kind="control", env="CartPole-v1")


class Load(NamedTuple):
    config: PolicyConfig
    waves: list[Items]  # each is drained before the next is logged
    joined: int
    unit: str


def answers(count: int, are_late: bool, seed: int) -> Load:
    chance, records = random.Random(seed), list[Record]()
    for _ in range(count):
        own = InferenceId(_POLICY)
        record = Record(id=str(own), created_ms=own.created_ms, policy=_POLICY, instance=_POLICY)
        record.language.prompt_token_ids.extend(chance.choices(range(_VOCABULARY), k=_PROMPT))
        output = record.outputs.add(logprobs=[-1.0] * _ANSWER, delivered=_ANSWER)
        output.language.token_ids.extend(chance.choices(range(_VOCABULARY), k=_ANSWER))
        records.append(record)
    received_us = 1000 * now_ms()
    rewards = [
        Reward(inference_id=r.id, received_us=received_us, slots=[Slot(name="reward", value=chance.random())])
        for r in records
    ]
    if are_late:
        return Load(_LANGUAGE, [records, rewards], count, "records")
    by_turns = [item for pair in zip(records, rewards, strict=True) for item in pair]
    return Load(_LANGUAGE, [by_turns], count, "records")


def episodes(count: int, seed: int) -> Load:
    rounds, records = max(1, count // (_ENVIRONMENTS * _EPISODE_STEPS)), list[Record]()
    rows, noise = np.zeros(_ENVIRONMENTS, Blueprint(_CONTROL).row_type), np.random.default_rng(seed)
    for number in range(rounds):
        for step in range(_EPISODE_STEPS + 1):
            ids = StepIds(_POLICY, len(rows), True)
            rows["follows"] = rows["attempt"] if step else 0
            rows["attempt"], rows["step"], rows["reward"] = ids.attempts, step, bool(step)
            rows["observation"] = noise.normal(size=rows["observation"].shape)
            rows["terminated"] = step == _EPISODE_STEPS
            records.append(Record(id=ids.record_id, created_ms=ids.created_ms, control=step_rows.pack(rows)))
            records[-1].control.episode_ids.extend(f"{number}-{env}" for env in range(len(rows)))
    return Load(_CONTROL, [records], rounds * _ENVIRONMENTS * _EPISODE_STEPS, "steps")


@contextmanager
def joining(client: Redis, load: Load) -> Iterator[Drain]:
    lease = Lease(client, _POLICY)
    client.set(_KEYS.lease, lease.token)  # it never lapses, so no thread has to renew it
    segmentation = load.config.segmentation
    if segmentation is None:
        joiner = Joiner(lease, load.config, lambda _: None)
    else:
        joiner = StepJoiner(lease, load.config, segmentation, lambda _: None)

    def drain() -> None:
        joiner.step()
        while joiner.is_busy:
            joiner.step()

    yield drain
    if (ready := int(client.hget(_KEYS.counts, "ready") or 0)) != load.joined:
        raise RuntimeError(f"{ready} of {load.joined} {load.unit} were joined")


@contextmanager
def only_reading(client: Redis, load: Load) -> Iterator[Drain]:
    streams = {_KEYS.records: ">", _KEYS.rewards: ">"}
    for stream in streams:
        client.xgroup_create(stream, RECORDS_GROUP, 0, mkstream=True)

    def drain() -> None:
        while reply := client.xreadgroup(RECORDS_GROUP, "reader", streams, _PER_READ):
            pipeline = client.pipeline(transaction=False)
            for stream, entries in reply:
                pipeline.xack(stream, RECORDS_GROUP, *(entry for entry, _ in entries))
            pipeline.execute()

    yield drain


def measure(make_load: Callable[[int], Load], is_joined: bool, seed: int) -> Figures:
    load, seconds, in_redis = make_load(seed), 0.0, 0.0
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder)) as redis,
        connect(redis.url) as client,
        (joining if is_joined else only_reading)(client, load) as drain,
    ):
        log, server = Log(client), psutil.Process(redis.process.pid)
        for wave in load.waves:
            for start in range(0, len(wave), _PER_READ):
                log.append([(_POLICY, item) for item in wave[start : start + _PER_READ]])
            used, started = sum(server.cpu_times()[:2]), time.perf_counter()
            drain()
            seconds += time.perf_counter() - started
            in_redis += sum(server.cpu_times()[:2]) - used
    return {f"{load.unit} a second": load.joined / seconds, "Redis's share of the time": in_redis / seconds}


def main() -> None:
    parser = parser_for(__doc__, pairs=3)
    parser.add_argument("--records", type=int, default=20_000, help="and ten times as many steps (20,000)")
    arguments = parser.parse_args()
    loads = {
        "Answers whose rewards are in the log already": partial(answers, arguments.records, False),
        "Answers that are filed before their rewards come": partial(answers, arguments.records, True),
        "Steps of episodes": partial(episodes, 10 * arguments.records),
    }
    report = Report(arguments)
    for work, load in loads.items():
        report.compare(work, partial(measure, load, True), partial(measure, load, False))


if __name__ == "__main__":
    main()
