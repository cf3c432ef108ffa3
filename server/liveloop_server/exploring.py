"""Which greedy requests are sampled instead."""

import hashlib
import random


def draw(policy: str, episode_id: str | None) -> float:
    """From 0 up to 1. Every turn of an episode draws the same, on any replica."""
    if episode_id is None:
        return random.random()
    digest = hashlib.blake2b(f"{policy}:{episode_id}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48
