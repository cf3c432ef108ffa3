"""From a policy's config to its family's sampler or scorer."""

from collections.abc import Mapping

from liveloop_core.config import AnyPolicy, ControlConfig, DiffusionConfig, LanguageConfig
from liveloop_policies.interfaces import Scorer, VersionHost

# Imports are local, since a server has no need of the training libraries, which take seconds to load.


def make_samplers(configs: Mapping[str, AnyPolicy]) -> dict[str, VersionHost]:
    """All at once, since some may share a model. A workflow has none."""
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


def make_sampler(config: AnyPolicy) -> VersionHost:
    return make_samplers({"": config})[""]


def make_scorer(config: LanguageConfig | ControlConfig) -> Scorer:
    if isinstance(config, ControlConfig):
        from liveloop_policies.control.scorer import ControlScorer

        return ControlScorer(config)
    from liveloop_policies.language.scorer import LanguageScorer

    return LanguageScorer(config)
