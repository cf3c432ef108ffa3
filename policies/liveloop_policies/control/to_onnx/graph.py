"""What an exported model computes: from a step as its caller has it, to the action that the server gives."""

import torch
from torch import nn

from liveloop_policies.control.actor import Actor
from liveloop_policies.control.flat import Flat
from liveloop_policies.control.parts import flat_of, parts_of, random_values
from liveloop_policies.control.spaces import Spaces

MASK = "action_mask"
STATE = "state"


class Standalone(nn.Module):
    """One deterministic step of a batch of episodes. Tensors go in and out in the order of their names."""

    def __init__(self, actor: Actor, spaces: Spaces) -> None:
        super().__init__()
        self.actor = actor
        self._spaces = spaces
        self.input_names = list(self.example(1))
        self.output_names = [*_names("action", spaces.action), "distribution"]
        if actor.state_size:
            self.output_names.append("next_state")

    def example(self, batch: int) -> dict[str, torch.Tensor]:
        """Arbitrary inputs, by name."""
        spaces = self._spaces
        noise = torch.Generator().manual_seed(0)
        parts = parts_of(spaces.observation, *random_values(spaces.observation, batch))
        inputs = dict(zip(_names("observation", spaces.observation), parts, strict=True))
        if spaces.candidate.leaves:
            parts = parts_of(spaces.candidate, *random_values(spaces.candidate, batch, spaces.candidates[0]))
            inputs |= zip(_names("candidates", spaces.candidate), parts, strict=True)
        if spaces.choices:
            inputs[MASK] = torch.ones(batch, sum(spaces.choices), dtype=torch.bool)
        if self.actor.state_size:
            inputs[STATE] = torch.rand(batch, self.actor.state_size, generator=noise)
        return inputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        spaces = self._spaces
        inputs = dict(zip(self.input_names, tensors, strict=True))
        nothing = torch.zeros(tensors[0].shape[0], 0)
        observation, pictures = flat_of(spaces.observation, tensors[: len(spaces.observation.leaves)])
        columns = {"observation": observation, "pictures": pictures, "candidates": nothing}
        columns["action_mask"] = inputs.get(MASK, nothing.bool())
        if spaces.candidate.leaves:
            parts = [inputs[name] for name in _names("candidates", spaces.candidate)]
            columns["candidates"], _ = flat_of(spaces.candidate, parts)

        parameters, state = self.actor.step(columns, inputs.get(STATE, nothing))
        actions = self.actor.actions.bounded(self.actor.actions.likeliest(parameters))
        outputs = [*parts_of(spaces.action, actions), parameters]
        if self.actor.state_size:
            outputs.append(self.actor.remember(state, actions))
        return tuple(outputs)


def _names(field: str, space: Flat) -> list[str]:
    """A dot in a key is escaped, so that no two parts get one name."""
    paths = ([key.replace("\\", "\\\\").replace(".", "\\.") for key in leaf.path] for leaf in space.leaves)
    return [".".join([field, *path]) for path in paths]
