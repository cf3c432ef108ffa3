"""One replica: its policies and its way to the log. The transports are thin skins over this."""

import os
import re
import secrets
import socket
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from liveloop_core.config import (
    AnyPolicy,
    Config,
    ControlConfig,
    DiffusionConfig,
    LanguageConfig,
    MediaConfig,
    WorkflowConfig,
)
from liveloop_core.config.loading import PINNED_VERSION
from liveloop_core.errors import InvalidRequest, NotFound
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import RedisError
from liveloop_core.versions.former import former_config, remember_settings
from liveloop_core.versions.ownership import owning
from liveloop_core.versions.store import Store
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.families import make_samplers
from liveloop_policies.growing import continued
from liveloop_policies.interfaces import VersionHost
from liveloop_server.control.policy import ControlPolicy
from liveloop_server.explore.searcher import Searcher
from liveloop_server.language.policy import LanguagePolicy
from liveloop_server.monitoring.traffic import note_policy
from liveloop_server.outbox import Outbox
from liveloop_server.policy import Policy, Surroundings
from liveloop_server.spool import Spool
from liveloop_server.stored_policy import StoredPolicy

if TYPE_CHECKING:
    from liveloop_server.media.policy import MediaPolicy
    from liveloop_server.media.videos import VideoJobs


class Service:
    def __init__(self, config: Config, client: Redis, store: Store, spool: Path) -> None:
        """Loads every model, and so takes long."""
        self.replica_id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self.spool_path = spool
        with ExitStack() as stack:
            stack.enter_context(owning(client, store, config.policies))
            self.outbox = Outbox(client, Spool(spool), partial(_is_retired, config, client, store))
            self._owning = stack.pop_all()
        self.policies: dict[str, Policy] = {}
        # What reads text or makes pictures is imported only where it is needed: it takes seconds.
        self.has_language = any(isinstance(own, LanguageConfig) for own in config.policies.values())
        self.has_media = any(isinstance(own, MediaConfig) for own in config.policies.values())
        if not (self.has_language or self.has_media):
            torch.set_num_threads(1)  # small networks lose more to waking threads than they gain
        around = Surroundings(self.replica_id, client, store, self.outbox, spool.parent)
        self._around = around
        self.searcher = Searcher(client, store)
        try:
            config = continued(config, store)
            with_large_archives = self.searcher.watch_large(config.policies)  # while the models load
            for name, sampler in make_samplers(config.policies).items():
                self.policies[name] = _serve(name, config.policies[name], sampler, around)
            for name, own in config.policies.items():
                if isinstance(own, WorkflowConfig):
                    self.policies[name] = _chain(name, own, self.policies, around)
            for policy in self.policies.values():  # a workflow after its stages
                policy.follower.start()
            for name in with_large_archives:
                self.searcher.prepare(self.policies[name])
            with suppress(RedisError):  # the trainer does it too
                for name, own in config.policies.items():
                    remember_settings(client, name, own)
        except BaseException:
            self.close()
            raise

    @property
    def language_policies(self) -> list[LanguagePolicy]:
        return [policy for policy in self.policies.values() if isinstance(policy, LanguagePolicy)]

    def find(self, name: str) -> Policy:
        """By name or alias, or by its model's id where only one policy serves that model."""
        if name in self.policies:
            note_policy(name)
            return self.policies[name]
        policies = self.policies.values()
        meant = [own.name for own in policies if name in own.config.other_names]
        if not meant:
            meant = [own.name for own in policies if getattr(own.config, "model", None) == name]
        if len(meant) == 1:
            return self.find(meant[0])
        if meant:
            listed = f"{', '.join(meant[:-1])} and {meant[-1]}"
            message = f"{name!r:.200} is the base model of {listed}, which learn apart: name one of them"
        else:
            message = f"the model {name!r:.200} does not exist; this server has {', '.join(self.policies)}"
        raise NotFound(message, param="model", code="model_not_found")

    def find_stored(self, name: str) -> StoredPolicy:
        """As `find`, or else a policy that has left the config and is not retired. Blocks."""
        try:
            return self.find(name)
        except NotFound:
            former = self._former(name)
            if former is None:
                raise
            return former

    def _former(self, name: str) -> StoredPolicy | None:
        config = former_config(self._around.client, self._around.store, name)
        if config is None:
            return None
        policy = StoredPolicy(name, config, self._around.client, self._around.store, self._around.folder)
        stages = {stage: self._former(stage) for stage in config.stage_names}
        policy.stages = {stage: own for stage, own in stages.items() if own}
        return policy

    def resolve(self, model: str) -> tuple[Policy, int | None]:
        """The policy that `policy` or `policy@N` names, and N."""
        match = re.fullmatch(PINNED_VERSION, model)
        if match:
            return self.find(match[1]), int(match[2])
        return self.find(model), None

    def resolve_language(self, model: str) -> tuple[LanguagePolicy, int | None]:
        policy, version = self.resolve(model)
        if not isinstance(policy, LanguagePolicy):
            raise _wrong_kind(policy, "writes no text", "model")
        return policy, version

    def resolve_control(self, model: str) -> tuple[ControlPolicy, int | None]:
        policy, version = self.resolve(model)
        if not isinstance(policy, ControlPolicy):
            raise _wrong_kind(policy, "takes no steps", "policy")
        return policy, version

    def resolve_media(self, model: str) -> tuple["MediaPolicy", int | None]:
        policy, version = self.resolve(model)
        if not isinstance(policy.config, MediaConfig):
            raise _wrong_kind(policy, "makes no pictures", "model")
        return cast("MediaPolicy", policy), version

    @cached_property
    def videos(self) -> "VideoJobs":
        from liveloop_server.media.videos import VideoJobs

        return VideoJobs(self)

    def unready(self) -> list[str]:
        return [name for name, policy in self.policies.items() if not policy.is_ready]

    def close(self) -> None:
        self.searcher.close()
        for policy in self.policies.values():
            policy.follower.stop()
        for policy in self.policies.values():
            policy.close()
        self.outbox.close()
        self._owning.close()


def _is_retired(config: Config, client: Redis, store: Store, name: str) -> bool:
    if name in config.policies or former_config(client, store, name):
        return False
    return not store.exists(f"{name}/release.json")  # else Redis has lost it, and its own server restores it


def _serve(name: str, config: AnyPolicy, sampler: VersionHost, around: Surroundings) -> Policy:
    if isinstance(config, ControlConfig):
        return ControlPolicy(name, config, cast(ControlSampler, sampler), around)
    if isinstance(config, DiffusionConfig):
        from liveloop_server.media.policy import DiffusionPolicy

        return DiffusionPolicy(name, config, sampler, around)
    return LanguagePolicy(name, cast(LanguageConfig, config), sampler, around)


def _chain(name: str, config: WorkflowConfig, policies: dict[str, Any], around: Surroundings) -> Policy:
    from liveloop_server.media.workflow import WorkflowPolicy

    return WorkflowPolicy(name, config, {stage: policies[stage] for stage in config.stages}, around)


def _wrong_kind(policy: Policy, lack: str, param: str) -> InvalidRequest:
    route = {"language": "/v1/chat/completions", "control": f"/v1/policies/{policy.name}/act"}.get(
        policy.config.kind, "/v1/images/generations or /v1/videos"
    )
    message = f"{policy.name} is a {policy.config.kind} policy, and {lack}: call {route}"
    return InvalidRequest(message, param=param, code="wrong_kind")
