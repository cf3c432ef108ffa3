"""Which feedback is fitted, and under which model of it. The rest is left to the policy gradient."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from liveloop_core.config import UpdateConfig
from liveloop_policies.training.batch import Lesson, Recipe, Shown
from liveloop_policies.training.samples import Sample
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.feedback.levels import THUMBS

_REVISED_WEIGHT = 2.0  # it undoes one thumb, and teaches another


class Model(Enum):
    ONE_RIGHT = auto()
    RELATIVE = auto()
    IMITATION = auto()  # of an edit in free text
    HINT = auto()  # distillation from the base model, shown the written feedback
    TEACHER = auto()  # distillation from another model's logged scores


@dataclass(frozen=True)
class Term:
    """One piece of feedback."""

    sample: Sample
    position: int | None  # of the sample in its batch; None if it is from the archive
    shown: Shown
    model: Model
    target: float  # the chance that it was liked, as the feedback has it
    weight: float
    is_learned: bool = False  # the policy gradient's step has it, so the fit may only repeat it
    is_verdict: bool = False  # a thumb on a choice, and on nothing else
    lesson: Lesson | None = None  # a hint has none until the tutor has read it
    is_liked: bool = False  # of a hint: its answer has the highest reward too, so it may be no complaint

    @property
    def is_distilled(self) -> bool:
        return self.model in (Model.HINT, Model.TEACHER)

    @property
    def names_an_option(self) -> bool:
        """Whether it takes one option of a choice to be right."""
        return self.model is Model.ONE_RIGHT or (self.model is Model.HINT and self.shown.is_choice)

    @property
    def question(self) -> tuple[str, frozenset[bytes]] | None:
        """Of a choice with one right option: its task and options, which share a reward model."""
        return (
            (self.sample.answer.task, frozenset(self.shown.options))
            if self.model is Model.ONE_RIGHT
            else None
        )

    @property
    def is_consulted(self) -> bool:
        """Whether a reward model is fitted to it."""
        return self.question is not None and self.shown.is_all_words

    @property
    def is_edit(self) -> bool:
        return self.sample.correction is not None and self.shown.answer is self.sample.correction[0]


def thumbs_worth(sample: Sample) -> float:
    """How many thumbs its reward counts for, which is one unless it has changed."""
    return min(_REVISED_WEIGHT, abs(sample.revised.advantage)) if sample.revised else 1.0


class Router:
    def __init__(self, recipe: Recipe, history: FeedbackHistory, config: UpdateConfig) -> None:
        """`history` includes the batch."""
        self._recipe = recipe
        self._config = config
        self._has_one_right = history.choices.has_one_right
        self._is_constant = history.scale.equal >= config.batch_size
        self.levels = history.scale.levels if recipe.has_likelihood else None

    def for_gradient(self, samples: Sequence[Sample]) -> dict[int, Sample]:
        """By position, without the feedback that is fitted."""
        if not self._recipe.has_likelihood:
            return dict(enumerate(samples))
        left = {}
        for position, sample in enumerate(samples):
            if self._fits_reward(sample):
                sample = replace(sample, reward=None, revised=None)
            if self._fits_edit(sample):
                sample = replace(sample, correction=None)
            if sample.reward is not None or sample.correction:
                left[position] = sample
        return left

    def fresh_terms(self, samples: Sequence[Sample]) -> list[Term]:
        if not self._recipe.has_likelihood:
            return []
        terms = [term for position, sample in enumerate(samples) for term in self._terms(sample, position)]
        if self._is_constant and not any(term.is_edit for term in terms):
            return [term for term in terms if term.sample.revised or term.sample.is_pick or term.is_distilled]
        return terms

    def kept_terms(self, samples: Sequence[Sample]) -> list[Term]:
        return [term for sample in samples for term in self._terms(sample, None)]

    def _terms(self, sample: Sample, position: int | None) -> Iterator[Term]:
        levels = THUMBS if sample.is_pick else self.levels
        if self._fits_reward(sample) and levels and sample.reward is not None:
            shown = self._recipe.shown(sample.answer)
            target = levels.target(sample.reward)
            weight = sample.reward_weight * thumbs_worth(sample)
            credit = sample.credit
            is_own = credit.episode_reward is None and (credit.is_rated or not credit.ratings_left)
            is_thumb = levels.are_thumbs and target in (0, 1) and not sample.is_pick
            if sample.revised and sample.is_rated_by_operator:
                # It is measured from the present weights, so it is the change that has to pull.
                target = float(sample.revised.advantage > 0)
            # Among several answers a 0 may only mean that another was picked, even one that says the same.
            is_verdict = shown.is_choice and is_own and is_thumb and len(sample.answer.record.outputs) == 1
            model = Model.ONE_RIGHT if is_verdict and self._has_one_right else Model.RELATIVE
            if weight:
                yield Term(sample, position, shown, model, target, weight, is_verdict=is_verdict)
        if sample.correction and (self._fits_edit(sample) or self._replays_edits):
            edit = sample.correction[0]
            shown = self._recipe.shown(edit)
            model = Model.ONE_RIGHT if shown.is_choice else Model.IMITATION
            is_learned = position is not None and not self._fits_edit(sample)
            yield Term(sample, position, shown, model, 1.0, self._edit_weight(sample), is_learned)
        yield from self._distilled(sample, position)

    def _distilled(self, sample: Sample, position: int | None) -> Iterator[Term]:
        """Under every algorithm."""
        is_liked = sample.reward is not None and sample.reward >= (self.levels.high if self.levels else 1)
        pupil = self._recipe.pupil(sample.answer) if sample.feedback and sample.feedback_weight else None
        if pupil:
            yield Term(sample, position, pupil, Model.HINT, 1.0, sample.feedback_weight, is_liked=is_liked)
        if sample.teacher and sample.teacher_weight:
            taught = self._recipe.taught(sample.answer, sample.teacher)
            if taught:
                shown, lesson = taught
                yield Term(sample, position, shown, Model.TEACHER, 1.0, sample.teacher_weight, lesson=lesson)

    def _fits_reward(self, sample: Sample) -> bool:
        answer = sample.answer
        if sample.is_rated_by_operator:
            return True  # the policy gradient would drop an old version's answer as stale
        if not answer.was_sampled or answer.output.deterministic:
            return True  # no importance weight can be had for it
        return self._config.fits_thumbs and bool(self.levels and self.levels.are_thumbs)

    def _fits_edit(self, sample: Sample) -> bool:
        """A user's free text can plant anything, so it gets one step, unless a crowd has it replayed."""
        if not sample.correction:
            return False
        if not sample.answer.was_sampled or "correction" in sample.reviewed:
            return True
        return self._replays_edits and self._recipe.shown(sample.correction[0]).is_choice

    @property
    def _replays_edits(self) -> bool:
        return self._config.fits_thumbs and self._config.correction_loss == "supervised"

    def _edit_weight(self, sample: Sample) -> float:
        return sample.correction_weight * self._config.correction_weight
