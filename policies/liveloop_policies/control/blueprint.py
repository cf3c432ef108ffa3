"""What a control policy's sampler and scorer both start from: its spaces, its networks, and version 0."""

import copy
import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from liveloop_core.config import ControlConfig
from liveloop_core.errors import BadVersion
from liveloop_policies.control.actor import ACTOR, Actor
from liveloop_policies.control.architectures import describe_networks, make_networks
from liveloop_policies.control.carrying import carry, carry_moments
from liveloop_policies.control.devices import device_for, place
from liveloop_policies.control.first_weights import hash_of, load_first_weights
from liveloop_policies.control.lineage import StoredSpaces, digest_of, features_lacking
from liveloop_policies.control.logged_rows import LoggedRows
from liveloop_policies.control.networks import Critic
from liveloop_policies.control.own.actor import OwnActor
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.critic import CRITIC
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.version_pb2 import Base

Network = TypeVar("Network", bound=nn.Module)

_SEEDING = threading.Lock()  # PyTorch's layers draw from one generator for the whole process


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For drawing first weights."""
    with _SEEDING, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


class Earlier(NamedTuple):
    """New networks, for the spaces of some version."""

    spaces: Spaces
    actor: Actor
    critic: Critic | None


class Blueprint(LoggedRows):
    dtype = "float32"

    def __init__(self, config: ControlConfig) -> None:
        self._config = config
        first = StoredSpaces.parse(config.first_spaces) if config.first_spaces else None
        takes_pictures = first.takes_pictures if first else True
        spaces = Spaces(config, takes_pictures)
        self._today = StoredSpaces.of(config, spaces, takes_pictures)
        self._first = first or self._today
        self.growth = "" if self._first.digest == self._today.digest else self._today.digest
        self._earlier: dict[str, Earlier] = {}  # by the digest of their spaces
        # Version 0 is made for the spaces that the policy began with, and grows from there.
        first_spaces, self._actor, self._critic = self._made_for(self._first, spaces)
        self.is_pretrained = bool(config.weights)  # version 0 has a good actor, and an untrained critic
        if config.weights and not config.has_own_network:
            load_first_weights(self._actor, Path(config.weights))
        own_hashes = _own_hashes(self._actor, first_spaces, config)
        if self.growth:
            _, actor, critic = self._made_for(self._today, spaces)
            carry(actor, self._actor)
            if critic and self._critic:
                carry(critic, self._critic)
            self._actor = actor
            self._critic = critic
        self.device = device_for(config.device, self._actor, bool(spaces.picture_bytes))
        for layer in [*self._actor.heavy_layers(), *([self._critic.body] if self._critic else [])]:
            place(layer, self.device)
        self.components = [ACTOR, CRITIC] if self._critic else [ACTOR]
        self.state_size = self._actor.state_size + (self._critic.body.state_size if self._critic else 0)
        super().__init__(spaces, first_spaces, self.state_size if self._actor.logs_state else 0)
        self.base = Base(kind="control", model=config.env or config.network, spaces=self._today.as_json())
        # Of the settings and not of the first weights, whose last digits depend on the machine.
        self.base.hashes["spaces"] = self._first.digest
        self.base.hashes["network"] = digest_of(describe_networks(config))
        self.base.hashes.update(own_hashes)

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

    def carried(self, weights: Weights, base: Base) -> Weights:
        """For today's spaces, on whose steps it acts as it did. Raises BadVersion unless the weights fit."""
        earlier = self.earlier(base)
        if earlier is None:
            return weights
        components = dict(weights.components)
        for name, old, new in ((ACTOR, earlier.actor, self._actor), (CRITIC, earlier.critic, self._critic)):
            if old and new and name in components:
                grown = copy.deepcopy(new)
                carry(grown, self.fill(copy.deepcopy(old), name, weights))
                components[name] = ComponentWeights(tensors_of(grown))
        return Weights(weights.version, components)

    def carried_state(self, state: Tensors, base: Base) -> Tensors:
        earlier = self.earlier(base)
        if earlier is None:
            return state
        state = carry_moments(state, "", self._actor, earlier.actor)
        if self._critic and earlier.critic:
            state = carry_moments(state, f"{CRITIC}/", self._critic, earlier.critic)
        return state

    def can_reproduce(self, base: Base) -> bool:
        earlier = self.earlier(base)
        return earlier is None or not features_lacking(earlier.spaces, self.spaces)

    def earlier(self, base: Base) -> Earlier | None:
        """What a version with this base was trained as. None where its spaces are today's."""
        stored = StoredSpaces.parse(base.spaces) if base.spaces else self._first
        if stored.digest == self._today.digest:
            return None
        if stored.digest not in self._earlier:
            self._earlier[stored.digest] = self._made_for(stored, self.spaces)
        return self._earlier[stored.digest]

    def _made_for(self, stored: StoredSpaces, today: Spaces) -> Earlier:
        is_today = stored.digest == self._today.digest
        config = self._config if is_today else stored.applied_to(self._config)
        spaces = today if is_today else stored.spaces(config)
        with seeded(config.train.seed):
            return Earlier(spaces, *make_networks(spaces, config))


def tensors_of(network: nn.Module) -> Tensors:
    state = network.state_dict().items()
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in state
    }


def _own_hashes(actor: Actor, spaces: Spaces, config: ControlConfig) -> dict[str, str]:
    """Of what a user's files give. A user's module cannot grow, so its spaces are a part of it."""
    hashes = {"weights": hash_of(actor)} if config.weights else {}
    if isinstance(actor, OwnActor):
        described = json.dumps([actor.describe(), spaces.describe()])
        hashes["module"] = hashlib.sha256(described.encode()).hexdigest()
    return hashes
