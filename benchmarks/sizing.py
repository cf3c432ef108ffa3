"""What one request of each kind takes in Redis, while it waits and once it is trained on.

    python -m benchmarks.sizing

The models are tiny, which a record in Redis does not depend on, except that a token's id takes 2 bytes here
and 3 in a large vocabulary.
"""

import random
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.fleet import CONTROL, Fleet, clean_up_on_sigterm, key_sizes, tiny_language
from liveloop_core.redis.connection import connect
from liveloop_core.redis.keys import Keys
from tests.diffusion.pipelines import PROMPT, build
from tests.redis_server import RedisServer

_COUNT = 32
_TRAIN = f'train.batch_size = {_COUNT}\ntrain.max_wait = "1d"\ntrain.passes = 1\ntrain.minibatches = 1\n'
_OF_RECORDS = ("records", "rewards", "ready", "inference", "unit", "due", "holds")


def text(prompt, answer, **sampling):
    def request(noise):
        tokens = [noise.randrange(128, 256) for _ in range(prompt)]
        return "/v1/completions", {"prompt": tokens, "max_tokens": answer, "ignore_eos": True} | sampling

    return request


def picture(_):
    return "/v1/images/generations", {"prompt": PROMPT, "steps": 4}


def lone_step(noise):
    return "/v1/policies/step/act", {"steps": [{"observation": [noise.gauss() for _ in range(4)]}]}


def measure(fleet, client, policy, request):
    noise, http, ids = random.Random(0), fleet.replicas[0].http, []

    def size():
        sizes = key_sizes(client, f"*{{{policy}}}*")
        return sum(sizes[kind] for kind in _OF_RECORDS)

    empty = size()
    for _ in range(_COUNT):
        path, body = request(noise)
        body |= {} if request is lone_step else {"model": policy}
        reply = http.post(path, json=body).raise_for_status().json()
        ids.append((reply["steps"][0] if request is lone_step else reply)["id"])
    fleet.trainer.wait_for(lambda: client.zcard(Keys(policy).due) == _COUNT, "the filing")
    waiting = size()
    http.post("/v1/rewards", json=[{"id": each, "value": noise.random()} for each in ids]).raise_for_status()
    fleet.wait_for_status(policy, lambda status: status["version"], "a version")
    return (waiting - empty) / _COUNT, (size() - empty) / _COUNT


def main():
    clean_up_on_sigterm()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        language = tiny_language(folder / "model")
        diffusion = f'kind = "diffusion"\nmodel = "{build("flux", folder / "flux")}"\nsize = "16x16"\n'
        diffusion += "arguments.max_sequence_length = 8\n"
        cases = {
            "text-20-4": (language, text(20, 4)),
            "text-200-4": (language, text(200, 4)),
            "text-200-50": (language, text(200, 50)),
            "text-200-50-top40": (language, text(200, 50, top_k=40)),
            "step": (CONTROL, lone_step),
            "picture": (diffusion + 'train.algorithm = "nft"\n', picture),
            "picture-flow_grpo": (diffusion + 'train.algorithm = "flow_grpo"\n', picture),
        }
        redis = stack.enter_context(RedisServer(folder / "redis"))
        client = stack.enter_context(connect(redis.url))
        tables = {name: table + _TRAIN for name, (table, _) in cases.items()}
        fleet = stack.enter_context(Fleet(folder, redis.url, tables, replicas=1))
        print("bytes in Redis        waiting  trained  a version's manifest")
        for name, (_, request) in cases.items():
            waiting, trained = measure(fleet, client, name, request)
            print(f"{name:20} {waiting:8,.0f} {trained:8,.0f} {client.hstrlen(Keys(name).versions, 1):21,}")


if __name__ == "__main__":
    main()
