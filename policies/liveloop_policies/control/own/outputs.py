"""From what a user's module returns to flat logits, means and log deviations."""

from typing import Any, NamedTuple

import torch
from gymnasium.spaces import MultiBinary

from liveloop_policies.control.flat import Flat, Leaf

# A module may rule a choice out with -inf, whose entropy would be NaN. A mask must still outweigh it.
_LEAST_LOGIT = -1e9


class BrokenContract(ValueError):
    """The message continues a sentence about the module."""


class Outputs(NamedTuple):
    """Each has a tensor shaped (batch, width) for each part of the action that is of its kind."""

    logits: list[torch.Tensor]
    means: list[torch.Tensor]
    log_spreads: list[torch.Tensor]


def read_outputs(returned: Any, action: Flat, batch: int) -> Outputs:
    outputs = Outputs([], [], [])
    for leaf in action.leaves:
        name = ".".join(("the action", *leaf.path))
        try:
            part = action.part_of(returned, leaf)
        except (LookupError, TypeError):
            raise BrokenContract(
                f"returns nothing for {name}: nest its outputs as the action space is"
            ) from None
        if leaf.kind == "numbers":
            mean, log_spread = _gaussian(part, leaf, batch, name)
            outputs.means.append(mean)
            outputs.log_spreads.append(log_spread)
        elif isinstance(action.part_of(action.space, leaf), MultiBinary):
            ones = require_rows(part, batch, leaf.shape, f"a logit for each bit of {name}")
            outputs.logits.append(torch.stack([torch.zeros_like(ones), ones], -1).flatten(1))
        else:
            outputs.logits.append(require_rows(part, batch, (sum(leaf.sizes),), f"the logits of {name}"))
    return outputs._replace(logits=[logits.clamp(min=_LEAST_LOGIT) for logits in outputs.logits])


def require_rows(value: Any, batch: int, shape: tuple[int, ...], name: str) -> torch.Tensor:
    """As float32, shaped (batch, width). It may come so, or in its own shape."""
    width = torch.Size(shape).numel()
    is_floats = isinstance(value, torch.Tensor) and value.is_floating_point()
    if not is_floats or tuple(value.shape) not in ((batch, *shape), (batch, width)):
        raise BrokenContract(f"must return {name} as floats shaped {(batch, *shape)}, not {described(value)}")
    rows: torch.Tensor = value.float().reshape(batch, width)
    return rows


def require_pair(value: Any, name: str) -> tuple[Any, Any]:
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise BrokenContract(f"must return the pair {name}, not {described(value)}")
    return value[0], value[1]


def described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor shaped {tuple(value.shape)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, tuple | list) else "")


def _gaussian(part: Any, leaf: Leaf, batch: int, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    mean, log_spread = require_pair(part, f"(mean, log_std) for {name}")
    flat_mean = require_rows(mean, batch, leaf.shape, f"the mean of {name}")
    try:
        log_spread = log_spread.expand_as(mean)
    except (AttributeError, RuntimeError):
        raise BrokenContract(
            f"must return a log_std for {name} that broadcasts to its mean, not {described(log_spread)}"
        ) from None
    return flat_mean, require_rows(log_spread, batch, leaf.shape, f"the log_std of {name}")
