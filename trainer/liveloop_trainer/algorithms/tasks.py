"""Giving every task an equal say. `tasks` holds a task's number for each row."""

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch

Task = TypeVar("Task")


def equal_task_weights(tasks: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    """A weight for each row, such that weight times size sums to 1, and to the same for every task.

    A task whose rows all have size 0 is not there.
    """
    if tasks.shape != sizes.shape:
        raise ValueError(f"the shapes {tuple(tasks.shape)} and {tuple(sizes.shape)} differ")
    totals = tasks.bincount(sizes.double()).double()  # with no rows it would be of integers
    return torch.where(sizes > 0, 1 / (totals[tasks] * totals.count_nonzero()), 0)


def scale_tasks(weights: torch.Tensor, tasks: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """From weights that sum alike in every task to ones that give each task the sum of its rows' `shares`."""
    totals = tasks.bincount(shares)
    return weights * totals.count_nonzero() * totals[tasks]


def task_means(values: torch.Tensor, tasks: torch.Tensor, counted: torch.Tensor) -> dict[int, float]:
    """Each task's sum, over the number of its rows that are counted."""
    of = tasks.numpy(force=True)
    sums = np.bincount(of, values.double().numpy(force=True))
    means = sums / np.bincount(of, counted.numpy(force=True)).clip(min=1)
    return {task: float(means[task]) for task in np.bincount(of).nonzero()[0].tolist()}


def worst(by_task: Mapping[Task, float]) -> tuple[Task, float]:
    """The task with the largest figure. NaN counts as the largest."""
    return max(by_task.items(), key=lambda item: (math.isnan(item[1]), item[1]))
