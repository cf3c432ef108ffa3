"""The kinds of file that can be learned from. Each turns one row into records with their feedback."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import Field

from liveloop_core.archive.examples import Example
from liveloop_core.errors import InvalidRequest
from liveloop_core.imports.tables import Cells, cell_text
from liveloop_core.log.comparisons import COMPARED
from liveloop_core.log.fates import DELETED, DISCARDED, INVALID, LIMITED
from liveloop_core.versions.former import find_origin
from liveloop_policies.adoption import Adopt, as_it_is, require_fit, text_adopter
from liveloop_policies.language.chat.conversation import Call, Conversation, Json
from liveloop_policies.language.chat.layout import Parts
from liveloop_policies.language.checkpoint import tokenizer_of
from liveloop_policies.language.composing import (
    Completion,
    Prompt,
    Said,
    option_output,
    own_text,
    text_output,
)
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_proto.v1.record_pb2 import Context, LanguageInput, Record
from liveloop_server.admin_requests import Learn
from liveloop_server.language.messages import MAX_MESSAGES, Message, decoded_arguments
from liveloop_server.language.tools import MAX_TOOLS, TOOL_NAME, ChatTool
from liveloop_server.learning.ratings import read_rating
from liveloop_server.metadata import Metadata
from liveloop_server.policy import Policy
from liveloop_server.validation import Checked, Label

_MAX_LABEL = 256
_MAX_OPTIONS = 256
_ROWS_PER_OPTION = 4  # with fewer, a table's answers are free text
_NOT_LEARNED = (LIMITED, INVALID, DELETED, DISCARDED)  # fates in an export


@dataclass(frozen=True)
class Taught:
    """Examples that are compared with each other. Only an export's records have ids."""

    examples: list[Example]
    group: str = ""  # joins those of several rows


@dataclass(frozen=True)
class Format:
    """`read` raises ValueError or InvalidRequest, and yields nothing for a row with no feedback."""

    read: Callable[[Cells], Iterator[Taught]]
    skipped: str  # what such rows are called
    reward_column: str | None = None
    notes: list[str] = field(default_factory=list)


class _Chat(Checked):
    HARMLESS: ClassVar = {"parallel_tool_calls": None, "user": None, "safety_identifier": None}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS)

    def conversation(self, end: int | None = None) -> Conversation:
        messages = [message.for_template() for message in self.messages[:end]]
        return Conversation(messages, [tool.function.tool() for tool in self.tools])


Tokens = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1)]


class _Logged(Checked, extra="ignore", strict=False, coerce_numbers_to_str=True):
    id: Label
    index: int = Field(ge=0, lt=256)
    policy: Label
    created_ms: int = Field(ge=0, lt=2**62)
    prompt: str | None = None
    prompt_token_ids: Tokens
    token_ids: Tokens
    option_token_ids: list[Tokens] = Field([], max_length=_MAX_OPTIONS)
    user: Label | None = None
    user_alias: Label | None = None
    task: Label | None = None
    group_id: Label | None = None
    episode_id: Label | None = None
    arm: str | None = None


