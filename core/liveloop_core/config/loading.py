"""From a TOML file, or a model's name, to a checked config."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from liveloop_core.config.control import ControlConfig
from liveloop_core.config.diffusion import DiffusionConfig, WorkflowConfig, hand_down
from liveloop_core.config.ignored import ignored_keys
from liveloop_core.config.policies import POLICY_NAME, LanguageConfig
from liveloop_core.config.section import Section
from liveloop_core.errors import ConfigError

MAX_CONFIG_BYTES = 1 << 20

AnyPolicy = LanguageConfig | ControlConfig | DiffusionConfig | WorkflowConfig
_FAMILIES: dict[str, type[AnyPolicy]] = {
    "language": LanguageConfig,
    "control": ControlConfig,
    "diffusion": DiffusionConfig,
    "workflow": WorkflowConfig,
}


def _of_its_kind(table: Any) -> Any:
    """Unlike a tagged union, this keeps the family's name out of the place that an error names."""
    if not isinstance(table, dict):
        return table if isinstance(table, AnyPolicy) else LanguageConfig.model_validate(table)
    if not isinstance(kind := table.get("kind", "language"), str) or kind not in _FAMILIES:
        raise ValueError(f"kind must be {' or '.join(map(repr, _FAMILIES))}, not {kind!r:.80}")
    return _FAMILIES[kind].model_validate(table)


class Config(Section):
    policies: dict[str, Annotated[AnyPolicy, BeforeValidator(_of_its_kind)]] = Field(
        min_length=1, max_length=64
    )

    @field_validator("policies", mode="before")
    @classmethod
    def _hand_down_to_stages(cls, tables: Any) -> Any:
        return hand_down(tables) if isinstance(tables, dict) else tables

    @field_validator("policies")
    @classmethod
    def _limit_archives_of_stages(cls, policies: dict[str, AnyPolicy]) -> dict[str, AnyPolicy]:
        """A stage archives its workflows' requests, which must not outlive their retention there."""
        limited = dict(policies)
        for workflow in policies.values():
            for name in set(workflow.trained_stages) & set(policies):
                stage = limited[name]
                if workflow.archive.retention < stage.archive.retention:
                    archive = stage.archive.keeping(workflow.archive.retention)
                    limited[name] = stage.model_copy(update={"archive": archive})
        return limited

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        for name, policy in self.policies.items():
            for stage in policy.stages if isinstance(policy, WorkflowConfig) else ():
                if not isinstance(self.policies.get(stage), DiffusionConfig):
                    raise ValueError(
                        f"the stage {stage!r:.80} of {name} is no diffusion policy of this config"
                    )
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.policies:
            if not re.fullmatch(POLICY_NAME, name):
                raise ValueError(f"the policy name {name!r} must be 1 to 64 letters, digits, '.', '_' or '-'")
        return self


def load_config(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_CONFIG_BYTES} bytes")
        data = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:  # tomllib's own, an endless integer, endless nesting
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    config = _find_paths(parse_config(data, str(path)), path.parent)
    _require_effect(config, path)
    return config


def config_for_model(model: str) -> Config:
    """One language policy with every default, named after the model."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(model).resolve().name).lstrip("._-")[:64] or "model"
    return _find_paths(parse_config({"policies": {name: {"kind": "language", "model": model}}}), Path())


def parse_config(data: dict[str, Any], source: str = "config") -> Config:
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        raise ConfigError(f"{source}: " + "; ".join(map(describe_problem, error.errors()))) from None


def describe_problem(problem: ErrorDetails) -> str:
    place = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "literal_error":
        message += f", not {problem['input']!r:.80}"
    return f"{place}: {message}" if place else message


def _require_effect(config: Config, path: Path) -> None:
    stages = {stage for policy in config.policies.values() for stage in policy.stage_names}
    problems = [
        f"policies.{name}.{problem}"
        for name, policy in config.policies.items()
        for problem in ignored_keys(policy, is_stage=name in stages)
    ]
    if problems:
        raise ConfigError(f"{path}: " + "; ".join(problems))


def _find_paths(config: Config, beside: Path) -> Config:
    def resolved(policy: AnyPolicy) -> AnyPolicy:
        if evaluation := policy.release.evaluation:
            release = policy.release.model_copy(update={"evaluation": evaluation.beside(beside)})
            policy = policy.model_copy(update={"release": release})
        policy = policy.model_copy(update={"train": policy.train.beside(beside)})
        if isinstance(policy, ControlConfig):
            return policy
        functions = {name: function.beside(beside) for name, function in policy.rewards.functions.items()}
        rewards = policy.rewards.model_copy(update={"functions": functions})
        model = {} if isinstance(policy, WorkflowConfig) else {"model": _find_model(policy.model, beside)}
        return policy.model_copy(update={**model, "rewards": rewards})

    return Config(policies={name: resolved(policy) for name, policy in config.policies.items()})


def _find_model(model: str, beside: Path) -> str:
    # Unlike pathlib, os.path does not raise on an unknown user or an overlong name.
    folder = beside / os.path.expanduser(model)
    return str(folder.resolve()) if os.path.isdir(folder) else model
