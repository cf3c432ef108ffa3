"""What one conversation takes in Redis and in the archive, by its length.

    python -m benchmarks.conversations [--turns 50 500] [--chats plain tools] [--whole]

A real server renders, links and logs each request under Qwen3's template. Its tiny model's answers are
scripted, and all texts are random letters, which compress badly. Every turn is archived, 32 to a write:
alone, and then with 100 other rows after each. `--whole` turns the sharing off, for comparison.
"""

import argparse
import json
import random
import string
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

from liveloop_core.archive.archive import Archive
from liveloop_core.archive.examples import Example
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.config import ArchiveConfig
from liveloop_core.log.chains import Split
from liveloop_core.redis.connection import connect
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import ARCHIVING
from liveloop_core.versions.store import Store
from liveloop_policies.contents import Contents
from tests.api.helpers import TOOLS, logged_records, script
from tests.api.models import build_chat_model
from tests.archive.helpers import example, take_lease
from tests.redis_server import RedisServer
from tests.serving import POLICY, Server

CONTEXT = 1 << 17
BATCH = 32
OTHERS = 100


def converse(server, turns, has_tools):
    chance = random.Random(0)

    def words(count):
        return " ".join("".join(chance.choices(string.ascii_lowercase, k=5)) for _ in range(count))

    messages = [{"role": "user", "content": words(5)}]
    for turn in range(turns):
        call = json.dumps({"name": "time", "arguments": {"zone": words(2)}})
        script(server, f"<tool_call>\n{call}\n</tool_call>" if has_tools and turn % 2 == 0 else words(8))
        reply = server.chat(messages=messages, user="ada", max_tokens=100, tools=TOOLS if has_tools else [])
        answer = reply["choices"][0]["message"]
        calls = answer.get("tool_calls")
        sender = {"role": "tool", "tool_call_id": calls[0]["id"]} if calls else {"role": "user"}
        messages += [answer, sender | {"content": words(5)}]


def redis_bytes(client):
    kinds = ("records", "inference:*", "conversation:*")
    keys = (key for kind in kinds for key in client.keys(Keys(POLICY).prefix + kind))
    return sum(client.memory_usage(key, samples=0) for key in keys)


def archive_bytes(client, folder, tokenizer, records, others):
    store = Store(str(folder))
    archive = Archive(take_lease(client, POLICY), store, ArchiveConfig(), Contents(tokenizer))
    for start in range(0, max(len(records), 1), BATCH):
        rows = []
        for record in records[start : start + BATCH]:
            rows += [Example(record=record, reward=1.0)] if record else []
            rows += [example() for _ in range(others)]
        archive.add(rows)
    kept = [row.record for row in ArchiveReader(store, POLICY).scan() if row.record.HasField("language")]
    assert kept == [record for record in records if record]
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@cache
def others_bytes(redis_url, turns):
    with tempfile.TemporaryDirectory() as name, connect(redis_url) as client:
        return archive_bytes(client, Path(name), None, [None] * turns, OTHERS)


def measure(redis_url, model, turns, has_tools):
    with tempfile.TemporaryDirectory() as name, connect(redis_url) as client:
        root = Path(name)
        client.flushall()
        places = (Store(str(root / "store")), root / "spool.sqlite")
        with closing(Server(model, redis_url, *places, cache_tokens=CONTEXT, max_context=CONTEXT)) as server:
            converse(server, turns, has_tools)
            tokenizer = server.policy.sampler.tokenizer
        records = logged_records(client)
        in_redis = redis_bytes(client)
        alone = archive_bytes(client, root / "alone", tokenizer, records, 0)
        among = archive_bytes(client, root / "among", tokenizer, records, OTHERS)
        among -= others_bytes(redis_url, turns)
    sizes = " | ".join(f"{size / 1000:,.0f} KB" for size in (in_redis, alone, among))
    tokens = len(records[-1].language.prompt_token_ids)
    print(f"| {'tools' if has_tools else 'plain'} | {turns} | {tokens:,} | {sizes} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--chats", nargs="+", choices=["plain", "tools"], default=["plain", "tools"])
    parser.add_argument("--whole", action="store_true")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        patient = replace(ARCHIVING, lapse_ms=3_600_000)  # only bytes count here, however busy the machine
        stack.enter_context(patch("liveloop_core.archive.lock.ARCHIVING", patient))
        for module in ("log.appending", "archive.sharing") if arguments.whole else ():
            stack.enter_context(patch(f"liveloop_core.{module}.split", lambda record: Split(record, {})))
        model = build_chat_model(root / "model", "thinking", special=True, context=CONTEXT)
        (root / "redis").mkdir()
        redis = stack.enter_context(RedisServer(root / "redis"))
        print("| chat | turns | tokens | Redis | archive | among others |")
        for has_tools in (chat == "tools" for chat in arguments.chats):
            for turns in arguments.turns:
                measure(redis.url, model, turns, has_tools)


if __name__ == "__main__":
    main()
