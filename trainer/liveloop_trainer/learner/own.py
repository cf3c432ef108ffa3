"""A family's own update, from top to bottom: parity, its steps on all that is kept, and the audit."""

import random
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import numpy.typing as npt
import torch

from liveloop_core.config import UpdateConfig
from liveloop_core.log.fates import EVICTED, TRAINED
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.buffer import ReplayBuffer
from liveloop_policies.training.own_update import Turn
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Tensors
from liveloop_trainer.algorithms.users import limit_shares
from liveloop_trainer.checks.guards import (
    NON_FINITE,
    Refusal,
    largest_kl,
    measure_parity,
    require_within_reject_kl,
    staleness,
)
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.learner.rows import Rows, within_memory
from liveloop_trainer.replay.keeper import Keeper


def run_own_update(
    samples: Sequence[Sample],
    result: UpdateResult,
    *,
    scorer: Scorer,
    keeper: Keeper,
    config: UpdateConfig,
    version: int,
    began: float,
    optimizer: Callable[[], AnyOptimizer],
    undo: Callable[[], object],
) -> None:
    """Fills in the result. A Refusal leaves the weights moved. Nothing is too stale for such an update."""
    rows = Rows(scorer, keeper.family.audited(samples))
    if not rows.answers:
        result.mark(EVICTED, range(len(samples)))
        return
    old = rows.forward(rows.all)

    # 1. Before any step, hold the server's probabilities against ours.
    has_logprobs = len(rows.behaviour) > 0  # a finished picture has none
    parity = measure_parity({version: old}, config) if has_logprobs else None
    if parity:
        result.report |= parity.figures
        if not parity.passed:
            raise parity.refusal()
    result.report["actions"] = sum(sample.answer.output.delivered for sample in samples)
    if all(answer.was_sampled for answer in rows.answers):
        result.report["behaviour_kl"] = staleness(rows, rows.all, old.scores).mean().item()

    # 2. The family's steps.
    turn = Turn(
        fresh=samples,
        traffic=keeper.traffic,
        copies=keeper.copies,
        shares=partial(_shares, keeper.traffic, config.max_user_share),
        version=version,
        seed=random.Random(f"{config.seed}:{version}").getrandbits(63),
        moved=lambda: largest_kl(rows.forward(rows.all, old.scores)),
        is_late=lambda: time.monotonic() - began > config.deadline,
        report=result.report,
        dropped={},
        scorer=scorer,
        outline=partial(_outline, scorer),
        optimizer=optimizer,
        undo=undo,
        within_memory=partial(within_memory, scorer),
    )
    result.report |= {"kept_steps": len(keeper.traffic), "copied_steps": len(keeper.copies)}
    has_moved = keeper.family.run(turn)
    for position, fate in turn.dropped.items():
        result.fates[position] = fate
    if not has_moved:
        return

    # 3. Audit. An update that has moved any task too far is refused, and so undone.
    new = rows.forward(rows.all, old.scores)
    result.report["kl"] = new.scores.moved.mean().item()
    if has_logprobs:
        result.report["entropy"] = new.scores.entropy.mean().item()
    require_within_reject_kl(new, config.reject_kl)
    if not (_is_finite(dict(scorer.parameters())) and _is_finite(scorer.recipe.state())):
        raise Refusal(NON_FINITE)

    # 4. Result. `commit.py` makes a version of it.
    trained = [position for position in range(len(samples)) if position not in turn.dropped]
    result.mark(TRAINED, trained)
    result.probes = scorer.probes()
    result.kept_sources = keeper.name(samples[position] for position in trained)
    result.outcome = PUBLISHED


def _outline(scorer: Scorer, answers: Sequence[Answer], base: bool = False) -> torch.Tensor:
    rows = Rows(scorer, answers)
    return rows.against(rows.all, None, base).scores.outline


def _shares(
    buffer: ReplayBuffer,
    share: float,
    weights: npt.NDArray[np.float64] | None = None,
    users: npt.NDArray[np.int64] | None = None,
) -> npt.NDArray[np.float64]:
    """Steps that were outrun reach the archive with their whole weight, so a flood is limited here."""
    weights = buffer.weights.astype(np.float64) if weights is None else weights
    users = buffer.users if users is None else users
    if not len(users) or users.min() == users.max():
        return weights
    parties, places = np.unique(users, return_inverse=True)
    factors = limit_shares(torch.from_numpy(np.bincount(places, weights)), torch.from_numpy(parties), share)
    shares: npt.NDArray[np.float64] = weights * factors.numpy()[places]
    return shares


def _is_finite(tensors: Tensors) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors.values())
