"""What a control policy's sampler and scorer both start from: its spaces, its networks, and version 0."""

import copy
import hashlib
import json
import threading
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from liveloop_core.config import ControlConfig
from liveloop_core.errors import BadVersion
from liveloop_core.log import step_rows
from liveloop_core.log.step_rows import Steps
from liveloop_policies.control import steps
from liveloop_policies.control.actor import ACTOR, Actor
from liveloop_policies.control.networks import Critic, PlainActor
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.control.steps import Columns
from liveloop_policies.control.transformer import DecisionTransformer
from liveloop_policies.critic import CRITIC
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import Tensors, Weights
from liveloop_proto.v1.version_pb2 import Base

Network = TypeVar("Network", bound=nn.Module)

_SEEDING = threading.Lock()  # PyTorch's layers draw from one generator for the whole process


class Blueprint:
    dtype = "float32"

    def __init__(self, config: ControlConfig) -> None:
        self.spaces = spaces = Spaces(config)
        with _SEEDING, torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.train.seed)
            self._actor, self._critic = _networks(spaces, config)
        self.components = [ACTOR, CRITIC] if self._critic else [ACTOR]
        self.state_size = self._actor.state_size + (self._critic.body.state_size if self._critic else 0)
        self.row_type = steps.row_type(spaces, self.state_size if self._actor.logs_state else 0)
        self.columns = step_rows.describe(self.row_type)
        self.base = Base(kind="control", model=config.env or config.network, hashes=_hashes(spaces, config))

    def base_tensors(self, component: str, dtype: str = "float32") -> Tensors:
        network = self._actor if component == ACTOR else self._critic
        return tensors_of(network) if network else {}

    def networks(self, weights: Weights) -> tuple[Actor, Critic | None]:
        """New ones. Raises BadVersion unless the weights fit."""
        if foreign := sorted(weights.components.keys() - set(self.components)):
            raise BadVersion(f"this control policy has no component named {foreign[0]}")
        critic = self._critic and self.fill(copy.deepcopy(self._critic), CRITIC, weights)
        return self.fill(copy.deepcopy(self._actor), ACTOR, weights), critic

    def fill(self, network: Network, component: str, weights: Weights) -> Network:
        given = weights.components.get(component)
        try:
            network.load_state_dict(given.tensors if given else self.base_tensors(component))
        except RuntimeError as error:
            raise BadVersion(f"its {component} does not fit: {' '.join(str(error).split())[:300]}") from None
        return network.eval()

    def rows_of(self, answer: Answer) -> Steps:
        return np.frombuffer(answer.record.control.rows, self.row_type)

    def fault(self, answer: Answer) -> str | None:
        """Why these networks cannot score it, if they cannot."""
        packed = answer.record.control
        output = answer.output
        if list(packed.columns) != self.columns or len(packed.rows) % self.row_type.itemsize:
            return "its steps were logged for other spaces, or another network"
        rows = self.rows_of(answer)
        is_whole = len(rows) == len(output.values) == len(output.rewards) + 1
        if not is_whole or not 0 < output.delivered == len(output.logprobs) == max(1, len(output.rewards)):
            return "its steps, rewards and log-probabilities do not match up"
        floats = (column.name for column in self.columns if "f" in column.dtype)
        if not all(np.isfinite(rows[name]).all() for name in floats):
            return "it holds a number that is not finite"
        for name in ("observation", "critic_observation", "action"):
            for leaf in getattr(self.spaces, name).leaves:
                held = rows[name][:, leaf.columns]
                if leaf.sizes and not ((held >= 0) & (held < leaf.sizes)).all():
                    return f"its {name} is outside its space"
        return None

    def pad(self, answers: Sequence[Answer]) -> tuple[Columns, torch.Tensor]:
        """Columns shaped (answers, steps + 1, ...), zero where an answer has ended, and each one's length."""
        data = [answer.record.control.rows for answer in answers]
        lengths = [answer.output.delivered for answer in answers]
        size = (max(lengths) + 1) * self.row_type.itemsize
        rows = np.frombuffer(b"".join(each.ljust(size, b"\0") for each in data), self.row_type)
        return steps.as_columns(rows.reshape(len(answers), -1)), torch.tensor(lengths)


def tensors_of(network: nn.Module) -> Tensors:
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def _networks(spaces: Spaces, config: ControlConfig) -> tuple[Actor, Critic | None]:
    if config.network == "decision_transformer":
        return DecisionTransformer(spaces, config), None
    return PlainActor(spaces, config), Critic(spaces, config)


def _hashes(spaces: Spaces, config: ControlConfig) -> dict[str, str]:
    """Of the settings and not of the first weights, whose last digits depend on the machine."""
    network: list[object] = [config.network, config.hidden_size, config.layers, config.train.seed]
    network += config.transformer.describe() if config.network == "decision_transformer" else []
    parts = {"spaces": spaces.describe(), "network": network}
    return {name: hashlib.sha256(json.dumps(part).encode()).hexdigest() for name, part in parts.items()}
