"""How fast the list of inferences answers over a large archive, and what that costs generation.

    python -m benchmarks.explore [--rows 1000000] [--logged 1000] [--folder FOLDER]

A real server, in a process of its own, is asked over REST. A row has about 400 characters: words drawn by
Zipf's law from 50,000 made-up ones, and an order number. `--folder` keeps the archive for the next run.
"""

import argparse
import multiprocessing
import resource
import tempfile
import threading
import time
from contextlib import ExitStack
from itertools import count, cycle
from pathlib import Path
from statistics import median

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


def serve(model, url, location, folder, pipe):
    server = Server(model, url, Store(location), folder / "spool.sqlite")
    pipe.send(server.url)
    while pipe.recv():
        pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
    server.close()


def ask(api, asked):
    """A whole page, and the time of each request that it took."""
    times = []
    page = {"complete": False, "next_cursor": asked.get("cursor")}
    while not page["complete"]:
        began = time.perf_counter()
        params = asked | {"cursor": page["next_cursor"]}
        page = ok(api.http.get(f"/admin/policies/{POLICY}/inferences", params=params))
        times.append(time.perf_counter() - began)
    return page, times


def time_queries(api, process, queries):
    print(f"{'':44} found   first: s  requests  longest s   then: s  CPU s")
    for name, asked in queries.items():
        page, first = ask(api, asked)
        began_cpu = sum(process.cpu_times()[:2])
        later = median(sum(ask(api, asked)[1]) for _ in range(3))
        cpu = (sum(process.cpu_times()[:2]) - began_cpu) / 3
        cold = f"{sum(first):10.2f} {len(first):9} {max(first):10.2f}"
        print(f"{name:44} {len(page['inferences']):5} {cold} {later:9.2f} {cpu:6.2f}", flush=True)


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
    print(f"{'generation of 16 tokens, beside':32} answers/s  median ms  95% ms")
    for name, own in latencies.items():
        middle, high = 1000 * np.percentile(own, [50, 95])
        print(f"{name:32} {len(own) / sum(own):9.1f} {middle:10.1f} {high:7.1f}")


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
        "a rare word": {"q": words[-1].upper()},
        "a rare word, worst first": {"q": words[-1]} | worst,
        "a word of 1 row in 1,000, worst first": {"q": words[6000]} | worst,
        "a common word, worst first": {"q": words[200]} | worst,
        "two common words in a row, worst first": {"q": f"{words[20]} {words[30]}"} | worst,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--logged", type=int, default=1000, help="inferences in Redis")
    parser.add_argument("--seconds", type=float, default=18, help="of generation, in each condition")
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
        location = scratch / "store"
        child = context.Process(
            target=serve, args=(build_tiny_model(scratch / "model"), url, str(location), scratch, theirs)
        )
        child.start()
        theirs.close()
        stack.callback(child.kill)
        api = Api(pipe.recv())
        (location / archive_folder(POLICY)).symlink_to(Path(kept.name, archive_folder(POLICY)).resolve())

        def peak_mb():
            pipe.send(True)
            return pipe.recv()

        api.chat()
        before = peak_mb()
        size = kept.size_of_folder(archive_folder(POLICY)) / 1e6
        print(f"{rows:,} rows in {size:.0f} MB of files, and {arguments.logged:,} inferences in the log")
        queries = queries_of(writer.words)
        time_queries(api, psutil.Process(child.pid), queries)
        print(f"the server's peak memory: {before:.0f} MB before, {peak_mb():.0f} MB after")
        if arguments.seconds:
            time_generation(api, queries, arguments.seconds)


if __name__ == "__main__":
    main()
