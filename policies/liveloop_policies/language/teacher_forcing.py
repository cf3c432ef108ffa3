"""Scoring logged tokens again, under the distribution that they were sampled from."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import islice

import torch

from liveloop_policies import categorical
from liveloop_policies.interfaces import Answer, Scores
from liveloop_policies.language import distribution
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.grammar import BadGrammar, Grammars
from liveloop_policies.language.network import Network, Rows
from liveloop_policies.language.options import option_logprobs
from liveloop_proto.v1.record_pb2 import LanguageInput, LanguageOutput, Output, Record, TokenSampling

_OUTLINED_TOKENS = 32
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


def continuations(answer: Answer) -> list[list[int]]:
    """What has to be scored after the prompt: the answer, or every option that it was drawn from."""
    if options := answer.record.language.options:
        return [list(options[at].token_ids) for at in answer.output.alternatives[0].ids]
    return [delivered_tokens(answer)]


def model_inputs(answer: Answer) -> list[list[int]]:
    return [[*answer.record.language.prompt_token_ids, *tokens[:-1]] for tokens in continuations(answer)]


def find_fault(answer: Answer, vocabulary: int, context: int | None) -> str | None:
    """Why this answer cannot be scored, if it cannot."""
    request, output = answer.record.language, answer.output
    tokens, supports = output.language.token_ids, output.language.supports
    actions = 1 if request.options else len(tokens)
    if not request.prompt_token_ids or not 0 < output.delivered <= actions == len(output.logprobs):
        return "its prompt, tokens and log-probabilities do not match up"
    if len(supports) not in (0, len(tokens)) or any(s.size > vocabulary for s in supports):
        return "its supports do not match its tokens"
    if request.options and not _options_match(answer):
        return "its options do not match its distribution"
    endings = continuations(answer) if request.options else [list(tokens)]
    ids = [*request.prompt_token_ids, *map(max, endings), *request.sampling.logit_bias]
    if max(ids + [max(support.ids, default=0) for support in supports]) >= vocabulary:
        return "it has a token outside the vocabulary"
    if context and len(request.prompt_token_ids) + max(map(len, endings)) > context:
        return "it is longer than the model's context"
    return None if math.isfinite(sum(output.logprobs)) else "its log-probabilities are not finite"


def _options_match(answer: Answer) -> bool:
    options, output = answer.record.language.options, answer.output
    if len(output.alternatives) != 1:
        return False
    ids, logprobs = output.alternatives[0].ids, output.alternatives[0].logprobs
    are_known = all(at < len(options) and options[at].token_ids for at in ids)
    is_whole = len(set(ids)) == len(ids) == len(logprobs) and math.isfinite(sum(logprobs))
    return are_known and is_whole and output.language.option in ids


def find_grammar_fault(answer: Answer, grammars: Grammars) -> str | None:
    """For an answer that has no other fault."""
    if grammar := answer.record.language.sampling.grammar:
        try:
            deque(grammars.replay(grammar, delivered_tokens(answer)), maxlen=0)
        except BadGrammar as error:
            return f"its grammar cannot be replayed: {error}"
    return None


def score_answers(
    network: Network, answers: Sequence[Answer], grammars: Grammars, since: torch.Tensor | None = None
) -> Scores:
    endings = list(map(continuations, answers))
    inputs = [sequence for answer in answers for sequence in model_inputs(answer)]
    computed = iter(network.last_rows(inputs, [len(tokens) for each in endings for tokens in each]))
    counts = [answer.output.delivered for answer in answers]
    earlier = [None] * len(answers) if since is None else since.to(network.device).split(counts)
    parts = []
    for answer, ends, outline in zip(answers, endings, earlier, strict=True):
        rows = list(islice(computed, len(ends)))
        if answer.record.language.options:
            parts.append(_score_option(answer, rows, outline))
        else:
            parts.append(_score_tokens(answer, rows[0], grammars, outline))
    return Scores.join(parts)


def _score_tokens(answer: Answer, rows: Rows, grammars: Grammars, since: torch.Tensor | None) -> Scores:
    request, tokens = answer.record.language, delivered_tokens(answer)
    logits = distribution.adjust(rows.logits, request.sampling, request.prompt_token_ids, tokens[:-1])
    if grammar := request.sampling.grammar:
        logits = distribution.constrain(logits, torch.stack(list(grammars.replay(grammar, tokens))))
    # Movement is measured before top-k and top-p, under which a token that leaves the set has an endless KL.
    uncut = logprobs = logits.log_softmax(-1)
    if supports := answer.output.language.supports[: len(tokens)]:
        logprobs = distribution.restrict(logits, supports, tokens, request.sampling).log_softmax(-1)
    return Scores(
        _picked(logprobs, tokens),
        categorical.entropy(logprobs),
        *categorical.follow(uncut, since, _OUTLINED_TOKENS),
        behaviour_kl=logprobs.new_full((len(tokens),), math.nan),
        features=rows.features[:1],
    )


def _score_option(answer: Answer, rows: list[Rows], since: torch.Tensor | None) -> Scores:
    totals = [
        _picked(each.logits.float().log_softmax(-1), tokens).sum()
        for each, tokens in zip(rows, continuations(answer), strict=True)
    ]
    logprobs = option_logprobs(torch.stack(totals), answer.record.language.sampling)[None]
    logged = answer.output.alternatives[0]
    return Scores(
        logprobs[:, list(logged.ids).index(answer.output.language.option)],
        categorical.entropy(logprobs),
        *categorical.follow(logprobs, since, len(totals)),
        behaviour_kl=categorical.kl(logprobs.new_tensor([logged.logprobs]).exp(), logprobs.detach()),
        features=rows[0].features[:1],
    )


def _picked(logprobs: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    return logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])[:, 0]
