"""A workflow as a replica serves it. To hold one of its versions is to hold a version of every stage."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from liveloop_core.config import WorkflowConfig
from liveloop_core.errors import BadVersion, ConfigError, InvalidRequest
from liveloop_core.redis.errors import RedisError
from liveloop_core.versions.workflows import compose, workflow_base
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.media.policy import DiffusionPolicy, MediaPolicy
from liveloop_server.policy import Surroundings


class _Stages:
    """The workflow's `VersionHost`."""

    holds_one_version = False
    parameter_count = 0
    dtype = ""

    def __init__(self, config: WorkflowConfig, stages: Mapping[str, DiffusionPolicy]) -> None:
        self.base, self.components = workflow_base(config), list[str]()
        self.held: dict[int, dict[str, Weights]] = {}
        self._stages, self._holds = stages, dict[int, ExitStack]()

    @property
    def is_ready(self) -> bool:
        return not self.is_hung

    @property
    def is_hung(self) -> bool:
        return any(stage.is_hung for stage in self._stages.values())

    def stage(self, weights: Weights) -> Weights:
        return weights

    def load(self, weights: Weights, probes: Sequence[Record]) -> None:
        held = {}
        with ExitStack() as holds:
            for name, stage in self._stages.items():
                try:
                    holds.enter_context(stage.versions.kept(version := weights.stages.get(name, 0)))
                except RedisError as error:
                    raise BadVersion(f"Redis fails: {error}") from None
                held[name] = stage.sampler.held(version)
            self.held[weights.version], self._holds[weights.version] = held, holds.pop_all()

    def unload(self, version: int) -> None:
        del self.held[version]
        self._holds.pop(version).close()

    def base_tensors(self, component: str, dtype: str) -> NoReturn:
        self._refuse()

    def read_folder(self, folder: Path) -> NoReturn:
        self._refuse()

    def write_folder(self, weights: Weights, folder: Path, merged: bool) -> NoReturn:
        self._refuse()

    def close(self) -> None:
        self.held.clear()

    def _refuse(self) -> NoReturn:
        names = " or ".join(self._stages)
        raise InvalidRequest(f"a workflow has no weights of its own: name {names}", code="wrong_kind")


class WorkflowPolicy(MediaPolicy):
    config: WorkflowConfig
    sampler: _Stages

    def __init__(
        self, name: str, config: WorkflowConfig, stages: Mapping[str, DiffusionPolicy], around: Surroundings
    ) -> None:
        for before, after in zip(config.stages, config.stages[1:], strict=False):
            if stages[before].fps:
                raise ConfigError(f"the stage {before} of {name} makes videos, so it must be the last")
            if not stages[after].sampler.abilities.takes_image:
                raise ConfigError(f"the stage {after} of {name} takes no image, so it must be the first")
            if stages[after].sampler.abilities.takes_mask:
                raise ConfigError(f"the stage {after} of {name} needs a mask, so it must be the first")
        super().__init__(name, config, _Stages(config, stages), around)
        self.stages = stages
        self.samplers = {stage: own.sampler for stage, own in stages.items()}
        self.follower.watch(config.stages, self._follow_stages)

    def weights_of(self, version: int) -> Mapping[str, Weights]:
        return self.sampler.held[version]

    def _follow_stages(self) -> None:
        # A pin also covers the moments in which a rollback has moved only some of the stages.
        registries = {name: stage.registry for name, stage in self.stages.items()}
        compose(self.registry, self.replicas, self.config, registries, unless_pinned=True)
