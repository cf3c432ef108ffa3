"""Credit for the turns of an episode, from the rewards as they are sent to the advantages."""

from itertools import count

import pytest
import torch

from tests.core.helpers import record, reward
from tests.learning.planning import Planner
from tests.trainer.joining import PAST_RETENTION, PAST_WINDOW, Join

DOWN, UP = 0.0, 1.0
ALGORITHMS = ["reinforce", "grpo", "ppo", "vtrace"]


@pytest.fixture
def advantages(redis):
    names = count()

    def advantages(*episodes, results=None, group="all", planner=None, **train):
        """Each episode is its turns' ratings, with None for an unrated turn. NaN is no advantage."""
        join, turns = Join(redis), []
        for number, ratings in enumerate(episodes):
            name = f"chat {next(names)}"
            turns.append([record(episode_id=name, step=step, group_id=group) for step in range(len(ratings))])
            sent = [
                reward(turn, own) for turn, own in zip(turns[-1], ratings, strict=True) if own is not None
            ]
            if results and results[number] is not None:
                sent.append(reward(name, results[number]))
            join.send(*turns[-1], *sent)
        join.run(after=PAST_WINDOW)
        samples = join.train(after=2 * PAST_RETENTION)
        found = (planner or Planner(**train)).plan(samples).advantages.tolist()
        by_id = {sample.answer.record.id: own for sample, own in zip(samples, found, strict=True)}
        return [[by_id.get(turn.id, torch.nan) for turn in own] for own in turns]

    return advantages


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("discount", [1, 0.9, 0])
@pytest.mark.parametrize("result", [None, 1.0])
def test_down_up_up_discourages_the_first_turn_alone(advantages, algorithm, discount, result):
    [found] = advantages([DOWN, UP, UP], results=[result], algorithm=algorithm, discount=discount)
    assert found == pytest.approx([-(2**0.5), 0.5**0.5, 0.5**0.5])


@pytest.mark.parametrize(
    "episodes",
    [
        [[DOWN, UP]],
        [[DOWN, DOWN, UP]],
        [[UP, DOWN], [UP, UP], [UP, UP], [UP]],
        [[DOWN] * 8 + [UP], [None, DOWN], [DOWN]],
        [[-1.0, 1.0, 1.0, 1.0], [1.0, -1.0, -1.0]],
    ],
    ids=str,
)
def test_every_thumb_moves_its_own_turn_its_own_way(advantages, episodes):
    for ratings, found in zip(episodes, advantages(*episodes), strict=True):
        assert all(
            (own > 0) == (rating > 0)
            for rating, own in zip(ratings, found, strict=True)
            if rating is not None
        )


@pytest.mark.parametrize("algorithm", ["reinforce", "ppo", "vtrace"])
def test_with_no_discount_left_an_unrated_turn_is_neither_good_nor_bad(advantages, algorithm):
    good, bad, lone = advantages([None, None, UP], [None, DOWN], [UP], algorithm=algorithm, discount=0)
    assert good[:2] + bad[:1] == pytest.approx([0, 0, 0], abs=1e-9)
    assert bad[1] < 0 < good[2] == lone[0]


@pytest.mark.parametrize("sent_as", ["last turn", "episode"])
def test_a_discount_fades_a_result_and_never_turns_it_round(advantages, sent_as):
    episodes = [[None] * 5 + [own if sent_as == "last turn" else None] for own in (UP, DOWN)]
    good, bad = advantages(*episodes, results=[UP, DOWN] if sent_as == "episode" else None, discount=0.5)
    assert [own / good[-1] for own in good] == pytest.approx([0.5**left for left in range(5, -1, -1)])
    assert bad == pytest.approx([-own for own in good])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("step", [None, 0.0, -0.01], ids=["unrated", "zeros", "costs"])
@pytest.mark.parametrize("sent_as", ["last turn", "episode"])
def test_an_agents_first_step_has_credit_for_a_late_result(advantages, algorithm, step, sent_as):
    if sent_as == "episode":
        won, lost = advantages([step] * 6, [step] * 6, results=[1.0, 0.0], algorithm=algorithm)
    else:
        won, lost = advantages([step] * 5 + [1.0], [step] * 5 + [0.0], algorithm=algorithm)
    assert won[0] > 0 > lost[0] and won[0] - lost[0] > 1


def test_beside_an_episodes_reward_an_unrated_turn_lies_between_the_thumbs(advantages):
    [down, up, unrated], _ = advantages([DOWN, UP, None], [UP, DOWN, None], results=[1.0, 1.0])
    assert down < unrated < up and unrated == pytest.approx(0)


def test_an_agents_penalty_counts_against_steps_that_have_none(advantages):
    [penalised, clean], _ = advantages([-0.5, None], [None, None], results=[1.0, 1.0])
    assert penalised < 0 < clean


def test_a_wild_rating_does_not_make_other_chats_thumbs_pass_for_costs(advantages):
    found = advantages([DOWN, UP, UP, UP], [UP, DOWN], [DOWN, UP], [UP, 100.0], group="")
    assert found[0][0] == found[1][1] == found[2][0] < 0 < found[0][1] == found[0][3]


def test_a_wild_rating_does_not_reach_other_chats_unrated_turns(advantages):
    chats = [[DOWN, UP, None], [UP, DOWN, None], [UP, DOWN, None], [DOWN, 1e12]]
    down, up, unrated = advantages(*chats, results=[1.0] * 4, group="")[0]
    assert down < unrated < up and up - down > 1.9


@pytest.mark.parametrize("step", [0.0, -0.01], ids=["zeros", "costs"])
def test_an_agents_only_success_in_a_batch_credits_its_first_step(advantages, step):
    won, lost, _ = advantages([step] * 3 + [1.0], *[[step] * 3 + [0.0]] * 2, group="")
    assert won[0] > 0 > lost[0]


def test_where_early_turns_have_been_thumbed_up_a_batch_of_early_downs_is_no_agents(advantages):
    planner = Planner()
    advantages([UP, DOWN], [DOWN], group="", planner=planner)
    (down, up), others = advantages([DOWN, UP], [DOWN, DOWN], group="", planner=planner)
    assert down == others[0] < 0 < up
