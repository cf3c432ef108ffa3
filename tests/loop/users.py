"""Simulated users who like answers that begin with a token from the upper half of the vocabulary."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.serving import ok
from tests.waiting import wait_for


def liking(up, answer_id):
    return float(up.inference(answer_id)["choices"][0]["token_ids"][0] >= 150)


def visit(up, count, seed, reward=liking, shuffle=False, **fields):
    """Each asks something new, once. Returns the answers' ids and what they earned."""
    chance = random.Random(seed)
    asked = [
        {"messages": [{"role": "user", "content": f"{chance.random():.4f}"}], "seed": chance.getrandbits(32)}
        for _ in range(count)
    ]
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(lambda request: up.chat(**{"max_tokens": 2} | request | fields)["id"], asked))
    earned = [reward(up, answer_id) for answer_id in ids]
    sent = chance.sample(earned, count) if shuffle else earned
    items = [{"id": answer_id, "value": value} for answer_id, value in zip(ids, sent, strict=True)]
    assert {receipt["status"] for receipt in ok(up.http.post("/v1/rewards", json=items))} == {"accepted"}
    return ids, earned


def wait_until_settled(up):
    def settled():
        if up.books()["waiting"]:
            return None
        status = up.status()  # read again: one status is no snapshot, and its release may predate its books
        return status["version"] == status["released_version"] and status

    return wait_for(settled, "the trainer", 120)
