"""Which figures of an update leave for a tracker. They are numbers under fixed names, and nothing else."""

from typing import Any

_PLAIN = ("kl", "entropy", "samples", "parity_error", "parity_kl")
_WITH_INTERVAL = ("reward", "return")


def figures_of(point: dict[str, Any]) -> dict[str, float]:
    """Given an entry of the dashboard's history. Empty if that is no update's."""
    if "outcome" not in point:
        return {}
    is_published = point.get("version") is not None
    figures = {name: point.get(name) for name in _PLAIN}
    figures["version"] = point["version"] if is_published else point.get("parent")
    figures["published"] = int(is_published)
    for name in _WITH_INTERVAL:
        estimate = point.get(name) or {}
        figures |= {f"{name}/{part}": estimate.get(part) for part in ("mean", "low", "high", "count")}
    return {name: value for name, value in figures.items() if isinstance(value, int | float)}
