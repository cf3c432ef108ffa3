"""From a policy's config to its family's sampler or scorer."""

from collections.abc import Mapping
from functools import singledispatch

from liveloop_core.config import AnyPolicy, ControlConfig, DiffusionConfig, LanguageConfig, PolicyConfig
from liveloop_core.versions.store import Store
from liveloop_policies.interfaces import Scorer, VersionHost
from liveloop_policies.onednn import bound_kernel_caches
from liveloop_policies.placement import WHOLE, Placement

# Imports are local, since a server has no need of the training libraries, which take seconds to load.


def make_samplers(configs: Mapping[str, AnyPolicy]) -> dict[str, VersionHost]:
    """All at once, since some may share a model. A workflow has none."""
    bound_kernel_caches()
    samplers: dict[str, VersionHost] = {}
    for name, config in configs.items():
        if isinstance(config, ControlConfig):
            from liveloop_policies.control.sampler import ControlSampler

            samplers[name] = ControlSampler(config)
        elif isinstance(config, DiffusionConfig):
            from liveloop_policies.diffusion.sampler import DiffusionSampler

            samplers[name] = DiffusionSampler(config)
    if language := {name: config for name, config in configs.items() if isinstance(config, LanguageConfig)}:
        from liveloop_policies.language.engines import start_samplers

        samplers |= start_samplers(language)
    return {name: samplers[name] for name in configs if name in samplers}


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
    from liveloop_policies.control.scorer import ControlScorer

    return ControlScorer(config)


@make_scorer.register
def _(config: DiffusionConfig, store: Store, placement: Placement = WHOLE) -> Scorer:
    from liveloop_policies.diffusion.scorer import DiffusionScorer

    return DiffusionScorer(config, store, placement)
