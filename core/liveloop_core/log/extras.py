"""The queue through which the trainer asks any replica for extra samples of a served prompt."""

from liveloop_core.formats import decode, encode
from liveloop_core.log.ledger import Ledger
from liveloop_core.redis.connection import Redis, server_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.record_pb2 import ExtrasJob, Record

MAX_JOBS = 1024
JOB_MS = 30_000  # how long a job waits for a replica


def ask_for_extras(change: Change, keys: Keys, entry: str, record: Record, now_ms: int) -> None:
    """A full queue loses its oldest job."""
    job = ExtrasJob(entry=entry, inference_id=record.id, expires_ms=now_ms + JOB_MS)
    change.add("LPUSH", keys.extras, encode(job))
    change.add("LTRIM", keys.extras, 0, MAX_JOBS - 1)
    change.add("PEXPIRE", keys.extras, JOB_MS)


def take_job(client: Redis, instance: str) -> Record | None:
    """The record to sample again. The newest goes first, as its group is the least stale."""
    keys = Keys(instance)
    while data := client.lpop(keys.extras):
        job = decode(ExtrasJob, data)
        if job.expires_ms <= server_time_ms(client, keys):
            continue
        record = Ledger(client, instance).records([job.entry]).get(job.inference_id)
        if record:
            return record
    return None
