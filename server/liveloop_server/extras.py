"""Taking the trainer's jobs for extra samples, whenever the engine has room to spare."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from redis import RedisError

from liveloop_core.errors import Overloaded, Unavailable
from liveloop_core.extras import take_job
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.language.transcripts import order_extras
from liveloop_server.policy import Policy
from liveloop_server.service import Service

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1


@asynccontextmanager
async def filling_groups(service: Service) -> AsyncIterator[None]:
    """Extras that are under way when the block ends are abandoned."""
    policies = [policy for policy in service.policies.values() if policy.config.rewards.group_size > 1]
    takers = [asyncio.create_task(_take_jobs(policy)) for policy in policies]
    try:
        yield
    finally:
        for taker in takers:
            taker.cancel()
        await asyncio.gather(*takers, return_exceptions=True)


async def _take_jobs(policy: Policy) -> None:
    most = policy.config.rewards.group_size - 1
    async with asyncio.TaskGroup() as jobs:
        while True:
            if policy.is_ready and policy.room.has_spare(most) and (record := await _next_job(policy)):
                while not policy.room.has_spare(most):  # a request came while Redis was asked
                    await asyncio.sleep(_IDLE_SECONDS)
                job = jobs.create_task(_sample(policy, record))
                await asyncio.sleep(0)
                if not policy.room.is_lent_to(job):  # it waits for a swap, and more would only pile up
                    await asyncio.wait([job])
            else:
                await asyncio.sleep(_IDLE_SECONDS)


async def _next_job(policy: Policy) -> Record | None:
    try:
        return await asyncio.to_thread(take_job, policy.client, policy.name)
    except RedisError:
        return None  # the outbox reports an outage
    except Exception as error:
        logger.warning("%s: a job for extra samples cannot be read: %r", policy.name, error)
        return None


async def _sample(policy: Policy, record: Record) -> None:
    try:
        with suppress(Overloaded, Unavailable):
            await policy.sample_extras(order_extras(record))
    except Exception as error:  # the group closes without them
        logger.warning("%s gets no extra samples: %r", record.id, error)
