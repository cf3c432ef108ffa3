"""Whether a server's memory levels off under prompts that never repeat.

    python -m benchmarks.server_memory [--prompts 24000] [--model ID]

The model is a tiny one by default, whose cache holds the most tokens. Each prompt has a user of its own and
20 to 200 words that were never seen before. The run fails if its second half adds more than 2%.
"""

import argparse
import random
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.peers.servers import POLICY, liveloop_serve, temporary_folder
from liveloop import Client
from tests.tiny_models import build_tiny_model

ALLOWED_GROWTH = 0.02
_READINGS, _CLIENTS = 12, 8


def ask(client, number):
    chance = random.Random(number)
    words = ["".join(chance.choices(string.ascii_lowercase, k=3)) for _ in range(chance.randint(20, 200))]
    client.chat(POLICY, [{"role": "user", "content": " ".join(words)}], max_tokens=4, user=f"user-{number}")


def measure(model, prompts):
    """Megabytes at the start, and after each twelfth of the prompts."""
    table = {"kind": "language", "model": model}
    with (
        liveloop_serve(table, 1) as server,
        Client(server.url) as client,
        ThreadPoolExecutor(_CLIENTS) as pool,
    ):
        sent = 0
        for reading in range(_READINGS + 1):
            numbers = range(sent, prompts * reading // _READINGS)
            list(pool.map(partial(ask, client), numbers))
            sent += len(numbers)
            megabytes = server.processes[0].memory_info().rss / 1e6
            print(f"{sent:7,} prompts {megabytes:7,.0f} MB", flush=True)
            yield megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompts", type=int, default=24_000)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    with temporary_folder() as folder:
        model = arguments.model or str(build_tiny_model(folder, max_position_embeddings=4096))
        readings = list(measure(model, arguments.prompts))
    growth = readings[-1] / readings[_READINGS // 2] - 1
    print(f"the second half added {growth:.1%}")
    sys.exit(growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
