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
from liveloop_trainer.algorithms.change import changed_logprobs, since_change
from liveloop_trainer.algorithms.reward_model import Thumbs, held_out_logprobs
from liveloop_trainer.algorithms.users import limit_shares
from liveloop_trainer.fitting.terms import Term

_LEAST_THUMBS = 16  # on one set of options, in one task
_MEMORIES = torch.tensor([math.inf, 256, 48])  # examples, over which a thumb's weight falls to 1 / e
_DOUBT = torch.tensor([0.0, 2.0, 3.0])  # nats, by which a shorter memory must predict the latest better
_TRUSTS = torch.linspace(0, 1, 5)
_JUDGED_ON = 128  # about so many of the latest thumbs decide the trust
_SUREST = 0.01
_FAINTEST = 1e-4  # so that older users' thumbs can take up what a limited one loses


@dataclass(frozen=True)
class Prior:
    logprobs: torch.Tensor  # the reward model's, in the order of the term's options
    trust: float  # at 0, the policy is left to itself
    relevance: float  # of the term's own thumb: below 1 if the right answers have changed since
    has_changed: bool = False  # they have, so what the policy has ruled out may be right


@dataclass(frozen=True)
class _Weighing:
    """The thumbs' weights under a fade, with no user above `share`."""

    weights: torch.Tensor
    parties: torch.Tensor
    share: float

    def limited(self, fade: torch.Tensor) -> torch.Tensor:
        """The others take up what a user loses."""
        faded, factors = self._factors(fade)
        return faded * factors

    def cut(self, fade: torch.Tensor) -> torch.Tensor:
        """Nobody takes it up, so a stretch of one user's thumbs is no evidence."""
        faded, factors = self._factors(fade)
        return faded * factors / factors.max()

    def _factors(self, fade: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        faded = self.weights * fade.clamp(min=_FAINTEST)
        return faded, limit_shares(faded, self.parties, self.share).float()


def priors_of(
    terms: Sequence[Term], foreseen: Sequence[float | None], recipe: Recipe, ceiling: float, share: float
) -> dict[int, Prior]:
    """By place. `foreseen` is the policy's log-probability of each answer, from before it had the thumb.

    `share` is the most that one user may have of any weighing here.
    """
    by_question = defaultdict[object, list[int]](list)
    for at, term in enumerate(terms):
        if term.question:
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
    thumbs = Thumbs(
        *recipe.embed([term.shown.answer for term in terms]),
        shown=orders[range(len(terms)), [term.shown.chosen for term in terms]],
        liked=torch.tensor([term.target for term in terms], dtype=torch.float32),
        ceiling=ceiling,
    )
    weights = torch.tensor([term.weight for term in terms])
    ages = torch.tensor([term.sample.age for term in terms])
    parties = torch.tensor([row.party for row in rows_of([term.sample for term in terms])])
    weighing = _Weighing(weights, parties, share)

    logprobs, relevances, has_changed = _opinion(thumbs, ages, weighing)
    trust = _trust(thumbs, logprobs, foreseen, weighing.limited((-ages / _JUDGED_ON).exp()))
    own = zip(logprobs.gather(1, orders).double(), relevances.tolist(), strict=True)
    return [Prior(row, trust, relevance, has_changed) for row, relevance in own]


def _opinion(
    thumbs: Thumbs, ages: torch.Tensor, weighing: _Weighing
) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """The best model's log-probabilities, each thumb's relevance, and whether it has found a change."""
    fades = (-ages / _MEMORIES[:, None]).exp()
    oldest = (ages.argsort(stable=True).argsort() / len(ages)) ** 3
    weighings = torch.stack(list(map(weighing.limited, [*fades, oldest])))
    logprobs = held_out_logprobs(thumbs, weighings)
    losses = thumbs.losses(logprobs)
    memory = int((losses[:-1] @ weighings[-2] + _DOUBT).argmin())

    is_after = since_change((losses[-1] - losses[1:-1]) * weighings[0], ages)
    changed = changed_logprobs(thumbs, is_after, logprobs[memory], weighing.cut)
    return (logprobs[memory], fades[memory], False) if changed is None else (changed, is_after, True)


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
