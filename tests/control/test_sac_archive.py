"""What SAC trains on follows the archive, behind a real server and Redis."""

import numpy as np
import pytest

from liveloop_core.archive.archive import Archive
from liveloop_core.archive.unbatched import segment_example
from liveloop_core.privacy.lineage import read_lineage
from liveloop_core.redis.lease import Lease
from liveloop_core.versions import release as releases
from liveloop_policies.contents import Contents
from liveloop_policies.families import make_scorer
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.loop import TrainingLoop
from tests.control.live import client_of
from tests.control.sac_rig import SPACES, sample_of
from tests.serving import POLICY
from tests.waiting import wait_for

STEPS = 10


class Rig:
    """The trainer's loop is stepped by hand."""

    def __init__(self, server, client):
        self.server = server
        self.client = client
        self.policy = server.policy
        self.lease = Lease(self.policy.client, POLICY)
        assert self.lease.acquire()
        self.restart()

    def restart(self):
        config = self.policy.config
        self.learner = Learner(make_scorer(config), config.train)
        self.loop = TrainingLoop(self.learner, self.policy.registry, self.lease, config)

    def train(self, name):
        """On one episode, whose observations are its name."""
        self.lease.renew()
        steps = [
            {"observation": [name, at, 0], "episode_id": str(name), "step": at} for at in range(STEPS + 1)
        ]
        for step in steps[1:]:
            step |= {"reward": 1.0, "truncated": step["step"] == STEPS}
        # In one request, as a swap would cut the segment in two.
        assert not any(action.error for action in self.client.act(POLICY, steps).steps)
        self.server.status()  # which waits for the outbox
        wait_for(lambda: self.loop._intake.join_once() or self.loop.step(), "an update")

    def archive(self):
        self.loop._archiver.tend()

    def outrun(self, name):
        rows = np.zeros(STEPS + 1, self.learner.scorer.row_type)
        rows["observation"][:, 0] = name
        record = sample_of(self.learner.scorer, rows, str(name)).answer.record
        self.loop._archiver.archive.add([segment_example(record, fate="outrun")])

    def kept(self):
        """The names of the episodes that the next update would draw on, in order."""
        self.learner.keeper.follow()
        traffic = self.learner.keeper.traffic
        return traffic.steps["observation"][:: STEPS + 1, 0].tolist() if len(traffic) else []

    def lineage(self, version):
        registry = self.policy.registry
        return sorted(source.is_replayed for source in read_lineage(registry, registry.manifest(version)))


@pytest.fixture
def rig(serve, monkeypatch):
    monkeypatch.setattr("liveloop_policies.control.sac.update._FEWEST_TRANSITIONS", 1)
    train = {"algorithm": "sac", "batch_size": STEPS, "replay_ratio": 0.2}
    server = serve(**SPACES, train=train)
    with client_of(server) as client:
        yield Rig(server, client)


def test_it_keeps_each_step_once_across_the_archive_a_restart_and_deletions(rig):
    rig.train(1)
    rig.train(2)
    assert rig.kept() == [1, 2]
    rig.archive()
    rig.outrun(3)
    rig.train(4)
    assert rig.kept() == [1, 2, 3, 4]
    assert [rig.lineage(version) for version in (1, 2, 3)] == [[False], [False], [False, True]]

    rig.client.delete(POLICY, episode_id="1")  # which has a row
    rig.client.delete(POLICY, episode_id="4")  # and which has none yet
    assert rig.kept() == [2, 3]
    rig.archive()
    steps_before = rig.learner.scorer.recipe.progress.gradient_steps
    rig.restart()
    rig.train(5)
    assert rig.learner.scorer.recipe.progress.gradient_steps == steps_before + 2

    rig.archive()
    assert rig.kept() == [2, 3, 5]
    brief = rig.policy.config.archive.keeping(0.001)
    Archive(rig.lease, rig.policy.registry.store, brief, Contents(None)).trim()
    assert rig.kept() == []


def test_a_rollback_takes_the_q_networks_back_and_what_it_undid_stays_out(rig):
    rig.outrun(8)
    rig.train(1)
    rig.outrun(9)  # which version 2 is the first to draw on
    rig.train(2)
    rig.archive()
    rig.train(3)
    rig.policy.registry.decide(lambda release, _: releases.roll_back(release, 1))
    rig.train(4)
    rig.archive()
    assert rig.kept() == [8, 1, 4]
    assert rig.learner.scorer.recipe.progress.gradient_steps == 4


def test_a_retraining_learns_the_others_again_and_never_the_deleted_episode(rig):
    for name in (1, 2, 3):
        rig.train(name)
    rig.archive()
    rig.server.act("retrain", episode_id="2")
    wait_for(lambda: rig.loop.step() and rig.policy.registry.release().latest == 4, "the retraining")
    assert rig.policy.registry.manifest(4).parent == 1
    assert rig.kept() == [1, 3]
    rig.restart()
    assert rig.kept() == [1, 3]


def test_a_small_buffer_starts_with_the_newest_rows(rig, monkeypatch):
    for name in (1, 2, 3):
        rig.outrun(name)
    monkeypatch.setattr(type(rig.learner.scorer.recipe), "max_steps", 2 * (STEPS + 1))
    rig.restart()
    assert rig.kept() == [2, 3]
    rig.outrun(4)
    assert rig.kept() == [3, 4]
