"""Scoring logged tokens again, under the distribution that they were sampled from."""

import math
from collections import deque
from collections.abc import Sequence

import torch

from liveloop_policies.interfaces import Answer, Scores
from liveloop_policies.language import distribution
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.grammar import BadGrammar, Grammars
from liveloop_policies.language.network import Network
from liveloop_proto.v1.record_pb2 import LanguageInput, LanguageOutput, Output, Record, TokenSampling

_PROBE_TEXTS = ["The quick check of a new version", "1, 2, 3; then stop."]


def make_probes(checkpoint: Checkpoint) -> list[Record]:
    return [
        Record(
            dtype=checkpoint.dtype,
            language=LanguageInput(prompt_token_ids=tokens[:1], sampling=TokenSampling(temperature=1)),
            outputs=[Output(delivered=len(tokens) - 1, language=LanguageOutput(token_ids=tokens[1:]))],
        )
        for tokens in (checkpoint.tokenizer.encode(text)[:8] for text in _PROBE_TEXTS)
    ]


def delivered_tokens(answer: Answer) -> list[int]:
    return answer.output.language.token_ids[: answer.output.delivered]


def model_input(answer: Answer) -> list[int]:
    return [*answer.record.language.prompt_token_ids, *delivered_tokens(answer)[:-1]]


def find_fault(answer: Answer, vocabulary: int, context: int | None) -> str | None:
    """Why this answer cannot be scored, if it cannot."""
    request, output = answer.record.language, answer.output
    tokens, supports = output.language.token_ids, output.language.supports
    if not request.prompt_token_ids or not 0 < output.delivered <= len(tokens) == len(output.logprobs):
        return "its prompt, tokens and log-probabilities do not match up"
    if len(supports) not in (0, len(tokens)) or any(s.size > vocabulary for s in supports):
        return "its supports do not match its tokens"
    ids = [*request.prompt_token_ids, *tokens, *request.sampling.logit_bias]
    if max(ids + [max(support.ids, default=0) for support in supports]) >= vocabulary:
        return "it has a token outside the vocabulary"
    if context and len(request.prompt_token_ids) + len(tokens) > context:
        return "it is longer than the model's context"
    return None if math.isfinite(sum(output.logprobs)) else "its log-probabilities are not finite"


def find_grammar_fault(answer: Answer, grammars: Grammars) -> str | None:
    """For an answer that has no other fault."""
    if grammar := answer.record.language.sampling.grammar:
        try:
            deque(grammars.replay(grammar, delivered_tokens(answer)), maxlen=0)
        except BadGrammar as error:
            return f"its grammar cannot be replayed: {error}"
    return None


def score_answers(network: Network, answers: Sequence[Answer], grammars: Grammars) -> Scores:
    counts = [answer.output.delivered for answer in answers]
    logprobs, entropy = [], []
    for answer, (logits, _) in zip(
        answers, network.last_rows(list(map(model_input, answers)), counts), strict=True
    ):
        request, tokens = answer.record.language, delivered_tokens(answer)
        logits = distribution.adjust(logits, request.sampling, request.prompt_token_ids, tokens[:-1])
        if grammar := request.sampling.grammar:
            logits = distribution.constrain(logits, torch.stack(list(grammars.replay(grammar, tokens))))
        if supports := answer.output.language.supports[: len(tokens)]:
            logits = distribution.restrict(logits, supports, tokens, request.sampling)
        rows = logits.log_softmax(-1)
        logprobs.append(rows.gather(1, torch.tensor(tokens, device=rows.device)[:, None])[:, 0])
        entropy.append(-(rows.exp() * rows).sum(-1))
    return Scores(torch.cat(logprobs), torch.cat(entropy))
