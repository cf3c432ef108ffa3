"""A trial of a user's module. A logged probability is true only if the trainer can compute it again."""

import copy

import torch

from liveloop_policies.control.own.actor import OwnActor
from liveloop_policies.control.own.outputs import BrokenContract
from liveloop_policies.control.parts import random_values
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.control.steps import Columns

_ROWS = 5
_ROUNDING = 1e-3  # of the largest output


def try_out(original: OwnActor, spaces: Spaces) -> None:
    """Raises BrokenContract, or whatever the module raises."""
    actor = copy.deepcopy(original)  # as for each version
    observation, pictures = random_values(spaces.observation, _ROWS)
    mask = torch.ones(_ROWS, sum(spaces.choices), dtype=torch.bool)
    columns = {"observation": observation, "pictures": pictures, "action_mask": mask}

    with torch.no_grad():
        first = _two_steps(actor, columns)
        again = _two_steps(actor, columns)
        alone = _two_steps(actor, {name: column[-1:] for name, column in columns.items()})
    if not first.isfinite().all():
        raise BrokenContract("gives numbers that are not finite, for arbitrary observations in its space")
    for name, tensor in original.module.state_dict().items():
        if not torch.equal(tensor, actor.module.state_dict()[name]):
            raise BrokenContract(f"changes its {name} as it runs: update statistics only if self.training")
    if not torch.equal(first, again):
        raise BrokenContract(
            "gives other outputs for the same inputs. It must draw no random numbers unless self.training, "
            "and keep its memory in `state`"
        )
    largest = first[first.abs() < 1e6].abs().max().item()
    if not torch.allclose(alone, first[-1:], _ROUNDING, _ROUNDING * max(largest, 0.01)):
        raise BrokenContract(
            "gives a step other outputs alone than in a batch, as batch norm does with no running statistics"
        )

    with torch.enable_grad():
        outputs = _two_steps(actor, columns)[:, : spaces.distribution_width]
        if not outputs.requires_grad:
            raise BrokenContract("gives outputs that have no gradient, so it cannot be trained")
        outputs.sum().backward()


def _two_steps(actor: OwnActor, columns: Columns) -> torch.Tensor:
    """The second one's distribution and state, side by side."""
    _, state = actor.step(columns, torch.zeros(len(columns["observation"]), actor.state_size))
    return torch.cat(actor.step(columns, state), 1)
