"""Halving the micro-batch when a device's memory runs out."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.micro_batches import Divisible, cut, total

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


def within_memory(scorer: Scorer, answers: Sequence[Answer], attempt: Callable[[], Result]) -> Result:
    """`attempt` scores these answers, from the beginning each time. A limit that helps is kept."""
    if not isinstance(scorer, Divisible):
        return attempt()
    first_limit = scorer.micro_batch_limit
    while True:
        try:
            result = attempt()
            break
        except torch.OutOfMemoryError:
            batches = cut(scorer.costs(answers), scorer.micro_batch_limit)
            divisible = [total(batch) for batch in batches if len(batch) > 1]
            if not divisible:
                scorer.micro_batch_limit = first_limit
                raise
            scorer.micro_batch_limit = max(divisible) // 2
        gc.collect()  # only here has the traceback let go of the activations
    limit = scorer.micro_batch_limit
    if limit < first_limit:
        logger.warning("memory ran out, so the size of a micro-batch is now %d, not %d", limit, first_limit)
    return result
