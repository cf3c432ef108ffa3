"""Policies that have left the config. Redis keeps as much of each one's settings as its data needs."""

import json
import re
from collections.abc import Iterator
from typing import Any

from liveloop_core.config import ArchiveConfig, PolicyConfig, RewardsConfig, Segmentation, TrainConfig
from liveloop_core.config.policies import POLICY_NAME, CaptureConfig
from liveloop_core.errors import InvalidRequest
from liveloop_core.formats import FORMAT, require_known
from liveloop_core.imports.origins import Origin
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.store import Store
from liveloop_core.versions.stored import stored_head
from liveloop_core.versions.workflows import stages_in

_SETTINGS = "settings"  # their field in the `release` hash
_ANY_SEGMENTS = Segmentation(128)  # a join of steps takes answers too, so this fits an unknown policy


class FormerConfig(PolicyConfig):
    """Enough to join, trim, export and delete, with none of the policy's models, graders or secrets."""

    stages: list[str]
    segments: Segmentation | None
    revision: str | None  # of its base model
    chat_template: str | None  # where it had another than its model's own
    is_retention_known: bool

    @property
    def stage_names(self) -> list[str]:
        return self.stages

    @property
    def segmentation(self) -> Segmentation | None:
        return self.segments


def remember_settings(client: Redis, instance: str, config: PolicyConfig) -> None:
    settings = {
        "format": FORMAT,
        "retention": config.capture.retention,
        "archive": {"retention": config.archive.retention, "max_gib": config.archive.max_gib},
        "rewards": {
            name: getattr(config.rewards, name) for name in ("window", "missing", "settle", "weights")
        },
        "segments": config.segmentation,
        "revision": getattr(config, "revision", None),
        "chat_template": getattr(config, "chat_template", None),
    }
    keys = Keys(instance)
    apply(client, keys, [Change(commands=[("HSET", keys.release, _SETTINGS, json.dumps(settings))])])


def former_config(client: Redis, store: Store, instance: str) -> FormerConfig | None:
    """As the policy last ran, or the defaults if that is not known. None unless Redis has such a policy."""
    if not re.fullmatch(POLICY_NAME, instance):
        return None
    state, text = client.hmget(Keys(instance).release, "state", _SETTINGS)
    if state is None:
        return None
    settings: dict[str, Any] = json.loads(text) if text else {"format": FORMAT}
    require_known(f"the settings of {instance}", settings["format"])
    segments = settings.get("segments", _ANY_SEGMENTS)
    # It has no manifest only if its retirement was cut short.
    firsts = Registry(client, store, instance).manifests_of([0])
    retention = settings.get("retention", CaptureConfig().retention)
    # Settings that name no archive cannot tell whether `capture.retention` was set, and so a promise.
    archive = settings.get("archive", {"retention": retention})
    # Not validated again: what an earlier release took must not keep its data from being deleted.
    return FormerConfig.model_construct(
        capture=CaptureConfig.model_construct(retention=retention),
        archive=ArchiveConfig.model_construct(**archive),
        rewards=RewardsConfig.model_construct(**settings.get("rewards", {})),
        train=TrainConfig(),
        stages=stages_in(firsts[0].base) if firsts else [],
        segments=Segmentation(*segments) if segments else None,
        revision=settings.get("revision"),
        chat_template=settings.get("chat_template"),
        is_retention_known="retention" in settings,
    )


def former_stages(client: Redis, store: Store, config: PolicyConfig) -> Iterator[Registry]:
    """Those of a workflow that have not been retired."""
    for name in config.stage_names:
        if former_config(client, store, name):
            yield Registry(client, store, name)


def find_origin(client: Redis, store: Store, name: str) -> Origin:
    """It needs only its folder of the store: it may have left the config, or be another deployment's."""
    head = stored_head(store, name) if re.fullmatch(POLICY_NAME, name) else None
    if head is None:
        raise InvalidRequest(f"the store has no policy {name!r:.80}", param="source", code="model_not_found")
    config = former_config(client, store, name)
    if config is None:
        return Origin(name, head.base, revision=None)
    return Origin(name, head.base, config.revision, config.chat_template)
