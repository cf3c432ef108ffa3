"""Answers of different lengths, laid end to end."""

import torch


def answer_sums(per_action: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    answers = torch.repeat_interleave(lengths.to(per_action.device))
    return per_action.new_zeros(len(lengths)).index_add(0, answers, per_action)


def actions_of(rows: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Where the actions of some answers lie, among those of all."""
    wanted = lengths[rows]
    shifts = lengths.cumsum(0)[rows] - wanted.cumsum(0)
    return torch.arange(int(wanted.sum())) + shifts.repeat_interleave(wanted)
