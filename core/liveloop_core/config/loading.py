"""From a TOML file, or a model's name, to a checked config."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from liveloop_core.config.control import ControlConfig
from liveloop_core.config.diffusion import DiffusionConfig, WorkflowConfig, hand_down
from liveloop_core.config.ignored import ignored_keys
from liveloop_core.config.policies import MAX_TEMPLATE_CHARACTERS, POLICY_NAME, LanguageConfig
from liveloop_core.config.section import Section
from liveloop_core.errors import ConfigError

MAX_CONFIG_BYTES = 1 << 20
PINNED_VERSION = r"(.+)@([0-9]{1,9})"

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
    report_to: list[Literal["wandb", "mlflow", "tensorboard"]] = Field(default=[], max_length=3)
    """Where the trainer sends each policy's curves: any of `wandb`, `mlflow` and `tensorboard`. See
    [trackers](trackers.md)."""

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

    @model_validator(mode="after")
    def _check_aliases(self) -> Self:
        owners = {name: name for name in self.policies}
        for name, policy in self.policies.items():
            for alias in policy.other_names:
                if re.fullmatch(PINNED_VERSION, alias):
                    raise ValueError(f"the alias {alias!r:.80} of {name} would be read as NAME@VERSION")
                if owners.setdefault(alias, name) != name:
                    raise ValueError(f"{alias!r:.80} names both {owners[alias]} and {name}")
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
    _require_effect(config, str(path))
    return config


def config_for_model(
    model: str, settings: Mapping[str, Any] | None = None, names: Sequence[str] = ()
) -> Config:
    """One language policy that answers to all the names. It is named after the first, or else the model."""
    last_part = Path(names[0]).name if names else Path(model).resolve().name
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", last_part).lstrip("._-")[:64] or "model"
    if not names and _find_model(model, Path()) != model:  # `vllm serve` calls a folder what was typed
        names = [model]
    aliases = [alias for alias in dict.fromkeys(names) if alias != name]
    table = {"kind": "language", "model": model, "aliases": aliases, **(settings or {})}
    config = _find_paths(parse_config({"policies": {name: table}}), Path())
    _require_effect(config, "config")
    return config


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


def _require_effect(config: Config, source: str) -> None:
    stages = {stage for policy in config.policies.values() for stage in policy.stage_names}
    problems = [
        f"policies.{name}.{problem}"
        for name, policy in config.policies.items()
        for problem in ignored_keys(policy, is_stage=name in stages)
    ]
    if problems:
        raise ConfigError(f"{source}: " + "; ".join(problems))


def _find_paths(config: Config, beside: Path) -> Config:
    def resolved(policy: AnyPolicy) -> AnyPolicy:
        if evaluation := policy.release.evaluation:
            release = policy.release.model_copy(update={"evaluation": evaluation.beside(beside)})
            policy = policy.model_copy(update={"release": release})
        policy = policy.model_copy(update={"train": policy.train.beside(beside)})
        if isinstance(policy, ControlConfig):
            return policy.beside(beside)
        if isinstance(policy, LanguageConfig) and policy.chat_template:
            policy = policy.model_copy(update={"chat_template": _read_template(policy.chat_template, beside)})
        functions = {name: function.beside(beside) for name, function in policy.rewards.functions.items()}
        rewards = policy.rewards.model_copy(update={"functions": functions})
        model = {} if isinstance(policy, WorkflowConfig) else {"model": _find_model(policy.model, beside)}
        return policy.model_copy(update={**model, "rewards": rewards})

    policies = {name: resolved(policy) for name, policy in config.policies.items()}
    return Config(policies=policies, report_to=config.report_to)


def _read_template(template: str, beside: Path) -> str:
    """A name is told from a template by Jinja's marks, so that a mistyped one never becomes the prompt."""
    if _is_template(template):
        return template
    path = beside / os.path.expanduser(template)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEMPLATE_CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the chat template {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"the chat template {path} is not UTF-8 text") from None
    if len(text) > MAX_TEMPLATE_CHARACTERS:
        raise ConfigError(f"the chat template {path} is longer than {MAX_TEMPLATE_CHARACTERS} characters")
    if not _is_template(text):
        raise ConfigError(f"{path} is no Jinja template: it would give every chat the same prompt")
    return text


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def _find_model(model: str, beside: Path) -> str:
    # Unlike pathlib, os.path does not raise on an unknown user or an overlong name.
    folder = beside / os.path.expanduser(model)
    return str(folder.resolve()) if os.path.isdir(folder) else model
