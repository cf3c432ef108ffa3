"""`check`. It is apart from the daemons, whose imports would double its time."""

from argparse import Namespace

from liveloop_cli.startup import read_config, require_losses
from liveloop_core.gates.evaluation_sets import require_evaluation_sets
from liveloop_core.graders.functions import require_functions


def check(arguments: Namespace) -> None:
    config = read_config(arguments)
    require_functions(config)
    require_losses(config)
    require_evaluation_sets(config)
    print(config.model_dump_json(indent=2))
