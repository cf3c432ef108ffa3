"""Reading the evaluation gate's files."""

from pathlib import Path

from liveloop_core.config import Config, EvaluationConfig
from liveloop_core.config.gates import MAX_ROWS, MIN_ROWS
from liveloop_core.datasets import Dataset
from liveloop_core.errors import ConfigError, InvalidRequest
from liveloop_core.graders.functions import require_loadable


def read_set(dataset_type: type[Dataset], config: EvaluationConfig) -> Dataset:
    """Raises InvalidRequest."""
    rows = dataset_type(Path(str(config.file)), config.field, config.raw, field_setting="the key `field`")
    if not MIN_ROWS <= len(rows) <= MAX_ROWS:
        raise InvalidRequest(f"{config.file} must have {MIN_ROWS} to {MAX_ROWS} rows, and has {len(rows)}")
    return rows


def require_evaluation_sets(config: Config) -> None:
    """Read each set and import its functions as a server will, so that a mistake is named at once."""
    for name, policy in config.policies.items():
        evaluation = policy.release.evaluation
        if not (evaluation and evaluation.file):
            continue
        table = f"policies.{name}.release.evaluation"
        try:
            read_set(policy.dataset_type, evaluation)
        except InvalidRequest as error:
            raise ConfigError(f"{table}.file: {error}") from None
        if evaluation.functions:
            require_loadable(evaluation.functions, table)
        else:
            require_loadable(policy.rewards.functions, f"policies.{name}.rewards")
