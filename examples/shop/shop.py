"""A shop's shelf: a ranked list for each visitor, clicks that come late, and a business rule.

    liveloop up examples/shop/liveloop.toml
    python examples/shop/shop.py

The visitors are simulated. They like what is of their own interest, and look most at the top of the shelf.
"""

import argparse
import random
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from liveloop import Client, RewardItem, Step

KINDS = ["books", "games", "garden", "kitchen"]
CATALOGUE: list[dict[str, Any]] = [
    # A new item has no rating yet.
    {
        "item": f"sku-{n}",
        "kind": KINDS[n % 4],
        "price": 5 + n % 7 * 10,
        "rating": 3 + n % 3 if n < 30 else None,
    }
    for n in range(40)
]
SPONSORED = {"item": "sku-ad", "kind": "kitchen"}
VISITORS = 50  # at a time
DELAY = 3  # a click is reported so many rounds after its page


def run(client: Client, rounds: int, pause: float) -> Iterator[float]:
    """Yields each round's clicks a page."""
    chance = random.Random(0)
    late: deque[list[RewardItem]] = deque()
    for _ in range(rounds):
        visits: list[Step] = [
            {
                "user": f"visitor-{chance.randrange(100_000)}",
                "observation": {"interest": chance.choice(KINDS), "basket": chance.choice([None, 20, 80])},
                "candidates": chance.sample(CATALOGUE, 12),  # what is in stock nearby
                "metadata": {"page": "home"},
            }
            for _ in range(VISITORS)
        ]
        replaced: list[RewardItem] = []
        clicks: list[RewardItem] = []
        for visit, answer in zip(visits, client.act("shelf", visits).steps, strict=True):
            if answer.id is None:
                raise RuntimeError(f"the step was refused: {answer.error}")
            shelf = [visit["candidates"][at] for at in answer.action]
            if chance.random() < 0.2:  # the rule: a sponsor has bought the second place on some pages
                shelf[1] = SPONSORED
                replaced.append({"id": answer.id, "index": 1, "replaced": True})
            for position, item in enumerate(shelf):
                appeal = 0.3 if item["kind"] == visit["observation"]["interest"] else 0.02
                if chance.random() < appeal / (1 + position):
                    clicks.append({"id": answer.id, "index": position, "value": 1})
        late.append(clicks)
        # Only clicks are sent: the items that were passed over are the other side.
        client.rewards(replaced + (late.popleft() if len(late) > DELAY else []))
        yield len(clicks) / VISITORS
        time.sleep(pause)
    client.rewards([click for clicks in late for click in clicks])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A shop's shelf.")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--pause", type=float, default=0.3, help="seconds between rounds")
    options = parser.parse_args()
    with Client() as client:  # LIVELOOP_URL, or this machine
        rates = []
        for rate in run(client, options.rounds, options.pause):
            rates.append(rate)
            if len(rates) % 20 == 0:
                print(
                    f"{len(rates) * VISITORS:6} pages  {sum(rates[-20:]) / 20:.2f} clicks a page", flush=True
                )
