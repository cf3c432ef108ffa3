"""Reading the evaluation gate's files."""

from pathlib import Path
from typing import Any

from liveloop_core.config import Config, EvaluationConfig
from liveloop_core.config.gates import MAX_ROWS, MIN_ROWS
from liveloop_core.datasets import MEDIA_FIELDS, STEP_FIELDS, Dataset, Json
from liveloop_core.errors import ConfigError, InvalidRequest
from liveloop_core.graders.functions import require_loadable


class _Prompts(Dataset):
    _field_setting = "the key `field`"


class _Captions(_Prompts):
    _kinds = MEDIA_FIELDS

    def _content(self, row: Json) -> Any:
        """Empty without one, as some pipelines take no prompt."""
        if "messages" in row and not self._field:
            raise ValueError("a picture is asked for with prompt, and not with messages")
        field, given = self._take(row, "prompt") if self._field or "prompt" in row else ("prompt", "")
        if not isinstance(given, str):
            raise ValueError(f"{field} must be text")
        return given


class _Observations(_Prompts):
    _kinds = STEP_FIELDS

    def _content(self, row: Json) -> Any:
        return self._take(row, "observation")[1]


def read_set(kind: str, config: EvaluationConfig) -> Dataset:
    """For a policy of this kind. Raises InvalidRequest."""
    reader = {"language": _Prompts, "control": _Observations}.get(kind, _Captions)
    rows = reader(Path(str(config.file)), config.field, config.raw)
    if not MIN_ROWS <= len(rows) <= MAX_ROWS:
        raise InvalidRequest(f"{config.file} must have {MIN_ROWS} to {MAX_ROWS} rows, and has {len(rows)}")
    return rows


def require_evaluation_sets(config: Config) -> None:
    """Read each set and import its functions as a server will, so that a mistake is named at once."""
    for name, policy in config.policies.items():
        if not ((evaluation := policy.release.evaluation) and evaluation.file):
            continue
        table = f"policies.{name}.release.evaluation"
        try:
            read_set(policy.kind, evaluation)
        except InvalidRequest as error:
            raise ConfigError(f"{table}.file: {error}") from None
        if evaluation.functions:
            require_loadable(evaluation.functions, table)
        else:
            require_loadable(policy.rewards.functions, f"policies.{name}.rewards")
