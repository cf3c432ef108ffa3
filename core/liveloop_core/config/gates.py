"""The tables of the gates, which a candidate passes before it has any traffic."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, JsonValue, model_validator

from liveloop_core.config.graders import FunctionConfig
from liveloop_core.config.rewards import RewardName
from liveloop_core.config.section import Duration, Section
from liveloop_core.datasets import MEDIA_FIELDS, REQUEST_FIELDS, STEP_FIELDS, take_fields

if TYPE_CHECKING:
    from liveloop_core.config.policies import PolicyConfig

MIN_ROWS, MAX_ROWS = 5, 100_000


class EvaluationConfig(Section):
    file: str | None = Field(None, min_length=1, max_length=4096)
    """A JSONL file of 5 to 100,000 rows. A relative path is looked for beside the config."""
    field: str | None = Field(None, min_length=1, max_length=256)
    """Where a row has its prompt or its observation, if not under the usual name."""
    raw: bool = False
    """Continue a language policy's prompts as text, with no chat template."""
    functions: dict[RewardName, FunctionConfig] = Field({}, max_length=16)
    """An answer's score is their sum. Empty: the policy's `rewards.functions`, with its weights."""
    episodes: int | None = Field(None, ge=MIN_ROWS, le=MAX_ROWS)
    """In place of a file, a control policy plays so many seeded episodes of its `env`."""
    max_steps: int = Field(10_000, ge=1, le=10_000_000)
    """The most steps of an evaluation episode. Its score is the reward until then."""
    request: dict[str, JsonValue] = Field({})
    """Fields of each request, such as `max_tokens`, for rows that do not give them."""
    repeats: int = Field(1, ge=1, le=128)
    """Answers to each row, each with a seed of its own. The row's score is their mean."""
    margin: float = Field(0.02, ge=0)
    """In units of score. A candidate whose mean is lower by more than this does not pass."""
    max_unscored: float = Field(0.1, ge=0, le=0.5)
    """The share of rows that may lack a score under either version. With more, the candidate is skipped."""
    concurrency: int = Field(4, ge=1, le=256)
    """Requests under way at once."""
    timeout: Duration = Field(1800.0, gt=0)
    """The time limit for evaluating one candidate. After it, the candidate is skipped."""

    def beside(self, folder: Path) -> Self:
        """With its relative paths looked for in the config's folder."""
        file = self.file and os.path.abspath(folder / os.path.expanduser(self.file))
        functions = {name: function.beside(folder) for name, function in self.functions.items()}
        return self.model_copy(update={"file": file, "functions": functions})

    def require_fit(self, policy: "PolicyConfig") -> None:
        """Raises ValueError unless this policy can be evaluated so."""
        try:
            self._check_source(policy)
            self._check_request(getattr(policy, "kind", "language"))
        except ValueError as error:
            raise ValueError(f"release.evaluation: {error}") from None

    def _check_source(self, policy: "PolicyConfig") -> None:
        if not self.episodes:
            if not self.file:
                raise ValueError("give file, or for a control policy episodes")
            if not (self.functions or any(map(policy.rewards.weights.get, policy.rewards.functions))):
                raise ValueError("give functions, as the policy has no rewards.functions with a weight")
        elif not getattr(policy, "env", None):
            raise ValueError("episodes needs a control policy with an env")
        elif self.file or self.field or self.functions:
            raise ValueError("episodes are scored by the environment, and take no file, field or functions")
        elif policy.train.algorithm == "hindsight" and "target_return" not in self.request:
            raise ValueError("a decision_transformer needs request.target_return")

    def _check_request(self, kind: str) -> None:
        if self.raw and kind != "language":
            raise ValueError("raw needs a language policy")
        kinds = {"language": REQUEST_FIELDS, "control": STEP_FIELDS}.get(kind, MEDIA_FIELDS)
        take_fields(others := dict(self.request), kinds)
        if others:
            raise ValueError(f"request has {min(others)!r:.80}; it takes {', '.join(kinds)}")


class OffPolicyConfig(Section):
    samples: int = Field(500, ge=20, le=100_000)
    """The rewarded answers, episodes or segments to wait for."""
    margin: float = Field(0.02, ge=0)
    """In units of reward. A candidate whose estimate is lower by more than this does not pass."""
    min_ess: int = Field(100, ge=10)
    """A smaller effective sample size is too little evidence."""
    max_outside: float = Field(0.1, gt=0, le=1)
    """There is too little evidence if the candidate has moved more than this share of its probability to
    where the log has no samples."""
    timeout: Duration = Field(86400.0, gt=0)
    """There is too little evidence if the samples have not come after this long."""
    on_too_little: Literal["skip", "pass", "rollback"] = "skip"
    """What [too little evidence](gates.md#too-little-evidence) does to the candidate."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.min_ess >= self.samples:
            raise ValueError(f"min_ess is {self.min_ess}, and must be below samples, which is {self.samples}")
        return self
