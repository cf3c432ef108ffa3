"""Each family's format: what is enforced must be what is read, however the text is divided."""

import json
import random

import pytest

from liveloop_core.errors import InvalidRequest
from liveloop_policies.language.chat.call_formats import FORMATS
from liveloop_policies.language.chat.conversation import Call, Conversation, Tool
from liveloop_policies.language.chat.dialect import Dialect
from liveloop_policies.language.chat.parser import AnswerParser, Layout
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.grammar import BadGrammar
from liveloop_policies.language.prompts import Prompts
from tests.api.helpers import ARGUMENTS, CALL, Weather
from tests.policies.helpers import END_OF_TEXT_ID, END_OF_TURN_ID, language_config
from tests.serving import HELLO

TOOLS = [Tool("weather", "", Weather.model_json_schema(), strict=True), Tool("time")]
WEATHER, TIME = Call("weather", ARGUMENTS), Call("time", "{}")
BARE = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
ODD = '{"a": "</tool_call> \\" }", "b": 1e999, "c": "\\ud800"}'
READINGS = [
    ("hermes", "no", f"So:\n{CALL}\n{CALL} Done", ("", "So:\nDone", [WEATHER, WEATHER])),
    ("hermes", "no", '<tool_call>{"name": "time"}', ("", "", [TIME])),
    ("hermes", "no", f'<tool_call>{{"arguments":{ODD},"name":"time"}}</tool_', ("", "", [Call("time", ODD)])),
    ("hermes", "no", f"<tool_call>{{</tool_call>{CALL}", ("", "<tool_call>{</tool_call>", [WEATHER])),
    ("hermes", "maybe", f"\n<think>\nor {CALL}?\n</think>\n\n{CALL}", (f"or {CALL}?", "", [WEATHER])),
    ("hermes", "begun", "\nhm </thin\n</think> yes\n", ("hm </thin", "yes\n", [])),
    ("hermes", "begun", "cut short </th", ("cut short </th", "", [])),
    ("llama3_json", "no", f' {BARE}; {{"name": "time", "parameters": {{}}}}', ("", "", [WEATHER, TIME])),
    (
        "mistral",
        "no",
        f'Hm.[TOOL_CALLS] [{BARE}, {{"name": "time", "id": "1"}}]',
        ("", "Hm.", [WEATHER, TIME]),
    ),
]
CONTENT = [
    ("hermes", " <thinker> a <think>b</think> <tool_"),
    ("hermes", CALL.replace("weather", "unknown")),
    ("hermes", CALL.replace("true", "NaN")),
    ("hermes", CALL.replace("true", "True")),
    ("hermes", CALL[:40]),
    ("hermes", '<tool_call>{"name": "time", "arguments": "{}"}</tool_call>'),
    ("hermes", '<tool_call>{"name": ["time"]}</tool_call> <tool_call>[]</tool_call> <tool_call>time'),
    ("llama3_json", '{"name": "time", "age": 3}'),
    ("llama3_json", f"Try {BARE}"),
    ("mistral", f"[TOOL_CALLS]{BARE} [TOOL_CALLS][] [TOOL_CALLS][{BARE}, 1]"),
]


