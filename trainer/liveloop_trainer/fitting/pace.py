"""How boldly a fit goes about it. Choices with one right option tell how much is left to learn."""

from dataclasses import dataclass
from statistics import fmean

from liveloop_trainer.algorithms.likelihood import NOISE
from liveloop_trainer.feedback.evidence import ChoiceEvidence
from liveloop_trainer.fitting.plan import Plan
from liveloop_trainer.fitting.terms import Model

_FAR_SHORT = 0.4  # of the thumbs up that right answers would earn
_BY_CHANCE = 0.1  # one batch may fall so much further short than the others
_RATES = (1.0, 4.0)  # times train.learning_rate: the worst that a choice can become is another option
_TRUSTED_RATE = 3.0
_TAUGHT_RATE = 4.0  # a teacher gives a whole distribution at each token, with none of a thumb's noise
_LEAST_NOISE = 0.01
_EXPLORES_BEYOND = 0.2  # a batch that falls less short than this has no option left untried
_EXPLORATION = 1.5


@dataclass(frozen=True)
class Pace:
    rate: float  # times train.learning_rate
    fresh_noise: float  # the share of fresh thumbs that are taken to be wrong
    exploration: float
    ceiling: float  # the share of right answers that are liked
    hold: float  # times the anchors' pull


def ceiling_of(plan: Plan, choices: ChoiceEvidence) -> float:
    return choices.ceiling(is_one_sided=any(term.sample.is_silent for term in plan.terms))


def pace_of(plan: Plan, choices: ChoiceEvidence, trust: float) -> Pace:
    """While most answers are wrong, or once the right ones change, steps are long and thumbs are believed.

    Once most are right, many a thumb down is a mistake, and long steps would only learn those by heart.
    They stay long as far as there is `trust` in a reward model, which finds those out.
    """
    ceiling = ceiling_of(plan, choices)
    best = ceiling * (1 - NOISE)
    fresh = plan.terms[: plan.fresh]
    thumbs = [term.target for term in fresh if term.model is Model.ONE_RIGHT and not term.is_edit]
    short_now = best - fmean(thumbs) if thumbs else 0.0
    short_lately = best - choices.liked / choices.count if thumbs and choices.count else _FAR_SHORT
    boldness = min(1.0, max(0.0, short_lately, short_now - _BY_CHANCE) / (ceiling * _FAR_SHORT))
    slowest, fastest = _RATES
    # Of the fresh feedback, so that a teacher of a few answers hardly changes how thumbs are learned.
    taught = fmean(term.model is Model.TEACHER for term in fresh)
    return Pace(
        rate=max(slowest + trust * (_TRUSTED_RATE - slowest), boldness**2 * fastest)
        if plan.is_one_right
        else 1 + (_TAUGHT_RATE - 1) * taught,
        fresh_noise=max(_LEAST_NOISE, NOISE * (1 - boldness**2)),
        exploration=_EXPLORATION * max(0.0, short_now - ceiling * _EXPLORES_BEYOND),
        ceiling=ceiling,
        # A teacher's gradient is small, so at its rate the pull would overshoot, and itself cause drift.
        hold=1 - taught,
    )
