"""Posting the audit log to a webhook: in order, and each decision at least once. Blocks."""

import logging
import time
from urllib.parse import urlsplit

import httpx

from liveloop_core.log.events import read_events
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.decisions import Json
from liveloop_server.policy import Policy

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


class Webhook:
    def __init__(self, policy: Policy, url: str) -> None:
        self._policy, self._keys, self._url = policy, Keys(policy.name), url
        self._pause, self._retry_at = _FIRST_PAUSE, 0.0

    def step(self, lease: Lease) -> bool:
        """Says whether a decision was dealt with."""
        client = self._policy.client
        if time.monotonic() < self._retry_at:
            return False
        if not (last := client.get(self._keys.notified)):  # a new webhook gets no old news
            self._note(last := b"%d" % self._policy.started_ms, lease)
        for decision in read_events(client, self._keys.decisions, 1, last.decode()):
            if trouble := self._post(decision):
                logger.warning("the webhook of %s fails, and is tried again: %s", self._policy.name, trouble)
                self._retry_at = time.monotonic() + self._pause
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
                return False
            self._pause = _FIRST_PAUSE
            self._note(decision["id"], lease)
            return True
        return False

    def _note(self, last: str | bytes, lease: Lease) -> None:
        """A full Redis would refuse a plain SET."""
        lease.apply(Change(commands=[("SET", self._keys.notified, last)]))

    def _post(self, decision: Json) -> str | None:
        """What went wrong, if another try may help. An error's own text could hold the URL."""
        is_remote = urlsplit(self._url).hostname not in ("127.0.0.1", "localhost", "::1")
        try:
            with httpx.stream(
                "POST", self._url, json=decision, timeout=_TIMEOUT_SECONDS, trust_env=is_remote
            ) as reply:
                status = reply.status_code
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            return type(error).__name__
        if status in (408, 429) or status >= 500:
            return f"it answers {status}"
        if status >= 300:
            logger.error("the webhook of %s refuses a decision with %d", self._policy.name, status)
        return None
