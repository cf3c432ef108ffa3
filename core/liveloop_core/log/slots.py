"""Reward slots, as they lie in the hash of an inference or episode.

A slot is the field `slot:<index>:<name>`, where the index `*` means every choice, and holds
`<received_us> <value>`. A discard is a slot with no name. A correction is `correction:<index>`, and holds
`<received_us> <text>`. In place of a value, a grader that has no opinion writes `none`, which is a named
`Slot` with no feedback, and one that fails writes `failed`, which is a named discard.

`unread` says that a logged answer did not reach its client, and `fetched:<index>` that it has since.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from liveloop_core.config import RewardsConfig
from liveloop_core.redis.connection import entry_time_ms
from liveloop_proto.v1.ledger_pb2 import Slot

DEFAULT_NAME = "reward"
_NO_OPINION = "none"
_FAILED = "failed"


def slot_field(slot: Slot) -> str:
    index = slot.index if slot.HasField("index") else "*"
    return f"correction:{index}" if slot.HasField("correction") else f"slot:{index}:{slot.name}"


def delivery_field(slot: Slot) -> str:
    return f"fetched:{slot.index}" if slot.delivered else "unread"


def is_unread(fields: Mapping[bytes, bytes], index: int) -> bool:
    return b"unread" in fields and b"fetched:%d" % index not in fields


def slot_value(slot: Slot) -> str:
    if slot.name and slot.WhichOneof("feedback") in (None, "discard"):
        return _FAILED if slot.discard else _NO_OPINION
    return slot.correction if slot.HasField("correction") else repr(slot.value)


@dataclass(frozen=True)
class Feedback:
    """What one choice, or one episode, has been told."""

    values: dict[str, float]
    discarded: bool
    correction: str | None = None
    no_opinion: frozenset[str] = frozenset()
    failed: frozenset[str] = frozenset()

    @property
    def heard(self) -> set[str]:
        """The names that have had their say."""
        return {*self.values, *self.no_opinion}

    @classmethod
    def read(
        cls, fields: Mapping[bytes, bytes], index: int | None = None, config: RewardsConfig | None = None
    ) -> "Feedback":
        """Where the config has weights, any other name is silence: as a 0 it would beat a real -1."""
        if not any(name.startswith((b"slot:", b"correction:")) for name in fields):
            return SILENCE
        written = _slots_for(fields, index, config.weights if config else {})
        graders = config.graders if config else []
        # The last word stands: feedback after a discard means that the answer was shown after all.
        discards = [slot.received_us for slot in written if not slot.name]
        correction = _correction(fields, index, since=max(discards, default=-1))
        from_users = [slot for slot in written if slot.name not in graders]  # graders see the unshown too
        latest = {slot.name: slot.value for slot in written if slot.name}
        values = {name: float(value) for name, value in latest.items() if value not in (_NO_OPINION, _FAILED)}
        return cls(
            values=values,
            discarded=bool(from_users) and not from_users[-1].name and correction is None,
            correction=correction,
            no_opinion=frozenset(name for name, value in latest.items() if value == _NO_OPINION),
            failed=frozenset(name for name, value in latest.items() if value == _FAILED),
        )


SILENCE = Feedback({}, discarded=False)


@dataclass(slots=True)
class Slots:
    """What each choice of an inference has been told; or an episode, which has one."""

    feedback: list[Feedback]
    rewarded_ms: int = 0  # when the last reward was logged

    def read(self, fields: Mapping[bytes, bytes], config: RewardsConfig) -> None:
        """Replace it all with what a hash holds."""
        self.feedback = [Feedback.read(fields, index, config) for index in range(len(self.feedback))]
        self.rewarded_ms = entry_time_ms(fields.get(b"rewarded", b"0").decode())

    @classmethod
    def silent(cls, choices: int = 1) -> "Slots":
        return cls([SILENCE] * choices)


class _Written(NamedTuple):
    received_us: int
    is_for_one_choice: bool  # sorts last, and so wins a tie with a slot for every choice
    name: str
    value: str


def _slots_for(fields: Mapping[bytes, bytes], index: int | None, names: Collection[str]) -> list[_Written]:
    """Oldest first. Where `names` are given, only those and the discards."""
    written = []
    for field, content in fields.items():
        if not field.startswith(b"slot:"):
            continue
        _, target, name = field.decode().split(":", 2)
        if target in ("*", str(index)) and (not names or not name or name in names):
            received, value = content.split()
            written.append(_Written(int(received), target != "*", name, value.decode()))
    return sorted(written)


def _correction(fields: Mapping[bytes, bytes], index: int | None, since: int) -> str | None:
    """The latest, if it came after a time."""
    written = []
    for target in ("*", index):
        content = fields.get(f"correction:{target}".encode())
        if content:
            received, text = content.split(b" ", 1)
            written.append((int(received), text))
    received_us, text = max(written, default=(since, b""))
    return text.decode() if received_us > since else None


def weighted_sum(values: Mapping[str, float], config: RewardsConfig) -> float:
    default = 0.0 if config.weights else 1.0
    return sum(config.weights.get(name, default) * value for name, value in values.items())
