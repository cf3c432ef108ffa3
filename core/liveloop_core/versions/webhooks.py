"""Where decisions are posted. The URL is often a secret, so no message holds it."""

import os
from urllib.parse import urlsplit

from liveloop_core.config import Config, ReleaseConfig
from liveloop_core.errors import ConfigError


def webhook_url(config: ReleaseConfig) -> str:
    """Empty where there is none."""
    name = config.webhook_env
    if not name:
        return ""
    url = os.environ.get(name, "").strip()
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        problem = "holds no http:// or https:// URL" if url else "is not set"
        raise ConfigError(f"release.webhook_env names {name}, which {problem}")
    return url


def require_webhooks(config: Config) -> None:
    for policy in config.policies.values():
        webhook_url(policy.release)
