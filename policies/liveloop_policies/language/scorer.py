"""The trainer's side of a language policy: a peft adapter over the base model."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from liveloop_core.config import LanguageConfig
from liveloop_policies.interfaces import Answer, Scores
from liveloop_policies.language.checkpoint import COMPONENT, Checkpoint
from liveloop_policies.language.lora import adaptable_layers, adapted_layers, adapter_of, tensor_name
from liveloop_policies.language.network import Network, shared_length
from liveloop_policies.language.teacher_forcing import find_fault, model_input, score_answers
from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_proto.v1.record_pb2 import LanguageInput, LanguageOutput, Output, Record, TokenSampling
from liveloop_proto.v1.version_pb2 import Lora

_PROBE_TEXTS = ["The quick check of a new version", "1, 2, 3; then stop."]


class LanguageScorer:
    def __init__(self, config: LanguageConfig) -> None:
        checkpoint = Checkpoint(config)
        self.base, self.dtype, self.components = checkpoint.base, checkpoint.dtype, [COMPONENT]
        self._config = config.train
        self._vocabulary = checkpoint.config.vocab_size
        self._context = checkpoint.context_limit()
        self._probe_tokens = [checkpoint.tokenizer.encode(text)[:8] for text in _PROBE_TEXTS]
        self._network = Network(checkpoint.load_model())
        self._shapes = adaptable_layers(self._network.model)
        self._peft: Any = None
        self._adapters: dict[tuple[int, float, tuple[str, ...]], str] = {}
        self._initial = self._initial_adapter()
        self.load(Weights())

    def load(self, weights: Weights) -> None:
        component = adapter_of(weights) or self._initial
        layers = adapted_layers(component, self._shapes)
        adapter = self._activate(component.lora, layers)
        self._lora, self._parameters = component.lora, {}
        for layer in layers:
            module = self._network.model.get_submodule(layer)
            for side, holder in (("A", module.lora_A), ("B", module.lora_B)):
                self._parameters[tensor_name(layer, side)] = holder[adapter].weight
        with torch.no_grad():
            for name, parameter in self._parameters.items():
                parameter.copy_(component.tensors[name])

    def weights(self) -> dict[str, ComponentWeights]:
        tensors = {
            name: parameter.detach().to("cpu", copy=True) for name, parameter in self._parameters.items()
        }
        return {COMPONENT: ComponentWeights(tensors, self._lora)}

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return self._parameters

    def fault(self, answer: Answer) -> str | None:
        return find_fault(answer, self._vocabulary, self._context)

    def split(self, answers: Sequence[Answer]) -> list[list[int]]:
        """Sorted, so that equal prefixes meet. An answer costs its new tokens, and at least its logits."""
        batches: list[list[int]] = []
        previous: list[int] = []
        used = 0
        for index, tokens in sorted(enumerate(map(model_input, answers)), key=lambda pair: pair[1]):
            shared = shared_length(previous, tokens) if self._network.packed else 0
            used += max(len(tokens) - shared, answers[index].output.delivered)
            if not batches or used > self._config.micro_batch_tokens:
                batches.append([])
                used = len(tokens)
            batches[-1].append(index)
            previous = tokens
        return batches

    def score(self, answers: Sequence[Answer], *, base: bool = False) -> Scores:
        with self._peft.disable_adapter() if base else nullcontext():
            return score_answers(self._network, answers)

    def probes(self) -> list[Record]:
        return [
            Record(
                dtype=self.dtype,
                language=LanguageInput(prompt_token_ids=tokens[:1], sampling=TokenSampling(temperature=1)),
                outputs=[Output(delivered=len(tokens) - 1, language=LanguageOutput(token_ids=tokens[1:]))],
            )
            for tokens in self._probe_tokens
        ]

    def _initial_adapter(self) -> ComponentWeights:
        """Version 0 as an adapter: B is zero, so it changes nothing. A is drawn as peft would, but seeded."""
        rank, generator = self._config.lora_rank, torch.Generator().manual_seed(self._config.seed)
        tensors = {}
        for layer, (inputs, outputs) in self._shapes.items():
            bound = inputs**-0.5
            tensors[tensor_name(layer, "A")] = torch.empty(rank, inputs).uniform_(
                -bound, bound, generator=generator
            )
            tensors[tensor_name(layer, "B")] = torch.zeros(outputs, rank)
        return ComponentWeights(tensors, Lora(rank=rank, alpha=2 * rank))

    def _activate(self, lora: Lora, layers: list[str]) -> str:
        """One peft adapter per layout, since stored versions keep theirs when the config's rank changes."""
        layout = (lora.rank, lora.alpha, tuple(layers))
        if layout not in self._adapters:
            model = self._network.model
            name = self._adapters[layout] = f"layout{len(self._adapters)}"
            transposed = any(type(module) is Conv1D for module in model.modules())
            settings = peft.LoraConfig(
                r=lora.rank, lora_alpha=lora.alpha, target_modules=layers, fan_in_fan_out=transposed
            )
            if self._peft is None:
                self._peft = peft.get_peft_model(model, settings, adapter_name=name)
            else:
                self._peft.add_adapter(name, settings)
            self._peft.eval()
        if self._peft.active_adapter != self._adapters[layout]:
            self._peft.set_adapter(self._adapters[layout])
        return self._adapters[layout]
