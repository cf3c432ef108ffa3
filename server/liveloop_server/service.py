"""One replica: its policies and its way to the log. The transports are thin skins over this."""

import os
import re
import secrets
import socket
from pathlib import Path
from typing import cast

import torch

from liveloop_core.config import AnyPolicy, Config, ControlConfig, LanguageConfig
from liveloop_core.connection import Redis
from liveloop_core.errors import InvalidRequest, NotFound
from liveloop_core.store import Store
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.families import make_samplers
from liveloop_policies.interfaces import Holder
from liveloop_server.control.policy import ControlPolicy
from liveloop_server.outbox import Outbox
from liveloop_server.policy import LanguagePolicy, Policy, Surroundings
from liveloop_server.spool import Spool


class Service:
    def __init__(self, config: Config, client: Redis, store: Store, spool: Path) -> None:
        """Loads every model, and so takes long."""
        self.replica_id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self.outbox = Outbox(client, Spool(spool))
        self.policies: dict[str, Policy] = {}
        # Without a language policy nothing that reads text is imported: it takes seconds.
        self.has_language = any(isinstance(own, LanguageConfig) for own in config.policies.values())
        if not self.has_language:
            torch.set_num_threads(1)  # small networks lose more to waking threads than they gain
        around = Surroundings(self.replica_id, client, store, self.outbox, spool.parent)
        try:
            for name, sampler in make_samplers(config.policies).items():
                self.policies[name] = _serve(name, config.policies[name], sampler, around)
            for policy in self.policies.values():
                policy.follower.start()
        except BaseException:
            self.close()
            raise

    @property
    def language_policies(self) -> list[LanguagePolicy]:
        return [policy for policy in self.policies.values() if isinstance(policy, LanguagePolicy)]

    def find(self, name: str) -> Policy:
        """By name, or by its model's id where only one policy serves that model."""
        if name in self.policies:
            return self.policies[name]
        serving = [policy for policy in self.language_policies if policy.config.model == name]
        if len(serving) == 1:
            return serving[0]
        raise NotFound(
            f"the model {name!r:.200} does not exist; this server has {', '.join(self.policies)}",
            param="model",
            code="model_not_found",
        )

    def resolve(self, model: str) -> tuple[Policy, int | None]:
        """The policy that `policy` or `policy@N` names, and N."""
        if match := re.fullmatch(r"(.+)@([0-9]{1,9})", model):
            return self.find(match[1]), int(match[2])
        return self.find(model), None

    def resolve_language(self, model: str) -> tuple[LanguagePolicy, int | None]:
        policy, version = self.resolve(model)
        if not isinstance(policy, LanguagePolicy):
            message = (
                f"{policy.name} is a control policy, and writes no text: call /v1/policies/{policy.name}/act"
            )
            raise InvalidRequest(message, param="model", code="wrong_kind")
        return policy, version

    def resolve_control(self, model: str) -> tuple[ControlPolicy, int | None]:
        policy, version = self.resolve(model)
        if not isinstance(policy, ControlPolicy):
            message = f"{policy.name} is a language policy, and takes no steps: call /v1/chat/completions"
            raise InvalidRequest(message, param="policy", code="wrong_kind")
        return policy, version

    def unready(self) -> list[str]:
        return [name for name, policy in self.policies.items() if not policy.is_ready]

    def close(self) -> None:
        for policy in self.policies.values():
            policy.follower.stop()
        for policy in self.policies.values():
            policy.sampler.close()
        self.outbox.close()


def _serve(name: str, config: AnyPolicy, sampler: Holder, around: Surroundings) -> Policy:
    if isinstance(config, ControlConfig):
        return ControlPolicy(name, config, cast(ControlSampler, sampler), around)
    return LanguagePolicy(name, config, sampler, around)