class Formats:
    def __init__(self, policy: Policy, sampler: LanguageSampler) -> None:
        self._policy = policy
        self._sampler = sampler
        self._composer = sampler.composer
        self._vocabulary = sampler.vocabulary
        self._origin = cache(self._open_origin)

    def recognise(self, first: Cells) -> Format | None:
        if {"prompt_token_ids", "fate"} <= first.keys():
            return Format(self._logged, "rows with pictures, or with no feedback that counts", "reward")
        if "preferred_output" in first:
            return Format(self._preference, "rows whose two outputs are the same")
        if "messages" in first:
            return Format(self._fine_tuning, "rows whose answers all have a weight of 0")
        if first.keys() - {"user"} == {"prompt", "completion"}:
            return Format(self._completion, "rows with an empty completion")
        return None

    def table(self, columns: Learn, rows: Sequence[Cells]) -> Format:
        options = self._options(columns, rows)

        def read(cells: Cells) -> Iterator[Taught]:
            def text(column: str | None) -> str:
                given = cell_text(cells[column], column) if column else ""
                return given if given.strip() else ""

            output = text(columns.output)
            edit = text(columns.correction)
            reward = read_rating(cells[columns.reward], columns.reward) if columns.reward and output else None
            is_model_answer = bool(output) and not (columns.reward or columns.correction)
            prompt = _table_prompt(cells, columns)
            if not prompt or not (reward is not None or edit or is_model_answer):
                return
            context = _context(cells, columns.user)
            if is_model_answer or not output:
                yield self._imitated(prompt, Said(Parts(content=output or edit)), context)
                return
            if edit:
                self._composer.free_text(prompt, [Said(Parts(content=edit))])  # it has to fit too
            if options:
                record = self._composer.choice(prompt, options, options.index(output.strip()))
            else:
                record = self._composer.free_text(prompt, [Said(Parts(content=output))])
            record.context.CopyFrom(context)
            yield Taught([_example(record, 0, reward, edit or None)])

        notes = (
            [f"its {len(options)} different answers are read as a fixed set of choices"] if options else []
        )
        return Format(read, "rows with no prompt, no answer or no feedback", columns.reward, notes)

    def _options(self, columns: Learn, rows: Sequence[Cells]) -> list[str]:
        """The answers of a rated table, if they are a few labels. A thumb then also speaks of the others."""
        if not (columns.reward and columns.output):
            return []
        names = list(filter(None, (columns.output, columns.correction)))
        try:
            options = sorted(
                {cell_text(cells[name], name).strip() for cells in rows for name in names} - {""}
            )
            if not 2 <= len(options) <= min(_MAX_OPTIONS, len(rows) / _ROWS_PER_OPTION):
                return []
            self._composer.choice(Conversation([{"role": "user", "content": "?"}]), options, 0)
        except (ValueError, InvalidRequest):  # they cannot be options, and a bad row is named in its turn
            return []
        return options

    def _fine_tuning(self, cells: Cells) -> Iterator[Taught]:
        given = cells.get("messages")
        if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
            raise ValueError("messages must be a list of objects, each with a role and its content")
        if cells.get("functions"):
            raise ValueError("functions is not supported: write it as tools")
        weights = [message.get("weight") for message in given]
        if not all(weight in (None, 0, 1) for weight in weights):
            raise ValueError("a message's weight must be 0 or 1")
        unweighted = [{name: value for name, value in own.items() if name != "weight"} for own in given]
        chat = _Chat.check({"messages": unweighted, "tools": cells.get("tools")})
        # A greeting that opens the chat answers nothing.
        answers = [at for at, message in enumerate(chat.messages) if at and message.role == "assistant"]
        if not answers:
            raise ValueError("it has no assistant's answer to learn from")
        for at in answers:
            if weights[at] != 0:
                yield self._imitated(chat.conversation(at), _said(chat.messages[at]), _context(cells))

    def _preference(self, cells: Cells) -> Iterator[Taught]:
        chat = _Chat.check(cells.get("input"), "input")
        answers = [_only_answer(cells, name) for name in ("preferred_output", "non_preferred_output")]
        if answers[0] != answers[1]:
            record = self._composer.free_text(chat.conversation(), answers)
            record.context.CopyFrom(_context(cells["input"] | cells))
            yield Taught([_example(record, 0, 1.0), _example(record, 1, 0.0)])

    def _completion(self, cells: Cells) -> Iterator[Taught]:
        prompt, completion = (cell_text(cells.get(name), name) for name in ("prompt", "completion"))
        if not prompt:
            raise ValueError("its prompt is empty")
        if completion:
            yield self._imitated(Completion(prompt), Said(Parts(content=completion)), _context(cells))

    def _logged(self, cells: Cells) -> Iterator[Taught]:
        reward = read_rating(cells.get("reward"), "reward")
        correction = cell_text(cells.get("correction"), "correction") or None
        feedback = cell_text(cells.get("feedback"), "feedback") or None
        if (reward is None and not (correction or feedback)) or cells.get("fate") in _NOT_LEARNED:
            return
        if cells.get("prompt_token_ids") is None:
            raise ValueError("it is from the log of a policy that writes no text")
        if not cells.get("token_ids") or cells.get("media"):  # an export only names a prompt's pictures
            return
        row = _Logged.check(cells)
        request = LanguageInput(prompt_token_ids=row.prompt_token_ids)
        request.sampling.temperature = 1
        record = Record(id=row.id, policy=row.policy, created_ms=row.created_ms, language=request)
        record.context.CopyFrom(
            Context(**row.model_dump(include={"user", "user_alias", "task", "group_id", "episode_id"}))
        )
        if row.arm == COMPARED:  # its reward is a pick
            record.assignment.arm = COMPARED
        record.context.metadata = _own_metadata(cells.get("metadata"))
        for _ in range(row.index):
            record.outputs.add()
        for tokens in row.option_token_ids:
            record.language.options.add(token_ids=tokens)
        if row.token_ids in row.option_token_ids:
            record.outputs.append(
                option_output(row.option_token_ids.index(row.token_ids), row.option_token_ids)
            )
        elif row.option_token_ids:
            raise ValueError("its answer is none of its options")
        else:
            record.outputs.append(text_output(row.token_ids))
        record, correction = self._adopter(row)(record, row.index, correction)
        answer = record.outputs[row.index].language.token_ids
        self._composer.require_fit(record.language.prompt_token_ids, [answer])
        if max(*record.language.prompt_token_ids, *answer) >= self._vocabulary:
            raise ValueError("it has a token outside the model's vocabulary")
        example = replace(_example(record, row.index, reward, correction), feedback=feedback)
        yield Taught([example], row.group_id or row.id)

    def _adopter(self, row: _Logged) -> Adopt:
        """By the tokenizer of the policy that logged it. A policy of that name here may be another one."""
        origin = self._origin(row.policy)
        if origin and (row.prompt is None or _has_written(origin[0], row)):
            return origin[1]
        if _has_written(self._sampler.tokenizer, row):
            return as_it_is
        raise ValueError(
            f"it has the tokens of another model, and the store has no policy {row.policy!r} whose "
            "tokenizer could read them"
        )

    def _open_origin(self, name: str) -> tuple[Any, Adopt] | None:
        """With its tokenizer."""
        own = self._sampler.tokenizer
        if name == self._policy.name:
            return own, as_it_is
        try:
            origin = find_origin(self._policy.client, self._policy.registry.store, name)
            require_fit(self._sampler.base, origin)
        except InvalidRequest:
            return None
        earlier = tokenizer_of(origin.base, origin.revision, origin.chat_template) or own
        return earlier, text_adopter(own, self._composer, earlier)

    def _imitated(self, prompt: Prompt, answer: Said, context: Context) -> Taught:
        if not answer.parts:
            raise ValueError("an answer that it has to imitate is empty")
        if self._policy.config.train.correction_loss == "preference":
            raise ValueError(
                'it has an answer to imitate, and train.correction_loss = "preference" needs the one '
                "that it replaces"
            )
        record = self._composer.free_text(prompt, [answer])
        record.context.CopyFrom(context)
        text = own_text(self._sampler.tokenizer, record.outputs[0].language.token_ids)
        return Taught([_example(record, 0, None, text)])


