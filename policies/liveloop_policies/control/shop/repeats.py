"""Limiting one user's say on one item.

The limit on a user leaves them about 2% of all clicks. In a catalogue of 50 that is as many as an item gets
from everyone else, so a user who spent them all on one item would put it on top.
"""

import numpy as np
import numpy.typing as npt

from liveloop_policies.control.shop.delays import Floats
from liveloop_policies.training.buffer import NOBODY

Integers = npt.NDArray[np.int64]

_BURST = 1  # impressions
_TIMES_THE_MEAN = 2
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def limit_repeats(weights: Floats, users: Integers, items: npt.NDArray[np.float32]) -> Floats:
    """A user's impressions of an item weigh at most a burst, plus twice what is usual for the other users.

    `items` has a row for each impression, which is equal for the same item. What is usual is the mean for
    that item, or for any item if that is more, so that a few users with items of their own lose nothing.
    """
    is_named = users != NOBODY
    if not is_named.any():
        return weights
    # Each impression that names nobody is another person's.
    people = np.unique(np.where(is_named, users, -1 - np.arange(len(users))), return_inverse=True)[1]
    if people.max() < 2:  # there is no crowd to protect
        return weights
    kinds = np.unique(_digests(items), return_inverse=True)[1]
    count = kinds.max() + 1
    pairs, places = np.unique(people * count + kinds, return_inverse=True)
    person = pairs // count
    item = pairs % count
    held = np.bincount(places, weights)

    of_item = (np.bincount(item, held)[item] - held) / np.maximum(1, np.bincount(item)[item] - 1)
    of_any = (held.sum() - np.bincount(person, held)[person]) / (len(pairs) - np.bincount(person)[person])
    allowed = _BURST + _TIMES_THE_MEAN * np.maximum(of_item, of_any)
    limited: Floats = weights * (allowed / np.maximum(allowed, held))[places]
    return limited


def _digests(items: npt.NDArray[np.float32]) -> npt.NDArray[np.uint64]:
    """Sorting whole rows would take far longer."""
    digests = np.zeros(len(items), np.uint64)
    for column in np.ascontiguousarray(items.T).view(np.uint32):
        digests = (digests ^ column) * _MIXER
        digests ^= digests >> np.uint64(32)
    return digests
