"""The episodes of a Minari dataset. Everything here raises ConfigError unless it is sound, and fits."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium.spaces import Space

from liveloop_core.errors import ConfigError
from liveloop_core.imports.demonstrations import MAX_BYTES
from liveloop_core.log.step_rows import Steps
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.demonstrations.records import MAX_MAGNITUDE, blank_rows
from liveloop_policies.control.flat import Flat, Leaf, category_hash
from liveloop_policies.control.spaces import Spaces

METADATA = "metadata.json"
HDF5_FILE = "main_data.hdf5"

_SPACES = ("observation_space", "action_space")
_JPEG_SIDE = 32  # Minari never encodes a smaller picture


def dataset_episodes(folder: Path, blueprint: Blueprint) -> Iterator[Steps]:
    """One at a time, since all of them may not fit in memory."""
    with _explained():
        storage = _open(folder)
        _require_spaces(storage.observation_space, storage.action_space, blueprint.spaces)
        for episode in storage.get_episodes(range(storage.total_episodes)):
            if len(episode["rewards"]):
                yield _rows_of(episode, blueprint)


def complete_copy(data: Path, spaces: Spaces) -> None:
    """Write what the metadata of our own copy lacks, as a data file that came alone lacks all of it.

    The spaces that it does not name are taken to be the policy's, and every array is still held to those.
    """
    with _explained():
        from minari.serialization import serialize_space

        path = data / METADATA
        metadata = json.loads(path.read_text("utf-8-sig")) if path.is_file() else {}
        if (data / HDF5_FILE).is_file():
            metadata = _hdf5_metadata(data / HDF5_FILE) | metadata
        for name, ours in zip(_SPACES, (spaces.observation, spaces.action), strict=True):
            if name not in metadata:
                try:
                    metadata[name] = serialize_space(ours.space)
                except NotImplementedError:
                    raise ConfigError(f"it does not name its {name}: give the dataset's folder") from None
        path.write_text(json.dumps(metadata))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except ImportError as error:
        raise ConfigError(f"a package is missing, so install liveloop[all]: {error}") from None
    except Exception as error:  # Minari checks a dataset with assertions, or not at all
        raise ConfigError(f"it is damaged: {error!r:.300}") from None


def _open(folder: Path) -> Any:
    import minari.dataset.minari_storage

    storages = minari.dataset.minari_storage.MinariStorage
    data = folder / "data" if (folder / "data").is_dir() else folder
    if not (data / METADATA).is_file():
        raise ConfigError("there is no such dataset: its folder must hold data/metadata.json")
    # Without them Minari would run the code that the dataset names as its environment.
    if not set(_SPACES) <= storages.read_raw_metadata(data).keys():
        raise ConfigError("its metadata.json must give observation_space and action_space")
    return storages.read(data)


def _hdf5_metadata(path: Path) -> dict[str, Any]:
    """What the file itself tells. Minari reads an episode whole, and would follow a link to any file."""
    import h5py

    sizes: dict[str, int] = {}
    has_raw_pictures = False

    def inspect(name: str, link: Any) -> None:
        nonlocal has_raw_pictures
        member = file[name] if isinstance(link, h5py.HardLink) else None
        is_array = isinstance(member, h5py.Dataset)
        if member is None or (is_array and (member.external or member.is_virtual)):
            raise ConfigError(f"{name:.100} is only a link: the data must be in the file itself")
        episode, _, rest = name.partition("/")
        sizes[episode] = sizes.get(episode, 0) + (member.nbytes if is_array else 0)
        if sizes[episode] > MAX_BYTES:
            raise ConfigError(f"{episode:.100} unpacks to more than {MAX_BYTES >> 30} GiB")
        if is_array and rest.startswith("observations"):
            has_raw_pictures |= (
                member.dtype == np.uint8 and member.ndim > 2 and min(member.shape[1:3]) >= _JPEG_SIDE
            )

    with h5py.File(path, "r") as file:
        links: list[tuple[str, Any]] = []
        file.visititems_links(lambda *found: links.append(found))
        for name, link in links:
            inspect(name, link)
        # Minari 0.4 kept its metadata here.
        named = {name: str(file.attrs[name]) for name in _SPACES if name in file.attrs}
    episodes = sum(name.startswith("episode_") for name in sizes)
    if not episodes:
        raise ConfigError("it has no episodes, which Minari names episode_0, episode_1 and so on")
    return named | {"data_format": "hdf5", "total_episodes": episodes, "jpeg_encoding": not has_raw_pictures}


def _require_spaces(observation: Space[Any], action: Space[Any], spaces: Spaces) -> None:
    pairs = ((observation, spaces.observation), (action, spaces.action))
    for name, (theirs, ours) in zip(_SPACES, pairs, strict=True):
        leaves = Flat(theirs, name, takes_pictures=ours.picture_bytes > 0).leaves
        if sorted(leaf.path for leaf in leaves) != sorted(leaf.path for leaf in ours.leaves):
            raise ConfigError(f"its {name} is {theirs!s:.200}, and the policy's is {ours.space!s:.200}")
        by_path = {leaf.path: leaf for leaf in leaves}
        for leaf in ours.leaves:
            if not _fits(by_path[leaf.path], leaf):
                place = ".".join((name, *leaf.path))
                part, own = (ours.part_of(space, leaf) for space in (theirs, ours.space))
                raise ConfigError(f"its {place} is {part!s:.200}, and the policy's is {own!s:.200}")
    # Actions that a wrapper has rescaled have the right shape, and the wrong meaning.
    for leaf in spaces.action.of_kind("numbers"):
        box = spaces.action.part_of(action, leaf)
        own = spaces.action.part_of(spaces.action.space, leaf)
        for bound, own_bound in ((box.low, own.low), (box.high, own.high)):
            if not (np.isclose(bound, own_bound) | np.isinf(bound) | np.isinf(own_bound)).all():
                raise ConfigError(f"its actions are in {box!s:.200}, and the policy's in {own!s:.200}")


def _fits(theirs: Leaf, ours: Leaf) -> bool:
    if theirs.shape != ours.shape:
        return False
    if ours.kind == "category":  # which takes strings and ids alike
        return theirs.kind != "picture"
    if ours.kind == "numbers":
        return theirs.kind in ("numbers", "picture")
    return (theirs.kind, theirs.sizes, theirs.starts) == (ours.kind, ours.sizes, ours.starts)


def _rows_of(episode: dict[str, Any], blueprint: Blueprint) -> Steps:
    spaces = blueprint.spaces
    name = f"episode {episode['id']}"
    count = len(episode["rewards"])
    if count * blueprint.row_type.itemsize > MAX_BYTES:
        raise ConfigError(f"{name} takes more than {MAX_BYTES >> 30} GiB")
    rows = blank_rows(blueprint, count)
    with np.errstate(over="ignore"):
        rows["reward"][1:] = np.reshape(episode["rewards"], count)
        _put(rows, "observation", episode["observations"], spaces.observation, f"observations of {name}")
        _put(rows[:-1], "action", episode["actions"], spaces.action, f"actions of {name}")
    rows["terminated"][-1] = np.ravel(episode["terminations"])[-1]
    rows["truncated"][-1] = not rows["terminated"][-1]
    for column in ("reward", "observation", "action"):
        is_wild = ~(np.abs(rows[column]) <= MAX_MAGNITUDE)
        for leaf in spaces.observation.leaves if column == "observation" else ():
            if leaf.is_optional:  # NaN is how an array says that a number is missing
                is_wild[:, leaf.columns] &= ~np.isnan(rows[column][:, leaf.columns])
        if is_wild.any():
            step = int(is_wild.nonzero()[0][0]) - (column == "reward")
            raise ConfigError(
                f"{name} holds a number that is not finite, or is beyond {MAX_MAGNITUDE:g}: "
                f"in the {column} of step {step}"
            )
    return rows


def _put(rows: Steps, column: str, values: Any, space: Flat, name: str) -> None:
    for leaf in space.leaves:
        part: npt.NDArray[Any] = np.asarray(space.part_of(values, leaf))
        if part.shape != (len(rows), *leaf.shape):
            raise ConfigError(f"the {name} are shaped {part.shape}, and not {(len(rows), *leaf.shape)}")
        part = part.reshape(len(rows), -1)
        if leaf.kind == "category":
            if part.dtype.kind not in "iuU":
                raise ConfigError(f"the {name} must hold strings or whole numbers for a category")
            part = np.array([[category_hash(value) for value in row] for row in part.tolist()])
        elif leaf.kind != "numbers":
            part = (
                part.astype(np.float64) - (leaf.starts or 0) if part.dtype != np.uint8 or leaf.sizes else part
            )
            if not ((part >= 0) & (part < np.array(leaf.sizes or 256)) & (part == part.round())).all():
                raise ConfigError(f"the {name} are outside their space")
        rows["pictures" if leaf.kind == "picture" else column][:, leaf.columns] = part
