"""Starting engines: as the plan has them, and with one for several policies where they can share it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from liveloop_core.config import LanguageConfig
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.engine import Engine, Job
from liveloop_policies.language.memory.groups import choose_engine, engine_groups, leading_config
from liveloop_policies.language.memory.plan import Plan
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_policies.language.transformers_engine import TransformersEngine
from liveloop_policies.memory.cards import has_vllm
from liveloop_policies.weights import Tensors, Weights

logger = logging.getLogger(__name__)


def start_samplers(configs: Mapping[str, LanguageConfig], plan: Plan | None) -> dict[str, LanguageSampler]:
    """The plan is for those that are on a card."""
    planned = {}
    if plan:
        planned = {engine.names: engine.engine_config(plan.machine) for engine in plan.engines}
    samplers = {}
    with ExitStack() as on_failure:
        for group in engine_groups(configs):
            names = tuple(group)
            config = planned.get(names) or leading_config(group)
            checkpoint = Checkpoint(config)
            on_cuda = checkpoint.device.type == "cuda"
            kind = choose_engine(config, checkpoint.dtype, on_cuda=on_cuda, has_vllm=has_vllm())
            engine = _start_engine(kind, checkpoint, config)
            on_failure.callback(engine.close)
            if names not in planned:
                where = f"{kind} on {checkpoint.device} in {checkpoint.dtype}"
                context = f"{engine.max_context:,} tokens"
                logger.info("%s: served by %s, with a context of %s", " and ".join(names), where, context)
            if len(names) > 1:
                logger.info("%s share one copy of %s", " and ".join(names), config.model)
            for position, name in enumerate(names):
                share = EngineShare(engine, position) if position else engine
                samplers[name] = LanguageSampler(checkpoint, share, configs[name])
        on_failure.pop_all()
    return {name: samplers[name] for name in configs}


def _start_engine(kind: str, checkpoint: Checkpoint, config: LanguageConfig) -> Engine:
    if kind == "transformers":
        return TransformersEngine(checkpoint, config)
    from liveloop_policies.language.vllm.engine import VllmEngine

    return VllmEngine(checkpoint, config)


class EngineShare:
    """Another policy's engine, in which this one's versions have a range of numbers to themselves."""

    def __init__(self, engine: Engine, position: int) -> None:
        self._engine, self._offset = engine, position << 32
        self.max_context = engine.max_context

    @property
    def is_ready(self) -> bool:
        return self._engine.is_ready

    @property
    def is_hung(self) -> bool:
        return self._engine.is_hung

    def load(self, weights: Weights) -> None:
        self._engine.load(replace(weights, version=weights.version + self._offset))

    def unload(self, version: int) -> None:
        self._engine.unload(version + self._offset)

    def stage(self, tensors: Tensors) -> None:
        raise TypeError("full weights cannot be shared")

    def paused(self) -> AbstractContextManager[None]:
        return self._engine.paused()

    def replace(self, version: int, tensors: Tensors) -> None:
        raise TypeError("full weights cannot be shared")

    def logprobs(self, answers: Sequence[Answer], version: int) -> list[float]:
        return self._engine.logprobs(answers, version + self._offset)

    def submit(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.version += self._offset
        self._engine.submit(jobs)

    def cancel(self, job: Job) -> None:
        self._engine.cancel(job)

    def close(self) -> None:
        """The engine is its first policy's to close."""
