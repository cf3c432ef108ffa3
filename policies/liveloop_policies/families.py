"""From a policy's config to its family's sampler or scorer."""

import logging
from collections.abc import Mapping
from functools import singledispatch
from typing import TYPE_CHECKING

from liveloop_core.config import AnyPolicy, ControlConfig, DiffusionConfig, LanguageConfig, PolicyConfig
from liveloop_core.errors import ConfigError
from liveloop_core.versions.store import Store
from liveloop_policies.interfaces import Scorer, VersionHost
from liveloop_policies.onednn import bound_kernel_caches
from liveloop_policies.placement import WHOLE, Placement
from liveloop_policies.precision import choose_device, choose_dtype

if TYPE_CHECKING:
    from liveloop_policies.memory.plan import Plan

logger = logging.getLogger(__name__)

# Imports are local, since a server has no need of the training libraries, which take seconds to load.


def make_samplers(configs: Mapping[str, AnyPolicy]) -> dict[str, VersionHost]:
    """All at once, since some may share a model. A workflow has none."""
    bound_kernel_caches()
    language = {name: config for name, config in configs.items() if isinstance(config, LanguageConfig)}
    plan = _plan(configs, serves=True)  # before anything is downloaded
    for line in plan.describe() if plan else ():
        logger.info("%s", line)
    pipelines = {pipeline.wish.name: pipeline for pipeline in plan.pipelines} if plan else {}
    samplers: dict[str, VersionHost] = {}
    for name, config in configs.items():
        if isinstance(config, ControlConfig):
            from liveloop_policies.control.sampler import ControlSampler

            samplers[name] = ControlSampler(config)
        elif isinstance(config, DiffusionConfig):
            from liveloop_policies.diffusion.sampler import DiffusionSampler

            own = pipelines.get(name)
            samplers[name] = (
                DiffusionSampler(own.sampler_config(), own.holding) if own else DiffusionSampler(config)
            )
    if language:
        from liveloop_policies.language.engines import start_samplers

        samplers |= start_samplers(language, plan.language if plan else None)
    return {name: samplers[name] for name in configs if name in samplers}


def plan_scorers(configs: Mapping[str, PolicyConfig]) -> dict[str, tuple[PolicyConfig, Placement]]:
    """What each policy's scorer is to be made with, so that it fits beside the others and the server."""
    planned: dict[str, tuple[PolicyConfig, Placement]] = {}
    plan = _plan(configs, serves=False)
    for trainer in plan.language.trainers if plan else ():
        logger.info("%s", trainer.describe())
        planned[trainer.name] = (trainer.scorer_config(), trainer.placement)
    for pipeline in plan.pipelines if plan else ():
        logger.info("%s", pipeline.describe_training())
        planned[pipeline.wish.name] = (pipeline.scorer_config(), pipeline.placement)
    for name, config in configs.items():
        if isinstance(config, LanguageConfig) and name not in planned:
            device = choose_device(config.device)
            logger.info("%s: trained on %s in %s", name, device, choose_dtype(config.dtype, device))
    return {name: planned.get(name, (config, WHOLE)) for name, config in configs.items()}


def for_several_ranks(config: PolicyConfig) -> PolicyConfig:
    """They have no plan, so on cards they take the safe side."""
    if isinstance(config, DiffusionConfig) and config.quantization == "nf4":
        raise ConfigError('several ranks cannot share a base in 4 bits: set quantization = "none"')
    if not isinstance(config, LanguageConfig) or config.train.gradient_checkpointing is not None:
        return config
    on_cuda = choose_device(config.device).type == "cuda"
    train = config.train.model_copy(update={"gradient_checkpointing": on_cuda})
    return config.model_copy(update={"train": train})


def may_need_a_plan(configs: Mapping[str, PolicyConfig]) -> bool:
    """Asked before the plan's modules are imported, which takes seconds."""
    return any(
        isinstance(config, LanguageConfig | DiffusionConfig) and choose_device(config.device).type == "cuda"
        for config in configs.values()
    )


def _plan(configs: Mapping[str, PolicyConfig], *, serves: bool) -> "Plan | None":
    if not may_need_a_plan(configs):
        return None
    from liveloop_policies.memory.start import plan_for_one_process

    return plan_for_one_process(configs, serves=serves)


@singledispatch
def make_scorer(config: PolicyConfig, store: Store | None = None, placement: Placement = WHOLE) -> Scorer:
    """All that the trainer knows of a family is the scorer that is registered here for its config's class."""
    raise TypeError(f"no family trains a {type(config).__name__}")


@make_scorer.register
def _(config: LanguageConfig, store: Store | None = None, placement: Placement = WHOLE) -> Scorer:
    from liveloop_policies.language.scorer import LanguageScorer

    return LanguageScorer(config, placement, store)


@make_scorer.register
def _(config: ControlConfig, store: Store | None = None, placement: Placement = WHOLE) -> Scorer:
    from liveloop_policies.control.sac.scorer import SacScorer
    from liveloop_policies.control.scorer import ControlScorer
    from liveloop_policies.control.shop.recipe import ShopScorer

    scorers = {"sac": SacScorer, "clicks": ShopScorer}
    return scorers.get(config.train.algorithm, ControlScorer)(config)


@make_scorer.register
def _(config: DiffusionConfig, store: Store, placement: Placement = WHOLE) -> Scorer:
    from liveloop_policies.diffusion.scorer import DiffusionScorer

    return DiffusionScorer(config, store, placement)
