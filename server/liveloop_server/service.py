"""One replica: its policies and its way to the log. The transports are thin skins over this."""

import os
import re
import secrets
import socket
from pathlib import Path

from liveloop_core.config import Config
from liveloop_core.connection import Redis
from liveloop_core.errors import NotFound
from liveloop_core.store import Store
from liveloop_policies.families import make_samplers
from liveloop_server.outbox import Outbox
from liveloop_server.policy import Policy, Surroundings
from liveloop_server.spool import Spool


class Service:
    def __init__(self, config: Config, client: Redis, store: Store, spool: Path) -> None:
        """Loads every model, and so takes long."""
        self.replica_id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self.outbox = Outbox(client, Spool(spool))
        self.policies: dict[str, Policy] = {}
        around = Surroundings(self.replica_id, client, store, self.outbox, spool.parent)
        try:
            for name, sampler in make_samplers(config.policies).items():
                self.policies[name] = Policy(name, config.policies[name], sampler, around)
            for policy in self.policies.values():
                policy.follower.start()
        except BaseException:
            self.close()
            raise

    def find(self, name: str) -> Policy:
        """By name, or by its model's id where only one policy serves that model."""
        if name in self.policies:
            return self.policies[name]
        serving = [policy for policy in self.policies.values() if policy.config.model == name]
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

    def unready(self) -> list[str]:
        return [name for name, policy in self.policies.items() if not policy.is_ready]

    def close(self) -> None:
        for policy in self.policies.values():
            policy.follower.stop()
        for policy in self.policies.values():
            policy.sampler.close()
        self.outbox.close()
