"""The trainer process: a thread per policy, which starts again from what is committed after any fault."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from liveloop_core.config import (
    Config,
    PolicyConfig,
)
from liveloop_core.errors import BadVersion, NotFound
from liveloop_core.log.updates import UpdateLog
from liveloop_core.monitoring.config_changes import report_trainer
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import LeaseLost, RedisError
from liveloop_core.redis.lease import Lease
from liveloop_core.versions.former import remember_settings
from liveloop_core.versions.ownership import owning
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.store import Store
from liveloop_core.versions.workflows import workflow_base
from liveloop_policies.families import make_scorer, plan_scorers
from liveloop_policies.growing import continued
from liveloop_policies.interfaces import Scorer
from liveloop_proto.v1.version_pb2 import Base
from liveloop_trainer.algorithms.user_loss import LossFailure
from liveloop_trainer.checks.audit import Arrivals
from liveloop_trainer.distributed.launch import is_distributed
from liveloop_trainer.former import keep_trimming_former
from liveloop_trainer.graders.staff import Staff
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.loop import TrainingLoop
from liveloop_trainer.relay import Relay
from liveloop_trainer.reporting.reports import describe_obstacle
from liveloop_trainer.scrubbing import keep_scrubbing
from liveloop_trainer.trackers.feed import Trackers

if TYPE_CHECKING:
    from liveloop_trainer.distributed.ranks import Ranks

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_LOSS_RETRY_SECONDS = 30.0  # each try costs a pass through the model


@dataclass(frozen=True)
class _Job:
    """What the trainer does for one policy, for as long as it holds the lease."""

    registry: Registry
    config: PolicyConfig
    base: Base
    components: list[str]
    staff: Staff
    begin: Callable[[Lease], TrainingLoop | Relay]


def run_trainer(
    config: Config,
    client: Redis,
    store: Store,
    stop: threading.Event,
    on_loaded: Callable[[], None] = lambda: None,
    trackers: Trackers | None = None,
) -> None:
    """Train every policy until `stop` is set. An update under way is finished first."""
    trackers = trackers or Trackers()
    if not is_distributed():
        with owning(client, store, config.policies):
            _train_all(config, client, store, stop, on_loaded, trackers, None)
        return
    from liveloop_trainer.distributed.ranks import joined  # FSDP takes a second to import

    with joined(config, store, stop) as ranks:
        if ranks.link.rank:
            ranks.follow(on_loaded)
        else:
            with ranks.leading(), owning(client, store, config.policies):
                _train_all(config, client, store, stop, on_loaded, trackers, ranks)


def _train_all(
    config: Config,
    client: Redis,
    store: Store,
    stop: threading.Event,
    on_loaded: Callable[[], None],
    trackers: Trackers,
    ranks: "Ranks | None",
) -> None:
    config = continued(config, store)
    arrivals = {name: Arrivals() for name in config.policies}
    unsharded = {name: own for name, own in config.policies.items() if not ranks or name not in ranks.parts}
    scorers = {
        name: make_scorer(planned, store, placement)
        for name, (planned, placement) in plan_scorers(unsharded).items()
        if not planned.stage_names
    }
    jobs = {
        name: _make_job(Registry(client, store, name), config, arrivals, scorers, ranks)
        for name in config.policies
    }
    if ranks:
        ranks.announce_loaded()
    on_loaded()
    with ThreadPoolExecutor(len(jobs) + 2, "trainer") as pool:
        runs = [pool.submit(_keep_training, job, client, trackers, stop) for job in jobs.values()]
        runs.append(pool.submit(keep_trimming_former, client, store, jobs.keys(), stop))
        runs.append(pool.submit(keep_scrubbing, client, jobs.keys(), stop))
        try:
            wait(runs, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for run in runs:
        run.result()


def _make_job(
    registry: Registry,
    whole: Config,
    arrivals: Mapping[str, Arrivals],
    scorers: Mapping[str, Scorer],
    ranks: "Ranks | None",
) -> _Job:
    name = registry.instance
    config = whole.policies[name]
    if config.stage_names:
        batch_size = max(whole.policies[stage].train.batch_size for stage in config.stage_names)
        relay = partial(
            Relay,
            instance=name,
            config=config,
            arrivals=arrivals,
            batch_size=batch_size,
            store=registry.store,
        )
        return _Job(registry, config, workflow_base(config), [], Staff(config, registry.store), relay)
    if ranks and name in ranks.parts:
        from liveloop_trainer.distributed.checkpoint import sharded_learner

        learner = sharded_learner(ranks, name)
    else:
        learner = Learner(scorers[name], config.train)
    staff = Staff(config, registry.store, learner.scorer)
    loop = partial(
        TrainingLoop, learner, registry, config=config, arrivals=arrivals[name], between=staff.use_model
    )
    return _Job(registry, config, learner.scorer.base, learner.scorer.components, staff, loop)


def _keep_training(job: _Job, client: Redis, trackers: Trackers, stop: threading.Event) -> None:
    registry = job.registry
    lease = Lease(client, registry.instance)
    reported = ""
    while not stop.is_set():
        obstacle = ""
        pause = _RETRY_SECONDS
        try:
            registry.open(job.base, job.components)
            remember_settings(client, registry.instance, job.config)
            lease.give_up()  # a Redis that was down comes back with the last lease still in it
            lease = Lease(client, registry.instance)
            if lease.acquire():
                report_trainer(client, registry.instance, job.config, registry.release().version)
                if not job.config.stage_names:  # a workflow's curves are its stages'
                    trackers.lead(registry)
                with job.staff.working(lease):
                    job.begin(lease).run(stop)
            else:
                obstacle = "another trainer holds its lease"
        except LeaseLost:
            obstacle = "its lease was lost"
        except RedisError as error:
            obstacle = f"Redis fails: {error}"
        except OSError as error:
            obstacle = f"the store fails: {error}"
            _report_obstacle(lease, obstacle)
        except NotFound as error:  # Redis lost its data, and the next round restores it from the store
            obstacle = str(error)
        except BadVersion as error:
            obstacle = f"{error}; `liveloop rollback` goes back to an earlier version"
            _report_obstacle(lease, obstacle)
        except LossFailure as error:
            obstacle = f"{error}; the batch waits until the trainer is started with a loss that works"
            pause = _LOSS_RETRY_SECONDS
            _report_obstacle(lease, obstacle)
        finally:
            lease.give_up()
        if obstacle:  # another trainer may take the lease meanwhile
            trackers.stand_by(registry.instance)
        if obstacle and obstacle != reported:
            logger.warning("training of %s waits: %s", registry.instance, obstacle)
        reported = obstacle
        stop.wait(pause)


def _report_obstacle(lease: Lease, reason: str) -> None:
    with suppress(RedisError, LeaseLost):
        UpdateLog(lease).report_failure(describe_obstacle(reason))
