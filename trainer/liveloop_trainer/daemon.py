"""The trainer process: a thread per policy, which starts again from what is committed after any fault."""

import json
import logging
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress

from redis import RedisError

from liveloop_core.config import AnyPolicy, Config, ControlConfig, PolicyConfig
from liveloop_core.connection import Redis
from liveloop_core.errors import BadVersion, NotFound
from liveloop_core.registry import Registry
from liveloop_core.store import Store
from liveloop_core.transaction import Change, LeaseLost
from liveloop_core.units import now_ms
from liveloop_policies.families import make_scorer
from liveloop_trainer.graders.consumer import grading
from liveloop_trainer.hindsight import HindsightLearner
from liveloop_trainer.learner import Learner
from liveloop_trainer.lease import Lease
from liveloop_trainer.training import Training

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


def run_trainer(
    config: Config,
    client: Redis,
    store: Store,
    stop: threading.Event,
    on_loaded: Callable[[], None] = lambda: None,
) -> None:
    """Train every policy until `stop` is set. An update under way is finished first."""
    learners = {name: _make_learner(policy) for name, policy in config.policies.items()}
    on_loaded()
    with ThreadPoolExecutor(len(learners), "trainer") as pool:
        runs = [
            pool.submit(
                _keep_training, learner, client, Registry(client, store, name), config.policies[name], stop
            )
            for name, learner in learners.items()
        ]
        try:
            wait(runs, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for run in runs:
        run.result()


def _make_learner(config: AnyPolicy) -> Learner:
    if isinstance(config, ControlConfig) and config.train.algorithm == "hindsight":
        return HindsightLearner(config)
    return Learner(make_scorer(config), config.train)


def _keep_training(
    learner: Learner, client: Redis, registry: Registry, config: PolicyConfig, stop: threading.Event
) -> None:
    lease, reported = Lease(client, registry.instance), ""
    while not stop.is_set():
        obstacle = ""
        try:
            registry.open(learner.scorer.base, learner.scorer.components)
            lease.give_up()  # a Redis that was down comes back with the last lease still in it
            lease = Lease(client, registry.instance)
            if lease.acquire():
                with grading(lease, registry.instance, config.rewards):
                    Training(learner, registry, lease, config).run(stop)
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
        "reason": reason,
        "time_ms": now_ms(),
        "version": None,
        "parity_error": None,
    }
    with suppress(RedisError, LeaseLost):
        lease.apply(Change(commands=[("HSET", lease.keys.reports, "last_update", json.dumps(report))]))
