"""The server's side of a language policy."""

from collections.abc import Sequence
from dataclasses import replace

from liveloop_core.config import LanguageConfig
from liveloop_core.errors import BadVersion, InvalidRequest
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.checkpoint import COMPONENT, Checkpoint
from liveloop_policies.language.engine import Engine
from liveloop_policies.language.prompts import Prompts
from liveloop_policies.language.rollout import LanguageRequest, LanguageRollout
from liveloop_policies.language.teacher_forcing import find_fault
from liveloop_policies.language.transformers_engine import TransformersEngine
from liveloop_policies.precision import agreement_limit
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Record, TokenSampling


class LanguageSampler:
    def __init__(self, config: LanguageConfig) -> None:
        checkpoint = Checkpoint(config)
        self.base, self.components = checkpoint.base, [COMPONENT]
        self.tokenizer = checkpoint.tokenizer
        self.prompts = Prompts(self.tokenizer)
        self._dtype, self._vocabulary = checkpoint.dtype, checkpoint.config.vocab_size
        self._model_context = checkpoint.context_limit()
        self._engine: Engine = TransformersEngine(checkpoint, config)

    def load(self, weights: Weights, probes: Sequence[Record]) -> None:
        self._engine.load(weights)
        try:
            if probes:
                self._reproduce(probes, weights.version)
        except BaseException:
            self._engine.unload(weights.version)
            raise

    def unload(self, version: int) -> None:
        self._engine.unload(version)

    def begin(self, request: LanguageRequest, version: int) -> LanguageRollout:
        self._require_known_tokens(request.prompt, "prompt")
        self._require_known_tokens(list(request.settings.logit_bias), "logit_bias")
        settings = TokenSampling()
        settings.CopyFrom(request.settings)
        settings.max_tokens = self._room_for_answer(len(request.prompt), settings.max_tokens)
        return LanguageRollout(
            self._engine, self.tokenizer, self._dtype, replace(request, settings=settings), version
        )

    def require_might_fit(self, characters: int) -> None:
        """Refuse text that no tokenisation could fit, without the seconds that tokenising it would take."""
        if characters > (context := self._engine.max_context) * self.prompts.longest_token:
            message = f"the context holds {context} tokens, but the prompt has {characters} characters"
            raise InvalidRequest(message, param="prompt", code="context_length_exceeded")

    def close(self) -> None:
        self._engine.close()

    def _reproduce(self, probes: Sequence[Record], version: int) -> None:
        answers = [Answer(probe) for probe in probes]
        for answer in answers:
            if not answer.record.outputs:
                raise BadVersion("a probe has no output")
            if fault := find_fault(answer, self._vocabulary, self._model_context):
                raise BadVersion(f"a probe is malformed: {fault}")
        expected = [logprob for answer in answers for logprob in answer.behaviour]
        found = self._engine.logprobs(answers, version)
        error = sum(abs(a - b) for a, b in zip(expected, found, strict=True)) / len(expected)
        if not error <= agreement_limit(self._dtype, probes[0].dtype):
            raise BadVersion(f"its probes are {error:.2g} away from the trainer's log-probabilities")

    def _require_known_tokens(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise InvalidRequest(f"{param} has a token id outside 0 to {self._vocabulary - 1}", param=param)

    def _room_for_answer(self, prompt_length: int, max_tokens: int) -> int:
        if not prompt_length:
            raise InvalidRequest("the prompt is empty", param="prompt")
        context = self._engine.max_context
        room = context - prompt_length
        if room < max(max_tokens, 1):
            asked = f" and max_tokens asks for {max_tokens} more" if room > 0 else ""
            raise InvalidRequest(
                f"the context holds {context} tokens, but the prompt has {prompt_length}{asked}",
                param="max_tokens" if room > 0 else "prompt",
                code="context_length_exceeded",
            )
        return max_tokens or room