def parse(layout, pieces):
    parser = AnswerParser(layout)
    parts = [*map(parser.push, pieces), parser.push("", last=True)]
    calls = [call for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize(
    ("style", "thinking", "text", "expected"),
    READINGS + [(style, "maybe", text, ("", text, [])) for style, text in CONTENT],
    ids=range(len(READINGS) + len(CONTENT)),
)
def test_an_answer_reads_the_same_however_it_is_divided(style, thinking, text, expected):
    layout = Layout(thinking, FORMATS[style], frozenset({"weather", "time"}))
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        assert parse(layout, pieces) == expected, pieces


def test_a_call_that_nests_without_end_is_content():
    text = '<tool_call>{"name": "time", "arguments": {"a": ' + "[" * 50_000 + "]" * 50_000 + "}}"
    assert parse(Layout("no", FORMATS["hermes"], frozenset({"time"})), [text]) == ("", text, [])


class Model:
    def __init__(self, folder, **options):
        config = language_config(folder, **options)
        checkpoint = Checkpoint(config)
        self.tokenizer, self.grammars = checkpoint.tokenizer, checkpoint.grammars
        self.dialect = Dialect(checkpoint, Prompts(self.tokenizer), config)

    def frame(self, messages=HELLO, tools=TOOLS, **fields):
        return self.dialect.chat(Conversation(messages, tools, **fields))

    def walk(self, framing, seed):
        """What is read from a random way through the grammar."""
        constraint, tokens, noise = self.grammars.start(framing.grammar), [], random.Random(seed)
        while not {END_OF_TEXT_ID, END_OF_TURN_ID} & set(tokens[-1:]):
            tokens.append(noise.choice(constraint.allowed().nonzero()[:, 0].tolist()))
            constraint.advance(tokens[-1])
        return parse(framing.layout, self.tokenizer.decode(tokens[:-1]).replace("<|python_tag|>", ""))

    def allows(self, framing, text):
        constraint = self.grammars.start(framing.grammar)
        try:
            for token in self.tokenizer.encode(text):
                constraint.advance(token)
            return bool(constraint.allowed()[[END_OF_TEXT_ID, END_OF_TURN_ID]].all())
        except BadGrammar:
            return False


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("template", [*FORMATS, "toolless"])
def test_enforced_calls_are_read_as_calls(chat_model, template, special):
    model = Model(chat_model(template, special))
    style = FORMATS.get(template, FORMATS["hermes"])
    required, one = model.frame(choice="required"), model.frame(choice="required", parallel=False)
    named = model.frame(choice="required", named="weather")
    assert required.layout.calls is style
    for seed in range(10):
        for framing, names in [
            (required, {"weather", "time"}),
            (one, {"weather", "time"}),
            (named, {"weather"}),
        ]:
            _, content, calls = model.walk(framing, seed)
            assert not content and calls and (framing is not one or len(calls) == 1)
            for call in calls:
                assert call.name in names
                assert (
                    Weather.model_validate_json(call.arguments)
                    if call.name == "weather"
                    else not json.loads(call.arguments)
                )

    strict, lone = model.frame(), model.frame(tools=TOOLS[1:], parallel=False)
    assert model.allows(strict, "Just <b>text</b> {}") and model.allows(strict, style.write([WEATHER]))
    assert model.allows(strict, style.write([Call("time", '{"any": 1}')]))
    assert not model.allows(strict, style.write([Call("weather", '{"metric": 1}')]))
    assert not model.allows(required, "Just text")
    assert model.allows(lone, style.write([TIME])) and not model.allows(lone, style.write([TIME, TIME]))
    if style.opener:
        assert model.allows(strict, f"So: {style.write([WEATHER, TIME])}")
        assert model.allows(required, style.write([WEATHER, TIME]))
    assert not model.frame(tools=TOOLS[1:]).grammar and not model.frame(choice="none").grammar


@pytest.mark.parametrize("special", [True, False])
def test_reasoning_is_free_and_what_follows_it_is_not(chat_model, special):
    may, must = Model(chat_model("thinking", special)), Model(chat_model("opened", special))
    schema, thought = Weather.model_json_schema(), "\nhm {\n</think>\n\n"
    for fields, good in [
        ({"tools": [], "schema": schema}, ARGUMENTS),
        ({"choice": "required"}, CALL),
        ({"schema": schema}, CALL),
        ({"schema": schema}, ARGUMENTS),
        ({}, CALL),
    ]:
        maybe, begun = may.frame(**fields), must.frame(**fields)
        assert may.allows(maybe, good) and may.allows(maybe, f"<think>{thought}{good}")
        assert must.allows(begun, thought + good) and not must.allows(begun, good)
        assert not may.allows(maybe, f"<think>{thought}{good.replace('true', '1')}")
    switched_off = may.frame(tools=[], schema=schema, variables={"enable_thinking": False})
    assert may.allows(switched_off, ARGUMENTS) and not may.allows(
        switched_off, f"<think>{thought}{ARGUMENTS}"
    )


@pytest.mark.parametrize("template", [*FORMATS, "toolless"])
def test_the_prompt_holds_the_tools_the_calls_and_their_results(chat_model, template):
    model = Model(chat_model(template))
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "weather", "arguments": json.loads(ARGUMENTS)},
    }
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "sleet"},
        *HELLO,
    ]
    framing = model.frame(turns)
    prompt = model.tokenizer.decode(framing.prompt)
    for part in (
        "Be brief.",
        '"name": "time"',
        "Oslo",
        framing.layout.calls.head("weather") + ARGUMENTS,
        "sleet",
        "hello",
    ):
        assert part in prompt


def test_what_cannot_be_read_is_refused_unless_the_config_names_a_format(chat_model):
    with pytest.raises(InvalidRequest, match=r"tools are not supported.*tool_call_parser"):
        Model(chat_model("xml")).frame()
    with pytest.raises(InvalidRequest, match="response_format"):
        Model(chat_model("llama3_json")).frame(schema={})
    named = Model(chat_model("xml"), tool_call_parser="mistral", reasoning_parser="think").frame().layout
    assert (named.calls, named.thinking) == (FORMATS["mistral"], "maybe")
    assert Model(chat_model("opened"), reasoning_parser="none").frame().layout.thinking == "no"
