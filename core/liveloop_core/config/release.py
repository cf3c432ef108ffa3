"""The `release` table."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from liveloop_core.config.gates import EvaluationConfig, OffPolicyConfig
from liveloop_core.config.rewards import RewardName, RewardValue
from liveloop_core.config.section import Duration, Section, VariableName

OWN_GUARDS = ("feedback_rate", "errors", "length")
_DEFAULT_GUARDS = {"feedback_rate": {"max_drop": 0.1}, "errors": {"max_rise": 0.01}}


class GuardConfig(Section):
    max_drop: float | None = Field(None, ge=0)
    """How far the candidate's mean may lie below the live version's."""
    max_rise: float | None = Field(None, ge=0)
    """How far the candidate's mean may lie above the live version's."""
    missing: Literal["drop"] | RewardValue = "drop"
    """What a named reward counts as where it is not sent, such as 0 for a complaint."""

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.max_drop is None and self.max_rise is None:
            raise ValueError("give max_drop, max_rise or both")
        return self


class CanaryConfig(Section):
    share: float = Field(0.1, gt=0, le=0.5)
    """The share of the traffic that the candidate serves."""
    sticky: Literal["user", "episode"] = "user"
    """What stays on one version during a canary or a holdback. A request with no user is assigned by its
    episode, and one with neither is assigned by itself."""
    span: Duration = Field(300.0, gt=0)
    """A user or an episode is judged by the requests that it begins within this long of its first one."""
    margin: float = Field(0.02, ge=0)
    """In units of reward. A candidate is promoted once it is shown to lose less than this."""
    alpha: float = Field(0.05, ge=1e-6, le=0.2)
    """How often an equal candidate may be called better or worse."""
    min_units: int = Field(50, ge=10, le=100_000)
    """Users, episodes or requests that each arm needs before anything is decided."""
    timeout: Duration = Field(86400.0, gt=0)
    """How long a canary may stay undecided."""
    on_timeout: Literal["skip", "promote", "rollback"] = "skip"
    """What happens to an undecided canary at its timeout. `skip` ends it without rolling the trainer back."""
    guards: dict[RewardName, GuardConfig] = Field({}, max_length=16, validate_default=True)
    """By metric: `feedback_rate`, `errors`, `length`, or the name of a reward. Those given are added to
    the defaults."""

    @field_validator("guards", mode="before")
    @classmethod
    def _keep_the_defaults(cls, guards: Any) -> Any:
        return _DEFAULT_GUARDS | guards if isinstance(guards, dict) else guards


class HoldbackConfig(Section):
    share: float = Field(0.0, ge=0, le=0.4)
    """The share of the traffic that stays on the base model."""
    margin: float = Field(0.02, ge=0)
    """In units of reward. Falling below the base model by more than this is a decline."""
    period: Duration = Field(86400.0, gt=0)
    """The comparison begins afresh after this long, once it shows no decline; or after 2,000 units on the
    base model."""
    on_decline: Literal["rollback", "pause", "report"] = "rollback"
    """`rollback` goes to the last version that a period showed to be no worse, or else to the base model.
    It also says what is done about a [decline](declines.md) that is found with no holdback."""


class ReleaseConfig(Section):
    mode: Literal["auto", "canary", "manual"] = "auto"
    """Whether a new version is served once it has passed any gates, only after a [canary](releases.md),
    or only after `liveloop promote`."""
    keep: int | None = Field(None, ge=1, le=256)
    """How many of the newest versions, and of those last served, keep their weights. Unset: 64, or 8
    of a language or diffusion model's full weights."""
    remember: int = Field(100_000, ge=1, le=100_000)
    """How many of the newest versions keep their manifest, report and lineage, beside those that keep their
    weights. A deletion can name no older one. Diffusion policies and workflows keep every manifest."""
    min_interval: Duration = 0.0
    """The least time between two automatic swaps. Training continues meanwhile."""
    webhook_env: VariableName | None = None
    """The servers' environment variable that holds a URL, to which each decision is posted."""
    canary: CanaryConfig = CanaryConfig()
    holdback: HoldbackConfig = HoldbackConfig()
    evaluation: EvaluationConfig | None = None
    """This table turns on the [gate](gates.md) of the same name."""
    off_policy: OffPolicyConfig | None = None
    """This table turns on the [gate](gates.md) of the same name."""

    @property
    def has_trials(self) -> bool:
        """Whether a new version is a candidate first."""
        return self.mode == "canary" or bool(self.evaluation or self.off_policy)

    @property
    def follows_at_once(self) -> bool:
        return self.mode == "auto" and not self.has_trials

    @property
    def side_by_side(self) -> list[str]:
        """The settings for which a server must hold two versions."""
        needs = {
            'release.mode = "canary"': self.mode == "canary",
            "release.holdback": self.holdback.share,
            "release.evaluation": self.evaluation,
        }
        return [setting for setting, is_set in needs.items() if is_set]
