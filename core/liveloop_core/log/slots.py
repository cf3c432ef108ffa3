"""Reward slots, as they lie in the hash of an inference or episode.

Each field holds `<received_us> <content>`, and the index `*` means every choice. A ranked list is one
choice, and the index `@<position>` names a part of it.

- `slot:<index>:<name>`: a value, or `chars=<n>` for a suggestion of which so much was accepted. A discard is
  a slot with no name. In place of a value, a grader that has no opinion writes `none`, which is a named
  `Slot` with no feedback, and one that fails writes `failed`, which is a named discard.
- `replaced:<index>:`: 1 if something else was shown in its place. Unlike a discard, it outlasts later values.
- `text:<index>:<name>`: written feedback.
- `correction:<index>`: a user's edit.
- `teacher:<index>:scores` and `teacher:<index>:answer`: a teacher's `TeacherScores`, or its own answer.

`characters` is the length of each choice's text. `unread` says that a logged answer did not reach its client,
and `fetched:<index>` that it has since.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from liveloop_core.config import RewardsConfig
from liveloop_core.config.rewards import NEXT_MESSAGE as NEXT_MESSAGE
from liveloop_core.log.comparisons import PICK
from liveloop_core.redis.connection import entry_time_ms
from liveloop_core.redis.streams import salvage
from liveloop_proto.v1.ledger_pb2 import Slot, TeacherScores

DEFAULT_NAME = "reward"
MAX_FIELDS = 4096  # in one inference's or episode's hash, which bounds the reward names it can be sent
MAX_JOINED_CHARACTERS = 16_384  # of all that one answer is trained with
MAX_TEACHER_ENTRIES = 131_072  # tokens * (top_k + 1), which is about a megabyte

_NO_OPINION = "none"
_FAILED = "failed"
_ACCEPTED = "chars="
_CONTENTS = (b"correction:", b"text:", b"teacher:")
_SAID = (b"slot:", b"correction:", b"text:", b"replaced:")


def slot_field(slot: Slot) -> str:
    index = str(slot.index) if slot.HasField("index") else "*"
    if slot.HasField("position"):
        index = f"@{slot.position}"
    match slot.WhichOneof("feedback"):
        case "replaced":
            return f"replaced:{index}:"
        case "text":
            return f"text:{index}:{slot.name}"
        case "teacher":
            return f"teacher:{index}:scores"
        case "correction":
            return f"teacher:{index}:answer" if slot.name else f"correction:{index}"
    return f"slot:{index}:{slot.name}"


def slot_value(slot: Slot) -> str | bytes:
    match slot.WhichOneof("feedback"):
        case "text":
            return slot.text
        case "teacher":
            return slot.teacher.SerializeToString()
        case "correction":
            return slot.correction
        case "replaced":
            return str(int(slot.replaced))
        case "accepted_chars":
            return f"{_ACCEPTED}{slot.accepted_chars}"
        case None | "discard" if slot.name:
            return _FAILED if slot.discard else _NO_OPINION
    return repr(slot.value)


def scores_fields(index: int) -> list[str]:
    """Where a teacher's scores of a choice may lie."""
    return [f"teacher:{index}:scores", "teacher:*:scores"]


def has_content(slot: Slot) -> bool:
    """Whether it may hold, or give away, what someone wrote."""
    return slot.WhichOneof("feedback") in ("correction", "text", "teacher")


def holds_content(fields: Mapping[bytes, bytes]) -> bool:
    """The same, of a hash."""
    return any(name.startswith(_CONTENTS) for name in fields)


def is_told(names: Iterable[bytes]) -> bool:
    """Whether a hash with these fields has feedback from anyone but a teacher."""
    return any(name.startswith(_SAID) for name in names)


def names_a_position(names: Iterable[bytes]) -> bool:
    """Whether a hash with these fields says anything of one place in a ranked list."""
    return any(name.startswith((b"slot:@", b"replaced:@")) for name in names)


def delivery_field(slot: Slot) -> str:
    return f"fetched:{slot.index}" if slot.delivered else "unread"


def is_unread(fields: Mapping[bytes, bytes], index: int) -> bool:
    return b"unread" in fields and b"fetched:%d" % index not in fields


def join_texts(texts: Iterable[str | None]) -> str | None:
    distinct = dict.fromkeys(text for text in texts if text)
    return "\n\n".join(distinct)[:MAX_JOINED_CHARACTERS] or None


