"""Checking for the trackers' clients, without importing them."""

from collections.abc import Iterable
from importlib.util import find_spec

from liveloop_core.errors import ConfigError


def chosen_trackers(in_config: Iterable[str], in_flags: Iterable[str]) -> list[str]:
    """Raises ConfigError if one's client is missing. A tracker, its package and its extra share a name."""
    names = list(dict.fromkeys([*in_config, *in_flags]))
    for name in names:
        found = find_spec(name)
        if found is None or found.origin is None:  # a folder of runs is called `wandb` too
            raise ConfigError(f"reporting to {name} needs its client: install liveloop[{name}]")
    return names
