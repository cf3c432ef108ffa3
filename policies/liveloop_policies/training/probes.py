"""Giving probes the log-probabilities that a server must reproduce."""

import torch

from liveloop_policies.interfaces import Answer, Scorer
from liveloop_proto.v1.record_pb2 import Record


@torch.no_grad()
def scored_probes(scorer: Scorer, probes: list[Record]) -> list[Record]:
    """Fills them in, under the scorer's present weights."""
    answers = [Answer(probe) for probe in probes]
    for positions in scorer.split(answers):
        micro_batch = [answers[at] for at in positions]
        lengths = [answer.output.delivered for answer in micro_batch]
        scored = scorer.score(micro_batch).logprobs.split(lengths)
        for answer, logprobs in zip(micro_batch, scored, strict=True):
            answer.output.logprobs[:] = logprobs.tolist()
    return probes
