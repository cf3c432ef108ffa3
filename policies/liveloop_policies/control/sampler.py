"""The server's side of a control policy."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import safetensors.torch
import torch
from safetensors import SafetensorError

from liveloop_core.config import ControlConfig
from liveloop_core.errors import BadVersion
from liveloop_core.log.step_rows import Steps
from liveloop_policies.control.actor import ACTOR, Actor
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.networks import Critic
from liveloop_policies.control.scorer import replay
from liveloop_policies.control.steps import EXCLUDED, as_columns
from liveloop_policies.interfaces import Answer
from liveloop_policies.precision import agreement_limit
from liveloop_policies.weights import ComponentWeights, Weights, require_finite
from liveloop_proto.v1.record_pb2 import Record

Floats = npt.NDArray[np.float32]


class Acted(NamedTuple):
    actions: Floats  # flat, and inside their bounds
    states: Floats  # for the next step
    attention: list[Floats]  # by layer, if it was asked for


class ControlSampler(Blueprint):
    holds_one_version = False
    is_ready = True
    is_hung = False  # it has no thread of its own, so whoever calls it keeps watch

    def __init__(self, config: ControlConfig) -> None:
        super().__init__(config)
        tensors = (tensor for name in self.components for tensor in self.base_tensors(name).values())
        self.parameter_count = sum(tensor.numel() for tensor in tensors)
        self.noise = torch.Generator()
        self.noise.seed()
        self._held: dict[int, tuple[Actor, Critic | None]] = {}

    @torch.inference_mode()
    def act(self, steps: Steps, states: Floats, version: int, with_attention: bool = False) -> Acted:
        """Fills in the rows' state, action, distribution, logprob, value and version. One call at a time.

        A row is computed from its own inputs alone, so one whose numbers overflow spoils no other.
        """
        (actor, critic), columns, before = (
            self._held[version],
            as_columns(steps, is_narrow=True),
            torch.from_numpy(states),
        )
        actor_state, critic_state = before.split([actor.state_size, self.state_size - actor.state_size], 1)
        attention = actor.attention(columns, actor_state) if with_attention else []
        parameters, actor_state = actor.step(columns, actor_state)
        actions = actor.actions.draw(parameters, self.noise)
        if (is_deterministic := torch.from_numpy(steps["deterministic"].copy())).any():
            actions[is_deterministic] = actor.actions.likeliest(parameters[is_deterministic])
        if critic:
            values, critic_state = critic.step(columns[critic.reads], critic_state, columns[critic.sees])
            steps["value"] = values.numpy()
        if actor.logs_state:
            steps["state"] = states
        steps["action"] = actions.numpy()
        steps["distribution"][:, : parameters.shape[1]] = parameters.numpy()
        steps["distribution"][:, parameters.shape[1] :] = EXCLUDED
        steps["version"] = version
        steps["logprob"] = actor.actions.logprob(parameters, actions).numpy()
        bounded = actor.actions.bounded(actions)
        after = torch.cat([actor.remember(actor_state, bounded), critic_state], 1)
        return Acted(bounded.numpy(), after.numpy(), [layer.numpy() for layer in attention])

    def stage(self, weights: Weights) -> Weights:
        return weights

    @torch.no_grad()
    def load(self, weights: Weights, probes: Sequence[Record]) -> None:
        actor, critic = self.networks(weights)
        for answer in map(Answer, probes):
            if fault := self.fault(answer) if answer.record.outputs else "it has no output":
                raise BadVersion(f"a probe is malformed: {fault}")
            logprobs = replay(actor, *self.pad([answer])).logprobs
            error = (logprobs - logprobs.new_tensor(answer.behaviour)).abs().mean()
            if not error <= agreement_limit(self.dtype):
                raise BadVersion(f"its probes are {error:.2g} away from the trainer's log-probabilities")
        self._held[weights.version] = actor, critic

    def unload(self, version: int) -> None:
        self._held.pop(version, None)

    def read_folder(self, folder: Path) -> dict[str, ComponentWeights]:
        components = {}
        for name in self.components:
            if (path := folder / f"{name}.safetensors").exists():
                try:
                    tensors = safetensors.torch.load(path.read_bytes())
                except SafetensorError as error:
                    raise BadVersion(f"{path.name} is not a safetensors file: {error}") from None
                require_finite(tensors)
                tensors = {self._file_prefix(name) + key: tensor for key, tensor in tensors.items()}
                own = self.base_tensors(name)
                for key, tensor in tensors.items():
                    if key in own and tensor.dtype != own[key].dtype:
                        kind = str(own[key].dtype).removeprefix("torch.")
                        raise BadVersion(f"{path.name} must hold {kind} tensors, and {key} is not one")
                components[name] = ComponentWeights(tensors)
        if ACTOR not in components:
            raise BadVersion(f"{ACTOR}.safetensors is missing")
        self.networks(Weights(0, components))
        return components

    def write_folder(self, weights: Weights, folder: Path, merged: bool) -> None:
        for name in self.components:
            tensors = (
                weights.components[name].tensors if name in weights.components else self.base_tensors(name)
            )
            tensors = {key.removeprefix(self._file_prefix(name)): tensor for key, tensor in tensors.items()}
            safetensors.torch.save_file(tensors, folder / f"{name}.safetensors")

    def _file_prefix(self, component: str) -> str:
        return self._actor.file_prefix if component == ACTOR else ""

    def close(self) -> None:
        self._held.clear()
