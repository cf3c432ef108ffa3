"""Whether a control policy can start from its stored versions. It is apart since its imports are slow."""

from contextlib import suppress

from liveloop_core.config import ControlConfig
from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.versions.registry import require_same_base
from liveloop_core.versions.store import Store
from liveloop_core.versions.stored import stored_head
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.continuing import as_it_goes_on
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.weights import read_weights


def as_served(name: str, config: ControlConfig, location: str) -> ControlConfig:
    """Raises the ConfigError that a start would. The store need not exist, and is only read."""
    store = Store(location)
    config = as_it_goes_on(name, config, store, may_write=False)
    base = Blueprint(config.model_copy(update={"device": "cpu"})).base
    with suppress(OSError, BadVersion):  # a store that fails is reported by whoever needs it
        head = stored_head(store, name)
        if head:
            require_same_base(name, head, base)
    return config


def require_unchanged(name: str, config: ControlConfig, store: Store) -> None:
    """A user's network must compute what it did for the head. A hash of its text would forbid a comment."""
    head = None
    weights = None
    with suppress(OSError, BadVersion):  # a store that fails is reported by whoever needs it
        head = stored_head(store, name)
        weights = read_weights(store, head) if head else None
    if not (head and head.probes and weights):
        return
    sampler = ControlSampler(config.model_copy(update={"device": "cpu"}))
    if sampler.base.hashes != head.base.hashes:
        return  # the registry says which settings differ
    try:
        sampler.load(weights, head.probes)
    except BadVersion as error:
        raise ConfigError(
            f"network: {config.network} no longer computes what it did for version {head.version}: {error}. "
            "Restore it, or give the policy a new name"
        ) from None
