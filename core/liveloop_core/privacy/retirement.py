"""The end of a policy that has left the config: by degrees as its data expires, or for good."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice

from liveloop_core.archive.lock import ArchiveLock
from liveloop_core.config import PolicyConfig
from liveloop_core.errors import Conflict, NotOwner
from liveloop_core.imports.staging import remove_abandoned
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.ready import ReadyQueue
from liveloop_core.privacy.deletion import erase_copies
from liveloop_core.privacy.scrubbing import rewrite_files, scrub_streams
from liveloop_core.privacy.withdrawal import Withdrawal
from liveloop_core.redis.connection import Redis, server_time_ms
from liveloop_core.redis.keys import scan_keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Cursor, Entry, salvage
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.expiring import remove_expired
from liveloop_core.versions.former import former_stages
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.replicas import Replicas
from liveloop_proto.v1.ledger_pb2 import ReadyGroup
from liveloop_proto.v1.version_pb2 import Release

_GROUPS_PER_WRITE = 64
_PATIENCE_SECONDS = 2.0  # for a trainer that holds the lease only to trim
_POLL_SECONDS = 0.05


def expire_queue(lease: Lease, registry: Registry, config: PolicyConfig) -> None:
    """No batch will take these groups, so they would hold their records for ever."""
    queue = ReadyQueue(lease, config)
    expired_ms = server_time_ms(lease.client, lease.keys) - int(config.capture.retention * 1000)
    while entries := lease.client.xrange(lease.keys.ready, "-", max(0, expired_ms), _GROUPS_PER_WRITE):
        lease.renew()
        groups = [(entry.decode(), fields) for entry, fields in entries]
        _withdraw_from_stages(lease.client, registry, config, groups)
        queue.skip_groups([entry for entry, _ in groups])


def expire_files(registry: Registry, config: PolicyConfig) -> None:
    """Latents, pictures, videos, and old logs that were still to be learned from."""
    with suppress(NotOwner):  # it has moved to another deployment, which sweeps them
        lifetime = config.capture.retention + config.rewards.window
        for kind in ("samples", "videos", "pictures"):
            remove_expired(registry.store, f"{registry.instance}/{kind}", lifetime)
        remove_abandoned(registry.store, registry.instance, (), int(config.archive.retention * 1000))


def retire(client: Redis, registry: Registry, config: PolicyConfig) -> None:
    """Remove its keys and its files. Raises Conflict while it runs, and OSError if the store fails.

    The release goes last, so a retirement that was cut short can be sent again.
    """
    from liveloop_core.privacy.archived import erase_workflow  # pyarrow would slow a server's start

    name = registry.instance
    with _unused(client, name) as lease:
        queued = iter(Cursor(client, lease.keys.ready) if config.stage_names else ())
        while groups := list(islice(queued, _GROUPS_PER_WRITE)):
            lease.renew()
            _withdraw_from_stages(client, registry, config, groups)
    stages = list(former_stages(client, registry.store, config))
    for stage in stages:
        stage.decide(partial(_end_loan, name))
        with suppress(NotOwner):
            erase_workflow(client, registry.store, stage.instance, name)
        scrub_streams(client, stage.instance)
    with suppress(NotOwner):  # it has moved to another deployment, whose files these are
        registry.store.delete_folder(name)
    with _unused(client, name) as lease:
        # Again, as a trainer that trims it, or a deletion of copies, may have written a file meanwhile.
        with suppress(NotOwner), ArchiveLock(client, registry.store, name).held():
            registry.store.delete_folder(name)
        _remove_keys(lease)
    for own in (registry, *stages):
        rewrite_files(client, own.instance)


def require_unused(client: Redis, instance: str) -> None:
    """Raises Conflict while a replica serves it, or a trainer trains it."""
    with _unused(client, instance):
        pass


@contextmanager
def _unused(client: Redis, instance: str) -> Iterator[Lease]:
    """Gives its trainer's lease."""
    replicas = Replicas(client, instance).live()
    if replicas:
        raise Conflict(
            f"{instance} is still served by {replicas[0].id}; take it out of that config", code="in_use"
        )
    lease = Lease(client, instance)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not lease.acquire():
        if time.monotonic() > deadline:
            raise Conflict(f"{instance} still has a trainer; take it out of that config", code="in_use")
        time.sleep(_POLL_SECONDS)
    try:
        yield lease
    finally:
        lease.give_up()


def _withdraw_from_stages(
    client: Redis, workflow: Registry, config: PolicyConfig, groups: list[Entry]
) -> None:
    """A stage that has yet to train on a workflow's group holds copies of its records."""
    choices = {}
    for _, fields in groups:
        for choice in salvage(ReadyGroup, fields.get(b"group")).choices:
            parsed = InferenceId.parse(choice.inference_id)
            choices[choice.inference_id] = parsed.choices if parsed else 0
    for registry in former_stages(client, workflow.store, config):
        stage = Withdrawal(client, registry, choices)
        stage.commit(partial(erase_copies, client, config, stage, choices))


def _end_loan(workflow: str, release: Release, _: Change) -> Release:
    """So that the stage may collect the weights that it has kept for the workflow."""
    if workflow in release.lent:
        del release.lent[workflow]
    return release


def _remove_keys(lease: Lease) -> None:
    keys = lease.keys
    for page in scan_keys(lease.client, keys):
        lease.renew()
        lease.apply(Change(commands=[("UNLINK", key) for key in set(page) - {keys.release, keys.lease}]))
    lease.apply(Change(commands=[("UNLINK", keys.release)]))
