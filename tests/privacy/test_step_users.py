"""The users of a control policy: their deletion at every point of a step's way, and their say."""

import numpy as np
import pytest
import torch

from liveloop_core.log.returns import describe_returns
from liveloop_core.log.step_rows import segment_record
from liveloop_core.units import now_ms
from liveloop_policies.control.shop.repeats import limit_repeats
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.buffer import NOBODY
from liveloop_policies.training.samples import Sample
from liveloop_trainer.feedback.influence import Influence
from tests.control.arena import BOX, Arena, Memory
from tests.control.stepping import (
    HINDSIGHT,
    StepJoin,
    again,
    as_array,
    control_config,
    episode,
    logged,
    lone,
    singly,
)
from tests.core.helpers import KEYS
from tests.privacy.helpers import Admin, books, places_of
from tests.privacy.test_deleting import ADA, CHAT, SECRET, SECRET_BYTES

HERS = {"user": ADA, "metadata": '{"room":"her kitchen"}', "observation": SECRET}
HIS = {"user": "bob", "metadata": '{"room":"garage"}', "observation": [0] * 4}
TRACES = (ADA, CHAT, SECRET_BYTES, "her kitchen")
TRAIN = control_config().train


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_users_episodes_go_and_those_logged_beside_them_stay(redis, store, tmp_path, is_joined):
    join = StepJoin(redis, train={"segment_length": 4})
    open_one = episode(CHAT, 6, end=None, **HERS)
    ended = episode(f"{CHAT}-2", 6, **HERS)
    records = [logged(*rows) for rows in zip(open_one, ended, episode("other", 6, **HIS), strict=True)]
    (join.run if is_joined else join.send)(*records)
    assert Admin(join, store).delete(ADA)["deleted"] == 13
    assert places_of(redis, tmp_path, *TRACES) == []
    join.run(*records)  # as a spool repeats them
    assert [(own.context.user, own.context.metadata) for own in join.segments()] == [
        ("bob", HIS["metadata"])
    ] * 2
    assert books(join) == {"waiting": 6, "ready": 6, "deleted": 13}


def test_open_episodes_go_after_their_records_have_expired(redis, store, tmp_path):
    join = StepJoin(redis, **HINDSIGHT)
    many = [row for number in range(70) for row in episode(f"{CHAT}-{number}", 1, end=None, **HERS)]
    join.run(logged(*episode(CHAT, 200, end=None, **HERS), *many, *episode("other", 1, end=None, **HIS)))
    join.run(after=300)
    assert redis.exists(KEYS.shelf(CHAT)) and not redis.xlen(KEYS.records)
    assert Admin(join, store).delete(ADA)["deleted"] == 341
    assert books(join) == {"deleted": 341, "waiting": 2} and places_of(redis, tmp_path, *TRACES) == []


def test_her_late_steps_are_dropped_and_her_new_ones_are_not(redis, store, tmp_path):
    join = StepJoin(redis)
    hers = episode(CHAT, 3, created_ms=now_ms(), **HERS)
    Admin(join, store).delete(ADA)
    join.run(
        logged(*hers[:2], *episode("other", 3, created_ms=hers[0]["created_ms"], **HIS)), *singly(hers[2:])
    )
    assert (
        books(join) == {"waiting": 3, "ready": 3, "deleted": 3} and places_of(redis, tmp_path, *TRACES) == []
    )
    join.run(logged(*episode("new", 2, created_ms=now_ms() + 1, **HERS)))
    assert [own.context.user for own in join.segments()] == ["bob", ADA]


def test_no_segment_holds_the_steps_of_two_users(redis, store, tmp_path):
    """Only a caller that passes back no state can change an episode's user."""
    join = StepJoin(redis)
    rows = episode("shared", 6, linked=False)
    join.run(*singly([row | (HERS if row["step"] < 3 else HIS) for row in rows]))
    assert join.spans() == [[0, 1, 2], [3, 4, 5, 6]]
    assert [own.context.user for own in join.segments()] == [ADA, "bob"]
    Admin(join, store).delete(ADA)
    assert join.spans() == [[3, 4, 5, 6]] and places_of(redis, tmp_path, *TRACES) == []


