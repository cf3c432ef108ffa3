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
    _require_servable(config)
    if arguments.store or (arguments.dir / "store").is_dir():
        startup.require_stored_fit(config, startup.store_location(arguments))
    # pydantic's own writer fails on a path that the locale cannot decode, and JSON has no infinite bound.
    resolved = json.loads(json.dumps(config.model_dump(mode="json")), parse_constant=lambda _: None)
    print(json.dumps(resolved, indent=2, ensure_ascii=False))


def _require_servable(config: Config) -> None:
    """The part of a server's start that needs no model. Its imports are slow, so they are local."""
    for name, policy in config.policies.items():
        try:
            if isinstance(policy, ControlConfig):
                from liveloop_policies.control.blueprint import Blueprint

                Blueprint(policy.model_copy(update={"device": "cpu"}))
            elif isinstance(policy, LanguageConfig):
                from liveloop_policies.language.vllm.allowed import require_allowed

                require_allowed(policy)
        except ConfigError as error:
            raise ConfigError(f"policies.{name}: {error}") from None
