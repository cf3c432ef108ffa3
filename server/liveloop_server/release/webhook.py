"""Posting the audit log to a webhook: in order, and each decision at least once. Blocks."""

import logging
import time
from urllib.parse import urlsplit

import httpx

from liveloop_core.redis.lease import Lease
from liveloop_core.versions.decisions import Json, mark_notified, next_unnotified
from liveloop_server.policy import Policy

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10.0
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0


class Webhook:
    def __init__(self, policy: Policy, url: str) -> None:
        self._policy = policy
        self._url = url
        self._pause = _FIRST_PAUSE
        self._retry_at = 0.0

    def step(self, lease: Lease) -> bool:
        """Says whether a decision was dealt with."""
        if time.monotonic() < self._retry_at:
            return False
        decision = next_unnotified(lease, self._policy.started_ms)
        if decision is None:
            return False
        trouble = self._post(decision)
        if trouble:
            logger.warning("the webhook of %s fails, and is tried again: %s", self._policy.name, trouble)
            self._retry_at = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            return False
        self._pause = _FIRST_PAUSE
        mark_notified(lease, decision["id"])
        return True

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
