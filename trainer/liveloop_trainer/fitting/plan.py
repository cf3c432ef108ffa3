"""The minibatches of one fit: first kept examples alone, and then fresh ones among more of those."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from statistics import fmean

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.training.batch import rows_of
from liveloop_trainer.algorithms.tasks import equal_task_weights
from liveloop_trainer.algorithms.users import limit_shares
from liveloop_trainer.fitting.terms import Model, Term, thumbs_worth

MINIBATCH = 16
MOST_KEPT = 4096
CONSULTED = 1024  # kept examples that the reward model is fitted to, unless more are replayed
MOST_STEPS = 64  # in a part of the plan; a large batch gets larger minibatches
_FRESH_SHARE = 1 / 4  # of the replays: they go to the fresh examples themselves
_CHECKED_SHARE = 2 / 3  # of the kept examples: they come before any fresh one


@dataclass(frozen=True)
class Plan:
    """Minibatches hold places in `terms`, which begins with the fresh ones."""

    terms: list[Term]
    fresh: int
    checked: list[list[int]]
    mixed: list[list[int]]
    # For the reward model: `terms` with the weights that they came with, and then more kept ones.
    consulted: list[Term]

    @property
    def minibatches(self) -> list[list[int]]:
        return [*self.checked, *self.mixed]

    @property
    def is_one_right(self) -> bool:
        """Whether it is about choices with one right option, and has no free text."""
        are_choices = all(term.shown.is_choice for term in self.trained)
        return are_choices and any(term.names_an_option for term in self.terms[: self.fresh])

    @property
    def undoing(self) -> float:
        """Times the rate. Adam's steps do not grow with the weights, so changed thumbs lengthen them."""
        return max(1.0, fmean(thumbs_worth(term.sample) for term in self.terms[: self.fresh]))

    @property
    def used(self) -> list[Term]:
        """All that have a say in the weights."""
        return [*self.trained, *(term for term in self.consulted if term.is_consulted)]

    @property
    def trained(self) -> list[Term]:
        return [self.terms[at] for at in sorted({at for minibatch in self.minibatches for at in minibatch})]


def kept_wanted(fresh: Sequence[Term], replays: float, is_resting: bool = False) -> int:
    """At rest, those among the fresh ones are left, since without them each batch swings the model."""
    share = (1 - _FRESH_SHARE) * (1 - _CHECKED_SHARE if is_resting else 1)
    # A lesson is kept in one row with its answer's other feedback, and so needs no draw of its own.
    rated = {term.position for term in fresh if not term.is_distilled}
    counted = [term for term in fresh if not (term.is_distilled and term.position in rated)]
    size = sum(min(1, term.weight) for term in counted)  # a user who is limited buys less replay too
    return min(round(share * replays * size), MOST_KEPT)


def make_plan(
    fresh: Sequence[Term],
    kept: Sequence[Term],
    replays: float,
    config: UpdateConfig,
    seed: str,
    is_resting: bool = False,
    others: Sequence[Term] = (),
) -> Plan:
    """`replays` is how many more showings there may be for each fresh example. `others` get none."""
    chance = random.Random(seed)
    parties = [row.party for row in rows_of([term.sample for term in (*fresh, *kept)])]
    terms = _weighed([*fresh, *kept], parties, config)
    repeatable = _repeatable(terms, parties, config)
    first = [at for at, term in enumerate(fresh) if not term.is_learned]
    own = [at for at in repeatable if at < len(fresh)]
    again = list(islice(cycle(chance.sample(own, len(own))), round(_FRESH_SHARE * replays * len(own))))
    older = [at for at in repeatable if at >= len(fresh)] if first or again else []
    chance.shuffle(older)
    # Changed thumbs have been trained on, so they can check nothing, and they need the longest steps.
    is_held_out = any(not term.sample.revised for term in fresh)
    checked = round(_CHECKED_SHARE * len(older)) if is_held_out and not is_resting else 0
    mixed = [*first, *again, *older[checked:]]
    # While the archive is short, a choice's few examples take up the rest: four steps would only swing it.
    are_verdicts = all(term.names_an_option and (term.is_verdict or term.is_distilled) for term in fresh)
    if len(fresh) >= MINIBATCH and are_verdicts:
        mixed += islice(cycle(own + older), max(0, kept_wanted(fresh, replays, is_resting) - len(kept)))
    chance.shuffle(mixed)
    return Plan(
        terms, len(fresh), _cut(older[:checked]), _cut(mixed), [*fresh, *kept, *_beside(others, terms)]
    )


def _beside(others: Sequence[Term], terms: Sequence[Term]) -> list[Term]:
    """Those that ask what one of these terms does."""
    questions = {term.question for term in terms}
    return [term for term in others if term.is_consulted and term.question in questions]


def _weighed(terms: Sequence[Term], parties: list[int], config: UpdateConfig) -> list[Term]:
    """Each task has an equal say, and no user more than their share, of fresh and kept examples together."""
    own = torch.tensor([term.weight for term in terms], dtype=torch.float64)
    numbers: dict[str, int] = {}
    tasks = torch.tensor([numbers.setdefault(term.sample.answer.task, len(numbers)) for term in terms])
    weights = equal_task_weights(tasks, own) * own * own.sum()
    weights = weights * limit_shares(weights, torch.tensor(parties), config.max_user_share)
    return [replace(term, weight=weight) for term, weight in zip(terms, weights.tolist(), strict=True)]


def _repeatable(terms: Sequence[Term], parties: list[int], config: UpdateConfig) -> list[int]:
    """On free text, edits and hints pull far harder than thumbs, so each is repeated only if many send it."""
    once: set[int] = set()
    for model in (Model.IMITATION, Model.HINT):
        planted = {at for at, term in enumerate(terms) if term.model is model and _is_live_text(term)}
        if len({parties[at] for at in planted}) < 1 / config.max_user_share:
            once |= planted
    return [at for at in range(len(terms)) if at not in once]


def _is_live_text(term: Term) -> bool:
    is_operators = ("feedback" if term.model is Model.HINT else "correction") in term.sample.reviewed
    return term.sample.answer.was_sampled and not (term.shown.is_choice or is_operators)


def _cut(places: list[int]) -> list[list[int]]:
    count = min(math.ceil(len(places) / MINIBATCH), MOST_STEPS)
    return [places[at::count] for at in range(count)]
