"""A second opinion on which option is right, from a reward model that many more thumbs have taught.

By itself, a policy that is sure of a wrong option takes each thumb down for a mistake.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from liveloop_policies.training.batch import Recipe
from liveloop_trainer.algorithms import likelihood
from liveloop_trainer.algorithms.reward_model import Thumbs, held_out_logprobs
from liveloop_trainer.fitting.terms import Model, Term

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


def priors_of(
    terms: Sequence[Term], foreseen: Sequence[float | None], recipe: Recipe, ceiling: float
) -> dict[int, Prior]:
    """By place. `foreseen` is the policy's log-probability of each answer, from before it had the thumb."""
    by_options = defaultdict[tuple[object, ...], list[int]](list)
    for at, term in enumerate(terms):
        if term.model is Model.ONE_RIGHT:
            by_options[term.sample.answer.task, *sorted(term.shown.options)].append(at)
    priors = {}
    for places in by_options.values():
        if len(places) >= _LEAST_THUMBS:
            own = _priors([terms[at] for at in places], [foreseen[at] for at in places], recipe, ceiling)
            priors |= dict(zip(places, own, strict=True))
    return priors


def _priors(
    terms: Sequence[Term], foreseen: Sequence[float | None], recipe: Recipe, ceiling: float
) -> list[Prior]:
    numbers = {option: at for at, option in enumerate(terms[0].shown.options)}
    orders = torch.tensor([[numbers[option] for option in term.shown.options] for term in terms])
    thumbs = Thumbs(
        *recipe.embed([term.shown.answer for term in terms]),
        shown=orders[range(len(terms)), [term.shown.chosen for term in terms]],
        liked=torch.tensor([term.target for term in terms], dtype=torch.float32),
        ceiling=ceiling,
    )
    weights = torch.tensor([term.weight for term in terms])
    ages = torch.tensor([term.sample.age for term in terms])
    fades = (-ages / _MEMORIES[:, None]).exp()
    by_memory = held_out_logprobs(thumbs, weights * fades)
    memory = int((thumbs.losses(by_memory) @ (weights * fades[-1]) + _DOUBT).argmin())
    logprobs = by_memory[memory]
    trust = _trust(thumbs, logprobs, foreseen, weights * (-ages / _JUDGED_ON).exp())
    own = zip(logprobs.gather(1, orders).double(), fades[memory].tolist(), strict=True)
    return [Prior(row, trust, relevance) for row, relevance in own]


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
