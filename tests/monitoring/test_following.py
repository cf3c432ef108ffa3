"""The diagnosis follows the traffic within tens of requests, and does not flap while that is healthy."""

import random
from collections import Counter, deque

import pytest

from liveloop_core.config import parse_config
from liveloop_core.log.ledger import Books
from liveloop_core.monitoring.trail import MAX_MARKS, Mark, Trail
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.monitoring.diagnosis import diagnose
from liveloop_server.monitoring.evidence import Evidence
from tests.control.live import training
from tests.releases.bandit import BANDIT, act, pull
from tests.serving import POLICY
from tests.waiting import wait_for

LANGUAGE = {"kind": "language", "model": "m"}
CONTROL = BANDIT | {"train": {"batch_size": 32}}


class Site:
    """The books as the join and the trainer keep them, with the observer's look four times a second."""

    def __init__(self, table=LANGUAGE, per_second=2.0, n=1, delay=0.2, window=3600):
        self.config = parse_config({"policies": {"p": table}}).policies["p"]
        self.gap_ms = 1000 / per_second
        self.n = n
        self.delay_ms = delay * 1000
        self.window_ms = window * 1000
        self.now_ms = self.looked_ms = 0
        self.counts, self.old, self.new = Counter(), Counter(), Counter()
        self.rewards, self.silences = deque(), deque()
        self.trail = Trail()
        self.chance = random.Random(0)

    def send(self, requests, rated=1.0, dropped=0.0, fate="greedy", batch_fate="trained"):
        for _ in range(requests):
            self.counts.update(logged=self.n, requests=1)
            if self.chance.random() < dropped:
                self.counts[f"dropped:{fate}"] += self.n
            elif self.chance.random() < rated:
                self.rewards.append(self.now_ms + self.delay_ms)
            else:
                self.silences.append(self.now_ms + self.window_ms)
            self.wait(self.gap_ms / 1000, batch_fate)
        return self

    def wait(self, seconds, batch_fate="trained"):
        self.now_ms += seconds * 1000
        while self.rewards and self.rewards[0] <= self.now_ms:
            self.rewards.popleft()
            self.counts.update({"rewards:accepted": 1, "ready": self.n})
        while self.silences and self.silences[0] <= self.now_ms:
            self.silences.popleft()
            self.counts["dropped:no_reward"] += self.n
        while self.counts["ready"] >= 32:
            self.counts.update({"ready": -32, batch_fate: 32})
        if self.counts["logged"] - self.new["logged"] >= 500:
            self.old, self.new = self.new, self.counts.copy()
        if self.now_ms - self.looked_ms >= 250:
            self.looked_ms = self.now_ms
            self.trail.follow(Mark(self.now_ms, dict(self.counts)), True)
        return self

    @property
    def diagnosis(self):
        trail = Trail(list(self.trail.marks), self.trail.rewarded, self.trail.queued)
        trail.follow(Mark(self.now_ms, dict(self.counts)), True)
        books = Books(self.counts), Books(self.counts - self.old)
        known = {"trail": trail, "now_ms": self.now_ms, "longest_delay_ms": lambda: self.delay_ms}
        return diagnose(Evidence(self.config, *books, Release(), [], True, None, None, **known))

    @property
    def is_training(self):
        return self.diagnosis.startswith("Training")


@pytest.mark.parametrize("per_second", [0.01, 40])
@pytest.mark.parametrize(
    ("table", "trouble", "expected"),
    [
        (LANGUAGE, {"dropped": 1}, "have had no rewards"),
        (LANGUAGE, {"rated": 0}, "have had no rewards"),
        (LANGUAGE | {"rewards": {"missing": 0}}, {"rated": 0}, "have had no rewards"),
        (LANGUAGE, {"dropped": 1, "fate": "undelivered"}, "never reach their client"),
        (LANGUAGE, {"dropped": 0.9, "fate": "discarded"}, "are discarded"),
        (CONTROL, {"dropped": 1}, "of steps are deterministic"),
    ],
)
def test_it_follows_within_sixty_requests_and_half_a_second_both_ways(table, trouble, expected, per_second):
    site = Site(table, per_second).send(1300)
    for _ in range(2):
        assert site.is_training
        assert expected in site.send(60, **trouble).wait(0.5).diagnosis and not site.is_training
        assert expected in site.send(600, **trouble).diagnosis
        assert site.send(60).is_training
        assert all(site.send(100).is_training for _ in range(8))
    assert len(site.trail.marks) == MAX_MARKS


def test_a_very_busy_site_is_followed_within_a_second():
    site = Site(CONTROL, per_second=2000).send(5000)
    assert "deterministic" in site.send(1000, dropped=1).diagnosis
    assert site.send(1000).is_training


def test_batches_that_go_stale_are_named_after_three():
    site = Site().send(1300)
    assert "too far from the current policy" in site.send(96, batch_fate="dropped:stale").diagnosis
    assert site.send(96).is_training


@pytest.mark.parametrize(
    ("site", "traffic"),
    [
        ({}, {"rated": 0.03, "dropped": 0.5}),
        ({"window": 60}, {"rated": 0.5}),
        ({"n": 8}, {"dropped": 0.3, "fate": "undelivered"}),
        ({"table": CONTROL}, {"dropped": 0.35}),
        ({"delay": 300, "window": 600}, {"rated": 0.6}),
    ],
)
def test_healthy_traffic_never_flaps_though_the_site_sleeps_at_night(site, traffic):
    site = Site(**site).send(3000, **traffic)
    for _ in range(2):
        for _ in range(25):
            assert site.send(30, **traffic).is_training, site.diagnosis
        for _ in range(12):
            assert site.wait(60).is_training, site.diagnosis


def test_a_real_server_follows_greedy_steps_and_their_end(start_server):
    train = {"batch_size": 32, "passes": 1, "minibatches": 1, "critic_epochs": 1, "learning_rate": 1e-6}
    server = start_server(**BANDIT, train=train)

    def last_mark():
        marks = Trail.read(server.policy.client, POLICY).marks
        return marks and marks[-1].counts["logged"]

    def says(start):
        return wait_for(lambda: server.status()["diagnosis"].startswith(start), start)

    with training(server):
        for _ in range(5):
            pull(server, 64)
        wait_for(lambda: server.books()["waiting"] < 32, "the batches")
        says("Training")

        wait_for(lambda: last_mark() == 320, "the observer")
        act(server, [{"observation": [0, 0, 0], "deterministic": True}] * 60)
        says("100% of steps are deterministic")
        wait_for(lambda: last_mark() == 380, "the observer")
        pull(server, 40)
        says("Training")
