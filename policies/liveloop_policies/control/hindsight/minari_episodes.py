"""The episodes of a Minari dataset in a local folder."""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from liveloop_core.errors import ConfigError
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.hindsight.replay import MAX_MAGNITUDE, RelabelledEpisode, relabel
from liveloop_policies.control.spaces import Flat


def minari_episodes(folder: Path, blueprint: Blueprint) -> Iterator[RelabelledEpisode]:
    """Raises ConfigError unless all of it is sound, and of the policy's spaces."""
    try:
        dataset = _open(folder)
        spaces = blueprint.spaces
        for name, ours in (("observation_space", spaces.observation), ("action_space", spaces.action)):
            theirs = getattr(dataset, name)
            if Flat(theirs, name).describe() != ours.describe():
                raise ConfigError(f"its {name} is {theirs!s:.200}, and the policy's is {ours.space!s:.200}")
        for episode in dataset.iterate_episodes():
            if len(episode.rewards):
                yield _episode(episode, blueprint)
    except ConfigError:
        raise
    except ImportError as error:
        raise ConfigError(f"reading it needs `pip install 'minari[hdf5]' pillow`: {error}") from None
    except Exception as error:  # Minari checks a dataset with assertions, or not at all
        raise ConfigError(f"it is damaged: {error!r:.300}") from None


def _open(folder: Path) -> Any:
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage

    data = folder / "data" if (folder / "data").is_dir() else folder
    if not (data / "metadata.json").is_file():
        raise ConfigError("there is no such dataset: its folder must hold data/metadata.json")
    # Without them Minari would run the code that the dataset names as its environment.
    if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(data).keys():
        raise ConfigError("its metadata.json must give observation_space and action_space")
    return MinariDataset(data)


def _episode(episode: Any, blueprint: Blueprint) -> RelabelledEpisode:
    count = len(episode.rewards)
    spaces = blueprint.spaces
    name = f"episode {episode.id}"
    rows = np.zeros(count + 1, blueprint.row_type)
    rows["step"] = np.arange(count + 1)
    rows["action_mask"] = True
    rows["reward"][1:] = episode.rewards
    rows["observation"] = _flat(
        episode.observations, spaces.observation, count + 1, f"observations of {name}"
    )
    rows["action"][:-1] = _flat(episode.actions, spaces.action, count, f"actions of {name}")
    relabelled = relabel(rows, "default")
    if not relabelled:
        raise ConfigError(f"{name} holds a number that is not finite, or is beyond {MAX_MAGNITUDE:g}")
    return relabelled


def _flat(values: Any, space: Flat, count: int, name: str) -> npt.NDArray[np.float64]:
    parts = []
    for leaf in space.leaves:
        part = np.asarray(reduce(getitem, leaf.path, values), np.float64)
        if part.shape != (count, *leaf.shape):
            raise ConfigError(f"the {name} are shaped {part.shape}, and not {(count, *leaf.shape)}")
        part = part.reshape(count, -1) - (leaf.starts or 0)
        if leaf.sizes and not ((part >= 0) & (part < leaf.sizes) & (part == part.round())).all():
            raise ConfigError(f"the {name} are outside their space")
        parts.append(part)
    return np.concatenate(parts, 1)
