"""A change in the right answers, as when two desks swap names: when it came, and what is right since.

The old kinds of prompt usually remain. What the earlier thumbs have taught then still sorts the prompts, and
only each kind's new option has to be found. That takes tens of thumbs, where the words take hundreds.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import normalize

from liveloop_trainer.algorithms import likelihood
from liveloop_trainer.algorithms.reward_model import Thumbs, centred, held_out_logprobs
from liveloop_trainer.algorithms.users import Weighing

_LEAST_AFTER = 16  # thumbs
_LEAST_BEFORE = 64
_ANEW = torch.tensor([0.0, 0.5, 1.0])  # the say of a fit to the later thumbs alone, beside the relabelling
_DOUBT = torch.tensor([3.0, 5.0, 8.0])  # nats, by which each must predict them better than no change does
_STAYS = 0.5  # the prior chance that a kind of prompt keeps its option
_NOISE = torch.tensor(0.15)
_ROUNDS = 4
_RARER = 3  # times, by which prompts must have become so to count as no longer asked


@dataclass(frozen=True)
class ChangePoint:
    logprobs: torch.Tensor  # that each option is right now: (thumbs, options)
    is_after: torch.Tensor


def latest_change(
    thumbs: Thumbs,
    ages: torch.Tensor,
    weighing: Weighing,
    unchanged: torch.Tensor,
    old: torch.Tensor,
    recent: torch.Tensor,
) -> ChangePoint | None:
    """The last three are log-probabilities: of the best memory, of each old model and of each recent one."""
    found = None
    window = torch.ones(len(ages))
    while True:
        gains = (thumbs.losses(old)[:, None] - thumbs.losses(recent)).flatten(0, 1)
        is_after = since_change(gains * weighing.among(window), ages) * window
        logprobs = _confirmed(thumbs, weighing, window - is_after, is_after, unchanged)
        if logprobs is None:
            return found
        found = ChangePoint(logprobs, is_after.bool())
        # The answers may have changed again since.
        window, unchanged, old = is_after, logprobs, logprobs[None]


def since_change(gains: torch.Tensor, ages: torch.Tensor) -> torch.Tensor:
    """1 for each thumb since the likeliest change. A row of `gains` is a recent model's over an old one."""
    distinct, places = ages.unique(return_inverse=True)
    sums = torch.stack([places.bincount(own).cumsum(0) for own in gains])
    is_since: torch.Tensor = ages <= distinct[sums.amax(0).argmax()]
    return is_since.float()


def is_still_asked(questions: torch.Tensor, weighing: Weighing, is_recent: torch.Tensor) -> torch.Tensor:
    """Whether questions like each one are among the recent ones, which otherwise say nothing of its answer.

    Recent and earlier ones are told apart along the line between their means, by linear discriminant.
    """
    words = centred(questions)
    sides = normalize(torch.stack([weighing.among(is_recent), weighing.among(~is_recent)]), p=1)
    signs = sides[0] - sides[1]
    along = words @ (signs @ words) - signs * words.square().sum(1)  # each leaves itself out
    means = sides @ along
    variance = (sides * (along - means[:, None]).square()).sum() / 2
    log_ratios = (means[0] - means[1]).clamp(min=0) / (variance + 1e-9) * (along - means.mean())
    return is_recent | (log_ratios > -math.log(_RARER))


def _confirmed(
    thumbs: Thumbs,
    weighing: Weighing,
    is_before: torch.Tensor,
    is_after: torch.Tensor,
    unchanged: torch.Tensor,
) -> torch.Tensor | None:
    """A change has to hold without the user who speaks most for it, unless they were the main user before."""
    if is_after.sum() < _LEAST_AFTER or is_before.sum() < _LEAST_BEFORE:
        return None
    earlier, later = weighing.among(is_before), weighing.among(is_after)
    kinds, anew = held_out_logprobs(thumbs, torch.stack([earlier, later]))
    logprobs = _changed(thumbs, later, kinds, anew, unchanged)
    if logprobs is None:
        return None
    users, places = weighing.parties.unique(return_inverse=True)
    gains = (thumbs.losses(kinds) - thumbs.losses(logprobs)) * later
    is_witness = weighing.parties == users[places.bincount(gains).argmax()]
    if earlier[is_witness].sum() > earlier.sum() / 2:
        return logprobs
    others = later * ~is_witness
    (anew,) = held_out_logprobs(thumbs, others[None])
    return None if _changed(thumbs, others, kinds, anew, unchanged) is None else logprobs


def _changed(
    thumbs: Thumbs, weights: torch.Tensor, kinds: torch.Tensor, anew: torch.Tensor, unchanged: torch.Tensor
) -> torch.Tensor | None:
    """That each option is right now. None unless that predicts the later thumbs better than no change."""
    relabelled = relabelled_logprobs(thumbs, kinds.exp(), weights)
    mixtures = relabelled.lerp(anew, _ANEW[:, None, None]).log_softmax(-1)
    losses = thumbs.losses(mixtures) @ weights
    is_change = (losses + _DOUBT).min() < (thumbs.losses(torch.stack([unchanged, kinds])) @ weights).min()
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
