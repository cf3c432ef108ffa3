"""A page of inferences, as people read them. Every function blocks."""

import json
from collections.abc import Sequence
from typing import Any, cast

from liveloop_core.archive.filters import as_text
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.admin import Json
from liveloop_server.control.describing import describe_step
from liveloop_server.control.policy import ControlPolicy
from liveloop_server.explore.chats import describe_chat
from liveloop_server.explore.entries import Entry
from liveloop_server.explore.query import Query
from liveloop_server.inferences import heading, output_of
from liveloop_server.language.policy import LanguagePolicy
from liveloop_server.logged_labels import own_metadata
from liveloop_server.policy import Policy
from liveloop_server.service import Service

MAX_CHARACTERS = 2000
MAX_TOKENS = 1000
MAX_CHOICES = 4
_MAX_CHAT_TOKENS = 8192  # beyond them, a list does not read the whole chat for its last question
_MAX_KEYS = 16  # of metadata that is too large to be listed whole
_CUT = "\u2026"


def list_inferences(service: Service, policy: Policy, asked: Query) -> Json:
    service.outbox.send([]).result()  # so that a caller sees its own requests
    found = service.searcher.find(policy, asked)
    items = (listed(policy, entry, matching) for entry, matching in found.entries)
    return {
        "output": output_of(policy),
        "inferences": list(filter(None, items)),
        "next_cursor": found.next_cursor,
        "complete": found.is_complete,
    }


def listed(policy: Policy, entry: Entry, first: Sequence[int] = ()) -> Json | None:
    """`first` are the choices that matter most. None if it is damaged."""
    record = entry.record
    indexes = list(dict.fromkeys([*first, *entry.choices]))[:MAX_CHOICES]
    choices = {index: _choice(policy, entry, index) for index in sorted(indexes)}
    if isinstance(policy, ControlPolicy):
        step = describe_step(record, policy.sampler, is_brief=True)
        if step is None:
            return None
        choices[0]["text"] = _shorten(_compact(step["action"]))
        observation = _shorten(_compact(step["observation"]))
        shown = _listed_part(step | {"id": entry.id}) | {"input": observation, "question": observation}
    else:
        shown = _listed_part(heading(record)) | _asked(policy, record)
    lead = {name: choices[indexes[0]][name] for name in ("index", "reward", "fate", "trained_into")}
    shown |= {"metadata": _metadata(record), "source": entry.source or None, "n": len(record.outputs)}
    return shown | lead | {"choices": list(choices.values())}


def _asked(policy: Policy, record: Record) -> Json:
    if not isinstance(policy, LanguagePolicy):
        prompt = _shorten((record, *record.workflow.stages)[-1].diffusion.prompt)
        return {"input": prompt, "question": prompt}
    tokens = record.language.prompt_token_ids
    prompt = _decode(policy, tokens, from_end=True)
    messages = describe_chat(policy, record)["messages"] if len(tokens) <= _MAX_CHAT_TOKENS else None
    questions = [message["content"] for message in messages or () if message["role"] == "user"]
    return {"input": prompt, "question": _shorten(questions[-1]) if questions else prompt}


def _choice(policy: Policy, entry: Entry, index: int) -> Json:
    output = entry.record.outputs[index]
    choice = entry.choices[index]
    state = choice.state
    return {
        "index": index,
        "text": _decode(policy, output.language.token_ids) if isinstance(policy, LanguagePolicy) else None,
        "media_type": output.diffusion.media_type or None,
        "correction": state.correction and _shorten(state.correction),
        "feedback": state.feedback and _shorten(state.feedback),
        "reward": state.reward,
        "fate": state.fate,
        "trained_into": state.trained_into,
        "reviewed": choice.review is not None,
    }


def _metadata(record: Record) -> Json:
    whole = own_metadata(record)
    if len(record.context.metadata) <= MAX_CHARACTERS:
        return whole
    return {_shorten(name): _shorten(as_text(whole[name])) for name in list(whole)[:_MAX_KEYS]}


def _listed_part(whole: Json) -> Json:
    names = ("id", "created_ms", "policy_version", "arm", "user", "task", "episode_id", "step")
    return {name: whole.get(name) for name in names}


def _compact(tree: Any) -> str:
    """JSON with four digits to a number, of little more than will be shown."""
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{json.dumps(name)}: {_compact(part)}" for name, part in tree.items()) + "}"
    if not isinstance(tree, list):
        return f"{tree:.4g}" if isinstance(tree, float) else json.dumps(tree)
    text = ""
    for part in tree:
        text = text + ", " + _compact(part)
        if len(text) > 2 * MAX_CHARACTERS:
            break
    return f"[{text[2:]}]"


def _decode(policy: LanguagePolicy, tokens: Sequence[int], from_end: bool = False) -> str:
    kept = list(tokens[-MAX_TOKENS:] if from_end else tokens[:MAX_TOKENS])
    tokenizer = cast(Any, policy.sampler).tokenizer
    text: str = tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return _shorten(text, from_end, is_cut=len(tokens) > MAX_TOKENS)


def _shorten(text: str, from_end: bool = False, is_cut: bool = False) -> str:
    if len(text) <= MAX_CHARACTERS and not is_cut:
        return text
    return _CUT + text[-MAX_CHARACTERS:] if from_end else text[:MAX_CHARACTERS] + _CUT
