"""Ids for a file's rows. They come of what a row holds, so one that a later file repeats is known."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from liveloop_core.archive.examples import Example
from liveloop_core.log.ids import InferenceId
from liveloop_core.units import now_ms
from liveloop_policies.language.chat.recovery import read_note
from liveloop_policies.language.composing import text_output
from liveloop_proto.v1.record_pb2 import Record


class Naming:
    def __init__(self, policy: str) -> None:
        self._policy = policy
        self._created_ms = now_ms()
        self._repeats = Counter[bytes]()

    def name(self, examples: Sequence[Example]) -> None:
        """They share a record. One from an export keeps its id."""
        record = examples[0].record
        if record.id:
            return
        feedback = repr([(example.reward, example.correction) for example in examples])
        content = hashlib.sha256(_lasting_part(record) + feedback.encode()).digest()
        self._repeats[content] += 1  # the same rating twice is two ratings
        nonce = hashlib.blake2b(content + self._repeats[content].to_bytes(4), digest_size=8).digest()
        record.id = str(InferenceId(self._policy, len(record.outputs), False, created_ms=0, nonce=nonce))
        record.policy = self._policy
        record.created_ms = self._created_ms


def _lasting_part(record: Record) -> bytes:
    """Without the options, which a file's other rows decide, and the date, which a template may write."""
    outputs = [text_output(output.language.token_ids) for output in record.outputs]
    lasting = Record(language=record.language, outputs=outputs)
    lasting.context.CopyFrom(record.context)
    lasting.language.ClearField("options")
    if read_note(record.language.conversation).messages:
        lasting.language.ClearField("prompt_token_ids")
    return lasting.SerializeToString(deterministic=True)
