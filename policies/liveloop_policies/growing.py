"""Reading a stored version for a model whose inputs may have changed since it was trained."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from liveloop_core.config import Config, ControlConfig
from liveloop_core.versions.store import Store
from liveloop_policies.interfaces import Model
from liveloop_policies.weights import Tensors, Weights, read_weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.version_pb2 import Base, Manifest


@runtime_checkable
class Growing(Protocol):
    """`base` is that of a version's manifest. What needs no change is returned as it is."""

    growth: str  # tells today's inputs from others. Empty while they are those of version 0

    def carried(self, weights: Weights, base: Base) -> Weights: ...

    def carried_state(self, state: Tensors, base: Base) -> Tensors:
        """Of the optimiser."""

    def can_reproduce(self, base: Base) -> bool:
        """Whether this model has all the inputs that the version's probes have."""


def read_version(store: Store, manifest: Manifest, model: Model, known: Weights | None = None) -> Weights:
    weights = read_weights(store, manifest, model.base_tensors, known)
    return model.carried(weights, manifest.base) if isinstance(model, Growing) else weights


def probes_for(model: Model, manifest: Manifest) -> Sequence[Record]:
    is_comparable = not isinstance(model, Growing) or model.can_reproduce(manifest.base)
    return manifest.probes if is_comparable else []


def continued(config: Config, store: Store) -> Config:
    """What a server or a trainer runs. Raises ConfigError if a policy cannot go on as it now is."""
    policies = dict(config.policies)
    for name, own in config.policies.items():
        if isinstance(own, ControlConfig):
            from liveloop_policies.control.continuing import as_it_goes_on  # it imports Gymnasium

            policies[name] = as_it_goes_on(name, own, store)
    return config.model_copy(update={"policies": policies})