def _example(record: Record, choice: int, reward: float | None, correction: str | None = None) -> Example:
    return Example(
        record=record, choice=choice, reward=reward, correction=correction, is_rated=reward is not None
    )


def _own_metadata(cell: Any) -> str:
    """An export in Parquet has it as text."""
    given = json.loads(cell) if cell and isinstance(cell, str) else cell
    return Metadata.check(given, "metadata").own_json() if given else ""


def _has_written(tokenizer: Any, row: _Logged) -> bool:
    return bool(tokenizer.decode(row.prompt_token_ids, clean_up_tokenization_spaces=False) == row.prompt)


def _table_prompt(cells: Cells, columns: Learn) -> Conversation | None:
    """Its cell has the user's message, or a list of messages."""
    assert columns.input
    cell = cells[columns.input]
    if isinstance(cell, list):
        messages = _Chat.check({"messages": cell}).conversation().messages
    else:
        messages = [{"role": "user", "content": cell_text(cell, columns.input)}]
        if not messages[0]["content"].strip():
            return None
    if columns.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": columns.system})
    return Conversation(messages)


def _context(cells: Cells, *columns: str | None) -> Context:
    """Of the user that these columns name, or else those that a request would."""
    names = [
        cell_text(cells.get(own), own).strip() for own in columns or ("user", "safety_identifier") if own
    ]
    if any(len(name) > _MAX_LABEL for name in names):
        raise ValueError(f"its user's name is longer than {_MAX_LABEL} characters")
    user, alias, *_ = (*dict.fromkeys(filter(None, names)), "", "")
    return Context(user=user, user_alias=alias)


def _only_answer(cells: Json, name: str) -> Said:
    given: Any = cells.get(name)
    messages: Sequence[Any] = given if isinstance(given, list) else ()
    if len(messages) != 1 or not isinstance(messages[0], dict) or messages[0].get("role") != "assistant":
        raise ValueError(f"{name} must be a list of one message, which is the assistant's")
    return _said(Message.check(messages[0], name))


def _said(message: Message) -> Said:
    calls = []
    for call in message.tool_calls:
        # A history may hold a broken call, but no model is to be taught one.
        arguments = decoded_arguments(call.function.arguments)
        if arguments is None or not re.fullmatch(TOOL_NAME, call.function.name):
            raise ValueError(
                "a call in its answer needs a tool's name, and arguments that hold a JSON object"
            )
        is_plain = call.function.arguments.startswith("{")
        calls.append(Call(call.function.name, call.function.arguments if is_plain else json.dumps(arguments)))
    content = "\n".join(part.text for part in message.content)
    return Said(Parts(message.reasoning or message.reasoning_content, content, calls))
