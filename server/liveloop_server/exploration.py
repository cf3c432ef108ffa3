"""Which requests explore, and which are logged. Every turn of an episode draws the same, on any replica."""

from liveloop_core.config import PolicyConfig
from liveloop_core.gates.canary.arms import draw


def explores(policy: str, episode_id: str | None, share: float) -> bool:
    return draw(policy, episode_id) < share


def is_logged(policy: str, config: PolicyConfig, episode_or_group: str | None) -> bool:
    return config.capture.rate == 1 or draw(f"{policy}:capture", episode_or_group) < config.capture.rate
