"""Release decisions that nobody asks for. They are taken in the servers, so they outlive the trainer."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from redis import RedisError

from liveloop_core.errors import LiveloopError
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import LeaseLost
from liveloop_core.versions import release as releases
from liveloop_core.versions.webhooks import webhook_url
from liveloop_core.versions.workflows import stage_versions
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.gates.evaluation import Evaluation
from liveloop_server.policy import Policy
from liveloop_server.release import moving
from liveloop_server.release.holdback import Holdback
from liveloop_server.release.lease import LEASE_MS, StewardLease
from liveloop_server.release.trials import Trials
from liveloop_server.release.webhook import Webhook
from liveloop_server.service import Service

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_STOP_SECONDS = 5.0


@asynccontextmanager
async def stewarding(service: Service) -> AsyncIterator[None]:
    stewards = [Steward(service, policy) for policy in service.policies.values()]
    try:
        yield
    finally:
        await asyncio.gather(*(asyncio.to_thread(steward.stop) for steward in stewards))


class Steward:
    def __init__(self, service: Service, policy: Policy) -> None:
        self._policy, self._config = policy, policy.config.own_release
        self._loop, self._stop = asyncio.get_running_loop(), threading.Event()
        self._lease, self._term = StewardLease(policy.client, Keys(policy.name)), ""
        config, url = self._config, webhook_url(self._config)
        self._evaluation = Evaluation(service, policy, config.evaluation) if config.evaluation else None
        self._parts: list[Trials | Holdback] = []
        duties: dict[Callable[[], bool | None], float] = {}
        if config.has_trials or config.holdback.share or config.min_interval:
            duties[self._decide] = _LOOK_SECONDS
        if url:
            duties[Webhook(policy, self._lease, url).step] = _LOOK_SECONDS
        if duties:  # the lease has a thread of its own, since a version can take long to load
            duties[self._lease.keep] = LEASE_MS / 5000
        self._threads = [
            threading.Thread(target=self._repeat, args=duty, daemon=True) for duty in duties.items()
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(_STOP_SECONDS)
        self._drop_parts()
        self._lease.give_up()

    def _decide(self) -> bool:
        """After any fault the parts begin again from what is stored."""
        if self._term != self._lease.term:
            self._drop_parts()
        if not self._lease.term:
            return False
        try:
            self._parts = self._parts or self._make_parts()
            release = self._advance()
            self._lend(release)
            return max(part.step(self._policy.registry.release()) for part in self._parts)
        except BaseException:
            self._drop_parts()
            raise

    def _make_parts(self) -> list[Trials | Holdback]:
        self._term, policy = self._lease.term, self._policy
        trials = Trials(policy, self._lease, self._evaluation, self._loop)
        return [trials, Holdback(policy, self._lease)] if self._config.holdback.share else [trials]

    def _drop_parts(self) -> None:
        for part in self._parts:
            if isinstance(part, Trials):
                part.close()
        self._parts = []

    def _advance(self) -> Release:
        release = self._policy.registry.release()
        if releases.advance(release, self._config) == release:
            return release
        return moving.decide(self._policy, lambda now: releases.advance(now, self._config), None)

    def _lend(self, release: Release) -> None:
        """A workflow's stages run ahead of it, and must keep what it serves or may go back to."""
        policy = self._policy
        for name, stage in policy.stages.items():
            served = {*releases.in_play(release), *release.history[-stage.config.kept_versions :]}
            manifests = policy.registry.manifests_of(list(served))
            needed = sorted({stage_versions(manifest, [name])[name] for manifest in manifests})
            if stage.registry.release().lent[policy.name].versions != needed:
                moving.decide(stage, partial(releases.lend, borrower=policy.name, versions=needed), None)

    def _repeat(self, duty: Callable[[], bool | None], seconds: float) -> None:
        reported = ""
        while not self._stop.is_set():
            has_more = False
            try:
                has_more, reported = bool(duty()), ""
            except (RedisError, LeaseLost, moving.Overtaken):
                pass  # the follower reports an outage
            except Exception as error:
                if str(error) != reported:
                    is_expected = isinstance(error, LiveloopError | OSError)
                    logger.warning(
                        "decisions on %s wait: %s", self._policy.name, error, exc_info=not is_expected
                    )
                reported = str(error)
            self._stop.wait(0 if has_more else seconds)
