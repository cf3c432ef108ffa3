"""From demonstrations to what a control policy's next version holds."""

from collections.abc import Callable, Sequence

import torch

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import ACTOR
from liveloop_policies.control.blueprint import Blueprint, tensors_of
from liveloop_policies.control.demonstrations.cloning import Cloned, Cloning, Score
from liveloop_policies.control.demonstrations.runs import Run, runs_of
from liveloop_policies.control.hindsight.recipe import HindsightRecipe
from liveloop_policies.control.pace import Pace
from liveloop_policies.critic import CRITIC
from liveloop_policies.imitation import Demonstrated, Imitation
from liveloop_policies.weights import ComponentWeights, Tensors, Weights


class ControlImitator:
    """It works on networks of its own, so a failure leaves the trainer's as they are."""

    def __init__(self, config: ControlConfig) -> None:
        self._config = config
        self._blueprint = Blueprint(config)

    def __call__(
        self,
        demonstrations: Sequence[Demonstrated],
        weights: Weights,
        state: Tensors,
        is_late: Callable[[], bool],
    ) -> Imitation:
        blueprint = self._blueprint
        runs = runs_of(demonstrations, blueprint)
        if self._config.train.algorithm == "hindsight":
            runs = [run for run in runs if run.ends]  # the return of any other is not known
            if not runs:
                raise ValueError(
                    "a decision_transformer learns from episodes that end, and none of these does"
                )
            state = self._with_episodes(state, [run for run in runs if run.is_new])

        actor, _ = blueprint.networks(weights)
        cloned = Cloning(actor, blueprint.spaces, self._config, weights.version).run(runs, is_late)
        components = {}
        if cloned.after != cloned.before:
            components[ACTOR] = ComponentWeights(tensors_of(actor))
            if CRITIC in blueprint.components:
                components[CRITIC] = self._unfitted_critic()
                # With no pace, the policy gradient waits for the critic, and then starts slowly.
                state = {name: tensor for name, tensor in state.items() if name not in Pace(0).state()}
        figures = {
            "episodes": len({run.record.context.episode_id for run in runs}),
            "steps": sum(run.steps for run in runs),
            "held_out_episodes": cloned.held_out,
            "optimizer_steps": cloned.steps,
            "before": cloned.before._asdict(),
            "after": cloned.after._asdict(),
        }
        return Imitation(components, state, figures, _describe(cloned))

    def _with_episodes(self, state: Tensors, runs: list[Run]) -> Tensors:
        """Later updates draw on the replay buffer alone, and would forget what it lacks."""
        recipe = HindsightRecipe(self._config, self._blueprint)
        recipe.restore(state)
        recipe.keep((run.rows, run.record) for run in runs)
        return recipe.state()

    def _unfitted_critic(self) -> ComponentWeights:
        """The one there is knows the values of another policy."""
        tensors = self._blueprint.base_tensors(CRITIC)
        zeros = {name: torch.zeros_like(tensors[name]) for name in ("output.weight", "output.bias", "shift")}
        return ComponentWeights(tensors | zeros)


def _describe(cloned: Cloned) -> str:
    if cloned.after == cloned.before:
        return (
            "cloning predicts the held-out actions no better than the policy does already, so it is not "
            f"applied: {_describe_score(cloned.before)}"
        )
    return f"on held-out steps, {_describe_score(cloned.after)}"


def _describe_score(score: Score) -> str:
    parts = []
    if score.agreement is not None:
        parts.append(f"{score.agreement:.0%} of its choices are the demonstrator's")
    if score.error is not None:
        parts.append(f"its actions are {score.error:.1%} of their range from the demonstrator's")
    return " and ".join(parts)
