"""The text of docs/config.md."""

import json

from liveloop_core.config import FunctionConfig, JudgeConfig, LanguageConfig, Section

INTRODUCTION = """\
# Config

A TOML file of up to 1 MiB, with up to 64 policies. Only `kind` and `model` are required. A policy's name is
1 to 64 letters, digits, `.`, `_` or `-`. Durations take `ms`, `s`, `m`, `h` or `d`. An unknown key is an
error, and `liveloop check` prints what a file resolves to. Servers and the trainer must be given the
same config.

```toml
[policies.assistant]
kind = "language"
model = "HuggingFaceTB/SmolLM2-135M-Instruct"

[policies.assistant.rewards]
window = "10m"
missing = 0
```
"""
GRADERS = {
    ".rewards.functions.REWARD": FunctionConfig(call="a:b"),
    ".rewards.judges.REWARD": JudgeConfig(url="http://127.0.0.1", model="-", rubric="-"),
}


def render():
    defaults = LanguageConfig(kind="language", model="-").model_dump(mode="json")
    sections = {
        name: field.annotation
        for name, field in LanguageConfig.model_fields.items()
        if isinstance(field.default, Section)
    }
    tables = [_table("", LanguageConfig, defaults, sections)]
    for name, kind in sections.items():
        tables.append(_table(f".{name}", kind, defaults[name], {}))
        for suffix, grader in GRADERS.items() if name == "rewards" else ():
            tables.append(_table(suffix, type(grader), grader.model_dump(mode="json"), {}))
    return "\n".join([INTRODUCTION, *tables])


def _table(suffix, kind, defaults, skipped):
    lines = [f"## `[policies.NAME{suffix}]`", "", "| key | default | |", "|---|---|---|"]
    for name, field in kind.model_fields.items():
        if name not in skipped:
            default = "unset" if defaults[name] is None else f"`{json.dumps(defaults[name])}`"
            description = " ".join(field.description.split())
            lines.append(f"| `{name}` | {'required' if field.is_required() else default} | {description} |")
    return "\n".join(lines) + "\n"
