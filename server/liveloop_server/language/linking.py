"""The digests by which a chat's record is linked to the answer that it continues, and to its own replies.

They are of messages and not of tokens, and leave out what clients and templates drop or rewrite: reasoning,
the amount of white space, the ids of calls, and the spelling of their arguments.
"""

import hashlib
import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Any, cast

from liveloop_core.log.chains import NAME_BYTES
from liveloop_core.log.ledger import lifetime_ms
from liveloop_core.log.links import Exchange, write_exchange
from liveloop_core.monitoring.prompt_parts import system_prompt_parts
from liveloop_policies.interfaces import Rollout
from liveloop_policies.language.chat.conversation import Call, Json, whole_calls
from liveloop_policies.language.chat.parser import END_THINK
from liveloop_policies.language.rollout import LanguageRequest, LanguageRollout, Piece
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_proto.v1.record_pb2 import Record, Turn
from liveloop_server.language.messages import INVALID_JSON, call_for_template, whole_values
from liveloop_server.language.policy import Order
from liveloop_server.language.requests import CompletionRequest, SamplingRequest
from liveloop_server.language.transcripts import describe_request
from liveloop_server.policy import Policy

_SHOWN = ("role", "name", "content", "tool_calls")  # of a message, to a judge


def linked(order: Order, request: SamplingRequest, policy: Policy) -> Order:
    """Unchanged unless it is a chat that is captured. Blocks."""
    if not order.id.captured or isinstance(request, CompletionRequest):
        return order
    messages: list[Json] = describe_request(request, cast(LanguageSampler, policy.sampler))["messages"]
    if not messages:
        return order
    begun = ""
    if cast(LanguageRequest, order.work).continues_prompt and messages[-1]["role"] == "assistant":
        begun = messages[-1]["content"]
        messages = messages[:-1]

    context = order.context
    digest = _digest(b"", [context.user, context.user_alias, context.episode_id, request.cache_salt])
    pictures = (picture.url for picture in request.pictures)
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    turn = Turn(remembered_ms=lifetime_ms(policy.config), system=system_prompt_parts(messages))
    has_reply = bool(answers) and any(own["role"] in ("user", "tool") for own in messages[answers[-1] :])
    for at, message in enumerate(messages):
        digest = _digest(digest, _essence(message, pictures))
        if has_reply and at == answers[-1]:
            turn.follows = digest
    if has_reply and policy.config.rewards.next_message:
        turn.exchange = write_exchange(_exchange(messages, answers))

    def watch(rollout: Rollout[Any]) -> Rollout[Any]:
        return _Linked(cast(LanguageRollout, order.watch(rollout)), turn, digest, begun, order.id.choices)

    return replace(order, watch=watch)


class _Linked:
    """A rollout that notes what each choice says, for its record's `turn`."""

    def __init__(self, rollout: LanguageRollout, turn: Turn, history: bytes, begun: str, n: int) -> None:
        self._rollout = rollout
        self._turn = turn
        self._history = history
        self._texts = [[begun] for _ in range(n)]
        self._calls: list[list[Call]] = [[] for _ in range(n)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rollout, name)

    @property
    def is_running(self) -> bool:
        return self._rollout.is_running

    def mark_delivered(self) -> None:
        self._rollout.mark_delivered()

    async def events(self) -> AsyncIterator[Piece]:
        async for piece in self._rollout.events():
            self._texts[piece.index].append(piece.text)
            self._calls[piece.index] += piece.calls
            yield piece

    def close(self) -> Record:
        record = self._rollout.close()
        record.turn.CopyFrom(self._turn)
        for output, texts, calls in zip(record.outputs, self._texts, self._calls, strict=True):
            # As they are read when they come back.
            called = [call_for_template("", call.name, call.arguments) for call in whole_calls(calls)]
            answer = _answer_essence("".join(texts), called)
            record.turn.ends.append(_digest(self._history, answer) if output.delivered else b"")
        return record


def _digest(before: bytes, essence: list[Any]) -> bytes:
    text = json.dumps(essence, sort_keys=True)
    return hashlib.blake2b(before + text.encode(), digest_size=NAME_BYTES).digest()


def _essence(message: Json, pictures: Iterator[str]) -> list[Any]:
    if message["role"] == "assistant":
        return _answer_essence(message["content"], message.get("tool_calls", []))
    shown = [next(pictures, "") for part in message.get("parts", ()) if "text" not in part]
    return [message["role"], message.get("name"), _squeezed(message["content"]), shown]


def _answer_essence(text: str, calls: list[Json]) -> list[Any]:
    called = [[call["function"]["name"], _values(call["function"]["arguments"])] for call in calls]
    return ["assistant", _squeezed(_without_reasoning(text)), called]


def _values(arguments: Json) -> Json:
    """Of a call that was cut short, one API's clients send back the text, and another's its whole values."""
    text = arguments.get(INVALID_JSON)
    return whole_values(text) if len(arguments) == 1 and isinstance(text, str) else arguments


def _squeezed(text: str) -> str:
    return " ".join(text.split())


def _without_reasoning(text: str) -> str:
    return text.rpartition(END_THINK)[2]


def _exchange(messages: list[Json], answers: list[int]) -> Exchange:
    def said(some: list[Json]) -> list[Json]:
        spoken = (message for message in some if message["role"] != "system")
        return [{name: message[name] for name in _SHOWN if name in message} for message in spoken]

    last = answers[-1]
    start = answers[-2] + 1 if len(answers) > 1 else 0
    answer, *reply = said(messages[last:])
    answer["content"] = _without_reasoning(answer["content"]).strip()
    return Exchange(said(messages[start:last]), answer, reply)
