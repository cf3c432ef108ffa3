"""The books: how many inferences met which fate, and what became of each."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from liveloop_core.config import PolicyConfig, RewardsConfig
from liveloop_core.log.blocks import whole_records
from liveloop_core.log.fates import TRAINED, WAITING
from liveloop_core.log.finality import is_graded
from liveloop_core.log.records import decode_records, readable_records
from liveloop_core.log.slots import Feedback, weighted_sum
from liveloop_core.privacy.tombstones import Tombstones
from liveloop_core.redis.connection import SKEW_MS, Redis, entry_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.streams import Cursor, Fields, entries_at
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.record_pb2 import Record

# What a member of the `due` set begins with.
UNIT = "unit:"
ORPHAN = "orphan:"
HOLD = "hold:"

REVISED = b"revised"  # in a closed hash, until the join has dealt with feedback that came since
HANDED = "handed"  # in a stage's hash of a workflow's inference, with a choice's index
# What a deletion leaves of an entry is a new entry. It names the `first`, and says if that was `joined`.
FIRST = b"first"
JOINED = b"joined"
MOVED = b"moved"  # in the hash of a record in such an entry: when it was added


@dataclass(frozen=True)
class Books:
    counts: Counter[str]

    @property
    def dropped(self) -> dict[str, int]:
        return {
            name.removeprefix("dropped:"): count
            for name, count in sorted(self.counts.items())
            if name.startswith("dropped:") and count
        }

    @property
    def settled(self) -> int:
        return self.counts[TRAINED] + sum(self.dropped.values())

    @property
    def waiting(self) -> int:
        return self.counts["logged"] - self.settled

    @property
    def inferences(self) -> dict[str, int | dict[str, int]]:
        """As a status gives them."""
        logged = self.counts["logged"]
        trained = self.counts[TRAINED]
        return {"logged": logged, "waiting": self.waiting, "trained": trained, "dropped": self.dropped}


@dataclass(frozen=True)
class ChoiceState:
    fate: str
    reward: float | None
    rewards: dict[str, float]
    trained_into: int | None
    correction: str | None = None
    feedback: str | None = None


def fate_count(fate: str) -> str:
    """Its field in the counts."""
    return fate if fate == TRAINED else f"dropped:{fate}"


def enter_fate(change: Change, keys: Keys, inference_id: str, index: int, fate: str) -> None:
    """Give a choice its one fate, and count it."""
    change.add("HSET", keys.inference(inference_id), f"fate:{index}", fate)
    change.add("HINCRBY", keys.counts, fate_count(fate), 1)


def withdraw_fate(change: Change, keys: Keys, inference_id: str, index: int, fate: str) -> None:
    """A choice whose feedback has changed waits for a fate again."""
    change.add("HDEL", keys.inference(inference_id), f"fate:{index}")
    change.add("HINCRBY", keys.counts, fate_count(fate), -1)


def lifetime_ms(config: PolicyConfig) -> int:
    """How long a finished inference is remembered: never less than a reward for it can take."""
    return max(1, int(max(config.capture.retention, config.rewards.window) * 1000))


class Ledger:
    def __init__(self, client: Redis, instance: str) -> None:
        self._client = client
        self._keys = Keys(instance)

    def books(self) -> Books:
        return Books(
            Counter({k.decode(): int(n) for k, n in self._client.hgetall(self._keys.counts).items()})
        )

    def since_mark(self, books: Books) -> Books:
        """The recent part of the books: what came after the older of the trainer's two marks."""
        return Books(books.counts - Counter(json.loads(self._client.hget(self._keys.marks, "old") or "{}")))

    def reports(self) -> dict[str, Any]:
        return {
            name.decode(): json.loads(text) for name, text in self._client.hgetall(self._keys.reports).items()
        }

    def trainer_is_running(self) -> bool:
        return bool(self._client.exists(self._keys.lease))

    def logged_ms(self, inference_id: str) -> int | None:
        entry = self._client.hget(self._keys.inference(inference_id), "entry")
        return entry_time_ms(entry.decode()) if entry else None

    def records(self, entries: Iterable[str]) -> dict[str, Record]:
        """The records in these stream entries, by id. Those that cannot be read are left out."""
        found = entries_at(self._client, self._keys.records, list(set(entries)))
        records = [record for _, fields in found for record in readable_records(fields.get(b"batch"))]
        return {record.id: record for record in whole_records(self._client, self._keys, records)}

    def states(self, inference_id: str, choices: int, config: RewardsConfig) -> list[ChoiceState]:
        fields = self._client.hgetall(self._keys.inference(inference_id))
        return [_choice_state(fields, index, config) for index in range(choices)]

    def states_of(
        self, records: Sequence[Record], config: RewardsConfig
    ) -> list[tuple[Record, list[ChoiceState]]]:
        """Without those whose hashes have expired."""
        pipeline = self._client.pipeline(transaction=False)
        for record in records:
            pipeline.hgetall(self._keys.inference(record.id))
        return [
            (record, [_choice_state(fields, index, config) for index in range(len(record.outputs))])
            for record, fields in zip(records, pipeline.execute(), strict=True)
            if fields
        ]

    def look_up(self, inference_id: str, config: RewardsConfig) -> tuple[Record, list[ChoiceState]] | None:
        fields = self._client.hgetall(self._keys.inference(inference_id))
        records = whole_records(self._client, self._keys, decode_records(self._batch_of(fields)))
        record = next((record for record in records if record.id == inference_id), None)
        if record is None or (
            record.outputs and Tombstones.of(self._client, self._keys, [record]).cover(record)
        ):
            return None
        return record, [_choice_state(fields, index, config) for index in range(len(record.outputs))]

    def _batch_of(self, fields: Fields) -> bytes:
        """The stream entry's, given an inference's hash. Empty if it is gone."""
        stream = self._keys.records
        if MOVED in fields:
            for entry, moved in Cursor(self._client, stream, fields[MOVED].decode()):
                if moved.get(FIRST) == fields.get(b"entry"):
                    return moved[b"batch"]
                if entry_time_ms(entry) > int(fields[MOVED]) + SKEW_MS:
                    break
        found = entries_at(self._client, stream, [fields[b"entry"].decode()] if b"entry" in fields else [])
        return found[0][1].get(b"batch", b"") if found else b""


def _choice_state(fields: Mapping[bytes, bytes], index: int, config: RewardsConfig) -> ChoiceState:
    told = Feedback.read(fields, index)
    counted = Feedback.read(fields, index, config)
    final = None if REVISED in fields else fields.get(b"reward:%d" % index)
    fate = fields.get(b"fate:%d" % index, WAITING.encode()).decode()
    is_rewarded = counted.values and not counted.discarded and is_graded(counted, config)
    reward = float(final) if final else weighted_sum(counted.values, config) if is_rewarded else None
    into = int(fields[b"into"]) if fate == TRAINED and b"into" in fields else None
    return ChoiceState(fate, reward, told.values, into, told.correction, counted.text)
