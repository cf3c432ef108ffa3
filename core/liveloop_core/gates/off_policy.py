"""The off-policy gate's evidence in Redis, and what it makes of a candidate.

The evidence is a hash: `format`, `trial`, `samples`, and for each batch `from:<its first sample's number>`,
which holds a JSON list of `Weighed` rows.
"""

import json
from collections.abc import Sequence

from liveloop_core.config import OffPolicyConfig
from liveloop_core.formats import FORMAT, require_known
from liveloop_core.gates.gating import Interval, judge_difference
from liveloop_core.gates.importance import Estimate, Weighed, estimate
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change
from liveloop_core.units import format_duration, now_ms
from liveloop_core.versions.decisions import Finding, Json
from liveloop_proto.v1.version_pb2 import Trial

MIN_UNITS = 10

_KEPT_MS = 86_400_000  # beyond the time-out
_BATCH = "from:"


def samples_weighed(client: Redis, keys: Keys, trial: Trial) -> int:
    number, owner, count = client.hmget(keys.estimate, "format", "trial", "samples")
    require_known("the off-policy gate's evidence", int(number or 0))
    return int(count or 0) if owner and int(owner) == trial.number else 0


def add_samples(
    keys: Keys, trial: Trial, config: OffPolicyConfig, earlier: int, samples: Sequence[Weighed]
) -> Change:
    change = Change() if earlier else Change(commands=[("DEL", keys.estimate)])
    heading = ("format", FORMAT, "trial", trial.number, "samples", earlier + len(samples))
    change.add("HSET", keys.estimate, *heading, f"{_BATCH}{earlier}", json.dumps(samples))
    change.add("PEXPIRE", keys.estimate, int(config.timeout * 1000) + _KEPT_MS)
    return change


def judge_off_policy(client: Redis, instance: str, trial: Trial, config: OffPolicyConfig) -> Finding | None:
    """None while it waits for evidence."""
    keys = Keys(instance)
    has_time = now_ms() < trial.began_ms + config.timeout * 1000
    if samples_weighed(client, keys, trial) < config.samples and has_time:
        return None
    stored = client.hgetall(keys.estimate)
    fields = stored.items() if int(stored.get(b"trial", 0)) == trial.number else ()
    batches = [json.loads(rows) for name, rows in fields if name.decode().startswith(_BATCH)]
    samples = [Weighed(*row) for batch in batches for row in batch]
    return judge_estimate(estimate(samples) if samples else None, config)


def judge_estimate(found: Estimate | None, config: OffPolicyConfig) -> Finding:
    evidence = _describe(found) | {"margin": config.margin}
    lack = _lack(found, config)
    if found and found.difference and not lack:
        return judge_difference(found.difference, config.margin, evidence | {"too_little": False})
    return Finding(config.on_too_little, f"too little evidence: {lack}", evidence | {"too_little": True})


def _lack(found: Estimate | None, config: OffPolicyConfig) -> str | None:
    if not found or found.samples < config.samples:
        count = found.samples if found else 0
        return f"the trainer weighed {count} of {config.samples} samples in {format_duration(config.timeout)}"
    if found.ess < config.min_ess:
        return f"{found.samples} samples weigh as much as {found.ess:.1f}, and min_ess is {config.min_ess}"
    if found.effective_units < MIN_UNITS or not found.mean_weight:
        count_of_units = f"{found.effective_units:.1f} users, episodes or groups"
        return f"the samples weigh as much as {count_of_units}, and an interval needs {MIN_UNITS}"
    limit = f"and max_outside is {config.max_outside:g}"
    if found.moved_outside > config.max_outside:
        return f"it has moved {found.moved_outside:.2g} of its probability out of the logged support, {limit}"
    # Even weights hide a version that has gone where the log never went, but then they do not average 1.
    unseen = 1 - found.mean_weight.high
    if unseen > config.max_outside:
        return f"at least {unseen:.2g} of its probability is on answers unlike any that was rewarded, {limit}"
    return None


def _describe(found: Estimate | None) -> Json:
    figures = vars(found) if found else {"samples": 0}
    return {name: own._asdict() if isinstance(own, Interval) else own for name, own in figures.items()}
