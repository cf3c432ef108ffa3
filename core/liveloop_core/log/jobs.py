"""Inferences that outlast their request. The replica that runs one shares its state with the others."""

import json
from typing import Any

from liveloop_core.formats import require_known
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys

Json = dict[str, Any]


class SharedJobs:
    def __init__(self, client: Redis, instance: str) -> None:
        self._client = client
        self._keys = Keys(instance)

    def share(self, inference_id: str, state: Json, lifetime_seconds: float) -> bool:
        """Says whether another replica has asked for the job to be cancelled."""
        key = self._keys.job(inference_id)
        pipeline = self._client.pipeline()
        pipeline.hset(key, "state", json.dumps(state))
        pipeline.pexpire(key, int(lifetime_seconds * 1000))
        pipeline.hexists(key, "cancel")
        return bool(pipeline.execute()[-1])

    def state(self, inference_id: str) -> Json | None:
        """As it was last shared. None if it never was, or has expired."""
        text = self._client.hget(self._keys.job(inference_id), "state")
        if not text:
            return None
        state: Json = json.loads(text)
        require_known("a video job", state["format"])
        return state

    def ask_to_cancel(self, inference_id: str) -> None:
        """The replica that runs it finds out when it next shares the state."""
        self._client.hset(self._keys.job(inference_id), "cancel", 1)
