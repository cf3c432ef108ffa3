"""Entering a changed config in the audit log, once for the whole fleet. Every function blocks.

The servers and the trainer each report only what differs from their own last report, and a value that has
been entered is not entered again. So restarts add nothing, even where the two have different files. The
servers report a key's new value once every live replica has it.
"""

import re
from collections.abc import Collection

from liveloop_core.config import PolicyConfig
from liveloop_core.monitoring.changes import CONFIG, MAX_KEYS, REWARDS, Changes
from liveloop_core.monitoring.settings import settings_of, shown, spell_value
from liveloop_core.monitoring.stored import Json, decode_field, read_field, write_field
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.units import now_ms
from liveloop_core.versions.decisions import Decision

SERVERS = "servers"
TRAINER = "trainer"

_FIELD = "config"
_OF_REPLICA = "replica:"
_MEANING_OF_REWARDS = re.compile(
    r"rewards\.(missing|weights\..+|judges\..+\.(model|rubric)|next_message\.(complaint|thanks))"
)


def announce_replica(client: Redis, instance: str, replica_id: str, config: PolicyConfig) -> None:
    """Repeat it, since Redis may lose it."""
    keys = Keys(instance)
    if client.hexists(keys.monitoring, _OF_REPLICA + replica_id):
        return
    change = Change()
    write_field(change, keys, _OF_REPLICA + replica_id, {"settings": settings_of(config)})
    apply(client, keys, [change])


def report_servers(client: Redis, instance: str, live_ids: Collection[str], serving: int) -> None:
    keys = Keys(instance)
    announced = {name.decode() for name in client.hkeys(keys.monitoring)}
    live = {_OF_REPLICA + replica_id for replica_id in live_ids}
    gone = [name for name in announced - live if name.startswith(_OF_REPLICA)]
    if gone:
        client.hdel(keys.monitoring, *gone)
    found = [read_field(client, keys, name) for name in sorted(live)]
    fleet = [own["settings"] for own in found if own]
    if fleet and len(fleet) == len(live):
        _report(client, instance, SERVERS, fleet, serving)


def report_trainer(client: Redis, instance: str, config: PolicyConfig, serving: int) -> None:
    """For the one that holds the lease."""
    settings = settings_of(config)
    while not _report(client, instance, TRAINER, [settings], serving):
        pass  # the servers have just reported


def _report(client: Redis, instance: str, source: str, fleet: list[Json], serving: int) -> bool:
    """False if somebody else has written meanwhile."""
    keys = Keys(instance)
    text = client.hget(keys.monitoring, _FIELD)
    stored = decode_field(_FIELD, text) or {"entered": fleet[0]}
    before = stored.get(source, fleet[0])
    agreed = _news(before, fleet)
    if source in stored and not agreed:
        return True

    entered = stored["entered"]
    news = {key: value for key, value in agreed.items() if entered.get(key) != value}
    change = Change()
    change.expect(keys.monitoring, _FIELD, text)
    after = {source: _updated(before, agreed), "entered": _updated(entered, news)}
    write_field(change, keys, _FIELD, stored | after)
    if news:
        pairs = {key: {"old": shown(entered.get(key)), "new": shown(value)} for key, value in news.items()}
        decision = Decision("config_changed", source, None, _describe(pairs), {"changes": pairs})
        decision.enter(change, instance, serving)
        _mark(client, keys, change, list(news))
    return apply(client, keys, [change])[0]


def _news(before: Json, fleet: list[Json]) -> Json:
    """The keys that have the same new value everywhere. It is None for one that is no longer set."""
    first = fleet[0]
    return {
        key: first.get(key)
        for key in sorted(before.keys() | first.keys())
        if first.get(key) != before.get(key) and all(own.get(key) == first.get(key) for own in fleet)
    }


def _updated(settings: Json, news: Json) -> Json:
    return {key: value for key, value in (settings | news).items() if value is not None}


def _mark(client: Redis, keys: Keys, change: Change, changed: list[str]) -> None:
    time_ms = now_ms()
    changes = Changes.read_for_update(client, keys, change)
    changes.add(CONFIG, time_ms, changed)
    if any(map(_MEANING_OF_REWARDS.fullmatch, changed)):
        changes.latest_ms[REWARDS] = time_ms
    changes.write(change, keys)


def _describe(pairs: Json) -> str:
    def spell(value: object) -> str:
        return "unset" if value is None else spell_value(value)

    parts = [f"{key} from {spell(pair['old'])} to {spell(pair['new'])}" for key, pair in pairs.items()]
    more = f", and {len(parts) - MAX_KEYS} more" if len(parts) > MAX_KEYS else ""
    return ", ".join(parts[:MAX_KEYS]) + more
