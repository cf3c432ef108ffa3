"""Demonstrations: episodes, or segments of them, that `liveloop learn` has brought from elsewhere."""

from liveloop_core.archive.examples import Example

# Of those that one version is taught, all of which the trainer holds in memory.
MAX_BYTES = 1 << 30
MAX_STEPS = 2_000_000
MAX_EXAMPLES = 200_000


def steps_in(example: Example) -> int:
    """0 unless it is of an episode whose steps were streamed."""
    return len(example.record.outputs[example.choice].rewards)


def is_demonstration(example: Example) -> bool:
    return bool(example.source and steps_in(example))
