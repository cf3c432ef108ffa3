"""Rewards for the positions of a ranked list, and items that a business rule has replaced."""

import pytest

from liveloop_core.log.slots import Feedback
from liveloop_core.redis.keys import Keys
from liveloop_policies.contents import Contents
from liveloop_trainer.archiving.archiver import Archiver
from tests.archive.helpers import rows_in
from tests.control.live import client_of
from tests.control.stepping import StepJoin, lone
from tests.core.helpers import reward
from tests.serving import POLICY, refusal
from tests.trainer.sites import Site

SEEN = [0.5, -1.0, 2.0]
SHELF = {"action_space": None, "candidates": {"features": 1, "max": 8, "show": 3}}


def page(client, items=5):
    (answer,) = client.act(POLICY, [{"observation": SEEN, "candidates": [[at] for at in range(items)]}]).steps
    assert len(answer.action) == min(3, items)
    return answer.id


def told(server, step_id):
    fields = server.policy.client.hgetall(Keys(POLICY).inference(step_id))
    return Feedback.read(fields, 0, server.policy.config.rewards)


def test_each_position_has_its_own_reward(serve):
    server = serve(**SHELF)
    for transport in ("rest", "grpc"):
        with client_of(server, transport) as client:
            own = page(client)
            for position, value in [(2, 1), (0, 1), (2, 1), (0, 4)]:
                assert client.reward(own, value, index=position).status == "accepted"
            feedback = told(server, own)
            assert feedback.positions == {0: {"reward": 4}, 2: {"reward": 1}}
            assert feedback.values == {"reward": 5}

            client.replaced(own, index=0)
            client.reward(own, 9, index=0)  # a click on what the rule showed
            client.discard(own, index=1)
            feedback = told(server, own)
            assert (feedback.values, feedback.unshown, feedback.discarded) == ({"reward": 1}, {0, 1}, False)
            client.reward(own, 1, index=1)  # so it was seen after all
            client.rewards([{"id": own, "replaced": False, "index": 0}])
            assert (told(server, own).values, told(server, own).unshown) == ({"reward": 11}, set())

            unclicked = page(client)
            client.replaced(unclicked, index=1)
            assert told(server, unclicked).is_silent and told(server, unclicked).unshown == {1}

            short = page(client, items=2)
            for receipt in (client.reward(short, 1, index=2), client.replaced(short, index=2)):
                assert (receipt.status, receipt.reason) == ("invalid_id", "unknown_index")
                assert receipt.detail == "this list has no position 2: its positions are 0 to 1"
            assert client.pick(short, 0).reason == "missing_index"
            assert told(server, short) == Feedback({}, discarded=False)
    assert "exactly one" in refusal(server.reward(id=own, replaced=True, value=1), 400)["message"]


def test_only_a_lone_step_can_be_replaced(serve):
    server = serve()
    with client_of(server) as client:
        (step,) = client.act(POLICY, [{"observation": SEEN, "episode_id": "e", "step": 0}]).steps
        assert "executed_action" in client.replaced(step.id).detail


def replaced(record, position=None, is_so=True):
    report = reward(record, 0)
    report.slots[0].Clear()
    report.slots[0].replaced = is_so
    if position is not None:
        report.slots[0].position = position
    return report


@pytest.mark.parametrize("order", ["report", "report, click", "click, report"])
def test_a_replaced_item_gets_neither_credit_nor_blame(redis, order):
    join = StepJoin(redis, rewards={"missing": 0} if order == "report" else {})
    made = lone()
    join.run(made)
    for word in order.split(", "):
        join.run(replaced(made) if word == "report" else reward(made, 1))
    join.run(after=3700)
    assert join.books() == {"discarded": 1} and not join.ready()


def test_a_position_that_is_reported_late_is_no_miss(redis, store, monkeypatch):
    """Whether its list was taken as silent by then, was trained on, or was still queued."""
    monkeypatch.setattr("liveloop_trainer.join.joiner._BLOCK_MS", None)
    site = Site(redis, train={"batch_size": 16})
    clicked, silent, _, untouched, *_ = site.waves(4, [1, None] * 4)
    assert site.commit(site.draw())
    site.run(replaced(clicked, 1), replaced(silent, 2), after=site.ahead)
    queued, *_ = site.waves(1, [1, 1])
    site.run(after=site.ahead)
    site.run(replaced(queued, 0), after=site.ahead)
    site.train(after=site.ahead + 60)

    def archived(*records):
        Archiver(site.lease, store, site.config, Contents()).tend()
        rows = {row["id"]: (row["reward"], row["position_rewards"]) for row in rows_in(store)}
        return [rows[own.id] for own in records]

    assert archived(clicked, silent, untouched, queued) == [
        (1, [0, None]),
        (0, [0, 0, None]),
        (0, None),
        (1, [None]),
    ]
    site.run(replaced(clicked, 1, False), replaced(silent, 2, False), after=site.ahead + 60)
    assert archived(clicked, silent) == [(1, None), (0, None)]
