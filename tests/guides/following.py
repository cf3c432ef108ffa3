"""The model that stands in for the guides' own, and checks that both engines share."""

import pytest
import transformers

from tests.tiny_models import build_tiny_model
from tests.waiting import wait_for

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_SLEEPS = {"sleep(0.5)": "sleep(0.02)"}
COLOURS = ["Red", "Green", "Blue"]
DESKS = ["billing", "shipping", "technical"]
UNLOGGED = {"metadata": {"capture": "false"}}
FEWER_ROUNDS = {"range(5)": "range(2)"} | SHORT_SLEEPS

_VOCABULARY = 320


def build_model(folder, dress=lambda tokenizer: None, **sizes):
    """Each option is one token, or a random model would only ever choose the shortest."""
    build_tiny_model(folder, vocab_size=_VOCABULARY, max_position_embeddings=2048, **sizes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    dress(tokenizer)
    tokenizer.add_tokens([*COLOURS, *DESKS])
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), _VOCABULARY)])
    tokenizer.save_pretrained(folder)
    return folder


def logprobs(client, model, question, options):
    """Of each option, which tells versions apart however little they have moved."""
    messages = [{"role": "user", "content": question}]
    choice = {"structured_outputs": {"choice": options}, "logprobs": True, "top_logprobs": len(options)}
    return client.chat(model, messages, **choice, **UNLOGGED).choices[0].logprobs[0].top


def colours(client, model):
    return logprobs(client, model, "Red, green or blue?", COLOURS)


def served(client, policy, least):
    """The status, once that version or a later one is served."""
    wait_for(lambda: client.status(policy)["version"] >= least, f"version {least}")
    return client.status(policy)


def follow_feedback(reader, client):
    reader.through("client.reward(")
    # A reader types more slowly than the trainer reads, and the guide shows what the status says by then.
    wait_for(lambda: client.status("assistant")["backlog"]["ready"], "the first reward to be queued")
    reader.through("python -c")
    assert client.status("assistant")["rewards"]["accepted"] == 2
    reader.through("def ask")
    assert served(client, "assistant", 2)["inferences"]["trained"] == 64
    base = colours(client, "assistant@0")
    assert colours(client, "assistant")["Green"] > base["Green"] + 0.01
    reader.through("liveloop rollback")
    assert client.status("assistant")["pinned"]
    assert colours(client, "assistant") == pytest.approx(base, abs=1e-4)
    assert reader.through("ask(n=32").startswith("version 0: ")
    reader.finish()
    assert not client.status("assistant")["pinned"]
