"""Taking the trainer's jobs for extra samples, whenever the engine has room to spare."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from liveloop_core.errors import Overloaded, Unavailable
from liveloop_core.log.extras import JOB_MS, take_job
from liveloop_core.redis.errors import RedisError
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.language.policy import LanguagePolicy
from liveloop_server.language.transcripts import order_extras
from liveloop_server.service import Service

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1


@dataclass(frozen=True)
class _Job:
    record: Record
    deadline: float  # for starting again, after a request has taken its room


@asynccontextmanager
async def filling_groups(service: Service) -> AsyncIterator[None]:
    """Extras that are under way when the block ends are abandoned."""
    policies = [policy for policy in service.language_policies if policy.config.rewards.group_size > 1]
    takers = [asyncio.create_task(_take_jobs(policy)) for policy in policies]
    try:
        yield
    finally:
        for taker in takers:
            taker.cancel()
        await asyncio.gather(*takers, return_exceptions=True)


async def _take_jobs(policy: LanguagePolicy) -> None:
    most = policy.config.rewards.group_size - 1
    put_off: list[_Job] = []  # they go first, so there are never more than were running
    async with asyncio.TaskGroup() as tasks:
        while True:
            put_off[:] = [job for job in put_off if job.deadline > time.monotonic()]
            has_room = policy.is_ready and policy.capacity.has_spare(most)
            if has_room and (job := put_off.pop() if put_off else await _next_job(policy)):
                task = tasks.create_task(_sample(policy, job, put_off))
                await asyncio.sleep(0)
                if not policy.capacity.is_lent_to(task):  # it waits for a swap, and more would only pile up
                    await asyncio.wait([task])
            else:
                await asyncio.sleep(_IDLE_SECONDS)


async def _next_job(policy: LanguagePolicy) -> _Job | None:
    try:
        record = await asyncio.to_thread(take_job, policy.client, policy.name)
        return _Job(record, time.monotonic() + JOB_MS / 1000) if record else None
    except RedisError:
        return None  # the outbox reports an outage
    except Exception as error:
        logger.warning("%s: a job for extra samples cannot be read: %r", policy.name, error)
        return None


async def _sample(policy: LanguagePolicy, job: _Job, put_off: list[_Job]) -> None:
    try:
        with suppress(Overloaded, Unavailable):
            pictures = await policy.pictures.recall(job.record.language)
            if not await policy.sample_extras(order_extras(job.record, pictures)):
                put_off.append(job)
    except asyncio.CancelledError:
        put_off.append(job)
        raise
    except Exception as error:  # the group closes without them
        logger.warning("%s gets no extra samples: %r", job.record.id, error)
