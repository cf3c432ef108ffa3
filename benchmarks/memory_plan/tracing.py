"""The real trainer and the transformers engine's steps on fake tensors, with the card's peak counted."""

import copy
import random
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.gpu_check.random_models import BYTES, byte_tokenizer
from benchmarks.memory_plan.fake_card import CARD, Peak, convert, fake_card, give_gradient, uncounted
from liveloop_core.config import LanguageConfig
from liveloop_policies.adapters import initial_adapter
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.language import architecture, checkpoint
from liveloop_policies.language.cache_scope import CacheScope
from liveloop_policies.language.lora import LoraHost, adaptable_layers
from liveloop_policies.language.network import Network
from liveloop_policies.language.runners import PackedRunner, Running
from liveloop_policies.placement import Placement
from liveloop_proto.v1.record_pb2 import (
    LanguageInput,
    LanguageOutput,
    Output,
    Record,
    Support,
    TokenSampling,
)
from liveloop_trainer.learner.update import Learner


def trace_training(config: LanguageConfig, placement: Placement, tokens: int) -> int:
    """The peak in bytes, over loading, an update on an answer of so many tokens, and undoing it."""
    _complete(Path(config.model))
    with _fake_card(), Peak(CARD) as peak:
        learner = Learner(make_scorer(config, None, placement), config.train)
        optimizer = learner._optimizer
        # A pass finds Adam's moments in place from earlier updates, and the gradient of earlier passes.
        give_gradient(learner)
        optimizer.step(1e-4, 1.0)
        give_gradient(learner)
        _accumulate(learner, tokens)
        optimizer.step(1e-4, 1.0)
        learner.restore(learner.weights, learner.optimizer_state())
    return peak.bytes


def trace_serving(config: LanguageConfig, versions: int) -> int:
    """The peak in bytes, over loading so many adapters and reading a prompt that fills the context."""
    assert config.max_context
    _complete(Path(config.model))
    with _fake_card(), Peak(CARD) as peak, torch.no_grad():
        network = Network(checkpoint.Checkpoint(config).load_model())
        lora = LoraHost(network.model)
        runner = PackedRunner(network, lora, config.cache_tokens, config.max_context)
        adapter = initial_adapter(adaptable_layers(network.model), config.train.lora_rank, seed=0)
        adapters = [lora.prepare(adapter) for _ in range(versions)]
        job = SimpleNamespace(
            prompt=[1] * config.max_context, version=1, options=(), scope=CacheScope(), prompt_logprobs=None
        )
        sequence = Running(job, adapters[0], list(job.prompt), random.Random(0))
        while len(sequence.slots) < config.max_context:
            runner.step([sequence])
    return peak.bytes


def _complete(folder: Path) -> None:
    """With the files that a checkpoint is not opened without."""
    byte_tokenizer(BYTES + 1).save_pretrained(folder)
    (folder / "model.safetensors").touch()


def _accumulate(learner: Learner, tokens: int) -> None:
    network = learner.scorer._network
    scores = learner.scorer.score([_answer(tokens, network.logits_at_once // network.head.vocabulary)])
    learner._optimizer.accumulate(scores.logprobs.sum() + scores.entropy.sum())


def _answer(tokens: int, rows_at_once: int) -> Answer:
    """The costliest of its length: nearly every token has logits, which a temperature and top-k change."""
    said = tokens - 1
    sampling = TokenSampling(temperature=0.7, top_k=2)
    # Each support takes a slow operation, and one part of the logits is enough to show their memory.
    supports = [Support(size=2, ids=[1, 2])] * min(said, rows_at_once)
    language = LanguageOutput(token_ids=[1] * said, supports=supports)
    record = Record(
        language=LanguageInput(prompt_token_ids=[2], sampling=sampling),
        outputs=[Output(delivered=said, logprobs=[0.0] * said, language=language)],
    )
    return Answer(record, 0)


def _fake_card() -> AbstractContextManager[None]:
    patches = (
        (checkpoint, "choose_device", lambda _: CARD),
        (checkpoint.Checkpoint, "read_model", _fake_model),
        (architecture, "skeleton", partial(uncounted, architecture.skeleton)),
    )
    return fake_card(patches)


def _fake_model(self: checkpoint.Checkpoint, dtype: str) -> Any:
    model = uncounted(copy.deepcopy, self.skeleton)
    convert(model, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
    return model.eval().requires_grad_(False)
