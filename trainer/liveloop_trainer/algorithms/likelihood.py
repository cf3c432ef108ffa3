"""The likelihood of a thumb. A model of it gives the chance of a thumb up; the loss is the cross-entropy.

`noise` is the share of thumbs that are taken to be random. It bounds the pull of one that the model has every
other reason to doubt.
"""

import torch

NOISE = 0.1


def one_right(logprobs: torch.Tensor, noise: torch.Tensor, ceiling: float = 1.0) -> torch.Tensor:
    """For a choice among options of which one is right: the answer is liked if it is that one.

    `ceiling` is the share of liked answers that are told so.
    """
    return ceiling * (noise + (1 - 2 * noise) * logprobs.exp())


def pooled(policy: torch.Tensor, model: torch.Tensor, trust: torch.Tensor | float) -> torch.Tensor:
    """Two opinions as one, in logits. The policy's counts for less, as the reward model has taught it."""
    return (1 - trust / 2) * policy + trust * model


def evidence(
    is_shown: torch.Tensor, liked: torch.Tensor, noise: torch.Tensor, ceiling: float = 1.0
) -> torch.Tensor:
    """The log-likelihood of each row's thumb, if each option in turn were the right one.

    With the policy as the prior, the cross-entropy to the posterior has the gradient of `one_right`'s loss.
    """
    chances = one_right(is_shown.double().log(), noise[:, None], ceiling)
    return -cross_entropy(chances, liked[:, None])


def relative(gains: torch.Tensor, lengths: torch.Tensor, usual: float, noise: torch.Tensor) -> torch.Tensor:
    """As in KTO (arXiv 2402.01306): an answer is liked the more, the likelier it has since become.

    `gains` are those of whole log-probabilities. At 0 the gradient is REINFORCE's, with `usual` as its
    baseline. It fades once an answer has moved by a few times the root of its length.
    """
    odds = torch.tensor(usual, dtype=torch.float64).logit(eps=1e-6).item()
    chances = (gains * sharpness(lengths) + odds).sigmoid()
    return usual + (1 - 2 * noise) * (chances - usual)


def sharpness(lengths: torch.Tensor) -> torch.Tensor:
    return lengths.rsqrt()


def neglect(chances: torch.Tensor) -> torch.Tensor:
    """From rows of each option's chance. It grows as an option is chosen for none of them.

    Unlike an entropy bonus it leaves sure answers alone, and tries a rare option where that is likeliest.
    """
    return -(chances.mean(0) + 1e-12).log().mean()


def cross_entropy(chances: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """A chance that is not finite stays so, where PyTorch's own function would fail an assertion."""
    return -(targets * chances.log() + (1 - targets) * (-chances).log1p())
