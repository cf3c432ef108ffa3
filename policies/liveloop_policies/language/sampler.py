"""The server's side of a language policy."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from liveloop_core.config import LanguageConfig
from liveloop_core.errors import BadVersion, InvalidRequest, Unavailable
from liveloop_policies.adapters import adapted_layers
from liveloop_policies.interfaces import Answer
from liveloop_policies.language import exchange, full
from liveloop_policies.language.chat.dialect import Dialect
from liveloop_policies.language.chat.parser import Layout
from liveloop_policies.language.checkpoint import COMPONENT, Checkpoint
from liveloop_policies.language.composing import Composer
from liveloop_policies.language.critics import Critics, actor_of
from liveloop_policies.language.engine import Engine
from liveloop_policies.language.exclusions import require_way_on
from liveloop_policies.language.lora import adaptable_layers, component_of
from liveloop_policies.language.option_encoder import OPTIONS_PARAM, OptionEncoder
from liveloop_policies.language.option_rollout import OptionRollout
from liveloop_policies.language.prompts import Prompts
from liveloop_policies.language.rollout import LanguageRequest, LanguageRollout
from liveloop_policies.language.sight import Sight
from liveloop_policies.language.teacher_forcing import find_fault, make_probes
from liveloop_policies.precision import probe_limit
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.record_pb2 import Record, TokenSampling

logger = logging.getLogger(__name__)

_TRIAL = 2**32 - 1  # the version under which an import is tried, one at a time


class _Settled(LanguageRequest):
    """One that has been checked. That reads its whole prompt, so `begin` does not do it again."""


class LanguageSampler:
    def __init__(self, checkpoint: Checkpoint, engine: Engine, config: LanguageConfig) -> None:
        self.base, self.components, self.dtype = checkpoint.base, [COMPONENT], checkpoint.dtype
        self.tokenizer = checkpoint.tokenizer
        self.prompts = Prompts(self.tokenizer, engine.max_context)
        self.dialect = Dialect(checkpoint, self.prompts, config)
        self.sight = Sight(checkpoint)
        self.options = OptionEncoder(checkpoint, self.prompts)
        self.composer = Composer(self.tokenizer, self.prompts, self.dialect, self.options, engine.max_context)
        checkpoint.grammars.prepare()
        added = self.tokenizer.added_tokens_decoder
        self._special_tokens = {token: known.content for token, known in added.items() if known.special}
        self.holds_one_version = not config.train.lora_rank
        self.parameter_count: int = checkpoint.skeleton.num_parameters()
        self._checkpoint, self._engine = checkpoint, engine
        self._allowed_gap = math.sqrt(2 * (config.train.parity_kl or 0))  # a KL is half a squared gap
        self.sampling_defaults = checkpoint.sampling_defaults(config)
        if self.sampling_defaults:
            message = "%s: requests that do not say otherwise are sampled with %s"
            logger.info(message, config.model, self.sampling_defaults)
        self.vocabulary, self._adaptable = (
            checkpoint.config.vocab_size,
            adaptable_layers(checkpoint.skeleton),
        )
        self._end_tokens = {token for token in checkpoint.end_token_ids() if 0 <= token < self.vocabulary}
        self._critics = Critics(checkpoint.skeleton.get_output_embeddings().weight.shape[1])
        self._installed = Weights()  # full weights only: what a failed swap goes back to
        self._is_spoilt = False  # a failed swap could not go back

    @property
    def is_ready(self) -> bool:
        return self._engine.is_ready and not self._is_spoilt

    @property
    def is_hung(self) -> bool:
        return self._engine.is_hung

    @property
    def max_context(self) -> int:
        return self._engine.max_context

    def hidden_tokens(self, layout: Layout, skips_special: bool) -> frozenset[int]:
        """The special tokens that have no text. The parser needs its markers, whatever the client asks."""
        markers, silent = layout.markers, layout.calls.silent_opener if layout.calls else None
        return frozenset(
            token
            for token, text in self._special_tokens.items()
            if text == silent or (skips_special and text not in markers)
        )

    def base_tensors(self, component: str, dtype: str) -> Tensors:
        return full.base_tensors(self._checkpoint, dtype)

    def stage(self, weights: Weights) -> Weights:
        weights = self._checked(weights)
        if self.holds_one_version and weights.version != self._installed.version:
            self._engine.stage(weights.components[COMPONENT].tensors)
        return weights

    def _checked(self, weights: Weights) -> Weights:
        self._critics.check(weights)
        if self.holds_one_version and (weights.version or self._installed.version):
            actor = full.as_full(self._checkpoint, weights)
            return replace(weights, components=weights.components | actor.components)
        if not self.holds_one_version and (adapter := component_of(weights)):
            adapted_layers(adapter, self._adaptable)
        return weights

    def load(self, weights: Weights, probes: Sequence[Record]) -> None:
        self._critics.check(weights)
        if self.holds_one_version:
            self._replace(weights, probes)
            return
        self._engine.load(actor_of(weights))
        try:
            self._reproduce(probes, weights.version)
        except BaseException:
            self._engine.unload(weights.version)
            raise
        self._critics.hold(weights)

    def unload(self, version: int) -> None:
        if not self.holds_one_version:
            self._critics.drop(version)
            self._engine.unload(version)

    def read_folder(self, folder: Path) -> dict[str, ComponentWeights]:
        weights = self._checked(Weights(_TRIAL, {COMPONENT: exchange.read_folder(self._checkpoint, folder)}))
        if self.holds_one_version:
            full.require_finite_output(self._checkpoint, weights.components[COMPONENT].tensors)
        else:
            self.load(weights, [])
            self.unload(_TRIAL)
        return weights.components

    def write_folder(self, weights: Weights, folder: Path, merged: bool) -> None:
        exchange.write_folder(self._checkpoint, weights, folder, merged)

    def begin(self, request: LanguageRequest, version: int) -> LanguageRollout | OptionRollout:
        if self._is_spoilt:
            raise Unavailable("a failed swap could not be undone: reload another version, or restart")
        if not isinstance(request, _Settled):
            request = self.settled(request)
        appraise = partial(self._critics.appraise, version)
        if request.options:
            return OptionRollout(self._engine, self.dtype, request, version, appraise)
        return LanguageRollout(self._engine, self.tokenizer, self.dtype, request, version, appraise)

    def logprobs(self, answers: Sequence[Answer], version: int) -> list[float]:
        """Of their tokens, end to end, under a version that is held. Blocks."""
        return self._engine.logprobs(answers, version)

    def settled(self, request: LanguageRequest) -> LanguageRequest:
        """With the settings that its record will hold. Raises InvalidRequest if this model cannot take it."""
        settings = TokenSampling()
        settings.CopyFrom(request.settings)
        self._require_known_tokens(request.prompt, "prompt")
        self._require_known_tokens(list(settings.logit_bias), "logit_bias")
        self._require_known_tokens(list(settings.allowed_token_ids), "allowed_token_ids")
        self._require_known_tokens([max(word.token_ids) for word in settings.bad_words], "bad_words")
        self._require_known_tokens(list(request.reading.stop_tokens), "stop_token_ids")
        settings.max_tokens = self._room_for_answer(len(request.prompt), settings.max_tokens)
        if settings.min_tokens:
            settings.stop_token_ids[:] = sorted(self._end_tokens | request.reading.stop_tokens)
        require_way_on(settings, self.vocabulary)
        request = _Settled(**vars(replace(request, settings=settings)))
        self._require_options_fit(request)
        return request

    def close(self) -> None:
        self._engine.close()

    def _replace(self, weights: Weights, probes: Sequence[Record]) -> None:
        if weights.version == self._installed.version:
            return
        with self._engine.paused():
            try:
                self._engine.replace(weights.version, weights.components[COMPONENT].tensors)
                self._reproduce(probes, weights.version)
            except BaseException:
                self._is_spoilt = True
                before = full.as_full(self._checkpoint, self._installed)
                with suppress(Unavailable):  # an engine that has died restarts with these
                    self._engine.replace(before.version, before.components[COMPONENT].tensors)
                self._is_spoilt = False
                raise
            # Still paused, so that no token of the new weights comes before their critic.
            self._critics.drop(self._installed.version)
            self._critics.hold(weights)
        self._installed, self._is_spoilt = weights, False

    def _reproduce(self, probes: Sequence[Record], version: int) -> None:
        if not probes:  # an imported version has none, but must at least compute
            unscored = [Answer(probe) for probe in make_probes(self._checkpoint)]
            if version and not math.isfinite(sum(self._engine.logprobs(unscored, version))):
                raise BadVersion("it gives non-finite log-probabilities")
            return
        answers = [Answer(probe) for probe in probes]
        for answer in answers:
            if not answer.record.outputs:
                raise BadVersion("a probe has no output")
            if fault := find_fault(answer, self.vocabulary, self._checkpoint.context_limit()):
                raise BadVersion(f"a probe is malformed: {fault}")
        expected = [logprob for answer in answers for logprob in answer.behaviour]
        found = self._engine.logprobs(answers, version)
        error = sum(abs(a - b) for a, b in zip(expected, found, strict=True)) / len(expected)
        if not error <= max(probe_limit(self.dtype, probes[0].dtype), self._allowed_gap):
            raise BadVersion(
                f"its probes are {error:.2g} away from the trainer's log-probabilities; "
                "if the engine is quantised, raise train.parity_kl"
            )

    def _require_known_tokens(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            raise InvalidRequest(f"{param} has a token id outside 0 to {self.vocabulary - 1}", param=param)

    def _require_options_fit(self, request: LanguageRequest) -> None:
        for at, option in enumerate(request.options):
            param, length = f"{OPTIONS_PARAM}.{at}", len(option.tokens)
            self._require_known_tokens(option.tokens, param)
            # vLLM scores only a sequence that has room for one more token.
            if len(request.prompt) + length >= (context := self._engine.max_context):
                raise InvalidRequest(
                    f"the context holds {context} tokens, but the prompt has {len(request.prompt)} "
                    f"and {param} needs {length + 1} more",
                    param=param,
                    code="context_length_exceeded",
                )
            if length > (limit := request.settings.max_tokens):
                message = f"max_tokens is {limit}, but {param} has {length} tokens with its end token"
                raise InvalidRequest(message, param="max_tokens")

    def _room_for_answer(self, prompt_length: int, max_tokens: int) -> int:
        """`max_tokens` is only a ceiling: agents send a fixed large one, however long their prompt."""
        if not prompt_length:
            raise InvalidRequest("the prompt is empty", param="prompt")
        context = self._engine.max_context
        room = context - prompt_length
        if room < 1:
            message = f"the context holds {context} tokens, but the prompt has {prompt_length}"
            raise InvalidRequest(message, param="prompt", code="context_length_exceeded")
        return min(max_tokens or room, room)
