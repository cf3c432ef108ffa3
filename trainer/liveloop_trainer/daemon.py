"""The trainer process: a thread per policy, which starts again from what is committed after any fault."""

import json
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from liveloop_core.config import (
    AnyPolicy,
    Config,
    ControlConfig,
    DiffusionConfig,
    LanguageConfig,
    PolicyConfig,
    WorkflowConfig,
)
from liveloop_core.errors import BadVersion, NotFound
from liveloop_core.redaction import redact
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import LeaseLost, RedisError
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.store import Store
from liveloop_core.versions.workflows import workflow_base
from liveloop_policies.families import make_scorer
from liveloop_proto.v1.version_pb2 import Base
from liveloop_trainer.checks.audit import Arrivals
from liveloop_trainer.distributed.launch import is_distributed
from liveloop_trainer.graders.consumer import grading
from liveloop_trainer.hindsight import HindsightLearner
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.loop import Training
from liveloop_trainer.relay import Relay

if TYPE_CHECKING:
    from liveloop_trainer.distributed.ranks import Ranks

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class _Duty:
    """What the trainer does for one policy, for as long as it holds the lease."""

    registry: Registry
    config: PolicyConfig
    base: Base
    components: list[str]
    begin: Callable[[Lease], Training | Relay]


def run_trainer(
    config: Config,
    client: Redis,
    store: Store,
    stop: threading.Event,
    on_loaded: Callable[[], None] = lambda: None,
) -> None:
    """Train every policy until `stop` is set. An update under way is finished first."""
    if not is_distributed():
        _train_all(config, client, store, stop, on_loaded, None)
        return
    from liveloop_trainer.distributed.ranks import joined  # FSDP takes a second to import

    with joined(config, store, stop) as ranks:
        if ranks.link.rank:
            ranks.follow(on_loaded)
        else:
            with ranks.leading():
                _train_all(config, client, store, stop, on_loaded, ranks)


def _train_all(
    config: Config,
    client: Redis,
    store: Store,
    stop: threading.Event,
    on_loaded: Callable[[], None],
    ranks: "Ranks | None",
) -> None:
    arrivals = {name: Arrivals() for name in config.policies}
    duties = {
        name: _duty(Registry(client, store, name), policy, arrivals, ranks)
        for name, policy in config.policies.items()
    }
    if ranks:
        ranks.announce_loaded()
    on_loaded()
    with ThreadPoolExecutor(len(duties), "trainer") as pool:
        runs = [pool.submit(_keep_training, duty, client, stop) for duty in duties.values()]
        try:
            wait(runs, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for run in runs:
        run.result()


def _duty(
    registry: Registry, config: AnyPolicy, arrivals: Mapping[str, Arrivals], ranks: "Ranks | None"
) -> _Duty:
    name = registry.instance
    if isinstance(config, WorkflowConfig):
        relay = partial(Relay, instance=name, config=config, arrivals=arrivals, store=registry.store)
        return _Duty(registry, config, workflow_base(config), [], relay)
    if ranks and name in ranks.parts:
        from liveloop_trainer.distributed.checkpoint import sharded_learner

        learner = sharded_learner(ranks, name, registry.store)
    else:
        learner = _make_learner(config, registry.store)
    training = partial(Training, learner, registry, config=config, arrivals=arrivals[name])
    return _Duty(registry, config, learner.scorer.base, learner.scorer.components, training)


def _make_learner(config: LanguageConfig | ControlConfig | DiffusionConfig, store: Store) -> Learner:
    if isinstance(config, DiffusionConfig):
        from liveloop_trainer.denoising import DenoisingLearner  # diffusers takes seconds to import

        return DenoisingLearner(config, store)
    if isinstance(config, ControlConfig) and config.train.algorithm == "hindsight":
        return HindsightLearner(config)
    return Learner(make_scorer(config), config.train)


def _keep_training(duty: _Duty, client: Redis, stop: threading.Event) -> None:
    registry = duty.registry
    lease, reported = Lease(client, registry.instance), ""
    while not stop.is_set():
        obstacle = ""
        try:
            registry.open(duty.base, duty.components)
            lease.give_up()  # a Redis that was down comes back with the last lease still in it
            lease = Lease(client, registry.instance)
            if lease.acquire():
                with grading(lease, registry.instance, duty.config.rewards, registry.store):
                    duty.begin(lease).run(stop)
            else:
                obstacle = "another trainer holds its lease"
        except LeaseLost:
            obstacle = "its lease was lost"
        except RedisError as error:
            obstacle = f"Redis fails: {error}"
        except OSError as error:
            obstacle = f"the store fails: {error}"
            _report_failure(lease, obstacle)
        except NotFound as error:  # Redis lost its data, and the next round restores it from the store
            obstacle = str(error)
        except BadVersion as error:
            obstacle = f"{error}; `liveloop rollback` goes back to an earlier version"
            _report_failure(lease, obstacle)
        finally:
            lease.give_up()
        if obstacle and obstacle != reported:
            logger.warning("training of %s waits: %s", registry.instance, obstacle)
        reported = obstacle
        stop.wait(_RETRY_SECONDS)


def _report_failure(lease: Lease, reason: str) -> None:
    report = {
        "outcome": "failed",
        "reason": redact(reason),
        "time_ms": now_ms(),
        "version": None,
        "parity_error": None,
    }
    with suppress(RedisError, LeaseLost):
        lease.apply(Change(commands=[("HSET", lease.keys.reports, "last_update", json.dumps(report))]))
