"""An update from finished pictures, fresh and kept: draw groups, noise them, and step on their losses."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from liveloop_core.config import DiffusionTrainConfig
from liveloop_core.log.fates import EVICTED, NO_SIGNAL
from liveloop_core.log.ids import number_of
from liveloop_core.log.step_rows import Steps
from liveloop_policies.diffusion import losses
from liveloop_policies.diffusion.finishing import tensors_of
from liveloop_policies.diffusion.groups import Group, draw, groups_of, held_out
from liveloop_policies.diffusion.noising import at_level, is_finished, residual_length
from liveloop_policies.diffusion.pace import Evidence
from liveloop_policies.diffusion.tensors import TensorReader
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.own_update import OwnUpdate, Turn, key_of
from liveloop_policies.training.samples import Sample

_BETA = 0.1
_SHARPNESS = 2.0
_CARELESSNESS = 0.1
_MINIBATCH = 8  # pictures
_AUDITED = 8  # pictures, and as many again for tasks that those leave out
_HELD = 32  # minibatches whose residuals are in memory at once, at up to 1 MiB a picture
_TRIAL = 1 / 3  # of the distance that a full batch's steps may add up to
_MOST_TRIALS = 6
_LATE_FIRMNESS = 50.0  # times kl_penalty, where no noise is left
_TESTED = 16  # fresh groups, on which what has been learned is tried
_TESTED_DEPTH = 0.7  # the first half of the levels
_KEPT = np.dtype([("sample", object)])


@dataclass(frozen=True)
class _Noised:
    """A group at one level, with the same noise for all, so that what tells them apart is the pictures."""

    group: Group
    rows: list[Answer]
    weights: torch.Tensor  # by row


@dataclass(frozen=True)
class _Measured(_Noised):
    old: list[torch.Tensor]  # the residuals that its steps are held against, by row
    unit: float  # their root mean square


class ForwardUpdate(OwnUpdate):
    def __init__(self, config: DiffusionTrainConfig, reader: TensorReader) -> None:
        self._config = config
        self._reader = reader
        self.evidence = Evidence()
        self.max_steps = max(4096, 4 * config.batch_size)  # pictures. Silent ones may make a batch treble

    def leaves(self, sample: Sample) -> bool:
        return not is_finished(sample.answer)

    def steps_of(self, sample: Sample) -> Steps:
        is_withdrawn = sample.revised and sample.revised.is_withdrawn
        return np.array([(sample,)] if is_finished(sample.answer) and not is_withdrawn else [], _KEPT)

    def audited(self, samples: Sequence[Sample]) -> list[Answer]:
        answers = [sample.answer for sample in samples if self._is_stored(sample)]
        if not answers:
            return []
        chosen = [answers[at * len(answers) // _AUDITED] for at in range(_AUDITED)]
        tasks = {answer.task for answer in chosen}
        others = {answer.task: answer for answer in answers if answer.task not in tasks}
        chosen += list(others.values())[:_AUDITED]
        return [_row(answer, (at % _AUDITED + 0.5) / _AUDITED, seed=at) for at, answer in enumerate(chosen)]

    def run(self, turn: Turn) -> bool:
        evidence = self.evidence
        try:
            return self._train(turn, self._config.replay)
        except (RuntimeError, FloatingPointError) as error:  # out of memory, most often
            if not self._config.replay:
                raise
            turn.report["replay_error"] = type(error).__name__
        # A kept picture may be to blame, and would otherwise cost every batch its update.
        turn.undo()
        self.evidence = evidence
        return self._train(turn, 0)

    def _train(self, turn: Turn, replay: float) -> bool:
        chance = random.Random(turn.seed)
        kept = [row["sample"] for buffer in (turn.copies, turn.traffic) for row in buffer.steps]
        drawn, untried = self._draw(turn, kept, replay, chance)
        if not drawn:
            return False
        # With full weights, the base would be a second copy of the model.
        if untried and (self._config.lora_rank or self._config.kl_penalty):
            self._weigh_evidence(turn, kept, untried[:_TESTED], chance)
        turn.report["pace"] = self.evidence.pace
        minibatches = list(_minibatches(_noise(turn, kept, drawn, chance)))

        rate = self._take_steps(turn, minibatches, self._config.learning_rate)
        if turn.moved() > self._config.reject_kl and not turn.is_late():
            turn.undo()
            self._take_steps(turn, minibatches, rate / 3)
        return True

    def _draw(
        self, turn: Turn, kept: list[Sample], replay: float, chance: random.Random
    ) -> tuple[list[Group], list[Group]]:
        """The groups to train on, and the held-out ones. Fresh samples that are left out get their fates."""
        places = {key_of(sample): place for place, sample in enumerate(kept)}
        fresh = {places[key] for key in map(key_of, turn.fresh) if key in places}
        gone = {place for place in fresh if not self._is_stored(kept[place])}
        while True:
            # A group that has lost a picture is compared again without it.
            stored = [place for place in range(len(kept)) if place not in gone]
            groups = [
                Group([stored[at] for at in group.places], group.advantages, group.is_pick)
                for group in groups_of([kept[place] for place in stored], partial(_weights, turn))
            ]
            drawn = draw(groups, fresh, len(kept), replay, chance)
            used = {place for group in drawn for place in group.places}
            missing = {place for place in used if not self._is_stored(kept[place])}
            if not missing:
                break
            gone |= missing
        for position, sample in enumerate(turn.fresh):
            place = places.get(key_of(sample))
            if place not in used:
                turn.dropped[position] = EVICTED if place in gone else NO_SIGNAL
        unseen = {places.get(key_of(sample), -1) for sample in turn.fresh if not sample.revised}
        return drawn, held_out(groups, unseen)

    def _weigh_evidence(
        self, turn: Turn, kept: list[Sample], groups: list[Group], chance: random.Random
    ) -> None:
        for own in _noise(turn, kept, groups, chance, _TESTED_DEPTH):
            base, present = (turn.outline(own.rows, base=is_base) for is_base in (True, False))
            gains = (base.square() - present.square()).mean(1)
            self.evidence = self.evidence.after(gains, own.group.advantages, own.weights.mean().item())

    def _take_steps(self, turn: Turn, minibatches: list[list[_Noised]], most: float) -> float:
        """Returns the first step's rate, from which it falls to nothing."""
        config = self._config
        say = sum(own.weights.sum().item() for minibatch in minibatches for own in minibatch)
        fullness = min(1.0, say / (config.batch_size * (1 + config.replay)))
        # In first steps: their sum is (count + 1) / 2, and a smaller batch is to go less far.
        trial_length = _TRIAL * (len(minibatches) + 1) / 2 / fullness
        optimizer = turn.optimizer()
        rate = most
        norms: list[float] = []
        pictures = 0
        for at, minibatch in enumerate(_measured(turn, minibatches)):
            rows = [row for own in minibatch for row in own.rows]
            pictures += len(rows)
            turn.within_memory(rows, partial(self._accumulate, turn, minibatch))
            length = 1 - at / len(minibatches) if at else trial_length
            norms.append(optimizer.step(rate * length, config.max_grad_norm))
            if not math.isfinite(norms[-1]):
                raise FloatingPointError
            if not at:
                share = self._shorten_trial(turn)
                optimizer.take_back(share * (1 - 1 / trial_length))
                rate *= share
            if len(norms) < len(minibatches) and turn.is_late():
                turn.report["stop_reason"] = "deadline"
                break
        turn.report.update({"pictures": pictures, "grad_norms": norms, "learning_rate": rate})
        return rate

    def _shorten_trial(self, turn: Turn) -> float:
        """Takes back what the last step has gone too far. Returns the share of it that is left.

        What a rate does differs by orders of magnitude between models, so it is found by trial. The trial is
        longer than a step, whose own effect would be lost in the rounding of half precision.
        """
        most = min(self._config.target_kl, self._config.reject_kl / 3)
        target = (_TRIAL * self.evidence.pace) ** 2 * most
        share = 1.0
        for _ in range(_MOST_TRIALS):
            moved = turn.moved()
            if moved <= target:
                break
            factor = max(math.sqrt(target / moved), 0.03) if math.isfinite(moved) else 0.03
            turn.optimizer().take_back(share * (1 - factor))
            share *= factor
            if moved < 16 * target:  # so near, the KL goes with the square of the step
                break
        return share

    def _accumulate(self, turn: Turn, minibatch: list[_Measured]) -> None:
        optimizer = turn.optimizer()
        optimizer.discard()
        members = [(own, at) for own in minibatch for at in range(len(own.rows))]
        pulls = {id(own): self._pulls(turn, own) for own in minibatch}
        rows = [own.rows[at] for own, at in members]
        for positions in turn.scorer.split(rows):
            scores = turn.scorer.score([rows[position] for position in positions])
            terms = []
            for number, position in enumerate(positions):
                own, at = members[position]
                old = own.old[at][None].to(scores.outline.device) / own.unit
                new = scores.outline[number : number + 1, : old.shape[1]] / own.unit
                pull = pulls[id(own)]
                if pull is None:
                    loss = losses.nft(new, old, own.group.advantages[at : at + 1].to(new), _BETA)
                else:
                    loss = pull[at] * losses.preference_scores(new, old, _SHARPNESS)
                if scores.own_loss is not None:
                    loss = loss + _firmness(own.rows[at]) * scores.own_loss[number] / own.unit**2
                terms.append(own.weights[at].item() / _gain(own.rows[0]) * loss)
            optimizer.accumulate(torch.cat(terms).sum() / _MINIBATCH)

    def _pulls(self, turn: Turn, own: _Measured) -> list[float] | None:
        """The preference loss's gradient by each score. With it, no two pictures' activations are held."""
        if not (self._config.algorithm == "dpo" and own.group.is_pick):
            return None
        pairs = zip(_residuals(turn, own.rows), own.old, strict=True)
        scores = torch.cat(
            [
                losses.preference_scores(new[None] / own.unit, old[None] / own.unit, _SHARPNESS)
                for new, old in pairs
            ]
        )
        loss = losses.preference(scores.requires_grad_(), own.group.advantages > 0, _CARELESSNESS)
        pulls: list[float] = (torch.autograd.grad(loss, scores)[0] * len(scores) / _SHARPNESS).tolist()
        return pulls

    def _is_stored(self, sample: Sample) -> bool:
        return self._reader.has_all(tensors_of(sample.answer.output.diffusion.finished))


