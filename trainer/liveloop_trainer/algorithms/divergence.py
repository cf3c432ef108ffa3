"""Distances between two policies, from the log-probabilities of the actions that were taken."""

import torch

_ALMOST_CERTAIN = -1e-7


def binary_kl(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """KL(first || second) over the two events "this action" and "any other": a lower bound on the whole KL.

    Unlike an estimate from the ratio, it stays small when an action that was always unlikely moves a lot.
    """
    if first.shape != second.shape:
        raise ValueError(f"the shapes {tuple(first.shape)} and {tuple(second.shape)} differ")
    first = first.clamp(max=_ALMOST_CERTAIN)
    second = second.clamp(max=_ALMOST_CERTAIN)
    first_rest = -first.expm1()
    second_rest = -second.expm1()
    return (first.exp() * (first - second) + first_rest * (first_rest / second_rest).log()).clamp(min=0)


def estimated_kl(behaviour: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """r - 1 - log r: never negative, and over the behaviour's actions its mean is KL(behaviour || other)."""
    gap = other.double() - behaviour.double()
    return gap.expm1() - gap


def sampled_kl(logprobs: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """A term whose gradient is, in expectation over the policy's actions, that of KL(policy || reference)."""
    return (logprobs - reference).square() / 2


def effective_share(weights: torch.Tensor) -> float:
    """Kish's effective sample size, as a share of the samples."""
    total_square = weights.square().sum().item()
    return weights.sum().item() ** 2 / (len(weights) * total_square) if total_square else 0.0
