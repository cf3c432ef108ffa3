"""A seeded draw from an archive, which favours the recent."""

import random

_RECENT = 128  # examples: the chance of one falls as 1 / (its age in examples + this)
_NEAR = 4096  # examples, which lie in a few files


def draw_sequences(sequences: range, count: int, seed: str) -> list[int]:
    """So many different ones, or all. Each doubling of age gets as many, so new feedback outweighs old."""
    chance = random.Random(seed)
    size = len(sequences)
    if size <= 2 * count:
        ages = sorted(range(size), key=lambda age: chance.expovariate(1 / (age + _RECENT)))[:count]
        return [sequences[-1 - age] for age in ages]
    drawn: dict[int, None] = {}
    while len(drawn) < count:
        age = int(_RECENT * ((1 + size / _RECENT) ** chance.random() - 1))
        drawn[sequences[-1 - min(age, size - 1)]] = None
    return list(drawn)


def nearest_first(drawn: list[int], sequences: range, spared: int) -> list[int]:
    """Past the first few, old ones go last, so that the files to be read do not grow with the archive."""
    return drawn[:spared] + sorted(drawn[spared:], key=lambda sequence: sequence < sequences.stop - _NEAR)
