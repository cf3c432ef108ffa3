"""How fast the list of inferences answers over a large archive, and what that costs generation.

    python -m benchmarks.explore [--rows 1000000] [--logged 1000] [--folder FOLDER]

A real server, in a process of its own, is asked over REST. A row has about 400 characters: words drawn by
Zipf's law from 50,000 made-up ones, and an order number. `--folder` keeps the archive for the next run.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from contextlib import ExitStack
from itertools import count, cycle
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from google.protobuf.wrappers_pb2 import BytesValue

from liveloop_core.archive.columns import SCHEMA
from liveloop_core.archive.files import ROWS_PER_FILE, Folder
from liveloop_core.archive.lock import ArchiveLock, archive_folder
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.formats import encode
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import connect
from liveloop_core.units import now_ms
from liveloop_core.versions.store import Store
from liveloop_proto.v1.archive_pb2 import ArchivedExample
from liveloop_proto.v1.ledger_pb2 import Reward, Slot
from liveloop_proto.v1.record_pb2 import Context, LanguageInput
from tests.redis_server import RedisServer
from tests.serving import ENDLESS, POLICY, Api, Server, ok
from tests.tiny_models import _build_tokenizer, build_tiny_model

WORDS = 50_000
RARE = "order 00000042"  # one row has it
_SYLLABLES = [
    start + vowel + end for start in "bcdfghlmnprstvw" for vowel in "aeiou" for end in ("", *"nrst")
]
_ROW_MS = 1000  # between two rows


class Writer:
    """Records of seeded text, whose tokens are its characters."""

    def __init__(self):
        self._chance = np.random.default_rng(0)
        words = {}
        while len(words) < WORDS:
            length = 1 + (len(words) > 100) + (len(words) > 5000)
            words["".join(_SYLLABLES[at] for at in self._chance.integers(len(_SYLLABLES), size=length))] = (
                None
            )
        self.words = np.array(list(words), object)
        self._shares = np.cumsum(1 / np.arange(1, WORDS + 1))
        tokenizer = _build_tokenizer()
        letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.? "
        packed = {ord(own): _packed(tokenizer.encode(own, add_special_tokens=False)) for own in letters}
        self._space = packed.pop(ord(" "))
        self._varints = bytes(packed.get(byte, b"\xff")[0] for byte in range(256))

    def rows(self, first, size, began_ms):
        """Each as its columns, and as its message."""
        drawn = np.searchsorted(self._shares, self._chance.random((size, 72)) * self._shares[-1])
        rewards = self._chance.random(size).round(3).tolist()
        users = self._chance.integers(10_000, size=size).tolist()
        for number, words, reward, user in zip(count(first), self.words[drawn].tolist(), rewards, users):
            created_ms = began_ms + number * _ROW_MS
            labels = {"user": f"user-{user}", "task": f"task-{number % 7}"}
            labels["metadata"] = f'{{"prompt":"v{number // 50_000}"}}'
            row = {"sequence": number, "id": str(InferenceId(POLICY, created_ms=created_ms)), "index": 0}
            row |= {"created_ms": created_ms, "kept_since_ms": created_ms, "version": number // 1000}
            row["prompt"] = f"{' '.join(words[:32]).capitalize()} order {number:08}?"
            row["answer"] = f"{' '.join(words[32:]).capitalize()}."
            outcome = {"reward": reward, "fate": "trained", "trained_into": number // 1000 + 1}
            message = ArchivedExample(**outcome)
            record = message.record
            record.id = row["id"]
            record.policy = POLICY
            record.created_ms = created_ms
            record.version = row["version"]
            record.context.CopyFrom(Context(**labels))
            record.language.MergeFromString(self._tokens(row["prompt"]))
            record.outputs.add(delivered=1).language.MergeFromString(self._tokens(row["answer"]))
            yield row | labels | outcome, message

    def _tokens(self, text):
        """As field 1 of a message, which is where both kinds have them."""
        packed = text.encode().translate(self._varints).replace(b"\xff", self._space)
        return BytesValue(value=packed).SerializeToString()


def _packed(tokens):
    return BytesValue.FromString(LanguageInput(prompt_token_ids=tokens).SerializeToString()).value


def fill_archive(client, store, writer, rows):
    folder = Folder(store, POLICY)
    lock = ArchiveLock(client, store, POLICY)
    began_ms = now_ms() - rows * _ROW_MS - 86_400_000
    with lock.held():
        for start in range(0, rows, ROWS_PER_FILE):
            made = list(writer.rows(start, min(ROWS_PER_FILE, rows - start), began_ms))
            columns = {name: [row[name] for row, _ in made] for name in made[0][0]}
            columns["example"] = [encode(message) for _, message in made]
            empty = {own.name: pa.nulls(len(made), own.type) for own in SCHEMA if own.name not in columns}
            folder.write(lock, start, start + len(made), pa.table(columns | empty, SCHEMA))


def fill_log(client, writer, first, size):
    """A tenth of them have a reward."""
    for row, message in writer.rows(first, size, now_ms() - (first + size) * _ROW_MS):
        reward = Reward(
            inference_id=row["id"], received_us=1, slots=[Slot(name="reward", value=row["reward"])]
        )
        items = [message.record, reward] if row["sequence"] % 10 == 0 else [message.record]
        Log(client).append([(POLICY, item) for item in items])


def serve(model, url, kept, scratch, pipe):
    """The first start makes the store its own, and the second finds the archive there."""
    location = scratch / "store"
    Server(model, url, Store(str(location)), scratch / "spool.sqlite").close()
    (location / archive_folder(POLICY)).symlink_to(Path(kept, archive_folder(POLICY)).resolve())
    server = Server(model, url, Store(str(location)), scratch / "spool.sqlite")
    pipe.send(server.url)
    pipe.recv()
    server.close()


def ask(api, asked):
    """A whole page, however many requests that takes."""
    page = {"complete": False, "next_cursor": None}
    while not page["complete"]:
        params = asked | {"cursor": page["next_cursor"]}
        page = ok(api.http.get(f"/admin/policies/{POLICY}/inferences", params=params))
    return page


def cpu_of(process):
    return sum(process.cpu_times()[:2])


def wait_until_idle(process):
    """Returns when it last worked."""
    while True:
        worked_at = time.perf_counter()
        before = cpu_of(process)
        time.sleep(1)
        if cpu_of(process) == before:
            return worked_at


def time_queries(api, replica, worker, queries):
    """The slowest of three, and so also the first time that each is asked."""
    print("| query | seconds | CPU seconds, of the worker | of the replica |\n|---|---|---|---|")
    for name, asked in queries.items():
        before = [cpu_of(worker), cpu_of(replica)]
        times = []
        for _ in range(3):
            began = time.perf_counter()
            found = len(ask(api, asked)["inferences"])
            times.append(time.perf_counter() - began)
        apart = (cpu_of(worker) - before[0]) / 3
        own = (cpu_of(replica) - before[1]) / 3
        counted = "" if found == 20 else f" ({found} found)"
        print(f"| {name}{counted} | {max(times):.2f} | {apart:.2f} | {own:.2f} |", flush=True)


def peak_mb(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text("ascii"))[1]) / 1000


def temporary_mb(process):
    files = Path(f"/proc/{process.pid}/fd").iterdir()
    return sum(own.stat().st_size for own in files if "etilqs" in str(own.readlink())) / 1e6


def time_generation(api, queries, seconds):
    """The three conditions take turns, so that other work on the machine slows them alike."""
    pauses = {"no queries": None, "a query every 2 s": 2.0, "queries without a pause": 0.0}
    latencies = {name: [] for name in pauses}
    turns = cycle(queries.values())

    def explore(pause, stop):
        while pause is not None and not stop.is_set():
            ask(api, next(turns))
            stop.wait(pause)

    for name, pause in [*pauses.items()] * 3:
        stop = threading.Event()
        explorer = threading.Thread(target=explore, args=(pause, stop))
        explorer.start()
        deadline = time.perf_counter() + seconds / 3
        while (began := time.perf_counter()) < deadline:
            api.chat(max_tokens=16, logit_bias=ENDLESS, metadata={"capture": "false"})
            latencies[name].append(time.perf_counter() - began)
        stop.set()
        explorer.join()
    print("| generating 16 tokens, beside | answers a second | median ms | 95% ms |\n|---|---|---|---|")
    for name, own in latencies.items():
        middle, high = 1000 * np.percentile(own, [50, 95])
        print(f"| {name} | {len(own) / sum(own):.1f} | {middle:.0f} | {high:.0f} |")


def queries_of(words):
    worst = {"sort": "worst"}
    return {
        "the newest": {},
        "one task, worst first": {"task": "task-3"} | worst,
        "a user and a prompt's version, rated low": {
            "user": "user-77",
            "metadata": "prompt=v1",
            "max_reward": 0.9,
        },
        "what one version learned from": {"trained_into": 20},
        "a common word": {"q": words[200]},
        "an absent word": {"q": "zebra"},
        "an order number, in one row": {"q": RARE},
        "a rare word, worst first": {"q": words[-1].upper()} | worst,
        "a common word, worst first": {"q": words[200]} | worst,
        "two common words in a row, worst first": {"q": f"{words[20]} {words[30]}"} | worst,
        "a letter, best first": {"q": "e", "sort": "best"},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--logged", type=int, default=1000, help="inferences in Redis")
    parser.add_argument("--seconds", type=float, default=12, help="of generation, in each condition")
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(RedisServer(scratch / "redis")).url
        client = stack.enter_context(connect(url))
        writer = Writer()
        kept = Store(str(arguments.folder or scratch / "kept"))
        if not ArchiveReader(kept, POLICY).row_count():
            fill_archive(client, kept, writer, arguments.rows)
        rows = ArchiveReader(kept, POLICY).row_count()
        fill_log(client, writer, rows, arguments.logged)

        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        model = build_tiny_model(scratch / "model")
        child = context.Process(target=serve, args=(model, url, kept.name, scratch, theirs))
        child.start()
        theirs.close()
        stack.callback(child.kill)
        api = Api(pipe.recv())
        ready_at = time.perf_counter()
        size = kept.size_of_folder(archive_folder(POLICY)) / 1e6
        print(f"{rows:,} rows in {size:.0f} MB of files, and {arguments.logged:,} inferences in the log")

        replica = psutil.Process(child.pid)
        ask(api, {"task": "task-0"})  # which starts the worker, if the archive is too small to have done so
        (worker,) = (own for own in replica.children() if "liveloop_server.explore.worker" in own.cmdline())
        indexing = wait_until_idle(worker) - ready_at
        print(f"indexed {indexing:.0f} s after the start, in {cpu_of(worker):.1f} s of CPU\n")
        api.chat()
        before = peak_mb(replica)
        queries = queries_of(writer.words)
        time_queries(api, replica, worker, queries)
        print(f"\nthe replica's peak memory: {before:.0f} MB before, and {peak_mb(replica):.0f} MB after")
        print(f"the worker's: {peak_mb(worker):.0f} MB, and a file of {temporary_mb(worker):.0f} MB\n")
        if arguments.seconds:
            time_generation(api, queries, arguments.seconds)


if __name__ == "__main__":
    main()
