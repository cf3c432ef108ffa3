"""Inference ids. They describe themselves, so any replica can judge a reward's id without Redis."""

import re
import secrets
import struct
import zlib
from dataclasses import dataclass, field

from liveloop_core.config import POLICY_NAME
from liveloop_core.units import now_ms

# "ll1" is the format's version. The body is time, choices, flags and randomness; a CRC-32 follows.
_ID = re.compile(rf"ll1-({POLICY_NAME})-([0-9a-f]{{32}})([0-9a-f]{{8}})")
_BODY = struct.Struct(">6sBB8s")
_CAPTURED, _GREEDY = 1, 2


@dataclass(frozen=True)
class InferenceId:
    policy: str
    choices: int = 1
    captured: bool = True
    greedy: bool = False
    created_ms: int = field(default_factory=now_ms)
    nonce: bytes = field(default_factory=lambda: secrets.token_bytes(8))

    def __str__(self) -> str:
        flags = _CAPTURED * self.captured | _GREEDY * self.greedy
        body = _BODY.pack(self.created_ms.to_bytes(6), self.choices, flags, self.nonce)
        text = f"ll1-{self.policy}-{body.hex()}"
        return f"{text}{zlib.crc32(text.encode()):08x}"

    @classmethod
    def parse(cls, text: str) -> "InferenceId | None":
        match = _ID.fullmatch(text)
        if not match or zlib.crc32(text[:-8].encode()) != int(match[3], 16):
            return None
        created, choices, flags, nonce = _BODY.unpack(bytes.fromhex(match[2]))
        return cls(
            match[1], choices, bool(flags & _CAPTURED), bool(flags & _GREEDY), int.from_bytes(created), nonce
        )
