"""`train.loss`: a loss from a user's file, held to what the trainer needs of one."""

from collections.abc import Mapping
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_core.errors import ConfigError
from liveloop_core.user_code import describe_failure, load_function, require_arguments
from liveloop_trainer.algorithms.losses import LossFunction, LossInput, LossOutput

MAX_METRICS = 32
MAX_METRIC_NAME = 64


class LossFailure(ConfigError):
    """The fault is in the user's code and not in the batch, which must therefore not be used up."""


def load_loss(config: UpdateConfig) -> LossFunction:
    """It is tried on made-up numbers, so that a mistake is named before any feedback depends on it."""
    call = str(config.loss)
    try:
        function = load_function(call)
        require_arguments(function, call, "one argument, the inputs", 1)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"train.loss: cannot load {call}: {describe_failure(error)}") from None

    def checked(inputs: LossInput) -> LossOutput:
        try:
            returned = function(inputs)
        except torch.OutOfMemoryError:
            raise  # the micro-batch is halved
        except (Exception, SystemExit) as error:
            raise LossFailure(f"train.loss: {call} raised {describe_failure(error)}") from None
        fault = _fault(returned, len(inputs.logprobs))
        if fault:
            raise LossFailure(f"train.loss: {call} {fault}")
        return LossOutput(*returned)

    trial = checked(_made_up_inputs(config))
    if not trial.loss.isfinite().all():
        raise ConfigError(f"train.loss: {call} returned a loss that is not finite, on ordinary numbers")
    return checked


def _fault(returned: Any, actions: int) -> str | None:
    if not (isinstance(returned, tuple) and len(returned) == 2):
        return f"must return (loss, metrics), and returned a {type(returned).__name__}"
    loss, metrics = returned
    if not isinstance(loss, torch.Tensor):
        return f"must return its loss as a tensor, and returned a {type(loss).__name__}"
    if loss.shape != (actions,):
        # A mean over a micro-batch would undo the weights of tasks and users, and depend on its size.
        return (
            f"must return one loss for each action, shaped as inputs.logprobs is, and returned the shape "
            f"{tuple(loss.shape)}: leave the mean to the trainer"
        )
    if not loss.requires_grad:
        return "returned a loss with no gradient: compute it from inputs.logprobs"
    if not isinstance(metrics, Mapping) or len(metrics) > MAX_METRICS:
        return f"must return its metrics as a dict of at most {MAX_METRICS}"
    for name, value in metrics.items():
        if not isinstance(name, str) or len(name) > MAX_METRIC_NAME:
            return f"must name each metric by a string of at most {MAX_METRIC_NAME} characters"
        is_tensor = isinstance(value, torch.Tensor) and value.shape in ((), (actions,))
        if not (is_tensor or isinstance(value, int | float)):
            return f"must give the metric {name!r} as one number, or as one for each action"
    return None


def _made_up_inputs(config: UpdateConfig) -> LossInput:
    """Two answers, of three actions and of two."""
    old = torch.tensor([0.5, 0.2, 0.9, 0.1, 0.6]).log()
    return LossInput(
        logprobs=(old - 0.01).requires_grad_(),
        old_logprobs=old,
        behaviour_logprobs=old - 0.05,
        advantages=torch.tensor([1.0, 1.0, 1.0, -1.5, -1.5]),
        entropy=torch.full_like(old, 0.7).requires_grad_(),
        lengths=torch.tensor([3, 2]),
        config=config,
    )
