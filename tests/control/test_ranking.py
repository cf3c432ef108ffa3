"""The distribution of a ranked list, against all the lists that there are."""

import math
from collections import Counter
from itertools import permutations

import pytest
import torch

from liveloop_policies.control.shop.ranking import Ranking

SCORES = torch.tensor([0.3, -1.0, 1.2, 9.0, 0.0, -0.4])
OTHER = torch.tensor([1.0, -0.2, 0.1, -5.0, 0.4, -2.0])
ALLOWED = torch.tensor([True, True, True, False, True, True])


def chances(scores, show, allowed=ALLOWED):
    """Of every list, whose places hold an index plus 1."""
    weights = {at + 1: math.exp(score) for at, score in enumerate(scores.tolist()) if allowed[at]}
    found = {}
    for shown in permutations(weights, min(show, len(weights))):
        left = dict(weights)
        chance = math.prod(left[at] / (left.pop(at) + sum(left.values())) for at in shown)
        found[(*shown, *[0] * (show - len(shown)))] = chance
    return found


@pytest.mark.parametrize("show", [1, 3, 5, 8])
def test_a_list_has_its_true_probability(show):
    ranking = Ranking(show)
    expected = chances(SCORES, show)
    parameters = ranking(SCORES, ALLOWED).expand(len(expected), -1)
    found = ranking.logprob(parameters, torch.tensor(list(expected)).float()).exp()
    assert found.tolist() == pytest.approx(list(expected.values()), rel=1e-5)
    assert float(found.sum()) == pytest.approx(1)
    assert tuple(ranking.likeliest(parameters)[0].tolist()) == max(expected, key=expected.get)


@pytest.mark.parametrize("show", [3, 6])
def test_lists_are_drawn_as_often_as_they_say(show):
    ranking = Ranking(show)
    count = 40_000
    parameters = ranking(SCORES, ALLOWED).expand(count, -1)
    drawn = Counter(map(tuple, ranking.draw(parameters, torch.Generator().manual_seed(0)).long().tolist()))
    expected = chances(SCORES, show)
    assert drawn.keys() <= expected.keys()  # none repeats, or shows what is not allowed
    for shown, chance in expected.items():
        assert abs(drawn[shown] - count * chance) < 4.5 * math.sqrt(count * chance) + 1


def test_the_kl_and_the_entropy_are_the_lists_for_each_place():
    ranking = Ranking(3)
    first, second = chances(SCORES, 3), chances(OTHER, 3)
    kl = sum(chance * math.log(chance / second[shown]) for shown, chance in first.items())
    entropy = -sum(chance * math.log(chance) for chance in first.values())
    own, other = (ranking(scores, ALLOWED).expand(10_000, -1) for scores in (SCORES, OTHER))
    assert float(ranking.kl(own, other).mean()) == pytest.approx(kl / 3, rel=0.02)
    assert float(ranking.entropy(own).mean()) == pytest.approx(entropy / 3, rel=0.02)
    assert not ranking.kl(own, own).any()


def test_the_kl_sees_a_change_below_a_first_place_that_is_certain():
    ranking = Ranking(2)
    allowed = torch.ones(3, dtype=torch.bool)
    before, after = (ranking(torch.tensor(scores), allowed) for scores in ([30.0, 3, 0], [30.0, 0, 3]))
    assert float(ranking.kl(before, after)) == pytest.approx(3 * math.tanh(1.5) / 2, rel=1e-4)


def test_without_show_the_action_is_an_index():
    ranking = Ranking(0)
    parameters = ranking(SCORES, ALLOWED)
    assert ranking.likeliest(parameters).tolist() == [2]
    assert float(ranking.logprob(parameters, torch.zeros(1)).exp()) == pytest.approx(chances(SCORES, 1)[1,])
