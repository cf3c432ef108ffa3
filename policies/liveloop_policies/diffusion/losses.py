"""Losses on the forward process, as pure functions.

A *residual* is the denoiser's estimate of a picture, less that picture. Each has a row for each picture, in
units of the group's root mean square under the weights that the update began with. Those give `old`.
"""

import torch


def nft(new: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, beta: float) -> torch.Tensor:
    """DiffusionNFT (arXiv 2509.16117), for each row.

    It fits `old + beta * change` to a picture with the weight r = (1 + advantage) / 2, and `old - beta *
    change` with the weight 1 - r. This is that loss over `beta`, less what does not depend on the change.
    """
    change = new - old
    return (2 * advantages[:, None] * old * change + beta * change.square()).mean(1)


def preference_scores(new: torch.Tensor, old: torch.Tensor, sharpness: float) -> torch.Tensor:
    """How much better each picture is denoised than it was, as in Diffusion-DPO (arXiv 2311.12908)."""
    return sharpness * (old.square() - new.square()).mean(1)


def preference(scores: torch.Tensor, is_chosen: torch.Tensor, carelessness: float) -> torch.Tensor:
    """Minus the log-likelihood of a pick among several. So many users pick blindly, which bounds its pull."""
    chance = scores.softmax(0)[is_chosen].sum()
    return -((1 - carelessness) * chance + carelessness * is_chosen.float().mean()).log()
