"""From a policy's config to its family's sampler or scorer."""

from collections.abc import Mapping
from typing import Any

from liveloop_core.config import LanguageConfig
from liveloop_policies.interfaces import Sampler, Scorer

# Imports are local, since a server has no need of the training libraries, which take seconds to load.


def make_samplers(configs: Mapping[str, LanguageConfig]) -> dict[str, Sampler[Any, Any]]:
    """All at once, since some may share a model."""
    from liveloop_policies.language.engines import start_samplers

    return dict(start_samplers(configs))


def make_sampler(config: LanguageConfig) -> Sampler[Any, Any]:
    return make_samplers({"": config})[""]


def make_scorer(config: LanguageConfig) -> Scorer:
    from liveloop_policies.language.scorer import LanguageScorer

    return LanguageScorer(config)
