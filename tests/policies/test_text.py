"""Text on the way in and out: templates, fill in the middle, stop strings and what counts as delivered."""

import asyncio
import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

from liveloop_core.errors import InvalidRequest
from liveloop_policies.language.engine import Token
from liveloop_policies.language.prompts import Prompts
from liveloop_policies.language.rollout import LanguageRollout
from liveloop_policies.language.text import TextStream, token_bytes
from tests.policies.helpers import END_OF_TEXT_ID, generate, prompt, request, tokens_of
from tests.tiny_models import FILL_IN_MARKERS


@pytest.fixture
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def sentencepiece():
    """Like Llama 2's: it drops a leading space, and spells rare characters in byte tokens."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["\u2581a", "\u2581b"]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def stream(tokenizer, tokens, stops=(), context=()):
    text, pieces = TextStream(tokenizer, stops, context), []
    for at, token in enumerate(tokens, 1):
        pieces.append(text.push(token, last=at == len(tokens)))
        if text.stopped:
            break
    return pieces


class ScriptedEngine:
    """Answers with fixed tokens, all at once, as a real engine does when it runs ahead of its reader."""

    def __init__(self, tokens):
        self.tokens, self.cancelled = tokens, False

    def submit(self, jobs):
        for token in self.tokens:
            jobs[0].emit(Token(token, -1.0, None, None, "stop" if token == END_OF_TEXT_ID else None))

    def cancel(self, job):
        self.cancelled = True


def read(tokenizer, text, pieces=None, **settings):
    """The text and the output of a scripted answer, whose client leaves after so many pieces."""

    async def run():
        engine = ScriptedEngine([*tokenizer.encode(text), END_OF_TEXT_ID])
        rollout, texts = LanguageRollout(engine, tokenizer, "float32", request([1], **settings), 0), []
        async for piece in rollout.events():
            if len(texts) == pieces:
                break
            texts.append(piece.text)
            rollout.mark_delivered()
        (output,) = rollout.close().outputs
        assert engine.cancelled
        return "".join(texts), output.finish_reason, output.delivered

    return asyncio.run(run())


def test_characters_are_released_whole(tokenizer):
    assert stream(tokenizer, tokenizer.encode("é😀!")) == ["", "é", "", "", "", "😀", "!"]


def test_any_tokens_stream_to_their_decoded_text(tokenizer):
    for seed in range(100):
        tokens = random.Random(seed).choices(range(len(tokenizer)), k=30)
        assert "".join(stream(tokenizer, tokens)) == tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_character_survives_a_long_run_of_broken_bytes(tokenizer):
    continuation = tokenizer.encode("é")[1]
    for count in range(12, 18):
        tokens = [continuation] * count + tokenizer.encode("😀!")
        assert "".join(stream(tokenizer, tokens)) == "\ufffd" * count + "😀!"


def test_text_flows_when_every_token_ends_inside_a_character(tokenizer):
    first, second = tokenizer.convert_ids_to_tokens(tokenizer.encode("é"))
    backend = Tokenizer(models.BPE({first: 0, second + first: 1, second: 2}, []))
    backend.decoder = decoders.ByteLevel()
    pieces = stream(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), [0, *[1] * 50, 2])
    assert "".join(pieces) == "é" * 51
    assert max(map(len, pieces)) <= 16


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("ab\n\ncd", ["\n\n"], "ab"),
        ("hello world", ["lo wo"], "hel"),
        ("aaab!", ["aab"], "a"),
        ("x日本y", ["本"], "x日"),
        ("hello world", ["orl", " w"], "hello"),
        ("abxab", ["abc"], "abxab"),
        ("ab", [""], "ab"),
    ],
)
def test_stop_strings(tokenizer, text, stops, expected):
    assert "".join(stream(tokenizer, tokenizer.encode(text), stops)) == expected


def test_a_leading_space_is_kept_only_after_a_prompt(sentencepiece):
    assert stream(sentencepiece, [256, 257]) == ["a", " b"]
    assert stream(sentencepiece, [256, 257], context=[257]) == [" a", " b"]


def test_a_context_cut_inside_a_character_does_not_garble_the_answer(sentencepiece):
    context = list("日本".encode())[-4:]
    assert "".join(stream(sentencepiece, [*"語".encode(), 256], context=context)) == "語 a"


def test_text_goes_on_after_a_broken_byte(sentencepiece):
    tokens = [*b"\n\x80", 256, *"語".encode(), 257]
    assert stream(sentencepiece, tokens) == ["\n", "", "\ufffd a", "", "", "語", " b"]


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(tokenizer):
    *context, rest = tokenizer.encode("hello é")
    assert stream(tokenizer, [rest, *tokenizer.encode("!?")], context=context) == ["", "!", "?"]


def test_the_end_releases_a_character_that_was_cut_short(tokenizer):
    assert stream(tokenizer, tokenizer.encode("a😀")[:-1]) == ["a", "", "", "\ufffd"]


def test_a_hidden_token_may_stand_inside_a_character(tokenizer):
    first, second = tokenizer.encode("é")
    assert stream(tokenizer, [first, END_OF_TEXT_ID, second]) == ["", "", "é"]


def test_a_tokenizer_that_is_written_in_python_streams_too():
    tokenizer = transformers.ByT5Tokenizer()
    assert not tokenizer.is_fast
    assert stream(tokenizer, tokenizer.encode("é !")) == ["", "é", " ", "!", ""]


def test_token_bytes_add_up_to_the_text(tokenizer, sentencepiece):
    text = "hello é 😀\n"
    assert b"".join(token_bytes(tokenizer, token) for token in tokenizer.encode(text)) == text.encode()
    assert [token_bytes(sentencepiece, token) for token in (0xE6, 256)] == [b"\xe6", b" a"]


def test_the_tokens_of_a_stop_string_are_delivered_and_none_after(tokenizer):
    assert read(tokenizer, "12XY34", stop=["XY"]) == ("12", "stop", 4)


def test_an_end_token_releases_held_text_and_has_none_of_its_own(tokenizer):
    assert read(tokenizer, "12X", stop=["XY"]) == ("12X", "stop", 4)


def test_a_client_that_leaves_was_delivered_only_what_it_saw(tokenizer):
    assert read(tokenizer, "1é345", pieces=0) == ("", "cancelled", 0)
    assert read(tokenizer, "1é345", pieces=2) == ("1é", "cancelled", 3)
    assert read(tokenizer, "1hello34", pieces=2, stop=["lo!"]) == ("1hel", "cancelled", 1)


def test_a_stop_string_ends_one_choice_of_a_real_answer(sampler):
    letters = dict.fromkeys(sampler.tokenizer.encode("ABCD"), 30)
    settings = {"n": 4, "max_tokens": 40, "logit_bias": letters}
    whole, cut = generate(sampler, [request(prompt(5), stop=stop, **settings) for stop in ([], ["AB"])])
    texts = sampler.tokenizer.batch_decode(tokens_of([whole]))
    assert any("AB" in text for text in texts)
    expected = ["".join(text.partition("AB")[:2]) for text in texts]
    assert sampler.tokenizer.batch_decode(tokens_of([cut])) == expected
    assert [output.finish_reason == "stop" for output in cut.outputs] == ["AB" in text for text in texts]


def test_chat_uses_the_template(tokenizer):
    tokens = Prompts(tokenizer).chat([{"role": "user", "content": "hello"}])
    assert tokenizer.decode(tokens) == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [{"role": "tool", "content": "1"}],
        [{"role": "user", "content": None}],
        [{"role": "user", "content": "\ud800"}],
    ],
)
def test_messages_that_cannot_be_rendered_are_refused(tokenizer, messages):
    with pytest.raises(InvalidRequest):
        Prompts(tokenizer).chat(messages)


def test_token_ids_pass_through_untouched(tokenizer):
    unusual = [token for letter in "hello" for token in tokenizer.encode(letter)]
    assert Prompts(tokenizer).completion(unusual, None) == unusual != tokenizer.encode("hello")


def test_fill_in_the_middle(tokenizer):
    prefix, suffix, middle = FILL_IN_MARKERS
    for before in ("a = ", tokenizer.encode("a = ")):
        tokens = Prompts(tokenizer).completion(before, "\nb")
        assert tokens == tokenizer.encode(f"{prefix}a = {suffix}\nb{middle}")


def test_a_model_says_what_it_lacks(sentencepiece):
    prompts = Prompts(sentencepiece)
    with pytest.raises(InvalidRequest, match="fills in the middle"):
        prompts.completion("a", "b")
    with pytest.raises(InvalidRequest, match="no chat template"):
        prompts.chat([{"role": "user", "content": "a"}])


@pytest.mark.parametrize(("text", "suffix", "param"), [("\ud800", None, "prompt"), ("a", "\udc00", "suffix")])
def test_half_a_surrogate_pair_is_refused(tokenizer, text, suffix, param):
    with pytest.raises(InvalidRequest) as refusal:
        Prompts(tokenizer).completion(text, suffix)
    assert refusal.value.param == param
