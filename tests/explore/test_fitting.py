"""What an operator's word does to the weights. Plain transformers models are the measure."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from liveloop_core.config import TrainConfig
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.composing import text_output
from liveloop_policies.training.batch import rows_of
from liveloop_policies.training.samples import Revised, Sample
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.catching_up.repeats import MOST_FITS, repeat_reviews
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.feedback.scale import RewardScale
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.replay.replayer import _has_two_sides
from tests.comparing.test_learning import totals
from tests.policies.helpers import random_weights, start_scorer

RATED = frozenset({"reward"})
THUMBS = RewardScale(tuple((float(at % 2), str(at)) for at in range(64)))


@pytest.fixture(scope="module")
def scorer(folder):
    return start_scorer(folder)


def old_answer(first_token, logprob=-1.0):
    """By a version that is long gone."""
    output = text_output(list(range(first_token, first_token + 8)))
    output.logprobs[:] = [logprob] * 8
    language = {"prompt_token_ids": [first_token, 41, 42], "sampling": {"temperature": 1}}
    return Answer(Record(version=99, context={"user": "ada"}, language=language, outputs=[output]))


@pytest.mark.parametrize(("first", "last"), [(1, 0.5), (0, 0.5), (0, 0.25), (0.5, 0)])
def test_a_change_pulls_its_own_way_wherever_the_answer_has_moved_since(scorer, folder, first, last):
    """The first two are withdrawals. The third is a better rating that is still below the usual."""
    learner = Learner(scorer, TrainConfig())
    live = random_weights(scorer, 1, size=0.3)
    for logged in (-0.01, -30.0):
        answer = old_answer(50, logged)
        learner.restore(live, {})
        learner.feedback = FeedbackHistory(scale=THUMBS)
        learner.update([Sample(answer, last, revised=Revised(first, last, 32, 0.5), reviewed=RATED)])
        (before,), (after,) = (totals(folder, own, answer.record) for own in (live, learner.weights))
        assert (after - before) * (last - first) > 0


def test_a_correction_is_repeated_only_while_other_answers_stay_within_reject_kl(scorer):
    answer = old_answer(50)
    sample = Sample(
        answer, None, correction=scorer.corrected(answer, "yes"), reviewed=frozenset({"correction"})
    )
    replayer = SimpleNamespace(draw=lambda *_: [Sample(old_answer(first), 1.0) for first in (60, 70)])

    def learned(reject_kl):
        learner = Learner(scorer, TrainConfig(learning_rate=1e-3, reject_kl=reject_kl))
        parent = learner.weights
        result = learner.update([sample])
        repeat_reviews(learner, replayer, parent, [sample], result)
        assert len(result.report["grad_norms"]) == result.report["fits"]
        assert result.probes == scorer.probes()  # so the fit that went too far is undone
        return result.report

    free = learned(100)
    held = learned(free["others_kl"] / 2)
    assert 1 < held["fits"] < free["fits"] == MOST_FITS
    assert held["others_kl"] <= free["others_kl"] / 2


def test_an_operator_is_no_user_and_no_second_side():
    liked = Sample(old_answer(50), 1.0)
    rated = replace(liked, reward=0.0, reviewed=RATED)
    assert [row.party >= 0 for row in rows_of([liked, rated])] == [True, False]
    assert not _has_two_sides([liked, rated]) and _has_two_sides([liked, replace(liked, reward=0.0)])
