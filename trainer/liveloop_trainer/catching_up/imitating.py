"""Learning demonstrations, all in one version. No KL limit holds here: held-out episodes judge it."""

import time
from collections.abc import Sequence

import torch

from liveloop_core.log.fates import NO_SIGNAL, TRAINED
from liveloop_policies.imitation import Demonstrated, Imitator
from liveloop_policies.training.batch import rows_of
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights
from liveloop_trainer.algorithms.users import limit_shares
from liveloop_trainer.checks.guards import NON_FINITE, Refusal
from liveloop_trainer.checks.screening import SCORING_ERRORS
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.learner.update import Learner

NOTE = "note"  # in the report


def learn_demonstrations(
    learner: Learner, imitate: Imitator, samples: Sequence[Sample], earlier: Sequence[Sample] = ()
) -> UpdateResult:
    """Unless the outcome is `published`, the learner is as it was.

    `earlier` are those that the weights were taught before, and would otherwise lose.
    """
    deadline = time.monotonic() + learner.config.deadline
    parent = learner.weights
    optimizer_state = learner.optimizer_state()
    scorer = learner.scorer
    result = UpdateResult(NO_SIGNAL, [NO_SIGNAL] * len(samples))
    if learner.keeper and learner.keeper.family.takes(samples):  # it learns from their rewards too
        result = learner.update(samples)
        if result.outcome not in (PUBLISHED, NO_SIGNAL):
            return result

    try:
        demonstrations = _weighed(samples, earlier, learner.config.max_user_share)
        imitation = imitate(
            demonstrations, learner.weights, scorer.recipe.state(), lambda: time.monotonic() > deadline
        )
        components = learner.weights.components | scorer.weights() | imitation.components
        # Adam's moments are of gradients at weights that are now far away.
        kept_state = {} if imitation.components else learner.optimizer_state()
        learner.restore(Weights(parent.version, components), kept_state | imitation.state)
        result.probes = scorer.probes()
    except SCORING_ERRORS as error:
        learner.restore(parent, optimizer_state)
        reason = NON_FINITE if isinstance(error, FloatingPointError) else " ".join(str(error).split())[:300]
        result.refuse(Refusal(reason))
        return result

    result.mark(TRAINED, range(len(samples)))
    result.outcome = PUBLISHED
    result.replayed = list(earlier)
    result.report |= {"demonstrations": imitation.figures, NOTE: imitation.note}
    return result


def _weighed(samples: Sequence[Sample], earlier: Sequence[Sample], share: float) -> list[Demonstrated]:
    """No user has more than their share of all the actions."""
    rows = rows_of([*samples, *earlier])
    totals = torch.tensor([row.weight * row.answer.output.delivered for row in rows], dtype=torch.float64)
    factors = limit_shares(totals, torch.tensor([row.party for row in rows]), share).tolist()
    return [
        Demonstrated(row.answer, row.weight * factor, is_new=at < len(samples))
        for at, (row, factor) in enumerate(zip(rows, factors, strict=True))
    ]
