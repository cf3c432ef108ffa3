"""Answers of different lengths, laid end to end."""

import numpy as np
import torch


def answer_sums(per_action: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    answers = torch.repeat_interleave(lengths.to(per_action.device))
    return per_action.new_zeros(len(lengths)).index_add(0, answers, per_action)


def actions_of(rows: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Where the actions of some answers lie, among those of all. On so few numbers NumPy is far quicker."""
    at = rows.numpy()
    sizes = lengths.numpy()
    shifts = (sizes.cumsum()[at] - sizes[at].cumsum()).repeat(sizes[at])
    return torch.from_numpy(np.arange(len(shifts)) + shifts)
