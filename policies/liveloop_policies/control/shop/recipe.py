"""One update of the click model: gather the evidence, fit, and go as far as the guard allows."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from liveloop_core.config import ControlConfig
from liveloop_core.log.ids import number_of
from liveloop_core.log.step_rows import Steps
from liveloop_policies.control.blueprint import tensors_of
from liveloop_policies.control.packing import Unreadable
from liveloop_policies.control.recipe import ControlRecipe
from liveloop_policies.control.scorer import ControlScorer
from liveloop_policies.control.shop.actor import SHARPNESS, ShopActor
from liveloop_policies.control.shop.delays import Delays, with_more
from liveloop_policies.control.shop.fit import fit, floats
from liveloop_policies.control.shop.impressions import (
    Evidence,
    are_comparable,
    gather,
    item_type,
    items_shown,
    limit_users,
)
from liveloop_policies.control.shop.repeats import limit_repeats
from liveloop_policies.training.own_update import OwnUpdate, Turn
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Tensors

_MAX_IMPRESSIONS = 200_000
_MAX_ITEMS = 1_000_000
_MAX_GONE = 4000.0  # clicks that have left the archive, and still count
_FULL = 0.9  # of its limit: a buffer that holds more may have let rows go
_CLICKS_TO_TAKE_OVER = 2000  # from a trained network. A model of fewer would only add noise to its policy
_STATISTICS_RATE = 0.2
_TRIES = 12  # to shorten a step
_RIVALS = 4  # that a network's score is held against
_ROWS_PER_PASS = 8192
_DELAYS = "clicks/delays"
_SEEN = "clicks/seen"


class ShopScorer(ControlScorer):
    def __init__(self, config: ControlConfig) -> None:
        super().__init__(config)
        self.recipe = ClickRecipe(config, self)


class ClickRecipe(ControlRecipe, OwnUpdate):
    """A batch of lone steps is its own. One with a segment of an episode goes to the policy gradient."""

    def __init__(self, config: ControlConfig, scorer: ControlScorer) -> None:
        assert isinstance(scorer.actor, ShopActor)
        super().__init__(scorer)
        self.own_update = self
        self._show = max(1, scorer.spaces.show)
        self.max_steps = min(_MAX_ITEMS, _MAX_IMPRESSIONS * self._show)
        self._train = config.train
        self._scorer = scorer
        self._actor = scorer.actor
        self._item_type = item_type(scorer.spaces)
        self.restore({})

    def state(self) -> Tensors:
        own = {_DELAYS: torch.tensor(self._delays), _SEEN: torch.tensor(self._seen, dtype=torch.float64)}
        return super().state() | own

    def restore(self, state: Tensors) -> None:
        super().restore(state)
        self._delays: Delays = state[_DELAYS].numpy() if _DELAYS in state else np.zeros((0, 3), np.int64)
        self._seen = float(state.get(_SEEN, 0))  # impressions that have had a reward

    def takes(self, samples: Sequence[Sample]) -> bool:
        return not any(sample.answer.output.rewards for sample in samples)

    def steps_of(self, sample: Sample) -> Steps:
        if not self.takes([sample]) or (sample.revised and sample.revised.is_withdrawn):
            return np.zeros(0, self._item_type)
        try:
            rows, _ = self._scorer.all_rows([sample.answer])
            is_list = bool(self._scorer.spaces.show) or rows["action"].shape[1] > 1
            return items_shown(sample, rows[0], self._item_type, is_list)
        except (Unreadable, IndexError, ZeroDivisionError):  # nobody has checked a silent one
            return np.zeros(0, self._item_type)

    def run(self, turn: Turn) -> bool:
        evidence = self._gather(turn)
        if not evidence:
            return False
        model = self._actor.clicks
        before = tensors_of(model)
        model.shopper.observe(floats(evidence.rows["observation"][evidence.are_typical]), _STATISTICS_RATE)
        model.item.observe(floats(evidence.rows["other"][evidence.are_typical]), _STATISTICS_RATE)
        gone = min(_MAX_GONE, max(0.0, self._seen / evidence.rated - 1) * evidence.clicks)
        # The policy lies between the network's and the model's, of which the network's score is a part.
        strength = float(model.strength)
        inherited = 1 + (float(model.inherited) - 1) / strength if strength else 1.0
        fitted = fit(
            model,
            evidence,
            network=self._network_scores(evidence.rows),
            first_weight=1 / SHARPNESS,
            weight=inherited / SHARPNESS,
            gone=gone,
        )
        earned = (evidence.clicks + gone) / _CLICKS_TO_TAKE_OVER if self._has_trained_network else 1.0
        strength = min(1.0, max(strength, earned))
        model.inherited.fill_(1 + strength * (SHARPNESS * fitted.network_weight - 1))
        model.strength.fill_(strength)
        model.places.fill_(self._show)
        share = self._shorten(before, turn)
        turn.report.update(stop_reason="completed" if share == 1 else "shortened", step_share=share)
        turn.report.update(kept_clicks=evidence.clicks, click_gain=fitted.gain)
        if self._show > 1:
            turn.report["position_rates"] = fitted.positions
        return True

    def _gather(self, turn: Turn) -> Evidence | None:
        if not self._seen and self._actor.clicks.strength:  # imported, without the clicks that it came from
            self._seen = _MAX_GONE
        rated = [sample for sample in turn.fresh if not sample.is_silent]
        self._seen += sum(sample.reward_weight for sample in rated if not sample.revised)
        timed = [(own.answer.record, own.waited_ms) for own in rated if own.waited_ms is not None]
        fresh = [(number_of(record.id), record.created_ms, delay) for record, delay in timed]
        self._delays = with_more(self._delays, np.array(fresh, np.int64).reshape(-1, 3))

        held = [(turn.copies, turn.copies.weights.astype(np.float64)), (turn.traffic, turn.shares())]
        held = [(buffer, weights) for buffer, weights in held if len(buffer)]
        if not held:
            return None
        rows = np.concatenate([buffer.steps for buffer, _ in held]) if len(held) > 1 else held[0][0].steps
        users = np.concatenate([buffer.users for buffer, _ in held])
        weights = np.concatenate([weights for _, weights in held])
        kept = np.concatenate(
            [are_comparable(own.steps, len(own) > _FULL * own.limit(own.steps)) for own, _ in held]
        )
        if not kept.any():
            return None
        if not kept.all():
            rows = rows[kept]
            users = users[kept]
            weights = weights[kept]
        if self._train.max_user_share < 1:
            weights = limit_users(weights, users, self._show)
            ids = self._scorer.spaces.candidate.columns_of("category")
            weights = limit_repeats(weights, users, rows["item"][:, ids] if ids else rows["item"])
        # The records' own clock, so that an update repeats exactly.
        now_ms = max(own.answer.record.created_ms + (own.waited_ms or 0) for own in turn.fresh)
        return gather(rows, weights, users, self._delays, max(now_ms, int(rows["created_ms"].max())))

    @property
    def _has_trained_network(self) -> bool:
        return bool(self._actor.candidates and self._actor.candidates.count) or self._scorer.is_pretrained

    @torch.no_grad()
    def _network_scores(self, rows: Steps) -> torch.Tensor:
        """What a policy gradient has taught the network is a feature, which counts as far as it predicts."""
        if not self._has_trained_network:
            return torch.zeros(len(rows))
        others = floats(rows["other"])
        candidates = torch.stack([floats(rows["item"]), *(others.roll(at, 0) for at in range(_RIVALS))], 1)
        parts = zip(
            floats(rows["observation"]).split(_ROWS_PER_PASS), candidates.split(_ROWS_PER_PASS), strict=True
        )
        scores = torch.cat([self._actor.network_scores(*part) for part in parts])
        return (scores[:, 0] - scores[:, 1:].mean(1)).nan_to_num(0.0, 0.0, 0.0)

    def _shorten(self, before: Tensors, turn: Turn) -> float:
        """Returns the share of the way that is gone. The next update goes on from there."""
        model = self._actor.clicks
        after = tensors_of(model)
        if not before["strength"]:  # its weights had no effect, and need not be kept near
            before = after | {name: before[name] for name in ("strength", "inherited")}
        for side in ("shopper", "item"):  # a number that is new enters by its scale alone
            is_new = before[f"{side}.scale"] == 0
            before[f"{side}.mean"] = torch.where(is_new, after[f"{side}.mean"], before[f"{side}.mean"])

        def go(share: float) -> None:
            model.load_state_dict({name: before[name].lerp(after[name], share) for name in after})

        limit = self._train.reject_kl
        within = 0.0
        beyond = share = 1.0
        for _ in range(_TRIES):
            moved = turn.moved()
            if moved > limit:
                beyond = share
            elif share == 1 or not moved < limit / 2:  # NaN is for the guard to refuse
                return share
            else:
                within = share
            # A KL grows about as the square of the step.
            guess = share * math.sqrt(0.75 * limit / max(moved, 1e-12))
            share = guess if within < guess < beyond else (within + beyond) / 2
            go(share)
        go(within)
        return within
