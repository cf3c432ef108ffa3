"""The tables of docs/commands.md that come from the argument parser. The prose around them is kept."""

import re
from pathlib import Path

from liveloop_cli.main import _parser

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"
GENERATED = re.compile(r"(<!-- generated: (commands|arguments of [\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def commands():
    return _parser()._subparsers._group_actions[0].choices


def render():
    def fill(match):
        names = match[2].removeprefix("arguments of ").split()
        rows = _summaries() if names == ["commands"] else _arguments(names)
        header, *body = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
        table = "\n".join([header, "|" + "---|" * len(rows[0]), *body])
        return f"{match[1]}\n{table}\n\n{match[3]}"

    return GENERATED.sub(fill, PAGE.read_text(encoding="utf-8"))


def _summaries():
    rows = [["command", "purpose"]]
    for name, parser in commands().items():
        needed = [_usage(action) for action in parser._actions if _is_positional(action) or action.required]
        rows.append([f"`{' '.join(['liveloop', name, *needed])}`", parser.description])
    return rows


def _arguments(names):
    """An argument that several of the commands share has one row."""
    takers = {}
    parsers = commands()
    for name in names:
        for action in parsers[name]._actions:
            if action.dest != "help":
                assert action.help, f"`{name}` has no help for {action.dest}"
                takers.setdefault((_spelling(action), _meaning(action)), []).append(name)
    if all(own == names for own in takers.values()):
        return [["argument", "meaning"], *takers]
    rows = [["argument", "commands", "meaning"]]
    for (spelling, meaning), own in takers.items():
        rows.append([spelling, "all" if own == names else ", ".join(f"`{name}`" for name in own), meaning])
    return rows


def _is_positional(action):
    return not action.option_strings


def _value(action):
    # A bar cannot stand in a code span of a table both on GitHub and in MkDocs.
    return (action.metavar or action.dest.upper()).replace("|", "_OR_")


def _usage(action):
    if not _is_positional(action):
        return f"{action.option_strings[0]} {_value(action)}"
    # A config is optional to the parser only because --model can stand in for it.
    is_optional = action.nargs == "?" and action.dest != "config"
    return f"[{_value(action)}]" if is_optional else _value(action)


def _spelling(action):
    if _is_positional(action):
        return f"`{_value(action)}`"
    value = "" if action.nargs == 0 else f" {_value(action)}"
    return ", ".join(f"`{flag}{value}`" for flag in action.option_strings)


def _meaning(action):
    meaning = action.help % {"default": action.default}
    if action.choices:
        meaning += ". One of " + ", ".join(f"`{choice}`" for choice in action.choices)
    return meaning


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
