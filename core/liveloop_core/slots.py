"""Reward slots, as they lie in the hash of an inference or episode.

A slot is the field `slot:<index>:<name>`, where the index `*` means every choice, and holds
`<received_us> <value>`. A discard is a slot with no name. A correction is `correction:<index>`, and holds
`<received_us> <text>`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from liveloop_core.config import RewardsConfig
from liveloop_proto.v1.ledger_pb2 import Slot

DEFAULT_NAME = "reward"


def slot_field(slot: Slot) -> str:
    index = slot.index if slot.HasField("index") else "*"
    return f"correction:{index}" if slot.HasField("correction") else f"slot:{index}:{slot.name}"


def slot_value(slot: Slot) -> str:
    return slot.correction if slot.HasField("correction") else repr(slot.value)


@dataclass(frozen=True)
class Feedback:
    """What one choice, or one episode, has been told."""

    values: dict[str, float]
    discarded: bool
    correction: str | None = None

    @classmethod
    def read(
        cls, fields: Mapping[bytes, bytes], index: int | None = None, names: Collection[str] = ()
    ) -> "Feedback":
        """Given `names`, any other name is silence: as a reward of 0 it would beat a real -1."""
        written = []
        for name, content in fields.items():
            if name.startswith(b"slot:"):
                _, target, reward_name = name.decode().split(":", 2)
                if target in ("*", str(index)) and (not names or not reward_name or reward_name in names):
                    received, value = content.split()
                    written.append((int(received), target != "*", reward_name, float(value)))
        written.sort()
        # The last word stands: feedback after a discard means that the answer was shown after all.
        discards = [received for received, _, name, _ in written if not name]
        correction = _correction(fields, index, since=max(discards, default=-1))
        discarded = bool(written) and not written[-1][2] and correction is None
        return cls({name: value for _, _, name, value in written if name}, discarded, correction)


def _correction(fields: Mapping[bytes, bytes], index: int | None, since: int) -> str | None:
    stored = filter(None, (fields.get(f"correction:{target}".encode()) for target in ("*", index)))
    written = [(int(received), text) for received, text in (content.split(b" ", 1) for content in stored)]
    received, text = max(written, default=(since, b""))
    return text.decode() if received > since else None


def weighted_sum(values: Mapping[str, float], config: RewardsConfig) -> float:
    default = 0.0 if config.weights else 1.0
    return sum(config.weights.get(name, default) * value for name, value in values.items())
