"""Inference ids. They describe themselves, so any replica can judge a reward's id without Redis."""

import hashlib
import re
import secrets
import struct
import zlib
from dataclasses import dataclass, field, replace

from liveloop_core.config import POLICY_NAME
from liveloop_core.units import now_ms

CLOSED = "closed:"  # before the name of a unit that has been opened again

Key = tuple[str, int]  # a record's id, and a choice

# "ll1" is the format's version. The body is time, choices, flags and randomness; a CRC-32 follows.
_ID = re.compile(rf"ll1-({POLICY_NAME})-([0-9a-f]{{32}})([0-9a-f]{{8}})")
_BODY = struct.Struct(">6sBB8s")
_CAPTURED = 1
_GREEDY = 2
_STEP = 4
_SEVERAL = 8
_COMPARISON = 16
_LIST = 32  # the byte for its choices then holds its positions

MAX_ROWS = 1 << 16  # the last two bytes of a step's nonce are its row
MAX_PROMPTS = 256  # the last byte of the nonce counts them


@dataclass(frozen=True)
class InferenceId:
    policy: str
    choices: int = 1
    captured: bool = True
    greedy: bool = False
    created_ms: int = field(default_factory=now_ms)
    nonce: bytes = field(default_factory=lambda: secrets.token_bytes(8))
    is_step: bool = False  # of an episode of a control policy; with no choices, the record of many such
    is_several: bool = False  # of a completion with several prompts; `choices` are each prompt's
    is_comparison: bool = False  # its two choices are two versions' answers
    positions: int = 0  # of a ranked list, which is one choice

    def __str__(self) -> str:
        flags = _CAPTURED * self.captured | _GREEDY * self.greedy | _STEP * self.is_step
        flags |= _SEVERAL * self.is_several | _COMPARISON * self.is_comparison
        flags |= _LIST * bool(self.positions)
        body = _BODY.pack(self.created_ms.to_bytes(6), self.positions or self.choices, flags, self.nonce)
        text = f"ll1-{self.policy}-{body.hex()}"
        return f"{text}{zlib.crc32(text.encode()):08x}"

    @classmethod
    def parse(cls, text: str) -> "InferenceId | None":
        match = _ID.fullmatch(text)
        if not match or zlib.crc32(text[:-8].encode()) != int(match[3], 16):
            return None
        created, count, flags, nonce = _BODY.unpack(bytes.fromhex(match[2]))
        return cls(
            match[1],
            1 if flags & _LIST else count,
            captured=bool(flags & _CAPTURED),
            greedy=bool(flags & _GREEDY),
            created_ms=int.from_bytes(created),
            nonce=nonce,
            is_step=bool(flags & _STEP),
            is_several=bool(flags & _SEVERAL),
            is_comparison=bool(flags & _COMPARISON),
            positions=count if flags & _LIST else 0,
        )

    def for_prompts(self, count: int) -> "InferenceId":
        """The one id of a completion with this many prompts."""
        if count == 1:
            return self
        return replace(self, is_several=True, nonce=self.nonce[:-1] + bytes([count - 1]))

    def parts(self) -> list["InferenceId"]:
        """The id of each prompt's record. Choice `index` is `index % choices` of part `index // choices`."""
        if not self.is_several:
            return [self]
        nonces = (self.nonce[:-1] + bytes([at]) for at in range(self.nonce[-1] + 1))
        return [replace(self, is_several=False, nonce=nonce) for nonce in nonces]

    def place(self) -> tuple[str, int]:
        """The id of the record that holds this step, and its row there."""
        record = replace(self, choices=0, nonce=self.nonce[:6] + bytes(2))
        return str(record), int.from_bytes(self.nonce[6:])


class StepIds:
    """The ids of steps that are logged in one record. A step's `attempt` is the nonce of its id."""

    def __init__(self, policy: str, count: int, captured: bool = True) -> None:
        if not 0 <= count <= MAX_ROWS:
            raise ValueError(f"a record holds at most {MAX_ROWS} steps, not {count}")
        first = (secrets.randbits(48) or 1) * MAX_ROWS
        self._first = InferenceId(policy, 1, captured, nonce=first.to_bytes(8), is_step=True)
        self.created_ms = self._first.created_ms
        self.record_id = self._first.place()[0]
        self.attempts = list(range(first, first + count))

    def texts(self) -> list[str]:
        stem = str(self._first)[:-12]
        checksum = zlib.crc32(stem.encode())
        rows = (b"%04x" % row for row in range(len(self.attempts)))
        return [stem + (b"%b%08x" % (row, zlib.crc32(row, checksum))).decode() for row in rows]


def number_of(name: str) -> int:
    """For a group, an episode, a record or a user. It has 48 bits, so that it is exact as a float too."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6).digest())
