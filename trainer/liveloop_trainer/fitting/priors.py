"""A second opinion on which option is right, from a reward model that many more thumbs have taught.

By itself, a policy that is sure of a wrong option takes each thumb down for a mistake.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from liveloop_policies.training.batch import Recipe, rows_of
from liveloop_trainer.algorithms import likelihood
from liveloop_trainer.algorithms.change import is_still_asked, latest_change
from liveloop_trainer.algorithms.reward_model import Thumbs, held_out_logprobs
from liveloop_trainer.algorithms.users import Weighing
from liveloop_trainer.fitting.terms import Term

_LEAST_THUMBS = 16  # on one set of options, in one task
_MEMORIES = torch.tensor([math.inf, 256, 48])  # examples, over which a thumb's weight falls to 1 / e
_DOUBT = torch.tensor([0.0, 2.0, 3.0])  # nats, by which a shorter memory must predict the latest better
_TRUSTS = torch.linspace(0, 1, 5)
_JUDGED_ON = 128  # about so many of the latest thumbs decide the trust
_SUREST = 0.01


@dataclass(frozen=True)
class Prior:
    logprobs: torch.Tensor  # the reward model's, in the order of the term's options
    trust: float  # at 0, the policy is left to itself
    relevance: float  # of the term's own thumb: below 1 if the right answers have changed since
    has_changed: bool = False  # they have, so what the policy has ruled out may be right


def priors_of(
    terms: Sequence[Term], foreseen: Sequence[float | None], recipe: Recipe, ceiling: float, share: float
) -> dict[int, Prior]:
    """By place. `foreseen` is the policy's log-probability of each answer, from before it had the thumb.

    `share` is the most that one user may have of any weighing here.
    """
    by_question = defaultdict[object, list[int]](list)
    for at, term in enumerate(terms):
        if term.is_consulted:
            by_question[term.question].append(at)
    priors: dict[int, Prior] = {}
    for places in by_question.values():
        if len(places) >= _LEAST_THUMBS:
            own = _priors(
                [terms[at] for at in places], [foreseen[at] for at in places], recipe, ceiling, share
            )
            priors |= dict(zip(places, own, strict=True))
    return priors


def _priors(
    terms: Sequence[Term], foreseen: Sequence[float | None], recipe: Recipe, ceiling: float, share: float
) -> list[Prior]:
    numbers = {option: at for at, option in enumerate(terms[0].shown.options)}
    orders = torch.tensor([[numbers[option] for option in term.shown.options] for term in terms])
    embedded = recipe.embed([term.shown.answer for term in terms])
    thumbs = Thumbs(
        embedded.prompts,
        embedded.options,
        shown=orders[range(len(terms)), [term.shown.chosen for term in terms]],
        liked=torch.tensor([term.target for term in terms], dtype=torch.float32),
        ceiling=ceiling,
    )
    weights = torch.tensor([term.weight for term in terms])
    ages = torch.tensor([term.sample.age for term in terms])
    parties = torch.tensor([row.party for row in rows_of([term.sample for term in terms])])
    weighing = Weighing(weights, parties, share)

    logprobs, relevances, has_changed = _opinion(thumbs, embedded.questions, ages, weighing)
    trust = _trust(thumbs, logprobs, foreseen, weighing.limited((-ages / _JUDGED_ON).exp()))
    own = zip(logprobs.gather(1, orders).double(), relevances.tolist(), has_changed.tolist(), strict=True)
    return [Prior(row, trust, relevance, changed) for row, relevance, changed in own]


def _opinion(
    thumbs: Thumbs, questions: torch.Tensor, ages: torch.Tensor, weighing: Weighing
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """By thumb: the best model's log-probabilities, its relevance, and whether a change has reached it."""
    by_age = (-ages / _MEMORIES[:, None]).exp()
    fades = [
        fade.where(is_still_asked(questions, weighing, ages < memory), 1.0)
        for fade, memory in zip(by_age, _MEMORIES, strict=True)
    ]
    oldest = (ages.argsort(stable=True).argsort() / len(ages)) ** 3
    logprobs = held_out_logprobs(thumbs, torch.stack(list(map(weighing.limited, [*fades, oldest]))))
    memory = int((thumbs.losses(logprobs[:-1]) @ weighing.limited(by_age[-1]) + _DOUBT).argmin())

    change = latest_change(thumbs, ages, weighing, logprobs[memory], logprobs[[0, -1]], logprobs[1:-1])
    if not change:
        return logprobs[memory], fades[memory], torch.zeros(len(ages), dtype=torch.bool)
    is_reached = is_still_asked(questions, weighing, change.is_after)
    opinion = change.logprobs.where(is_reached[:, None], logprobs[memory])
    return opinion, change.is_after.float().where(is_reached, fades[memory]), is_reached


def _trust(
    thumbs: Thumbs, logprobs: torch.Tensor, foreseen: Sequence[float | None], weights: torch.Tensor
) -> float:
    """The mean of the trusts, each weighed by how well the two opinions would then have predicted."""
    is_known = torch.tensor([own is not None for own in foreseen])
    policy = torch.tensor([own or 0.0 for own in foreseen]).exp().logit(_SUREST)
    model = logprobs[range(len(policy)), thumbs.shown].exp().logit(_SUREST)
    by_chance = -math.log(max(1, logprobs.shape[1] - 1))
    odds = by_chance + likelihood.pooled(policy - by_chance, model - by_chance, _TRUSTS[:, None])
    chances = likelihood.one_right(odds.sigmoid().log(), torch.tensor(likelihood.NOISE), thumbs.ceiling)
    losses = likelihood.cross_entropy(chances, thumbs.liked) @ (weights * is_known)
    return float((-losses).softmax(0) @ _TRUSTS)
