"""From logged steps to segments."""

import pytest

from liveloop_core.log.outcomes import Outcome
from liveloop_core.log.returns import describe_returns
from liveloop_proto.v1.record_pb2 import EPISODE_END_NONE, EPISODE_END_TERMINATED, EPISODE_END_TRUNCATED
from liveloop_trainer.steps import filing as steps
from liveloop_trainer.steps import linking, segmenting
from tests.control.stepping import HINDSIGHT, StepJoin, again, column, episode, logged, lone, singly, step
from tests.core.helpers import KEYS, reward
from tests.trainer.joining import PAST_WINDOW


@pytest.fixture
def join(redis):
    return StepJoin(redis, train={"segment_length": 3})


def test_a_segment_is_ready_as_soon_as_it_is_whole(join):
    rows = episode("a", 7, "truncated", task="easy")
    join.run(logged(*rows[:3]))
    assert (join.spans(), join.books()) == ([], {"waiting": 3})
    join.run(logged(rows[3]))
    assert join.spans() == [[0, 1, 2, 3]]
    join.run(logged(*rows[4:]))
    assert join.spans() == [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7]]
    first, _, last = segments = join.segments()
    assert (first.outputs[0].rewards, first.context.episode_end) == ([1, 2, 3], EPISODE_END_NONE)
    assert (last.context.episode_id, last.context.task) == ("a", "easy")
    assert last.context.episode_end == EPISODE_END_TRUNCATED
    assert len({segment.id for segment in segments}) == 3
    assert join.ledger.books().counts["ready"] == join.books()["waiting"] == 7


def test_a_segment_has_one_version(join):
    join.run(*singly(episode("a", 4, versions=[0, 1, 1, 2])))
    assert join.spans() == [[0, 1], [1, 2, 3], [3, 4]]
    assert [segment.version for segment in join.segments()] == [0, 1, 2]


def test_a_retry_on_another_version_begins_a_segment(join):
    first, lost = episode("a", 1, end=None)
    received = again(lost, version=1)
    join.run(*singly([first, lost, received, step("a", 2, received, terminated=True)]))
    assert [(column(s, "step"), s.version) for s in join.segments()] == [([0, 1], 0), ([1, 2], 1)]


@pytest.mark.parametrize(("named", "kept"), [(0, 0), (1, 1), (None, 1)])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_retried_step_counts_once_with_the_action_that_was_received(join, named, kept, is_reversed):
    tries = [first := step("a", 0), again(first)]
    end = step("a", 1, None if named is None else tries[named], terminated=True)
    join.run(*singly([*(tries[::-1] if is_reversed else tries), end, again(end)]))
    assert [column(segment, "attempt")[0] for segment in join.segments()] == [tries[kept]["attempt"]]
    assert join.books() == {"waiting": 1, "retried": 1}
    assert join.outcome(tries[1 - kept]) == Outcome("retried")
    assert describe_returns(join.client, KEYS)["finished"] == 1


def test_a_try_that_comes_after_the_end_is_retried(join):
    slow = again(first := step("a", 0))
    join.run(logged(first), logged(step("a", 1, first, terminated=True)))
    join.run(logged(slow))
    assert join.books() == {"waiting": 1, "retried": 1}


def test_a_slow_try_of_step_0_does_not_break_the_episode(join):
    rows = episode("a", 2, end=None)
    slow = again(rows[0])
    join.run(*singly([*rows, slow, step("a", 3, rows[-1], terminated=True)]))
    assert (join.spans(), join.books()) == ([[0, 1, 2, 3]], {"waiting": 3, "retried": 1})


def test_a_record_that_is_sent_again_counts_once(join):
    record = logged(*episode("a", 2))
    join.run(record, record)
    join.run(record)
    assert (join.spans(), join.books()) == ([[0, 1, 2]], {"waiting": 2})
    assert join.client.pttl(KEYS.inference(record.id)) > 0


def test_an_abandoned_episode_is_bootstrapped_and_forgotten(redis):
    join, rows = StepJoin(redis, capture={"retention": "1d"}), episode("a", 2, end=None)
    join.run(logged(*rows), after=PAST_WINDOW - 100)
    assert not join.spans()
    join.run(after=PAST_WINDOW)
    assert (join.spans(), join.books()) == ([[0, 1, 2]], {"waiting": 2, "no_reward": 1})
    assert join.segments()[0].context.episode_end == EPISODE_END_NONE
    assert join.outcome(rows[-1]) == Outcome("no_reward")
    assert not join.client.exists(KEYS.open, KEYS.silent)


def test_a_gap_is_waited_for_and_then_stepped_over(join):
    rows = episode("a", 5)
    join.run(*singly(rows[:2] + rows[3:]))
    assert not join.spans()
    join.run(after=PAST_WINDOW)
    assert (join.spans(), join.books()) == ([[0, 1], [3, 4, 5]], {"waiting": 3, "no_reward": 1})
    assert not describe_returns(join.client, KEYS)["finished"]


def test_only_so_many_rows_wait_for_a_gap(join, monkeypatch):
    monkeypatch.setattr(linking, "MAX_EARLY_ROWS", 4)
    rows = episode("a", 8, end=None)
    join.run(*singly(rows[:2] + rows[3:]))
    assert join.spans() == [[0, 1], [3, 4, 5, 6]]
    join.run(logged(rows[2]))
    assert join.outcome(rows[2]).fate == "no_reward"


