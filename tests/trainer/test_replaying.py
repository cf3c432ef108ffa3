"""Replay from the archive, in a running trainer."""

import pytest

from liveloop_core.log.writer import Log
from liveloop_core.privacy.lineage import read_lineage
from liveloop_trainer.learner.update import Learner
from tests.core.helpers import POLICY, discard, reward


def lineage(loop, version, is_replayed):
    sources = read_lineage(loop.registry, loop.registry.manifest(version))
    return {source.id for source in sources if source.is_replayed == is_replayed}


def ids(records):
    return {record.id for record in records}


@pytest.mark.parametrize("replay", [4, 0])
def test_an_update_replays_kept_examples_and_names_them_and_the_books_count_each_once(loop, replay):
    with loop.trainer(replay=float(replay)):
        first, second, third = loop.train(), loop.train(), loop.train()
    assert [lineage(loop, version, False) for version in (1, 2, 3)] == list(map(ids, (first, second, third)))
    assert lineage(loop, 3, True) == (ids(first + second) if replay else set())
    assert (loop.report()["replayed"], loop.settle().counts["trained"]) == (2 * replay, 12)


def test_a_changed_thumb_is_replayed_as_it_now_stands(loop, monkeypatch):
    replayed, update = {}, Learner.update

    def noting(*arguments):
        result = update(*arguments)
        replayed[len(replayed) + 1] = {sample.answer.record.id: sample.reward for sample in result.replayed}
        return result

    monkeypatch.setattr(Learner, "update", noting)
    with loop.trainer(max_wait="0s"):
        liked = loop.train()[1]
        Log(loop.client).append([(POLICY, reward(liked, 0))])
        loop.wait(lambda: loop.registry.release().latest == 2, "the second update")
        loop.train()
    assert liked.id not in replayed[2] and replayed[3][liked.id] == 0


def test_what_a_rollback_has_undone_is_not_replayed(loop):
    with loop.trainer():
        first, _ = loop.train(), loop.train()
        loop.roll_back(1)
        loop.train()
    assert lineage(loop, 3, True) == ids(first)


@pytest.mark.parametrize("back_to", [0, 1], ids=["undone", "kept"])
def test_thumbs_that_made_no_version_go_with_the_version_that_they_were_on(loop, back_to):
    with loop.trainer():
        first = loop.train()
        loop.serve(1)
        equal = loop.send(loop.serving.records(4, 1), [1] * 4)
        assert loop.settle().dropped == {"no_signal": 4}
        loop.train(1)
        loop.roll_back(back_to)
        loop.train(1)
    assert lineage(loop, 3, True) == (ids(first + equal) if back_to else set())


def test_a_thumb_from_a_batch_of_equal_ones_can_be_taken_back(loop):
    with loop.trainer(max_wait="0s", batch_size=8):
        loop.train()
        liked, _ = loop.send(loop.serving.records(2), [1, 1])
        loop.settle()
        Log(loop.client).append([(POLICY, discard(liked))])
        loop.wait(lambda: loop.registry.release().latest == 3, "the third update")
    assert loop.report()["advantage_max"] < 0
