"""The text of docs/config.md."""

import ast
import inspect
import json
from functools import cache
from itertools import pairwise

from liveloop_core.config import (
    CanaryConfig,
    CandidatesConfig,
    Config,
    ControlConfig,
    DiffusionConfig,
    EvaluationConfig,
    FunctionConfig,
    GuardConfig,
    HindsightConfig,
    HoldbackConfig,
    JudgeConfig,
    LanguageConfig,
    NextMessageConfig,
    OfflineConfig,
    OffPolicyConfig,
    Section,
    SpaceConfig,
    TeacherConfig,
    WorkflowConfig,
)
from liveloop_core.config.clicks import ClicksConfig
from liveloop_core.config.sac import UNUSED_KEYS, SacConfig

INTRODUCTION = """\
# Config

The config is a TOML file with one table for each [policy](glossary.md#policy). You need one to change a
default, to serve several policies, or for a control policy. Only `kind` and the model or the spaces are
required.

```toml
[policies.assistant]
kind = "language"
model = "HuggingFaceTB/SmolLM2-135M-Instruct"

[policies.assistant.rewards]
window = "10m"
missing = 0
```

- `liveloop check` validates a file, and prints it with every default filled in.
- Give the servers and the trainer the same config.
- An unknown key is an error. So is a key that cannot take effect, such as `gae_lambda` without `ppo`, unless
  it has its default value.
- A duration takes the unit `ms`, `s`, `m`, `h` or `d`.
- A policy's name is 1 to 64 letters, digits, `.`, `_` or `-`. A file has at most 64 policies and 1 MiB.

The first tables are for a language policy. [Control policies](#control-policies),
[diffusion policies](#diffusion-policies) and [workflows](#workflows) follow.
"""
TOP = """\
## Before the first table

| key | default | meaning |
|---|---|---|
| `report_to` | `[]` | {} |
"""
CONTROL = """\
# Control policies

`kind = "control"` needs `env`, or the spaces. Its `rewards`, `release` and `train` are as above, except for
the keys below. It has no graders, `lora_rank`, `micro_batch_tokens` or corrections.
"""
DIFFUSION = """\
# Diffusion policies

`rewards`, `release` and `train` are as for a language policy, except for the keys below. There are no judges.
"""
WORKFLOW = """\
# Workflows

A workflow has `rewards`, `capture` and `explore.share` as a diffusion policy has. Keys of its `train` and
`release` are [defaults for its stages](workflows.md#whose-settings-apply).
"""
GRADERS = {
    ".rewards.functions.REWARD": FunctionConfig(call="a:b"),
    ".rewards.judges.REWARD": JudgeConfig(url="http://127.0.0.1", model="-", rubric="-"),
    ".rewards.next_message": NextMessageConfig(),
}
RELEASE = {
    ".release.canary": CanaryConfig(),
    ".release.canary.guards.METRIC": GuardConfig.model_construct(),
    ".release.holdback": HoldbackConfig(),
    ".release.evaluation": EvaluationConfig(),
    ".release.off_policy": OffPolicyConfig(),
}


def render():
    language, control = LanguageConfig(kind="language", model="-"), ControlConfig(kind="control", env="-")
    tables = [INTRODUCTION, TOP.format(_descriptions(Config)["report_to"]), _table("", language)]
    for name, section in _sections(language).items():
        tables.append(_table(f".{name}", section))
        tables += [_table(*grader) for grader in GRADERS.items() if name == "rewards"]
        tables += [_table(*part) for part in RELEASE.items() if name == "release"]
    tables.append(_table(".teacher", TeacherConfig(url="http://127.0.0.1", model="-")))
    tables += [CONTROL, _table("", control, unset=["env"])]
    tables.append(
        _table(".observation_space", SpaceConfig.model_construct(type="box"), note=", and the other spaces")
    )
    tables.append(_table(".candidates", CandidatesConfig(features=1)))
    tables += [
        _table(f".{name}", getattr(control, name), getattr(language, name)) for name in ("capture", "train")
    ]
    tables.append(_table(".train", SacConfig(), control.train, note=" with `sac`", unused=UNUSED_KEYS))
    tables.append(_table(".train", ClicksConfig(), control.train, note=" with `clicks`"))
    tables.append(_table(".transformer", control.transformer))
    tables.append(_table(".train", HindsightConfig(), control.train, note=" of a Decision Transformer"))
    tables.append(_table(".train.offline", OfflineConfig(policy="a"), unset=["policy"]))
    diffusion = DiffusionConfig(kind="diffusion", model="-")
    tables += [DIFFUSION, _table("", diffusion), _table(".explore", diffusion.explore)]
    tables += [
        _table(f".{name}", getattr(diffusion, name), getattr(language, name)) for name in ("capture", "train")
    ]
    tables += [WORKFLOW, _table("", WorkflowConfig(kind="workflow", stages=["a", "b"]))]
    return "\n".join(tables)


def _sections(config):
    return {name: value for name, value in config if isinstance(value, Section)}


@cache
def _descriptions(section):
    """The docstring under each key. pydantic can read them too, but that would slow every start."""
    inherited = {} if section is Section else _descriptions(section.__base__)
    (definition,) = ast.parse(inspect.getsource(section)).body
    return inherited | {
        key.target.id: " ".join(text.value.value.split())
        for key, text in pairwise(definition.body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _table(suffix, config, known=None, note="", unset=(), unused=()):
    """Keys that are as they are in `known` are left out."""
    lines = [f"## `[policies.NAME{suffix}]`{note}", "", "| key | default | meaning |", "|---|---|---|"]
    defaults = config.model_dump(mode="json") | dict.fromkeys(unset)
    for name in (name for name in defaults if name not in (*_sections(config), *unused)):
        field, description = type(config).model_fields[name], _descriptions(type(config))[name]
        is_known = known and _descriptions(type(known)).get(name) == description
        if is_known and getattr(known, name) == getattr(config, name):
            continue
        default = "unset" if defaults[name] is None else f"`{json.dumps(defaults[name])}`"
        default = "[two](releases.md#guards)" if name == "guards" else default
        lines.append(f"| `{name}` | {'required' if field.is_required() else default} | {description} |")
    return "\n".join(lines) + "\n"
