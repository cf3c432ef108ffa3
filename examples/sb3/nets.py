"""The actor of a Stable-Baselines3 `MlpPolicy`, behind its `VecNormalize`. It runs without that library.

`convert.py` copies this file, and writes the `actor.json` beside it that gives the layers.
"""

import json
from pathlib import Path

import torch
from gymnasium import Space
from gymnasium.spaces import Box, flatdim
from torch import nn


class Actor(nn.Module):
    def __init__(self, observation_space: Space, action_space: Space, layers: dict | None = None) -> None:
        super().__init__()
        layers = layers or json.loads(Path(__file__).with_name("actor.json").read_text(encoding="utf-8"))
        width = flatdim(observation_space)
        self.clip = layers["clip"]
        # Buffers are stored in every version and never trained, so the statistics stay those from home.
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.hidden = nn.Sequential()
        for next_width in layers["widths"]:
            self.hidden.append(nn.Linear(width, next_width))
            self.hidden.append(getattr(nn, layers["activation"])())
            width = next_width
        outputs = flatdim(action_space)
        self.output = nn.Linear(width, outputs)
        self.log_std = nn.Parameter(torch.zeros(outputs)) if isinstance(action_space, Box) else None

    def forward(self, observation: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        normalised = (observation.flatten(1) - self.mean) / self.deviation
        if self.clip is not None:
            normalised = normalised.clamp(-self.clip, self.clip)
        outputs = self.output(self.hidden(normalised))
        return outputs if self.log_std is None else (outputs, self.log_std)
