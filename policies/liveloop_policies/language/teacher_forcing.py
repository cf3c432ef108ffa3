"""Scoring logged tokens again, under the distribution that they were sampled from."""

from collections.abc import Sequence

import torch

from liveloop_policies.interfaces import Answer, Scores
from liveloop_policies.language import distribution
from liveloop_policies.language.network import Network


def delivered_tokens(answer: Answer) -> list[int]:
    return answer.output.language.token_ids[: answer.output.delivered]


def model_input(answer: Answer) -> list[int]:
    return [*answer.record.language.prompt_token_ids, *delivered_tokens(answer)[:-1]]


def score_answers(network: Network, answers: Sequence[Answer]) -> Scores:
    counts = [answer.output.delivered for answer in answers]
    logprobs, entropy = [], []
    for answer, logits in zip(
        answers, network.last_logits(list(map(model_input, answers)), counts), strict=True
    ):
        request, tokens = answer.record.language, delivered_tokens(answer)
        logits = distribution.adjust(logits, request.sampling, request.prompt_token_ids, tokens[:-1])
        if supports := answer.output.language.supports[: len(tokens)]:
            logits = distribution.restrict(logits, supports, tokens)
        rows = logits.log_softmax(-1)
        logprobs.append(rows.gather(1, torch.tensor(tokens, device=rows.device)[:, None])[:, 0])
        entropy.append(-(rows.exp() * rows).sum(-1))
    return Scores(torch.cat(logprobs), torch.cat(entropy))
