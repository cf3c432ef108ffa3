"""Whether a user's network still fits its stored versions. It is apart since its imports are slow."""

from contextlib import suppress

from liveloop_core.config import ControlConfig
from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.versions.registry import stored_head
from liveloop_core.versions.store import Store
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.weights import read_weights


def require_unchanged(name: str, config: ControlConfig, store: Store) -> None:
    """It must compute what it did for the stored head. A hash of its text would forbid a new comment."""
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
