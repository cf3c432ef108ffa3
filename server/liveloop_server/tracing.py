"""A request's spans. What it does is noted as it goes, and they are made when it ends.

No attribute holds a caller's text: the route is its pattern, and the model is the policy's own name.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from liveloop_core.log.ids import MAX_PROMPTS, InferenceId
from liveloop_core.log.verdicts import Verdict
from liveloop_core.tracing.rewards import start_reward_span
from liveloop_core.tracing.switch import active_spans
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.monitoring.traffic import Visit

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from liveloop_core.tracing.spans import Spans

MAX_NOTED = MAX_PROMPTS  # inferences of one request, and as many rewards: their spans take the event loop
_COMPLETIONS = ("/v1/completions", "/Complete", "/StreamComplete")  # how their routes end
_CONTEXT_HEADERS = ("traceparent", "tracestate")


@dataclass(frozen=True)
class _Text:
    input_tokens: int
    output_tokens: int
    finish_reasons: list[str]


@dataclass(frozen=True)
class _Answer:
    id: InferenceId
    version: int
    is_action: bool = False
    text: _Text | None = None


@dataclass(frozen=True)
class _SentReward:
    policy: str
    reward: Reward
    written: Future[list[Verdict]]
    position: int  # among those verdicts

    @property
    def verdict(self) -> Verdict | None:
        """None if the write has failed, or the caller left before it ended."""
        if not self.written.done() or self.written.exception():
            return None
        return self.written.result()[self.position]


@dataclass
class Notes:
    spans: "Spans"
    answers: list[_Answer] = field(default_factory=list)
    rewards: list[_SentReward] = field(default_factory=list)


_current: ContextVar[Notes | None] = ContextVar("notes", default=None)


def start_notes() -> Notes | None:
    """For the request that this task, and what it starts, is answering. None while tracing is off."""
    spans = active_spans()
    notes = Notes(spans) if spans else None
    _current.set(notes)
    return notes


def note_answer(inference: InferenceId, version: int, text: Record | None = None) -> None:
    """`text` is a language model's record, captured or not, and only its sizes are read."""
    notes = _current.get()
    if not notes or len(notes.answers) >= MAX_NOTED:
        return
    sizes = None
    if text is not None:
        sizes = _Text(
            len(text.language.prompt_token_ids),
            sum(len(output.language.token_ids) for output in text.outputs),
            [output.finish_reason for output in text.outputs],
        )
    notes.answers.append(_Answer(inference, version, text=sizes))


def note_actions(ids: Iterable[str], versions: Iterable[int], episode_ids: Iterable[str]) -> None:
    """Only a lone step is rewarded by its id, so the steps of episodes get no traces."""
    notes = _current.get()
    if not notes:
        return
    steps = zip(ids, versions, episode_ids, strict=True)
    lone = ((text, version) for text, version, episode_id in steps if not episode_id)
    for text, version in islice(lone, MAX_NOTED - len(notes.answers)):
        inference = InferenceId.parse(text)
        if inference:
            notes.answers.append(_Answer(inference, int(version), is_action=True))


def note_rewards(items: Sequence[tuple[str, Record | Reward]], written: Future[list[Verdict]]) -> None:
    """Of all that is sent to the log, those that a caller has addressed to an inference."""
    notes = _current.get()
    if not notes:
        return
    for position, (policy, item) in enumerate(items):
        if len(notes.rewards) >= MAX_NOTED:
            return
        if isinstance(item, Reward) and item.inference_id and _is_feedback(item):
            notes.rewards.append(_SentReward(policy, item, written, position))


def _is_feedback(reward: Reward) -> bool:
    """A server's own notes travel as rewards: a request's name, and that an answer was not delivered."""
    return any(not slot.HasField("delivered") for slot in reward.slots)


def trace_rest(notes: Notes, visit: Visit, route: str, headers: Iterable[tuple[bytes, bytes]]) -> None:
    """`route` is such as `POST /v1/rewards`."""
    method, _, path = route.partition(" ")
    named = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}
    attributes = {
        "http.request.method": method,
        "http.route": path,
        "http.response.status_code": visit.status,
    }
    _trace(notes, visit, route, named, attributes, is_api=path.startswith("/v1/"))


def trace_rpc(notes: Notes | None, visit: Visit, route: str, metadata: Mapping[str, Any]) -> None:
    """Once for each message of a stream."""
    if notes:
        attributes = {"rpc.system.name": "grpc", "rpc.method": route, "liveloop.status": visit.status}
        _trace(notes, visit, route, metadata, attributes, is_api=".Admin/" not in route)


def _trace(
    notes: Notes,
    visit: Visit,
    route: str,
    headers: Mapping[str, Any],
    transport: Mapping[str, Any],
    is_api: bool,
) -> None:
    spans = notes.spans
    answers = notes.answers
    rewards = notes.rewards
    notes.answers = []
    notes.rewards = []
    if not (is_api or answers or rewards):
        return  # probes, scrapes and the dashboard's polls would bury the rest
    began_ns = time.time_ns() - int((time.perf_counter() - visit.began) * 1e9)
    caller = spans.caller({name: headers[name] for name in _CONTEXT_HEADERS if name in headers})

    name = route
    attributes = {**transport, "liveloop.policy": visit.policy or None}
    if visit.status >= 500:
        attributes["error.type"] = str(visit.status)
    if answers and not answers[0].is_action:
        attributes |= _gen_ai(route, answers)
        name = f"{attributes['gen_ai.operation.name']} {answers[0].id.policy}"
    if len(answers) == 1:
        attributes |= _identity(answers[0])

    # A span that belongs in its caller's trace, or to several inferences, cannot be the root of one's.
    is_root = len(answers) == 1 and not caller
    ids = spans.root_of(str(answers[0].id)) if is_root else None
    request = spans.start(name, attributes, began_ns, parent=caller, ids=ids, is_request=True)
    related = [_start_root(spans, own, began_ns) for own in answers if own.id.captured and not is_root]
    related += [start_reward_span(spans, sent.policy, sent.reward, sent.verdict) for sent in rewards]
    spans.end(request, related)


def _start_root(spans: "Spans", answer: _Answer, began_ns: int) -> "Span":
    ids = spans.root_of(str(answer.id))
    return spans.start(f"inference {answer.id.policy}", _identity(answer), began_ns, ids=ids)


def _identity(answer: _Answer) -> dict[str, Any]:
    return {
        "liveloop.policy": answer.id.policy,
        "liveloop.inference.id": str(answer.id),
        "liveloop.version": answer.version,
        "liveloop.captured": answer.id.captured,
    }


def _gen_ai(route: str, answers: Sequence[_Answer]) -> dict[str, Any]:
    """By OpenTelemetry's conventions for generative AI."""
    first = answers[0]
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": "generate_content",
        "gen_ai.provider.name": "liveloop",
        "gen_ai.request.model": first.id.policy,
        "gen_ai.request.choice.count": first.id.choices,
        "gen_ai.response.model": f"{first.id.policy}@{first.version}",
        "gen_ai.response.id": str(first.id) if len(answers) == 1 else None,
    }
    texts = [answer.text for answer in answers if answer.text]
    if texts:
        attributes |= {
            "gen_ai.operation.name": "text_completion" if route.endswith(_COMPLETIONS) else "chat",
            "gen_ai.usage.input_tokens": sum(text.input_tokens for text in texts),
            "gen_ai.usage.output_tokens": sum(text.output_tokens for text in texts),
            "gen_ai.response.finish_reasons": [reason for text in texts for reason in text.finish_reasons],
        }
    return attributes