def _weights(turn: Turn, samples: Sequence[Sample]) -> torch.Tensor:
    """No user has more than their share of these."""
    weights = np.array([sample.reward_weight for sample in samples], np.float64)
    return torch.from_numpy(turn.shares(weights, np.array(list(map(_party, samples)), np.int64)))


def _party(sample: Sample) -> int:
    """A group that names no user, or has an operator's word, is a party by itself."""
    record = sample.answer.record
    if record.context.user and sample.answer.was_sampled and not sample.is_pick:
        return number_of(record.context.user)
    return -1 - number_of(record.context.group_id or record.id)


def _noise(
    turn: Turn, kept: list[Sample], drawn: list[Group], chance: random.Random, deepest: float = 1.0
) -> Iterator[_Noised]:
    samples = [kept[place] for group in drawn for place in group.places]
    weights = _weights(turn, samples).split([len(group.places) for group in drawn])
    start = chance.random()
    for number, group in enumerate(drawn):
        # The golden ratio spreads any run of groups evenly over the levels.
        depth = (start + number * (math.sqrt(5) - 1) / 2) % 1
        seed = chance.getrandbits(63)
        rows = [_row(kept[place].answer, deepest * depth, seed) for place in group.places]
        yield _Noised(group, rows, weights[number])


def _measured(turn: Turn, minibatches: list[list[_Noised]]) -> Iterator[list[_Measured]]:
    """A very large update is measured in parts, each under the weights that the parts before have left."""
    for start in range(0, len(minibatches), _HELD):
        part = []
        for minibatch in minibatches[start : start + _HELD]:
            part.append([_measure(turn, own) for own in minibatch])
            if turn.is_late():
                break
        yield from part


