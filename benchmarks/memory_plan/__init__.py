"""The memory plan against traces of the real trainer: `python -m benchmarks.memory_plan`."""
