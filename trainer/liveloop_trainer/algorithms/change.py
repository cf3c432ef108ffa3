"""A change in the right answers, as when two desks swap names: when it came, and what is right since.

The old kinds of prompt usually remain. What the earlier thumbs have taught then still sorts the prompts, and
only each kind's new option has to be found. That takes tens of thumbs, where the words take hundreds.
"""

import math
from collections.abc import Callable

import torch

from liveloop_trainer.algorithms import likelihood
from liveloop_trainer.algorithms.reward_model import Thumbs, held_out_logprobs

_LEAST_AFTER = 16  # thumbs
_LEAST_BEFORE = 64
_ANEW = torch.tensor([0.0, 0.5, 1.0])  # the say of a fit to the later thumbs alone, beside the relabelling
_DOUBT = torch.tensor([3.0, 5.0, 8.0])  # nats, by which each must predict them better than no change does
_STAYS = 0.5  # the prior chance that a kind of prompt keeps its option
_NOISE = torch.tensor(0.15)
_ROUNDS = 4


def since_change(gains: torch.Tensor, ages: torch.Tensor) -> torch.Tensor:
    """1 for each thumb since the likeliest change. A row of `gains` is a recent model's over an old one."""
    distinct, places = ages.unique(return_inverse=True)
    sums = torch.stack([places.bincount(own).cumsum(0) for own in gains])
    return (ages <= distinct[sums.amax(0).argmax()]).float()


def changed_logprobs(
    thumbs: Thumbs,
    is_after: torch.Tensor,
    unchanged: torch.Tensor,
    weigh: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor | None:
    """That each option is right now. None unless that predicts the later thumbs better than `unchanged`."""
    if not _LEAST_AFTER <= is_after.sum() <= len(is_after) - _LEAST_BEFORE:
        return None
    weights = weigh(is_after)
    before, anew = held_out_logprobs(thumbs, torch.stack([weigh(1 - is_after), weights]))
    relabelled = relabelled_logprobs(thumbs, before.exp(), weights)
    mixtures = relabelled.lerp(anew, _ANEW[:, None, None]).log_softmax(-1)
    losses = thumbs.losses(mixtures) @ weights
    is_change = (losses + _DOUBT).min() < thumbs.losses(unchanged) @ weights
    return mixtures[losses.argmin()] if is_change else None


def relabelled_logprobs(thumbs: Thumbs, kinds: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """That each option is right now, given every thumb but its own: (thumbs, options).

    `kinds` are the chances that each was right before the change, and `weights` are 0 for thumbs from then.
    Each kind has a posterior over its new option, found by mean-field rounds.
    """
    count = kinds.shape[1]
    prior = torch.full((count, count), math.log((1 - _STAYS) / max(1, count - 1)))
    prior.fill_diagonal_(math.log(_STAYS))

    def fit(chance: torch.Tensor) -> torch.Tensor:
        liked = likelihood.one_right(chance.clamp(0, 1).log(), _NOISE, thumbs.ceiling)
        return -likelihood.cross_entropy(liked, thumbs.liked[:, None])

    logits = prior
    for _ in range(_ROUNDS):
        shares = kinds * logits.softmax(1).T[thumbs.shown]
        others = shares.sum(1, keepdim=True) - shares
        # By thumb and kind: the log-odds that it adds for that kind's having moved to the option shown.
        odds = weights[:, None] * (fit(others + kinds) - fit(others))
        logits = prior.index_add(1, thumbs.shown, odds.T)

    # Leaving a thumb out changes one column of the posteriors, and so their sums.
    posteriors = logits.double().softmax(1)
    own = posteriors.T[thumbs.shown]
    without = own * (-odds).exp()
    scaled = kinds / (1 - own + without)
    chances = (scaled @ posteriors).scatter(1, thumbs.shown[:, None], (scaled * without).sum(1, keepdim=True))
    return chances.float().clamp(min=1e-12).log()
