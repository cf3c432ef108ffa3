"""What to do about answers that are dropped, with settings that load as they are spelled."""

from liveloop_core.config import DiffusionConfig, MediaConfig, PolicyConfig
from liveloop_core.units import format_duration
from liveloop_server.monitoring.evidence import Evidence
from liveloop_server.monitoring.launch import setting

POST_REWARDS = "post them to /v1/rewards with the id of an answer"

_LONGEST_WINDOW = 365 * 86400
_LARGEST_BATCH = 65536


def slower_learning(config: PolicyConfig) -> str:
    return setting("train.learning_rate", float(f"{config.train.learning_rate / 2:.2g}"))


def larger_batches(config: PolicyConfig) -> str:
    return setting("train.batch_size", min(2 * config.train.batch_size, _LARGEST_BATCH))


def window_of(seconds: float) -> str:
    return setting("rewards.window", format_duration(min(max(1, round(seconds)), _LONGEST_WINDOW)))


def advice_on_fates(evidence: Evidence) -> dict[str, str]:
    """By fate: what follows its share in a sentence."""
    config = evidence.config
    kind = evidence.kind
    advice = {
        "no_reward": "of answers get no reward within the window: send more, or sooner",
        "stale": "of answers are too far from the current policy when their reward comes: reward sooner, "
        f"or set {slower_learning(config)}",
        "off_policy": f"of {kind} fall in batches that are refused as off-policy: wait for each version "
        f"before sending more, or set {setting('train.strict_on_policy', False)}",
        "undelivered": "of answers never reach their client, which disconnects first: raise its timeout, or "
        "ask for fewer tokens",
        "discarded": f"of {kind} are discarded as never shown: send `discard` only for those that were not",
        "no_signal": "of answers fall in batches where all rewards are equal, which teach nothing: reward "
        "good answers and bad ones differently",
        "ungraded": "of answers are not graded within the window: raise the graders' concurrency, or set "
        + window_of(2 * config.rewards.window),
        "invalid": f"of {kind} cannot be read or scored: {evidence.command('status', '--json')} has the "
        "reasons under `set_aside`",
        "spool_full": f"of {kind} were lost while Redis was down and the spool was full: give Redis a "
        "replica that takes over, and give the state folder room",
    }
    if isinstance(config, MediaConfig):
        return advice | _on_pictures(config, evidence.learns_from_finished)
    return advice | _on_steps(config) if evidence.is_control else advice


def _on_steps(config: PolicyConfig) -> dict[str, str]:
    return {
        "greedy": "of steps are deterministic, and such a step teaches only if it is discrete, has no "
        "episode and is rewarded. A Gaussian's mean has no gradient, and a deterministic episode is an "
        "evaluation: to learn from those, leave `deterministic` out",
        "no_reward": "of steps get no reward within the window: in an episode it comes with the next step, "
        "so count steps from 0 and leave none out; a step with no episode is rewarded by its id",
        "stale": "of steps are too far from the current policy when they are trained on: set "
        + slower_learning(config),
        "no_signal": "of steps fall in batches that teach nothing: check that rewards are sent, and differ",
        "retried": "of steps repeat another step of their episode: count `step` up, and give each episode "
        "its own id",
        "overridden": "of actions are overridden by a fallback or by an equal `executed_action`, "
        "and so teach nothing: leave it out where the policy's own action was taken",
        "cut_off": "of steps come after a gap, a deterministic start or the length limit of their episode, "
        "and hindsight needs episodes whole: sample each from step 0, leave none out, and end it in time",
    }


def _on_pictures(config: MediaConfig, learns_from_finished: bool) -> dict[str, str]:
    lack = "keep no latent" if learns_from_finished else "take no stochastic step"
    if config.explore.share < 1:
        exploring = f"set {setting('explore.share', 1.0)}"
    elif learns_from_finished:
        exploring = "check the server's log, which says why"
    elif isinstance(config, DiffusionConfig) and config.explore.window[0]:
        exploring = f"set {setting('explore.window', [0, 3])}"
    else:
        exploring = "ask for enough steps that explore.window holds one before the last"
    return {
        "greedy": f"of requests {lack}, so their rewards give no gradient: {exploring}",
        "undelivered": "of answers are cancelled or fail, or their client disconnects first: raise its "
        "timeout, and see the server's log for failures",
        "evicted": "of answers lose their latents before they are trained on: lower explore.share, or set "
        + setting("capture.disk_gib", 2 * config.capture.disk_gib),
    }
