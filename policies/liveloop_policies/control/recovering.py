"""The spaces of a version 0 that holds only their hash: today's, less what may have been added since."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice, product
from typing import Any

from gymnasium.spaces import Discrete

from liveloop_core.config import CandidatesConfig, ControlConfig, SpaceConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.control.flat import UNNAMED, Flat, Path
from liveloop_policies.control.lineage import StoredSpaces, digest_of
from liveloop_policies.control.spaces import Spaces
from liveloop_proto.v1.record_pb2 import Record

MAX_GUESSES = 200_000  # about two seconds

_MOST_CANDIDATES = 1024
_Shapes = dict[Path, tuple[int, ...]]  # of the features that are kept


def recover_spaces(config: ControlConfig, digest: str, probes: Sequence[Record]) -> StoredSpaces | None:
    """`probes` are those of any version of that time. Their columns leave little to guess."""
    for takes_pictures in (True, False):
        with suppress(ConfigError):  # as numbers, a picture may be too large
            spaces = Spaces(config, takes_pictures)
            if digest_of(spaces.describe()) == digest:
                return StoredSpaces.of(config, spaces, takes_pictures)
    if not config.observation_space and not config.candidates:
        return None
    spaces = Spaces(config)
    sizes = {column.name: tuple(column.shape) for probe in probes for column in probe.control.columns}
    for earlier in _matches(config, spaces, digest, sizes):
        return StoredSpaces.of(earlier, Spaces(earlier), takes_pictures=True)
    return None


def _matches(
    config: ControlConfig, spaces: Spaces, digest: str, sizes: dict[str, tuple[int, ...]]
) -> Iterator[ControlConfig]:
    """The guesses are made on the description, which is far quicker to change than the spaces are."""
    _, _, action, _, low, high = spaces.describe()[:6]
    offers = _offers(spaces, sizes.get("candidates"))
    actions = {most: Flat(Discrete(most), "").describe() if most else action for most, _ in offers}
    observed: list[tuple[_Shapes, list[Any]]] = [({}, spaces.observation.describe())]  # an environment's
    if config.observation_space:
        observed = _lesser(spaces.observation, sizes.get("observation"), MAX_GUESSES // len(offers) + 1)
    criticised = _lesser(spaces.critic_observation, sizes.get("critic_observation"), 64)
    guesses = product(observed, criticised, offers)
    for (kept, described), (critics, for_critic), offer in islice(guesses, MAX_GUESSES):
        if digest_of([described, for_critic, actions[offer[0]], offer, low, high]) == digest:
            earlier = {
                "observation_space": _pruned(config.observation_space, kept),
                "critic_observation_space": _pruned(config.critic_observation_space, critics),
                "candidates": CandidatesConfig(max=offer[0], features=offer[1]) if offer[0] else None,
            }
            yield config.model_copy(update=earlier)


def _offers(spaces: Spaces, logged: tuple[int, ...] | None) -> list[tuple[int, int]]:
    """Each `max` and count of features."""
    if not spaces.candidates[0]:
        return [(0, 0)]
    if logged and logged[0] > 1:
        return [(logged[0], logged[1])]
    most = sum(leaf.width for leaf in spaces.candidate.leaves if leaf.name == UNNAMED)
    counts = range(most, max(0, most - 16), -1) or [1]
    return [(limit, count) for count in counts for limit in range(2, _MOST_CANDIDATES + 1)]


def _lesser(flat: Flat, size: tuple[int, ...] | None, limit: int) -> list[tuple[_Shapes, list[Any]]]:
    """What a space may have been, with the description of each. The fewest changes come first."""
    leaves = {leaf.path: leaf for leaf in flat.leaves if not leaf.is_optional and leaf.kind != "picture"}
    found = []
    for kept in islice(_reductions(flat, {path: leaf.shape for path, leaf in leaves.items()}), MAX_GUESSES):
        if size and sum(map(math.prod, kept.values())) != size[0]:
            continue
        described = [[path, shape, leaves[path].sizes, leaves[path].starts] for path, shape in kept.items()]
        found.append((kept, described))
        if list(kept) == [UNNAMED]:
            found.append(({(): kept[UNNAMED]}, [[(), *described[0][1:]]]))
        if len(found) >= limit:
            break
    return found


def _reductions(flat: Flat, shapes: _Shapes) -> Iterator[_Shapes]:
    boxes = {leaf.path for leaf in flat.of_kind("numbers") if leaf.shape}
    for count in range(len(shapes) + 1):
        for changed in combinations(shapes, count):
            # A length of 0 stands for a feature that was not there.
            lengths = [range(shapes[path][0] if path in boxes else 1) for path in changed]
            for own in product(*lengths):
                cut = dict(zip(changed, own, strict=True))
                yield {
                    path: (cut[path], *shape[1:]) if path in cut else shape
                    for path, shape in shapes.items()
                    if cut.get(path) != 0
                }


def _pruned(config: SpaceConfig | None, kept: _Shapes, path: Path = ()) -> SpaceConfig | None:
    if config is None:
        return None
    if config.type == "dict" and path in kept:  # it has been given company since
        return _pruned(config.spaces[UNNAMED[0]], kept, path)
    if config.type == "dict":
        parts = {key: _pruned(part, kept, (*path, key)) for key, part in config.spaces.items()}
        spaces = {key: part for key, part in parts.items() if part}
        return SpaceConfig(type="dict", spaces=spaces) if spaces else None
    if path not in kept:
        return None
    return SpaceConfig(type="box", shape=list(kept[path])) if config.type == "box" else config
