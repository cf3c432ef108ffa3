"""A small reward model for choices: a softmax regression from a prompt's words to the right option.

It is fitted to the thumbs themselves. Each is predicted by a fit that has not seen it, so that a wrong thumb
cannot vouch for itself.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import normalize, pad

from liveloop_trainer.algorithms import likelihood

FOLDS = 6
PENALTY = 0.025  # on the squares of the words' weights
_NOISE = 0.2  # beside wrong thumbs, there are prompts whose words mislead
_INTERCEPT = 0.2  # the feature that every prompt has
_ITERATIONS = 30


@dataclass(frozen=True)
class Thumbs:
    """On choices among the same options. `prompts` and `options` are embeddings, a row for each."""

    prompts: torch.Tensor
    options: torch.Tensor
    shown: torch.Tensor
    liked: torch.Tensor
    ceiling: float = 1.0

    def losses(self, logprobs: torch.Tensor) -> torch.Tensor:
        """From (..., thumbs, options) to (..., thumbs)."""
        own = logprobs[..., torch.arange(len(self.shown)), self.shown]
        chances = likelihood.one_right(own, torch.tensor(_NOISE), self.ceiling)
        return likelihood.cross_entropy(chances, self.liked)


def centred(embeddings: torch.Tensor) -> torch.Tensor:
    """What sets each row apart from the others, at a length of 1."""
    return normalize(embeddings - embeddings.mean(0), eps=1e-3)


def features_of(thumbs: Thumbs) -> tuple[torch.Tensor, torch.Tensor]:
    """Each prompt's words, and how like each option's own they are."""
    words = centred(thumbs.prompts)
    options = normalize(thumbs.options)
    likeness = words @ (options - options.mean(0)).T
    return pad(words, (0, 1), value=_INTERCEPT), likeness / likeness.std().clamp(min=1e-3)


def held_out_logprobs(thumbs: Thumbs, weights: torch.Tensor) -> torch.Tensor:
    """That each option is the right one: (weightings, thumbs, options), from (weightings, thumbs)."""
    words, likeness = features_of(thumbs)
    places = torch.arange(len(words))
    folds = places % FOLDS
    seen = weights[:, None] * (folds != torch.arange(FOLDS)[:, None])
    by_word = torch.zeros(len(weights), FOLDS, len(thumbs.options), words.shape[1], requires_grad=True)
    by_likeness = torch.zeros(len(weights), FOLDS, 1, 1, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [by_word, by_likeness], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def logprobs() -> torch.Tensor:
        return ((by_word @ words.T).mT + by_likeness * likeness).log_softmax(-1)

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        penalty = PENALTY * by_word.square().sum() + by_likeness.square().sum()
        total = (seen * thumbs.losses(logprobs())).sum() + penalty / 2
        total.backward()
        return total

    optimizer.step(loss)
    return logprobs().detach()[:, folds, places]
