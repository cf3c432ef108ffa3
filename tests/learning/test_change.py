"""Finding a change in the right answers, and the new ones."""

import math
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from liveloop_trainer.algorithms.change import relabelled_logprobs, since_change
from liveloop_trainer.algorithms.reward_model import Thumbs
from liveloop_trainer.feedback.evidence import REST, ReplayEvidence
from tests.learning.test_replay import SWAPPED, WANTED, teach
from tests.learning.test_reward_model import accuracy, consult, traffic
from tests.learning.world import World


def test_with_sure_kinds_a_relabelling_is_bayes_rule_over_the_other_thumbs():
    generator = torch.Generator().manual_seed(0)
    kinds, shown = torch.randint(4, (2, 40), generator=generator)
    liked = torch.randint(2, (40,), generator=generator).float()
    weights = torch.rand(40, generator=generator)

    def slowly(left_out):
        chances = [0.5 if option == kinds[left_out] else 0.5 / 3 for option in range(4)]
        for at in range(40):
            if at != left_out and kinds[at] == kinds[left_out]:
                for option in range(4):
                    up = 0.8 * (0.85 if option == shown[at] else 0.15)
                    chances[option] *= (up if liked[at] else 1 - up) ** weights[at].item()
        return [chance / sum(chances) for chance in chances]

    thumbs = Thumbs(torch.empty(0), torch.empty(0), shown, liked, ceiling=0.8)
    found = relabelled_logprobs(thumbs, torch.eye(4)[kinds], weights).exp()
    assert torch.allclose(found, torch.tensor(list(map(slowly, range(40)))), atol=1e-5)


def test_a_change_is_put_where_any_recent_model_has_gained_most():
    ages = torch.tensor([900_000, 0, 0, 40, 7, 300])
    gains = torch.tensor([[-1.0, 2, -1, 1, 1, -4], [-1.0, 1, 1, 0, -1, 0]])
    assert since_change(gains, ages).tolist() == [0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("count", [100, 300, 1000])
def test_wrong_thumbs_alone_are_no_change(count):
    assert not consult(traffic(count, lambda topic, *_: topic))[0].has_changed


@pytest.mark.parametrize("age", [48, 200, 700])
def test_the_thumbs_from_before_a_change_teach_the_new_answers_however_long_ago_it_was(age):
    swapped = [1, 0, 2]
    found = traffic(1000, lambda topic, own, _: swapped[topic] if own < age else topic)
    priors = consult(found)
    assert (priors[age - 16].relevance, priors[age + 16].relevance) == (1, 0)
    assert accuracy(traffic(1000, lambda topic, *_: swapped[topic]), priors) > 0.9


@pytest.mark.parametrize("shift", [0, 2], ids=["back", "onward"])
def test_a_second_change_is_not_hidden_by_the_first(shift):
    found = traffic(1000, lambda topic, age, _: (topic + (shift if age < 96 else 1 if age < 500 else 0)) % 3)
    priors = consult(found)
    assert priors[300].relevance == 0
    assert accuracy(traffic(1000, lambda topic, *_: (topic + shift) % 3), priors) > 0.9


def test_thumbs_on_prompts_that_nobody_has_asked_since_keep_their_say():
    found = traffic(1000, lambda topic, age, _: 1 if topic == 0 and age < 400 else topic)
    found = [(term, right) for term, right in found if term.sample.age >= 400 or topic_of(term) == 0]
    priors = consult(found)
    others = [at for at, (term, _) in enumerate(found) if topic_of(term) != 0]
    assert priors[0].logprobs.argmax() == 1
    assert fmean(priors[at].relevance for at in others) > 0.9
    assert accuracy([found[at] for at in others], [priors[at] for at in others]) > 0.9


@pytest.mark.parametrize("days", [2, 6])
def test_a_date_in_the_instructions_does_not_make_old_questions_new(days):
    swapped = [1, 0, 2]
    found = traffic(600, lambda topic, age, _: swapped[topic] if age < 150 else topic)
    for age, (term, _) in enumerate(found):
        term.sample.answer.record.language.prompt_token_ids.append(40 + (age + 150) * days // 600)
    priors = consult(found)
    assert fmean(priors[age].relevance for age in range(170, 600)) < 0.05
    assert accuracy(traffic(600, lambda topic, *_: swapped[topic]), priors) > 0.9


@pytest.mark.parametrize(("witnesses", "is_believed"), [(1, False), (5, True)])
def test_a_change_takes_more_than_one_users_word(witnesses, is_believed):
    found = traffic(1000, lambda topic, age, _: 1 if topic == 0 and age < 200 else topic)
    for age, (term, _) in enumerate(found):
        user = f"witness {age % witnesses}" if moved(term) else f"user {age % 10}"
        term.sample.answer.record.context.user = user
    assert consult(found)[0].has_changed == is_believed


@pytest.mark.parametrize("users", [1, 2, 3])
def test_a_passer_by_does_not_keep_a_sites_few_users_from_a_change(users):
    found = traffic(1000, lambda topic, age, _: (topic + (age < 200)) % 3)
    for age, (term, _) in enumerate(found):
        term.sample.answer.record.context.user = "once" if age == 700 else f"user {age % users}"
    priors = consult(found)
    assert priors[500].relevance < 0.01
    assert accuracy(traffic(1000, lambda topic, *_: (topic + 1) % 3), priors) > 0.9


def test_an_option_that_has_not_been_shown_since_the_change_is_kept_in_play():
    found = traffic(1000, lambda topic, age, _: 1 if topic == 0 and age < 200 else topic)
    found = [(term, right) for term, right in found if not (right == 1 == term.shown.chosen and moved(term))]
    priors = consult(found)
    chances = [math.exp(priors[at].logprobs[1]) for at, (term, _) in enumerate(found) if moved(term)]
    assert sorted(chances)[len(chances) // 2] > 0.5


def moved(term):
    return topic_of(term) == 0 and term.sample.age < 200


def topic_of(term):
    return term.sample.answer.record.language.prompt_token_ids[0]


def test_a_change_ends_a_rest_of_replay(folder):
    with World(folder) as world:
        teach(world, WANTED, 4)
        learner = world.learner
        learner.feedback = replace(learner.feedback, replay=ReplayEvidence(resting=REST))
        teach(world, WANTED, 1)
        teach(world, SWAPPED, 3)
    assert [report["replayed"] for report in world.reports[4::3]] == [32, 96]
