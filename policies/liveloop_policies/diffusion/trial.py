"""A few steps at start-up, at a small size, to find out whether a pipeline's runs can be learned from."""

import copy
import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from PIL import Image

from liveloop_core.config import DiffusionConfig
from liveloop_policies.diffusion.abilities import Abilities
from liveloop_policies.diffusion.finishing import Finishing
from liveloop_policies.diffusion.replay import outputs_of
from liveloop_policies.diffusion.stepping import Call, Exploring, Stepper
from liveloop_policies.diffusion.tensors import unpack
from liveloop_policies.diffusion.transitions import Rule
from liveloop_policies.diffusion.uploads import Uploads, picture_arguments
from liveloop_policies.folders import gist
from liveloop_proto.v1.record_pb2 import DenoisingStep

logger = logging.getLogger(__name__)


class _Kept(Exception):
    """A step has been kept, so the rest of the run would tell no more."""


class _Watching(Finishing):
    whole: DenoisingStep | None = None

    def note(self, step: DenoisingStep) -> None:
        whole = copy.deepcopy(step)
        super().note(step)
        self.whole = whole


def why_it_cannot_learn(
    config: DiffusionConfig, pipeline: Any, models: Mapping[str, Any], abilities: Abilities, rule: Rule | None
) -> str | None:
    """Logs it too. With no rule, the policy learns from finished pictures."""
    if not config.explore.share:
        return None
    try:
        reason = _try(pipeline, models, abilities, rule)
    except Exception as error:  # a pipeline may raise anything, and may yet serve at its usual size
        logger.warning("a trial run of %s failed, so it may not serve: %s", config.model, gist(error))
        return None
    if reason:
        logger.warning("%s is served, but will not learn: %s", config.model, reason)
    return reason


def _try(pipeline: Any, models: Mapping[str, Any], abilities: Abilities, rule: Rule | None) -> str | None:
    plan = abilities.small_plan()
    guidances = abilities.guidances(plan)
    exploring = Exploring(rule, torch.Generator().manual_seed(0), guidances) if rule else None
    finishing = None if rule else _Watching(guidances)

    def kept() -> DenoisingStep | None:
        return finishing.whole if finishing else next(iter(stepper.output.diffusion.steps), None)

    def after_step() -> None:
        if kept():
            raise _Kept

    stepper = Stepper(exploring, after_step, finishing)
    arguments = dict(plan.arguments)
    if abilities.needs_image:
        picture = Image.new("RGB", plan.size or (64, 64), "grey")
        mask = Image.new("L", picture.size, "white") if abilities.takes_mask else None
        arguments |= picture_arguments(abilities, Uploads([picture], mask), plan.size)
    _run(pipeline, models, stepper, arguments)
    step = kept()
    if not step:
        return stepper.fault or f"none of its {plan.steps} steps is stochastic: see explore.window"
    try:
        with torch.no_grad():
            outputs_of(models[step.component], [step], unpack)
    except Exception as error:
        return f"its denoiser fails when a step is taken again: {gist(error)}"
    return None


def _run(pipeline: Any, models: Mapping[str, Any], stepper: Stepper, arguments: dict[str, Any]) -> None:
    def note_call(name: str, _: Any, given: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
        positional = {str(at): value for at, value in enumerate(given)}
        stepper.calls.append(Call(name, positional | named, output[0]))

    pipeline = copy.copy(pipeline)  # it keeps a call's settings in its attributes
    with ExitStack() as stack, suppress(_Kept):
        for name, model in models.items():
            stack.enter_context(model.register_forward_hook(partial(note_call, name), with_kwargs=True))
        vars(pipeline)["scheduler"] = stack.enter_context(stepper.scheduler_like(pipeline.scheduler))
        pipeline(**arguments, generator=torch.Generator().manual_seed(0), output_type="pt")
