"""`check`. It is apart from the daemons, whose imports would double its time."""

import json
from argparse import Namespace

from liveloop_cli import startup
from liveloop_core.config import Config, ControlConfig, LanguageConfig
from liveloop_core.errors import ConfigError
from liveloop_core.gates.evaluation_sets import require_evaluation_sets
from liveloop_core.graders.functions import require_functions
from liveloop_trainer.trackers.packages import chosen_trackers


def check(arguments: Namespace) -> None:
    config = startup.read_config(arguments)
    config = config.model_copy(update={"report_to": chosen_trackers(config.report_to, arguments.report_to)})
    require_functions(config)
    startup.require_losses(config)
    require_evaluation_sets(config)
    has_store = arguments.store or (arguments.dir / "store").is_dir()
    location = startup.store_location(arguments) if has_store else str(arguments.dir / "store")
    config = _as_served(config, location)
    if has_store:
        startup.require_stored_fit(config, location)
    # pydantic's own writer fails on a path that the locale cannot decode, and JSON has no infinite bound.
    resolved = json.loads(json.dumps(config.model_dump(mode="json")), parse_constant=lambda _: None)
    print(json.dumps(resolved, indent=2, ensure_ascii=False))


def _as_served(config: Config, location: str) -> Config:
    """The part of a server's start that needs no model. Its imports are slow, so they are local."""
    policies = dict(config.policies)
    for name, policy in config.policies.items():
        try:
            if isinstance(policy, ControlConfig):
                from liveloop_cli.control_checks import as_served

                policies[name] = as_served(name, policy, location)
            elif isinstance(policy, LanguageConfig):
                from liveloop_policies.language.vllm.allowed import require_allowed

                require_allowed(policy)
        except ConfigError as error:
            raise ConfigError(f"policies.{name}: {error}") from None
    return config.model_copy(update={"policies": policies})
