"""Networks as users write them, which tests name as `network`."""

import torch
from torch import nn
from torch.nn import functional


class Plain(nn.Module):
    """For three numbers and a box of two, with all that acts differently in training."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(3, 8).requires_grad_(False)
        self.rest = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 2))
        self.log_std = nn.Parameter(torch.full((2,), -1.0))

    def forward(self, observation):
        observation *= 2  # in place
        return self.rest(self.frozen(observation)), self.log_std


class Squashing(Plain):
    squashed = True


class Remembering(nn.Module):
    state_size = 8

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.cell = nn.GRUCell(observation_space.shape[0], 8)
        self.output = nn.Linear(8, action_space.n)

    def forward(self, observation, state):
        state = self.cell(observation, state)
        return self.output(state), state


class Nested(nn.Module):
    """For NESTED."""

    def __init__(self):
        super().__init__()
        self.eye = nn.Conv2d(3, 1, 8, 8)
        self.gears = nn.Embedding(3, 4)
        self.output = nn.Linear(10, 9)

    def forward(self, observation):
        seen = self.eye(observation["camera"].permute(0, 3, 1, 2) / 255).flatten(1)
        gear, joints = observation["body"]
        outputs = self.output(torch.cat([seen, self.gears(gear + 1), joints], 1))
        return {"arm": (outputs[:, :2], outputs[:, 2:4]), "lamps": outputs[:, 4:6], "tool": outputs[:, 6:]}


NESTED = {
    "observation_space": {
        "type": "dict",
        "spaces": {
            "camera": {"type": "picture", "shape": [16, 16, 3]},
            "body": {
                "type": "tuple",
                "parts": [{"type": "discrete", "n": 3, "start": -1}, {"type": "box", "shape": [2]}],
            },
        },
    },
    "action_space": {
        "type": "dict",
        "spaces": {
            "arm": {"type": "box", "shape": [2], "low": -0.1, "high": 0.3},
            "lamps": {"type": "multi_binary", "n": 2},
            "tool": {"type": "discrete", "n": 3, "start": 5},
        },
    },
}


class Untidy(nn.Module):
    """For a box from 0 to 1. It has a critic, and keeps its last distribution, as rsl_rl's modules do."""

    def __init__(self):
        super().__init__()
        self.actor = nn.Linear(3, 2)
        self.critic = nn.Linear(3, 1)
        self.std = nn.Parameter(torch.ones(2))

    def train(self, mode=True):
        super().train(mode)

    def forward(self, observation):
        self.distribution = torch.distributions.Normal(self.actor(observation.log()), self.std)  # no NaN
        return self.distribution.mean, self.std.log()


class NoDeviation(Plain):
    def forward(self, observation):
        return super().forward(observation)[0]


class TooWide(Plain):
    def forward(self, observation):
        return self.frozen(observation), self.log_std


class Squeezing(Plain):
    def forward(self, observation):
        return super().forward(observation)[0].squeeze(), self.log_std


class AlwaysDropping(Plain):
    def forward(self, observation):
        return super().forward(functional.dropout(observation))


class Centring(Plain):
    def forward(self, observation):
        return super().forward(observation - observation.mean(0))


class Counting(Plain):
    def forward(self, observation):
        self.rest[0].running_mean += 1e-3
        return super().forward(observation)


class Detached(Plain):
    def forward(self, observation):
        return tuple(part.detach() for part in super().forward(observation))


class Failing(Plain):
    def forward(self, observation):
        return observation.no_such_thing


class Demanding(Plain):
    def __init__(self, width):
        super().__init__()


class Branching(Plain):
    def forward(self, observation):
        return super().forward(observation if observation.sum() > -1e9 else -observation)


def number():
    return 1
