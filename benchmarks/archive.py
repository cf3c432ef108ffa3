"""What the archive costs: as it grows, and beside CartPole's training.

    python -m benchmarks.archive size [--rows 100000 1000000] [--updates 40]
    python -m benchmarks.archive control [--steps 100000]

`size` gives each archive a trainer's process and a Redis of its own, with a tiny model. They take turns, so
that other work on the machine slows them alike. An update draws as many rows as a fit on choices does,
and then trains on 32 new answers, which it commits and archives.
"""

import argparse
import multiprocessing
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import gymnasium
import psutil
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.vector import SyncVectorEnv

from liveloop import Client
from liveloop.gym import drive
from liveloop_core.archive.columns import SCHEMA, table_of
from liveloop_core.archive.examples import Example
from liveloop_core.archive.files import ROWS_PER_FILE, Folder
from liveloop_core.archive.lock import ArchiveLock, archive_folder
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.redis.connection import connect
from liveloop_core.versions.store import Store
from liveloop_policies.contents import Contents
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_trainer.fitting.plan import CONSULTED
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.loop import TrainingLoop
from liveloop_trainer.replay.replayer import Replayer
from tests import serving as served
from tests.archive.helpers import take_lease
from tests.core.helpers import POLICY
from tests.processes import Up
from tests.redis_server import RedisServer
from tests.tiny_models import build_tiny_model
from tests.trainer.running import Loop
from tests.trainer.serving import Serving
from tests.waiting import wait_for

BATCH = 32
_FILE_MARK = "FILE######"  # in the ids of the template, where each file puts its number


def template_of(serving):
    """One file's worth of real answers."""
    examples = []
    records = (record for _ in range(ROWS_PER_FILE // BATCH) for record in serving.records(BATCH))
    for number, record in enumerate(records):
        record.id = f"{_FILE_MARK}-{number}"
        record.context.user = f"user-{number % 100}"
        examples.append(Example(sequence=number, record=record, reward=number % 2, group=number))
    return table_of(examples, Contents(serving.sampler.tokenizer))


def fill(client, store, template, rows):
    folder = Folder(store, POLICY)
    lock = ArchiveLock(client, store, POLICY)
    with lock.held():
        for start in range(0, rows, ROWS_PER_FILE):
            table = template.slice(0, rows - start)
            mark = f"{start:0{len(_FILE_MARK)}}"
            own = {name: pc.replace_substring(table[name], _FILE_MARK, mark) for name in ("id", "example")}
            own["sequence"] = pc.add(table["sequence"], start)
            columns = {name: own.get(name, table[name]) for name in SCHEMA.names}
            folder.write(lock, start, start + len(table), pa.table(columns, SCHEMA))


def train(url, location, model, pipe):
    """A trainer's process, which makes one update each time that it is asked to."""
    with connect(url) as client, Serving(model) as serving:
        site = Loop(client, Store(location), model, serving)
        config = site.config(batch_size=BATCH, learning_rate=1e-4).policies[POLICY]
        scorer = make_scorer(config)
        learner = Learner(scorer, config.train)
        loop = TrainingLoop(learner, site.registry, take_lease(client), config)
        archive = loop._archiver.archive
        replayer = Replayer(learner, archive, lambda version: True)
        fresh = [Sample(Answer(record), 1.0) for record in serving.records(BATCH)]
        began = time.perf_counter()
        archive.sequences()
        pipe.send(time.perf_counter() - began)
        while pipe.recv():
            site.send(serving.records(BATCH))
            while site.ledger.books().counts["ready"] < BATCH:
                loop._intake.join_once()
            began = time.perf_counter()
            began_cpu = time.process_time()
            held = archive.sequences()
            assert len(replayer._draw(CONSULTED, fresh, None)) == CONSULTED
            read = time.perf_counter() - began
            assert loop.step() and archive.sequences().stop == held.stop + BATCH
            pipe.send((read, time.perf_counter() - began, time.process_time() - began_cpu))


def by_size(sizes, updates):
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = build_tiny_model(folder / "model")
        with Serving(model) as serving:
            template = template_of(serving)
        runs = {}
        for rows in sizes:
            url = stack.enter_context(RedisServer(folder / f"redis-{rows}")).url
            client = stack.enter_context(connect(url))
            store = Store(str(folder / f"store-{rows}"))
            fill(client, store, template, rows)
            pipe, theirs = context.Pipe()
            process = context.Process(target=train, args=(url, store.name, model, theirs))
            process.start()
            theirs.close()
            stack.callback(process.kill)
            runs[rows] = client, store, process, pipe, pipe.recv()

        times = {rows: [] for rows in sizes}
        for _ in range(updates):
            for rows, (_, _, _, pipe, _) in runs.items():
                pipe.send(True)
                times[rows].append(pipe.recv())

        print("     rows  files MB  opening s  trainer MB  Redis MB  read ms  update ms  update CPU ms")
        for rows, (client, store, process, _, opening) in runs.items():
            assert ArchiveReader(store, POLICY).row_count() == rows + updates * BATCH
            files = store.size_of_folder(archive_folder(POLICY)) / 1e6
            memory = psutil.Process(process.pid).memory_info().rss / 1e6
            in_redis = client.info()["used_memory"] / 1e6
            read, update, cpu = (1000 * median(column) for column in zip(*times[rows], strict=True))
            sizes_shown = f"{rows:9} {files:9.0f} {opening:10.2f} {memory:11.0f} {in_redis:9.2f}"
            print(f"{sizes_shown} {read:8.0f} {update:10.0f} {cpu:14.0f}")


def beside_control(steps):
    print("archive  seconds  trainer CPU s  steps trained  files MB")
    for retention in ("0s", "30d") * 2:
        settings = {"kind": "control", "env": "CartPole-v1", "archive": {"retention": retention}}
        with (
            tempfile.TemporaryDirectory() as folder,
            Up(Path(folder), None, **settings) as up,
            Client(f"grpc://127.0.0.1:{up.grpc_port}") as client,
        ):
            trainer = up.child("train")
            began = time.monotonic()
            began_cpu = sum(trainer.cpu_times()[:2])
            envs = SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 16)
            for _ in drive(client, served.POLICY, envs, steps=steps, seed=0):
                pass
            wait_for(lambda: (backlog := up.status()["backlog"])["ready"] < backlog["batch_size"], "the end")
            seconds = time.monotonic() - began
            cpu = sum(trainer.cpu_times()[:2]) - began_cpu
            files = Store(f"{folder}/.liveloop/store").size_of_folder(archive_folder(served.POLICY)) / 1e6
            print(
                f"{retention:>7} {seconds:8.1f} {cpu:14.1f} {up.books()['trained']:14} {files:9.1f}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["size", "control"])
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--updates", type=int, default=40)
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    if arguments.what == "size":
        by_size(arguments.rows, arguments.updates)
    else:
        beside_control(arguments.steps)


if __name__ == "__main__":
    main()
