"""From a policy's config to its family's sampler or scorer."""

from typing import Any

from liveloop_core.config import LanguageConfig
from liveloop_policies.interfaces import Sampler, Scorer

# Imports are local, since a server has no need of the training libraries, which take seconds to load.


def make_sampler(config: LanguageConfig) -> Sampler[Any, Any]:
    from liveloop_policies.language.sampler import LanguageSampler

    return LanguageSampler(config)


def make_scorer(config: LanguageConfig) -> Scorer:
    from liveloop_policies.language.scorer import LanguageScorer

    return LanguageScorer(config)