@dataclass(frozen=True)
class Feedback:
    """What one choice, or one episode, has been told."""

    values: dict[str, float]
    discarded: bool
    correction: str | None = None
    no_opinion: frozenset[str] = frozenset()
    failed: frozenset[str] = frozenset()
    texts: dict[str, str] = field(default_factory=dict)  # written feedback, by name
    teacher: bytes | None = None  # its `TeacherScores`
    corrected_by_teacher: bool = False
    # Of a ranked list: the values of each position, which `values` has added up with those for all of it.
    positions: dict[int, dict[str, float]] = field(default_factory=dict)
    unshown: frozenset[int] = (
        frozenset()
    )  # its positions that were replaced or discarded; they have no values

    @property
    def is_silent(self) -> bool:
        """Whether nothing was said of what its user saw."""
        return (replace(self, unshown=frozenset()) if self.unshown else self) == SILENCE

    @property
    def heard(self) -> set[str]:
        """The names that have had their say."""
        return {*self.values, *self.no_opinion}

    @property
    def text(self) -> str | None:
        return join_texts(self.texts[name] for name in sorted(self.texts))

    @property
    def is_judged(self) -> bool:
        """Whether someone has rated, edited or commented on it. A teacher speaks of good answers too."""
        return bool(self.values or self.texts or (self.correction and not self.corrected_by_teacher))

    @property
    def is_picked(self) -> bool:
        """For or against, in a comparison. That is all the feedback that it gets."""
        return PICK in self.values

    @property
    def is_taught(self) -> bool:
        return self.teacher is not None or self.corrected_by_teacher

    def teacher_scores(self) -> TeacherScores | None:
        return salvage(TeacherScores, self.teacher) if self.teacher else None

    def without_teacher(self) -> "Feedback":
        if not self.is_taught:
            return self
        correction = None if self.corrected_by_teacher else self.correction
        return replace(self, teacher=None, correction=correction, corrected_by_teacher=False)

    def without_guess(self) -> "Feedback":
        """What a judge has read into the next message gives way to what the application says itself."""
        if NEXT_MESSAGE not in self.values and NEXT_MESSAGE not in self.texts:
            return self
        values = {name: value for name, value in self.values.items() if name != NEXT_MESSAGE}
        texts = {name: text for name, text in self.texts.items() if name != NEXT_MESSAGE}
        return replace(self, values=values, texts=texts)

    @classmethod
    def read(
        cls, fields: Mapping[bytes, bytes], index: int | None = None, config: RewardsConfig | None = None
    ) -> "Feedback":
        """With a config, only what counts. A value whose name has no weight does not: 0 would beat -1."""
        if not is_told(fields) and not holds_content(fields):
            return SILENCE
        written = _written(fields, "slot", index)
        if config and config.weights:
            counted = {"", NEXT_MESSAGE, PICK, *config.weights}
            written = [slot for slot in written if slot.name in counted]
        replaced = {slot.position for slot in _written(fields, "replaced", index) if slot.content == b"1"}
        positions, unshown = _by_position(written, replaced)
        written = [slot for slot in written if slot.position not in unshown and not _hides_position(slot)]
        texts = _written(fields, "text", index)

        # The last word stands: feedback after a discard means that the answer was shown after all.
        judges = {NEXT_MESSAGE, *(config.graders if config else ())}  # they see the unshown too
        from_users = sorted((slot for slot in (*written, *texts) if slot.name not in judges), key=_in_order)
        discards = [slot.received_us for slot in written if not slot.name]
        correction = _correction(fields, index, since=max(discards, default=-1))

        latest = {slot.name: slot.content.decode() for slot in written if slot.name and slot.position is None}
        values = {
            name: _value(value, fields, index)
            for name, value in latest.items()
            if value not in (_NO_OPINION, _FAILED)
        }
        for own in positions.values():
            for name, value in own.items():
                values[name] = values.get(name, 0.0) + value
        is_discarded = bool(from_users) and not from_users[-1].name and correction is None
        taught = {slot.name: slot.content for slot in _written(fields, "teacher", index)}
        told = cls(
            values=values,
            discarded=is_discarded or None in replaced,
            correction=correction or taught.get("answer", b"").decode() or None,
            no_opinion=frozenset(name for name, value in latest.items() if value == _NO_OPINION),
            failed=frozenset(name for name, value in latest.items() if value == _FAILED),
            texts={slot.name: slot.content.decode() for slot in texts if slot.content},
            teacher=taught.get("scores") or None,
            corrected_by_teacher=not correction and bool(taught.get("answer")),
            positions=positions,
            unshown=unshown,
        )
        return told.without_guess() if config and (from_users or correction) else told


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
    content: bytes
    position: int | None  # in a ranked list


def _written(fields: Mapping[bytes, bytes], kind: str, index: int | None) -> list[_Written]:
    """Oldest first."""
    prefix = f"{kind}:".encode()
    written = []
    for key, stored in fields.items():
        if not key.startswith(prefix):
            continue
        _, target, name = key.decode().split(":", 2)
        position = int(target[1:]) if target.startswith("@") else None
        if position is not None or target in ("*", str(index)):
            received, content = stored.split(b" ", 1)
            written.append(_Written(int(received), target != "*", name, content, position))
    return sorted(written, key=_in_order)


def _in_order(slot: _Written) -> tuple[int, bool, str, bytes]:
    return slot[:4]


def _hides_position(slot: _Written) -> bool:
    """Such a discard says nothing of the rest of its list."""
    return slot.position is not None and not slot.name


def _by_position(
    written: list[_Written], replaced: set[int | None]
) -> tuple[dict[int, dict[str, float]], frozenset[int]]:
    """The values of the positions that were shown, and the positions that were not."""
    values: dict[int, dict[str, float]] = {}
    discarded = set()
    for slot in written:
        if slot.position is None:
            continue
        if slot.name:
            values.setdefault(slot.position, {})[slot.name] = float(slot.content)
            discarded.discard(slot.position)
        else:
            discarded.add(slot.position)
    unshown = frozenset(position for position in discarded | replaced if position is not None)
    return {position: values[position] for position in sorted(values.keys() - unshown)}, unshown


def _value(content: str, fields: Mapping[bytes, bytes], index: int | None) -> float:
    """A suggestion's is the share that was accepted. Any of it is all, where no length was logged."""
    if not content.startswith(_ACCEPTED):
        return float(content)
    lengths = fields.get(b"characters", b"").split()
    length = int(lengths[index]) if index is not None and index < len(lengths) else 0
    return min(1.0, int(content.removeprefix(_ACCEPTED)) / max(length, 1))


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


def awaited_names(config: RewardsConfig) -> set[str]:
    """Most answers never get a reply."""
    return config.weights.keys() - {NEXT_MESSAGE}


def weighted_sum(values: Mapping[str, float], config: RewardsConfig) -> float:
    default = 0.0 if config.weights else 1.0
    weights = {NEXT_MESSAGE: 1.0, PICK: 1.0} | config.weights
    return sum(weights.get(name, default) * value for name, value in values.items())
