"""Reward slots, as they lie in the hash of an inference or episode.

A slot is the field `slot:<index>:<name>`, where the index `*` means every choice, and holds
`<received_us> <value>`. A discard is a slot with no name. A correction is `correction:<index>`, and holds
`<received_us> <text>`. In place of a value, a grader that has no opinion writes `none`, which is a named
`Slot` with no feedback, and one that fails writes `failed`, which is a named discard.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from liveloop_core.config import RewardsConfig
from liveloop_proto.v1.ledger_pb2 import Slot

DEFAULT_NAME = "reward"
_NO_OPINION, _FAILED = "none", "failed"


def slot_field(slot: Slot) -> str:
    index = slot.index if slot.HasField("index") else "*"
    return f"correction:{index}" if slot.HasField("correction") else f"slot:{index}:{slot.name}"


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
            return cls({}, False)
        names, graders = (config.weights, config.graders) if config else ({}, [])
        written = []
        for name, content in fields.items():
            if name.startswith(b"slot:"):
                _, target, reward_name = name.decode().split(":", 2)
                if target in ("*", str(index)) and (not names or not reward_name or reward_name in names):
                    received, value = content.split()
                    written.append((int(received), target != "*", reward_name, value.decode()))
        written.sort()
        # The last word stands: feedback after a discard means that the answer was shown after all.
        discards = [received for received, _, name, _ in written if not name]
        correction = _correction(fields, index, since=max(discards, default=-1))
        users = [name for _, _, name, _ in written if name not in graders]  # graders see the unshown too
        latest = {name: value for _, _, name, value in written if name}
        return cls(
            {name: float(value) for name, value in latest.items() if value not in (_NO_OPINION, _FAILED)},
            bool(users) and not users[-1] and correction is None,
            correction,
            frozenset(name for name, value in latest.items() if value == _NO_OPINION),
            frozenset(name for name, value in latest.items() if value == _FAILED),
        )


def _correction(fields: Mapping[bytes, bytes], index: int | None, since: int) -> str | None:
    stored = filter(None, (fields.get(f"correction:{target}".encode()) for target in ("*", index)))
    written = [(int(received), text) for received, text in (content.split(b" ", 1) for content in stored)]
    received, text = max(written, default=(since, b""))
    return text.decode() if received > since else None


def weighted_sum(values: Mapping[str, float], config: RewardsConfig) -> float:
    default = 0.0 if config.weights else 1.0
    return sum(config.weights.get(name, default) * value for name, value in values.items())