def test_the_return_has_what_was_earned_while_a_step_was_asked_for_again(redis):
    join = StepJoin(redis)
    first, late, _, _ = episode("a", 3)
    heard = again(late, reward=10)
    missed = again(heard, step=2, follows=heard["attempt"], reward=100)
    join.run(*singly([first, late, heard, missed, again(missed, reward=300, terminated=True)]))
    assert describe_returns(redis, KEYS)["total_return"] == 310


def said(users, is_segment=False):
    samples = []
    for group, user in enumerate(users):
        record = segment_record(as_array(episode("e", 64))) if is_segment else lone()
        record.context.user = user
        samples.append(Sample(Answer(record), 1.0, group))
    return samples


def let_through(batches):
    """By user: the weight of all their samples."""
    influence = Influence()
    weights = {}
    for batch in batches:
        limited, influence = influence.limit(batch, TRAIN)
        for sample in filter(None, limited):
            user = sample.answer.record.context.user
            weights[user] = weights.get(user, 0) + sample.reward_weight
    return weights


def test_one_shoppers_flood_of_clicks_is_less_than_a_batch_and_every_visitor_is_heard():
    crowds = [said(f"visitor-{wave}-{at}" for at in range(32)) for wave in range(5)]
    flood = said(["mallory"] * 256)
    weights = let_through(batch for crowd in crowds for batch in (crowd, flood))
    assert weights.pop("mallory") <= 12 and list(weights.values()) == [1.0] * 160


@pytest.mark.parametrize("is_segment", [False, True])
@pytest.mark.parametrize("robots", [1, 2, 3, 8])
def test_robots_that_work_alike_lose_nothing(robots, is_segment):
    each = (32 if is_segment else 256) // robots
    batch = said([f"arm-{number}" for number in range(robots)] * each, is_segment)
    assert list(let_through([batch] * 4).values()) == [4 * each] * robots


def test_a_robot_that_begins_to_name_itself_is_not_held_back_by_its_own_earlier_steps():
    unnamed = said([""] * 32, is_segment=True)
    named = said(["arm-1"] * 32, is_segment=True)
    assert let_through([unnamed] * 3 + [named] * 10)["arm-1"] == 320


def test_one_robot_cannot_outweigh_its_fleet():
    fleet = said([f"arm-{number}" for number in range(8)] * 4, is_segment=True)
    flood = said(["mallory"] * 32, is_segment=True)
    weights = let_through([fleet, flood, flood, flood] * 5)
    assert weights.pop("mallory") <= 2 * 20 + 8 and set(weights.values()) == {20}


def test_a_robot_that_is_the_only_user_learns_what_it_would_with_no_name():
    learned = []
    for user in ("", "arm-1"):
        spaces = {"observation_space": BOX, "action_space": {"type": "discrete", "n": 2}}
        arena = Arena(Memory, envs=4, hidden_size=8, train={"batch_size": 64}, **spaces)
        for _ in range(3):
            samples = arena.play()
            for sample in samples:
                sample.answer.record.context.user = user
            arena.learn(samples)
        assert arena.learner.weights.version == 3
        learned.append(arena.learner.weights.components["actor"].tensors)
    torch.testing.assert_close(*learned)


def repeats_left(pairs):
    """The weight that each (user, item) is left with."""
    users, items = np.array(pairs).T
    weights = limit_repeats(np.ones(len(pairs)), users, np.float32(items)[:, None])
    return {pair: weights[(users == pair[0]) & (items == pair[1])].sum() for pair in set(pairs)}


def test_one_users_impressions_of_one_item_count_as_a_few():
    crowd = [(user, user % 5) for user in range(1, 40)]
    left = repeats_left([*crowd, *[(NOBODY, 3)] * 10, *[(0, 3)] * 50, (0, 4)])
    assert left == pytest.approx(dict.fromkeys(crowd, 1) | {(NOBODY, 3): 10, (0, 3): 3, (0, 4): 1})


@pytest.mark.parametrize("are_shared", [False, True])
@pytest.mark.parametrize("users", [1, 2, 3])
def test_a_few_users_who_see_their_items_again_and_again_lose_nothing(users, are_shared):
    pairs = [(user, item if are_shared else 10 * user + item) for user in range(users) for item in range(4)]
    assert set(repeats_left(pairs * 100).values()) == {100}
