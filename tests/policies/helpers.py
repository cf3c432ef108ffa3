"""Driving a sampler and a scorer as the server and the trainer do."""

import asyncio
import random
import threading
from contextlib import contextmanager

import pytest
import torch

from liveloop_core.config import LanguageConfig
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.language.rollout import LanguageRequest
from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_proto.v1.record_pb2 import TokenSampling
from tests.tiny_models import reference_logprobs, with_adapter

END_OF_TEXT_ID, END_OF_TURN_ID = 292, 294
NO_END = {END_OF_TEXT_ID: -100, END_OF_TURN_ID: -100}

MIXED_SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0, "top_k": 3, "top_p": 0.5, "repetition_penalty": 1.5},
    {"temperature": 0.3},
    {"temperature": 1.7},
    {"top_k": 5},
    {"top_k": 100},
    {"top_k": 100_000},
    {"top_p": 0.2},
    {"top_p": 0.9},
    {"top_p": 0.995},
    {"top_k": 20, "top_p": 0.7, "temperature": 0.6},
    {"presence_penalty": -2.0, "logit_bias": {7: 4.0}},
    {"frequency_penalty": 0.7, "logit_bias": {7: 8.0, 9: 7.0}},
    {"repetition_penalty": 0.4},
    {
        "temperature": 0.8,
        "top_k": 80,
        "top_p": 0.9,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.3,
        "logit_bias": {40: 6.0, 3: 5.0, 11: -100.0},
    },
]


def language_config(folder, **options):
    return LanguageConfig(kind="language", model=str(folder), **{"device": "cpu"} | options)


def start_scorer(folder, **options):
    return make_scorer(language_config(folder, **options))


def prompt(length, seed=0):
    return random.Random(seed).choices(range(END_OF_TEXT_ID), k=length)


def request(tokens, n=1, top_logprobs=0, **settings):
    """Seeded, and of a fixed length unless `logit_bias` names an end token or is None."""
    bias = settings.pop("logit_bias", {})
    settings = {"temperature": 1, "max_tokens": 8, "seed": 0} | settings
    sampling = TokenSampling(logit_bias={} if bias is None else NO_END | bias, **settings)
    return LanguageRequest(tokens, sampling, n, top_logprobs)


def mixed_requests():
    shared = prompt(12)
    return [
        request(shared[: 3 * (at % 5)] + prompt(1 + at % 4, at), max_tokens=6 + at % 7, **settings)
        for at, settings in enumerate(MIXED_SETTINGS)
    ]


@contextmanager
def paused(sampler):
    """Hold the engine's thread, so that what is submitted meanwhile starts in one step."""
    resume = threading.Event()
    sampler._engine._tasks.put(resume.wait)
    try:
        yield
    finally:
        resume.set()


@contextmanager
def rationed(sampler, steps):
    """Allow only so many steps, so that no answer ends before the test acts. Yields a way to allow more."""
    engine, ration = sampler._engine, threading.Semaphore(steps)
    step = engine._step
    engine._step = lambda: step() if ration.acquire(timeout=0.001) else []
    try:
        yield ration.release
    finally:
        del engine._step


async def finish(rollout):
    async for _ in rollout.events():
        rollout.mark_delivered()
    return rollout.close()


def generate(sampler, requests, versions=None):
    """The records of requests that arrive together."""

    async def run():
        with paused(sampler):
            rollouts = list(map(sampler.begin, requests, versions or [0] * len(requests)))
        return await asyncio.gather(*map(finish, rollouts))

    return asyncio.run(run())


def watch_passes(network):
    """A list that gains the number of tokens in each forward pass."""
    passes = []
    embeddings = network.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    return passes


def limit_logits(scorer, rows):
    scorer._network.logits_at_once = rows * scorer._network.head.vocabulary


def answers_of(records):
    return [Answer(record, index) for record in records for index in range(len(record.outputs))]


def tokens_of(records):
    return [list(answer.output.language.token_ids) for answer in answers_of(records)]


def logged(records):
    return [logprob for answer in answers_of(records) for logprob in answer.behaviour]


def settings_of(record):
    fields = {field.name: value for field, value in record.language.sampling.ListFields()}
    return {"temperature": 0} | {k: v for k, v in fields.items() if k not in ("seed", "max_tokens", "stop")}


def assert_match_reference(records, model):
    for answer in answers_of(records):
        prompt_ids, token_ids = answer.record.language.prompt_token_ids, answer.output.language.token_ids
        expected = reference_logprobs(model, prompt_ids, token_ids, **settings_of(answer.record))
        assert expected
        assert list(answer.output.logprobs) == pytest.approx(expected, abs=1e-4), settings_of(answer.record)


@torch.no_grad()
def scored(scorer, records, **options):
    return scorer.score(answers_of(records), **options).logprobs.tolist()


def random_weights(scorer, version, size=0.05):
    """An adapter in the scorer's layout that moves log-probabilities by tenths of a nat."""
    generator = torch.Generator().manual_seed(version)
    component = scorer.weights()[COMPONENT]
    tensors = {
        name: torch.randn(tensor.shape, generator=generator) * size
        for name, tensor in component.tensors.items()
    }
    return Weights(version, {COMPONENT: ComponentWeights(tensors, component.lora)})


def merged(folder, weights):
    component = weights.components[COMPONENT]
    return with_adapter(folder, component.tensors, component.lora.rank, component.lora.alpha)


def probes_of(scorer, weights):
    scorer.load(weights)
    return scorer.probes()


def mean_gap(first, second):
    return (torch.tensor(first) - torch.tensor(second)).abs().mean().item()
