"""Which units count, when, and for how much."""

import pytest

from liveloop_core.config import CanaryConfig, RewardsConfig
from liveloop_core.gates.canary import cohort as cohorts
from liveloop_core.gates.canary.cohort import Cohort
from tests.core.helpers import KEYS, record


class Site:
    """Times are in seconds. The window is 100, and the span 10."""

    def __init__(self, canary=None, **rewards):
        config = CanaryConfig(span=10, **canary or {})
        self.cohort = Cohort(KEYS, RewardsConfig(window=100, **rewards), config)

    def ask(self, at, **fields):
        self.cohort.add_record(f"{at * 1000}-0", made := record(**fields), True)
        return KEYS.inference(made.id)

    def tell(self, at, target, index="*", **values):
        slots = {f"slot:{index}:{name}".encode(): b"1 %f" % value for name, value in values.items()}
        self.cohort.hear(target, slots | {b"rewarded": b"%d-0" % (at * 1000)})

    def final(self, at, metric="reward"):
        return [metrics.get(metric) for _, metrics in self.cohort.close(at * 1000)]


def test_quick_feedback_waits_behind_slow():
    site = Site()
    slow, quick, _ = site.ask(0), site.ask(1), site.ask(2)
    site.tell(2, quick, reward=0)
    assert site.final(50) == []
    site.tell(60, slow, reward=1)
    assert site.final(60) == [1, 0]
    assert site.final(101) == [] and site.final(102) == [None]


def test_an_accepted_share_is_a_reward_and_a_teachers_word_is_none():
    site = Site()
    answer = site.ask(0)
    fields = {b"teacher:*:scores": b"1 x", b"teacher:*:answer": b"1 hello", b"rewarded": b"1000-0"}
    site.cohort.hear(answer, fields)
    assert site.final(50) == []
    site.cohort.hear(answer, fields | {b"slot:*:reward": b"2 chars=2", b"characters": b"8"})
    assert site.final(50) == [0.25]
    site.cohort.hear(site.ask(60), fields)
    assert site.final(160, "feedback_rate") == [0]


def test_a_user_is_one_observation_however_much_they_ask():
    site = Site()
    for at, value in enumerate([1, 1, 1, 0]):
        site.tell(at, site.ask(at, user="u"), reward=value)
    assert site.final(9) == []
    site.tell(10, site.ask(10, user="u"), reward=100)
    assert site.final(10) == [0.75]


def test_an_episode_sums_its_rewards_and_may_outlast_the_span():
    site = Site({"sticky": "episode"})
    site.tell(0, site.ask(0, user="u", episode_id="e"), reward=0.25)
    site.ask(50, user="u", episode_id="e")
    assert site.final(120) == []
    site.tell(130, KEYS.episode("e"), reward=1)
    assert site.final(130) == [1.25]


def test_a_user_who_leaves_a_shared_episode_does_not_take_the_others_reward_along():
    site = Site()
    site.ask(0, user="first", delivered=0)
    site.ask(5, user="second", episode_id="e")
    site.ask(6, user="first", episode_id="e")
    site.ask(90, user="second", episode_id="e")
    assert site.final(106) == [None]
    site.tell(110, KEYS.episode("e"), reward=1)
    assert site.final(110) == [1]


def test_silence_has_its_value_once_the_window_ends():
    site = Site(missing=-1)
    site.tell(1, site.ask(0), reward=1)
    site.ask(0)
    site.tell(1, site.ask(0, n=2), index=0, reward=3)
    assert site.final(99) == [] and site.final(100) == [1, -1, 1]


def test_every_weighted_name_is_awaited_and_a_guard_may_count_silence():
    site = Site(
        {"guards": {"flag": {"max_rise": 0, "missing": 0}}}, weights={"thumb": 2, "flag": 0}, settle=5
    )
    first, second = site.ask(0), site.ask(0)
    site.tell(1, first, thumb=1, flag=1)
    site.tell(1, second, thumb=1)
    assert site.final(5) == [] and site.final(6) == [2]
    assert site.final(99) == [] and site.final(100, "rewards.flag") == [0]


def test_what_nobody_saw_holds_nothing_up():
    site = Site(missing="drop")
    site.ask(0, delivered=0)
    site.tell(1, site.ask(0), **{"": 0})  # a discard
    assert site.final(1, "feedback_rate") == [None, None]


def test_a_failed_grader_is_not_silence():
    site = Site(missing=0, functions={"test": {"call": "a:b"}})
    site.cohort.hear(site.ask(0), {b"slot:*:test": b"1 failed", b"rewarded": b"1-0"})
    assert site.final(100) == [None]


def test_a_control_episode_counts_each_step_once():
    site = Site()
    for step, reward, ends in [
        (0, 0, False),
        (2, 5, False),
        (1, 1, False),
        (1, 1, False),
        (3, 2, True),
        (4, 9, False),
    ]:
        site.cohort.run_of("episode:e", True, "0-0").add(step, reward, ends)
    site.cohort.run_of("episode:endless", True, "0-0").add(0, 0, False)
    site.cohort.run_of("episode:endless", True, "9000-0").add(1, 4, False)
    assert site.cohort.run_of("episode:endless", True, "19000-0") is None
    assert site.final(18) == [8] and site.final(19) == [4]


def test_a_users_control_episodes_are_one_observation():
    site = Site()
    for name, second, reward in [("a", 0, 2), ("b", 8, 4)]:
        site.cohort.run_of("user:ada", True, f"{second}000-0", name).add(0, 0, False)
        site.cohort.run_of("user:ada", True, f"{second}000-0", name).add(1, reward, name == "a")
    assert site.cohort.run_of("user:ada", True, "11000-0", "begun after the span") is None
    assert site.final(12) == []
    site.cohort.run_of("user:ada", True, "12000-0", "b").add(2, 6, True)
    assert site.final(12) == [6]


def test_a_step_that_is_asked_for_again_counts_with_its_last_reward():
    site = Site()
    for step, reward, ends in [(0, 0, False), (1, 1, False), (1, 3, False), (2, 1, False), (2, 5, True)]:
        site.cohort.run_of("episode:e", True, "0-0").add(step, reward, ends)
    assert site.final(0) == [8]


def test_a_control_episode_that_still_steps_may_outlast_the_span_but_not_the_window_too():
    site = Site()
    for step, second in enumerate(range(0, 110, 5)):
        if second <= 50:
            site.cohort.run_of("episode:long", True, f"{second}000-0").add(step, second == 50, second == 50)
        site.cohort.run_of("episode:endless", True, f"{second}000-0").add(step, 0, False)
    assert site.cohort.run_of("episode:endless", True, "110000-0") is None
    assert site.final(109) == [1] and site.final(110) == [0]


@pytest.mark.parametrize("user", ["", "u"])
def test_what_waits_is_bounded_and_then_forgotten(monkeypatch, user):
    monkeypatch.setattr(cohorts, "MAX_WAITING", 5)
    site = Site()
    targets = [site.ask(0, user=user, episode_id=f"e{at % 7}") for at in range(50)]
    assert 5 <= sum(map(site.cohort.is_watching, targets)) <= 10
    assert site.final(100) and not any(map(site.cohort.is_watching, [*targets, KEYS.episode("e0")]))
    assert site.cohort.is_watching(site.ask(200))
