"""What a control policy's config leaves to its store and its spaces, settled before it is served."""

import logging

from liveloop_core.config import ControlConfig
from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.versions.store import Store
from liveloop_core.versions.stored import stored_head, stored_manifest
from liveloop_policies.control.lineage import StoredSpaces, digest_of, require_carried
from liveloop_policies.control.recovering import recover_spaces
from liveloop_policies.control.spaces import Spaces
from liveloop_proto.v1.version_pb2 import Manifest

logger = logging.getLogger(__name__)

MAX_BATCH_BYTES = 256 << 20  # of pictures. Redis holds up to three batches that wait


def as_it_goes_on(name: str, config: ControlConfig, store: Store, *, may_write: bool = True) -> ControlConfig:
    """Raises ConfigError if today's spaces cannot go on from those of its versions."""
    try:
        head = stored_head(store, name)
    except (OSError, BadVersion) as error:  # Redis has the versions too, and refuses any other spaces
        logger.warning("the spaces of %s cannot change now, since the store fails: %s", name, error)
        head = None
    if head is None or head.base.kind != "control":  # the registry refuses another kind
        return _with_room(name, config, Spaces(config))
    first = _first_spaces(name, config, store, head, may_write)
    latest = StoredSpaces.parse(head.base.spaces) if head.base.spaces else first
    today = Spaces(config, first.takes_pictures)
    if {first.digest, latest.digest} != {digest_of(today.describe())}:
        require_carried(name, config, today, first.spaces(config), latest.spaces(config))
    return _with_room(name, config, today).begun_with(first.as_json())


def _with_room(name: str, config: ControlConfig, spaces: Spaces) -> ControlConfig:
    """The default batch is smaller where pictures are large."""
    fitting = MAX_BATCH_BYTES // max(1, spaces.picture_bytes)
    if fitting >= config.train.batch_size or "batch_size" in config.train.model_fields_set:
        return config
    logger.info(
        "%s: a batch has %d steps, as each has %d bytes of pictures", name, fitting, spaces.picture_bytes
    )
    return config.model_copy(update={"train": config.train.model_copy(update={"batch_size": fitting})})


def _first_spaces(
    name: str, config: ControlConfig, store: Store, head: Manifest, may_write: bool
) -> StoredSpaces:
    base = stored_manifest(store, name, 0).base
    if base.spaces:
        return StoredSpaces.parse(base.spaces)
    # An earlier release stored only their hash.
    path = f"{name}/spaces.json"
    if store.exists(path):
        noted = StoredSpaces.parse(store.read(path))
        if noted.digest == base.hashes["spaces"]:
            return noted
    found = recover_spaces(config, base.hashes["spaces"], head.probes)
    if found is None:
        raise ConfigError(
            f"policy {name!r} was started with other spaces (env, observation_space, action_space, "
            "critic_observation_space or candidates), by a release that did not store them. Start it once "
            "with its earlier config and then change that, or give the policy a new name to start afresh"
        )
    try:
        if may_write:
            store.write(path, found.as_json().encode())
    except OSError as error:  # they will be found again
        logger.warning("the first spaces of %s could not be noted: %s", name, error)
    return found