def test_only_so_many_tries_and_episodes_are_kept(join, monkeypatch):
    monkeypatch.setattr(steps, "MAX_OPEN_EPISODES", 2)
    join.run(logged(*(step("a", 0) for _ in range(linking.MAX_TRIES + 2))))
    assert join.books() == {"waiting": linking.MAX_TRIES, "retried": 2}
    join.run(logged(*(step(name, 0) for name in "bcd")))
    assert sorted(join.client.hkeys(KEYS.open)) == [b"c", b"d"]


@pytest.mark.parametrize("linked", [True, False])
@pytest.mark.parametrize("pack", [singly, lambda rows: [logged(*rows)]])
def test_an_id_can_be_used_again(join, linked, pack):
    join.run(*pack([row for length in (2, 1, 2) for row in episode("a", length, linked=linked)]))
    assert (join.spans(), join.books()) == ([[0, 1, 2], [0, 1], [0, 1, 2]], {"waiting": 5})
    assert describe_returns(join.client, KEYS) == {
        "finished": 3,
        "total_return": 7,
        "recent_mean_return": 7 / 3,
    }


@pytest.mark.parametrize("linked", [True, False])
def test_a_simulator_that_restarts_abandons_its_episode(join, linked):
    join.run(*singly(episode("a", 2, end=None, linked=linked) + episode("a", 3, linked=linked)))
    assert (join.spans(), join.books()) == ([[0, 1, 2], [0, 1, 2, 3]], {"waiting": 5, "no_reward": 1})


def test_an_overridden_action_stays_in_its_segment_uncredited(join):
    rows = episode("a", 4)
    rows[1]["overridden"] = rows[4]["overridden"] = True
    join.run(logged(*rows))
    assert [segment.outputs[0].uncredited for segment in join.segments()] == [[0]]
    join.train(after=60)
    assert join.books() == {"trained": 2, "overridden": 2}
    assert [join.outcome(row) for row in rows[:2]] == [Outcome("overridden", 1), Outcome("trained", 2, 1)]


@pytest.mark.parametrize("sections", [{}, HINDSIGHT])
def test_a_greedy_episode_is_settled_on_arrival(redis, sections):
    join, rows = StepJoin(redis, **sections), episode("a", 300, deterministic=True)
    join.run(logged(*rows[:-1]))
    assert join.books() == {"greedy": 300}
    assert len(redis.hget(KEYS.open, "a")) < 1000 and not redis.exists(KEYS.shelf("a"))
    join.run(logged(rows[-1]))
    assert (join.spans(), join.books()) == ([], {"greedy": 300})
    assert join.outcome(rows[4]) == Outcome("greedy", 5)
    assert not describe_returns(redis, KEYS)["finished"]


def test_hindsight_takes_whole_episodes_across_versions(redis):
    join, rows = StepJoin(redis, **HINDSIGHT), episode("a", 300, versions=[0, 1, 2])
    for start in range(0, 300, 60):
        join.run(logged(*rows[start : start + 60]))
        assert not join.spans() and len(redis.hget(KEYS.open, "a")) < segmenting.SPILL_BYTES + 1000
    join.run(logged(rows[-1]))
    (whole,) = join.segments()
    assert column(whole, "attempt") == [row["attempt"] for row in rows]
    assert (len(whole.outputs[0].spans), whole.context.episode_end) == (3, EPISODE_END_TERMINATED)
    assert not redis.exists(KEYS.shelf("a"))


def test_hindsight_takes_nothing_past_its_limit_or_a_gap(redis, monkeypatch):
    monkeypatch.setattr(segmenting, "MAX_EPISODE_STEPS", 3)
    join = StepJoin(redis, **HINDSIGHT)
    join.run(logged(*episode("long", 7)), logged(*episode("headless", 3)[1:]), after=PAST_WINDOW)
    assert (join.spans(), join.books()) == ([[0, 1, 2, 3]], {"waiting": 3, "cut_off": 6})


DAMAGE = {
    "short rows": lambda packed: setattr(packed, "rows", packed.rows[:-1]),
    "no columns": lambda packed: packed.ClearField("columns"),
    "a missing column": lambda packed: setattr(packed.columns[0], "name", "other"),
    "a repeated column": lambda packed: setattr(packed.columns[0], "name", "step"),
    "objects": lambda packed: setattr(packed.columns[7], "dtype", "|O"),
    "an unknown type": lambda packed: setattr(packed.columns[7], "dtype", "what,("),
    "a huge shape": lambda packed: packed.columns[8].shape.extend([2**31] * 3),
    "too few episodes": lambda packed: packed.episode_ids.pop(),
    "too few tasks": lambda packed: packed.tasks.pop(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_is_invalid_and_stalls_nothing(join, damage):
    bad = logged(*episode("bad", 2))
    DAMAGE[damage](bad.control)
    join.run(bad, logged(*episode("a", 1)))
    assert join.spans() == [[0, 1]]
    assert join.books() == {"waiting": 1, "invalid": join.ledger.books().counts["logged"] - 1}


def test_the_auditor_is_given_segments(join):
    seen = []
    join.send(logged(*episode("a", 2)))
    join.joiner(seen.append).step()
    assert seen == join.segments() != []


def test_steps_are_trimmed_though_their_episode_is_open_and_a_lone_step_waits(join):
    rows, waiting = episode("a", 5), lone()
    join.run(waiting, *singly(rows[:2]))
    join.run(after=join.config.capture.retention + 1)
    assert (join.client.xlen(KEYS.records), join.client.xlen(KEYS.outcomes)) == (1, 0)
    join.run(*singly(rows[2:]), reward(waiting, 1.0))
    join.train(after=60)
    assert join.books() == {"trained": 6}
