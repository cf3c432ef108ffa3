"""The vLLM engine. vLLM is imported late, because it reads its environment as it is imported."""

PROBE = "probe-"  # begins the id of a request that may run during a pause
SHARED_LENGTH = "liveloop_shared_length"  # in `extra_args`: the prompt's length, where an option follows it
SCOPE = "liveloop_scope"  # in `extra_args`: the salt and the length of what its owner shares with others
