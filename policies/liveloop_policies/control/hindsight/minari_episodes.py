"""The episodes of a Minari dataset in a local folder, as the replay buffer holds them."""

from collections.abc import Iterator
from pathlib import Path

from liveloop_core.errors import ConfigError
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.demonstrations.datasets import dataset_episodes
from liveloop_policies.control.demonstrations.records import MAX_MAGNITUDE
from liveloop_policies.control.hindsight.replay import RelabelledEpisode, relabel


def minari_episodes(folder: Path, blueprint: Blueprint) -> Iterator[RelabelledEpisode]:
    """Raises ConfigError unless all of it is sound, and of the policy's spaces."""
    for rows in dataset_episodes(folder, blueprint):
        episode = relabel(rows, "default")
        if not episode:
            raise ConfigError(f"the return of an episode is beyond {MAX_MAGNITUDE:g}")
        yield episode
