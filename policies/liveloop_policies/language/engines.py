"""Starting engines: which kind, and which policies share one."""

import importlib.util
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from liveloop_core.config import LanguageConfig, PolicyConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.engine import Engine, Job
from liveloop_policies.language.sampler import LanguageSampler
from liveloop_policies.language.transformers_engine import TransformersEngine
from liveloop_policies.weights import Tensors, Weights

logger = logging.getLogger(__name__)


def start_samplers(configs: Mapping[str, LanguageConfig]) -> dict[str, LanguageSampler]:
    """LoRA policies whose model and engine settings are equal get one engine between them."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, config in configs.items():
        settings = config.model_dump_json(
            exclude={
                *PolicyConfig.model_fields,
                "swap",
                "generation_config",
                "image_hosts",
                "tool_call_parser",
                "reasoning_parser",
            }
        )
        groups[settings, "" if config.train.lora_rank else name].append(name)
    samplers = {}
    with ExitStack() as on_failure:
        for names in groups.values():
            config = max((configs[name] for name in names), key=lambda config: config.train.lora_rank)
            checkpoint = Checkpoint(config)
            engine = _start_engine(checkpoint, config)
            on_failure.callback(engine.close)
            if len(names) > 1:
                logger.info("%s share one copy of %s", " and ".join(names), config.model)
            for position, name in enumerate(names):
                share = EngineShare(engine, position) if position else engine
                samplers[name] = LanguageSampler(checkpoint, share, configs[name])
        on_failure.pop_all()
    return {name: samplers[name] for name in configs}


def _start_engine(checkpoint: Checkpoint, config: LanguageConfig) -> Engine:
    is_installed = importlib.util.find_spec("vllm") is not None
    on_cuda = checkpoint.device.type == "cuda"
    lacks_kernels = on_cuda and config.train.lora_rank and checkpoint.dtype == "float32"
    suits_vllm = is_installed and on_cuda and not lacks_kernels
    if config.engine == "transformers" or (config.engine == "auto" and not suits_vllm):
        if config.vllm:
            raise ConfigError(
                f"vllm.{min(config.vllm)} has no effect, as the engine here is transformers: remove it, "
                'or set engine = "vllm"'
            )
        return TransformersEngine(checkpoint, config)
    if not is_installed:
        raise ConfigError('engine = "vllm" needs vLLM: install liveloop[vllm]')
    if lacks_kernels:
        raise ConfigError(
            'vLLM has no float32 LoRA on a GPU: use dtype = "bfloat16" or engine = "transformers"'
        )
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
