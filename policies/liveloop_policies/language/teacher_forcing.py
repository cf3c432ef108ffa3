"""Scoring logged tokens again, under the distribution that they were sampled from."""

import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from liveloop_policies import categorical
from liveloop_policies.interfaces import Answer, Scores
from liveloop_policies.language import distribution
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.grammar import BadGrammar, Grammars
from liveloop_policies.language.network import Network
from liveloop_policies.language.options import option_logprobs
from liveloop_policies.language.vision import Pictures
from liveloop_proto.v1.record_pb2 import LanguageInput, LanguageOutput, Output, Record, TokenSampling

_OUTLINED_TOKENS = 32
_NO_FEATURES = torch.empty(0)
_PROBE_TEXTS = ["The quick check of a new version", "1, 2, 3; then stop."]


def make_probes(checkpoint: Checkpoint) -> list[Record]:
    return [
        Record(
            dtype=checkpoint.dtype,
            language=LanguageInput(prompt_token_ids=tokens[:1], sampling=TokenSampling(temperature=1)),
            outputs=[Output(delivered=len(tokens) - 1, language=LanguageOutput(token_ids=tokens[1:]))],
        )
        for tokens in (_probe_tokens(checkpoint, text) for text in _PROBE_TEXTS)
    ]


def _probe_tokens(checkpoint: Checkpoint, text: str) -> list[int]:
    """A vocabulary of its own, such as digits or moves, may have no way to spell the text."""
    with suppress(Exception):  # the library's only kind
        tokens: list[int] = checkpoint.tokenizer.encode(text)[:8]
        if len(tokens) > 1:
            return tokens
    return random.Random(text).choices(checkpoint.words, k=8)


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
    ids = [*request.prompt_token_ids, *map(max, endings), *distribution.named_tokens(request.sampling)]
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
        except BadGrammar:  # its message may quote the schema or the answer, and this is logged
            return "its grammar cannot be replayed"
    return None


def score_answers(
    network: Network,
    answers: Sequence[Answer],
    grammars: Grammars,
    since: torch.Tensor | None = None,
    pictures_of: Callable[[LanguageInput], Pictures | None] = lambda _: None,
) -> Scores:
    counts = [answer.output.delivered for answer in answers]
    outlines = [None] * len(answers) if since is None else since.to(network.device).split(counts)
    by_answer = list(map(continuations, answers))
    endings = [(at, tokens) for at, own in enumerate(by_answer) for tokens in own]

    def read(ending: int, part: slice, logits: torch.Tensor) -> Any:
        at, tokens = endings[ending]
        if answers[at].record.language.options:
            return _picked(logits.float().log_softmax(-1), tokens[part]).sum()
        return _score_tokens(answers[at], tokens[: part.stop], logits, grammars, outlines[at])

    inputs = [sequence for answer in answers for sequence in model_inputs(answer)]
    seen = [pictures_of(answer.record.language) for answer in answers]
    pictures = [seen[at] for at, _ in endings]
    parts, features = network.read_last(inputs, [len(tokens) for _, tokens in endings], read, pictures)
    bounds, scores = list(accumulate(map(len, by_answer), initial=0)), []
    for answer, outline, (first, end) in zip(answers, outlines, pairwise(bounds), strict=True):
        if answer.record.language.options:
            totals = [torch.stack(own).sum() for own in parts[first:end]]
            scores.append(_score_option(answer, totals, outline))
        else:
            scores += parts[first]
    own_losses = [part.own_loss for part in scores if part.own_loss is not None]  # anchors are scored apart
    own_loss = torch.cat(own_losses) if own_losses else None
    return replace(Scores.join(scores), features=features[bounds[:-1]], own_loss=own_loss)


def _score_tokens(
    answer: Answer, so_far: list[int], logits: torch.Tensor, grammars: Grammars, since: torch.Tensor | None
) -> Scores:
    """The last tokens of `so_far`, one for each row of `logits`."""
    request, part = answer.record.language, slice(len(so_far) - len(logits), len(so_far))
    grammar = request.sampling.grammar
    grammatical = torch.stack(list(grammars.replay(grammar, so_far, part.start))) if grammar else None
    logits = distribution.adjust(logits, request.sampling, request.prompt_token_ids, so_far[:-1], grammatical)
    # Movement is measured before top-k and top-p, under which a token that leaves the set has an endless KL.
    uncut = logprobs = logits.log_softmax(-1)
    if supports := answer.output.language.supports[part]:
        logprobs = distribution.restrict(logits, supports, so_far[part], request.sampling).log_softmax(-1)
    outline = None if since is None else since[part]
    scores = Scores(
        # An anchor's loss has neither of these in it, and an edit's no entropy. With a gradient, the backward
        # pass would compute the logits again and never consume them, so that every block's would stay.
        _picked(logprobs.detach() if answer.is_anchor else logprobs, so_far[part]),
        categorical.entropy(logprobs if answer.was_sampled else logprobs.detach()),
        *categorical.follow(uncut, outline, _OUTLINED_TOKENS),
        behaviour_kl=logprobs.new_full((len(logits),), math.nan),
        features=_NO_FEATURES,
    )
    return _held(scores, outline, uncut) if answer.is_anchor and outline is not None else scores


def _score_option(answer: Answer, totals: list[torch.Tensor], since: torch.Tensor | None) -> Scores:
    logprobs = option_logprobs(torch.stack(totals), answer.record.language.sampling)[None]
    logged = answer.output.alternatives[0]
    if since is None:
        outline = categorical.whole_outline(logprobs)
        moved = logprobs.new_zeros(1)
    else:
        outline, moved = categorical.follow(logprobs, since, len(totals))
    scores = Scores(
        logprobs[:, list(logged.ids).index(answer.output.language.option)],
        categorical.entropy(logprobs),
        outline,
        moved,
        behaviour_kl=categorical.kl(logprobs.new_tensor([logged.logprobs]).exp(), logprobs.detach()),
        features=_NO_FEATURES,
    )
    return _held(scores, since, logprobs) if answer.is_anchor and since is not None else scores


def _held(scores: Scores, outline: torch.Tensor, logprobs: torch.Tensor) -> Scores:
    own_loss = categorical.kl_from_outline(outline, logprobs)
    return replace(scores, outline=categorical.outline_like(outline, logprobs), own_loss=own_loss)


def _picked(logprobs: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    return logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])[:, 0]
