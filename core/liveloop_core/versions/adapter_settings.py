"""Settings that shape an adapter. Training goes on from a stored one, so they cannot change under it."""

from liveloop_core.config import PolicyConfig
from liveloop_core.errors import ConfigError
from liveloop_proto.v1.version_pb2 import Manifest


def require_in_effect(config: PolicyConfig, head: Manifest) -> None:
    """`head` is the version that training goes on from."""
    policy = head.instance
    is_full = any(part.HasField("full") for name, part in head.components.items() if name != "critic")
    if is_full and config.adapter_settings and not config.has_large_versions:
        raise ConfigError(f"{policy}@{head.version} is full weights: set train.lora_rank = 0")
    ranks = {part.lora.rank for part in head.components.values() if part.HasField("lora")}
    # Full weights take an adapter in, whatever its shape.
    if not ranks or config.has_large_versions:
        return
    for key, wanted in config.adapter_settings.items():
        before = head.adapter_settings.get(key)
        if key == "lora_rank":
            # An imported adapter keeps its rank under any setting, so a setting that stays is let be.
            is_unchanged = wanted == before if before else key not in config.train.model_fields_set
            if is_unchanged or ranks == {int(wanted)}:
                continue
            before = str(max(ranks))
        elif before in (None, wanted):
            continue
        raise ConfigError(
            f"policies.{policy}: train.{key} = {wanted} has no effect, as training goes on from version "
            f"{head.version}, which has {before}. Set it back. To start again from the base model, then run "
            f"`liveloop pause {policy}` and `liveloop rollback {policy} --to 0` before you change it, or "
            "give the policy a new name"
        )
