"""The vLLM engine. vLLM is imported late, because it reads its environment as it is imported."""

PROBE = "probe-"  # begins the id of a request that may run during a pause