def _measure(turn: Turn, own: _Noised) -> _Measured:
    old = _residuals(turn, own.rows)
    unit = math.sqrt(sum(each.square().mean().item() for each in old) / len(old)) or 1.0
    return _Measured(own.group, own.rows, own.weights, old, unit)


def _gain(row: Answer) -> float:
    """Where the denoiser gives the noise, a high level magnifies its output, and would drown the others."""
    return max(1.0, abs(row.output.diffusion.finished.levels[0].transition.clean_per_output))


def _firmness(row: Answer) -> float:
    """Late levels are held harder to the base. They decide far more detail than a reward can speak of."""
    own = row.output.diffusion.finished.levels[0].transition
    signal_share = own.noise_per_output**2 / (own.noise_per_output**2 + own.clean_per_output**2)
    return 1 + _LATE_FIRMNESS * signal_share


def _row(answer: Answer, depth: float, seed: int) -> Answer:
    """`depth` is from 0 to 1. The early levels come most often, since they decide the most."""
    return at_level(answer, int(depth**2 * len(answer.output.diffusion.finished.levels)), seed)


def _residuals(turn: Turn, rows: list[Answer]) -> list[torch.Tensor]:
    return [own[: residual_length(row)] for own, row in zip(turn.outline(rows), rows, strict=True)]


def _minibatches(noised: Iterator[_Noised]) -> Iterator[list[_Noised]]:
    minibatch: list[_Noised] = []
    for own in noised:
        minibatch.append(own)
        if sum(len(each.rows) for each in minibatch) >= _MINIBATCH:
            yield minibatch
            minibatch = []
    if minibatch:
        yield minibatch
