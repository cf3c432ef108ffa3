"""Durations as people write them."""

import re
import time

_SECONDS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}


def parse_duration(value: object) -> object:
    """Turn "90s" or "1.5h" into seconds. A bare number is seconds already."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*", value)
    if not match:
        raise ValueError(f'{value!r} is not a duration: write a number and s, m, h or d, such as "90s"')
    return float(match[1]) * _SECONDS[match[2]]


def format_duration(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds and seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:.9f}".rstrip("0").rstrip(".") + unit


def now_ms() -> int:
    return time.time_ns() // 1_000_000
