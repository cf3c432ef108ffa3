"""Release decisions that nobody asks for. They are taken in the servers, so they outlive the trainer."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from liveloop_core.errors import LiveloopError
from liveloop_core.redis.errors import LeaseLost, RedisError
from liveloop_core.redis.lease import RELEASE_CONTROLLER, Lease
from liveloop_core.versions import release as releases
from liveloop_core.versions.webhooks import webhook_url
from liveloop_core.versions.workflows import stage_versions
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.gates.evaluation import Evaluation
from liveloop_server.monitoring.observer import Observer
from liveloop_server.policy import Policy
from liveloop_server.release import moving
from liveloop_server.release.holdback import Holdback
from liveloop_server.release.trials import Trials
from liveloop_server.release.watcher import Watcher
from liveloop_server.release.webhook import Webhook
from liveloop_server.service import Service

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_RENEW_SECONDS = 1.0
_STOP_SECONDS = 5.0


@asynccontextmanager
async def controlling_releases(service: Service) -> AsyncIterator[None]:
    controllers = [ReleaseController(service, policy) for policy in service.policies.values()]
    try:
        yield
    finally:
        await asyncio.gather(*(asyncio.to_thread(controller.stop) for controller in controllers))


class ReleaseController:
    """Every replica runs one for each policy. The one that holds the lease decides."""

    def __init__(self, service: Service, policy: Policy) -> None:
        config = policy.config.own_release
        self._policy = policy
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._stop = threading.Event()
        self._lease: Lease | None = None  # a new one each time that it is gained
        self._evaluation = Evaluation(service, policy, config.evaluation) if config.evaluation else None
        self._parts: list[Trials | Holdback] = []
        self._parts_lease: Lease | None = None  # the one that they were made under

        self._watcher: Watcher | None = None

        # The lease has a thread of its own, since a version can take long to load.
        duties: dict[Callable[[], bool | None], float] = {
            self._keep_lease: _RENEW_SECONDS,
            self._watch: _LOOK_SECONDS,
        }
        observer = Observer(policy, service.replica_id)
        duties[lambda: observer.step(self._lease)] = _LOOK_SECONDS
        if config.has_trials or config.holdback.share or config.min_interval:
            duties[self._decide] = _LOOK_SECONDS
        url = webhook_url(config)
        if url:
            duties[partial(self._notify, Webhook(policy, url))] = _LOOK_SECONDS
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
        if self._lease:
            self._lease.give_up()

    def _keep_lease(self) -> None:
        """Renew it, or take it if it is free."""
        if self._lease:
            with suppress(LeaseLost):
                self._lease.renew()
                return
        lease = Lease(self._policy.client, self._policy.name, RELEASE_CONTROLLER)
        self._lease = lease if lease.acquire() else None

    def _notify(self, webhook: Webhook) -> bool:
        lease = self._lease
        return lease is not None and webhook.step(lease)

    def _watch(self) -> bool:
        """After any fault it begins again from what is stored."""
        lease = self._lease
        watcher = self._watcher
        self._watcher = None
        if lease is None:
            return False
        if not watcher or watcher.lease is not lease:
            watcher = Watcher(self._policy, lease)
        has_more = watcher.step()
        self._watcher = watcher
        if self._policy.stages:
            self._lend(self._policy.registry.release())
        return has_more

    def _decide(self) -> bool:
        """After any fault the parts begin again from what is stored."""
        lease = self._lease  # read once, since another thread replaces it
        if lease is not self._parts_lease:
            self._drop_parts()
        if lease is None:
            return False
        try:
            self._parts = self._parts or self._make_parts(lease)
            release = self._advance()
            self._lend(release)
            return max(part.step(self._policy.registry.release()) for part in self._parts)
        except BaseException:
            self._drop_parts()
            raise

    def _make_parts(self, lease: Lease) -> list[Trials | Holdback]:
        self._parts_lease = lease
        trials = Trials(self._policy, lease, self._evaluation, self._loop)
        return [trials, Holdback(self._policy, lease)] if self._config.holdback.share else [trials]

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
                has_more = bool(duty())
                reported = ""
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
