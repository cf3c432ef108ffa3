"""A loop that cannot wait: `liveloop.realtime`, on a real server."""

import asyncio
import math
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from liveloop.realtime import Controller
from liveloop_core.errors import Unavailable
from tests.control.live import client_of, logged, training
from tests.serving import POLICY
from tests.waiting import wait_for

SEEN = [0.5, -1.0, 2.0]
ARM = {"network": "gru", "action_space": {"type": "box", "shape": [1], "low": -1, "high": 1}}
BRAKE = [0.25]


@contextmanager
def trouble(server, controller, kind):
    """Answers come late, or not at all. Only meanwhile is the deadline short enough to be missed."""
    act = server.policy.act
    is_over = threading.Event()
    has_served = threading.Event()

    async def troubled(*arguments):
        if kind == "away":
            raise Unavailable("away")
        reply = await act(*arguments)
        has_served.set()
        await asyncio.to_thread(is_over.wait, 60)
        return reply

    server.policy.act = troubled
    controller._deadline = 0.01 if kind == "late" else 60
    try:
        yield has_served
    finally:
        controller._deadline = 60
        del server.policy.act
        is_over.set()


@pytest.mark.parametrize("transport", ["rest", "grpc"])
def test_an_episode_goes_on_through_late_answers_and_an_outage(serve, transport):
    server = serve(**ARM)
    with client_of(server, transport) as client, Controller(client, POLICY, deadline=60, user="a") as robot:
        name = robot.episode_id

        def tick():
            return robot.act(np.array(SEEN), reward=1, fallback=BRAKE)

        assert tick().policy_version == 0
        with trouble(server, robot, "late") as has_served:
            late = tick()
            # On a loaded machine that request may have been given up before it was sent.
            wait_for(lambda: has_served.is_set() or not robot.act(SEEN, fallback=BRAKE), "the late answer")
        assert (late.action, late.error.code) == (BRAKE, "deadline")
        assert not tick().error
        robot.override([-0.5])
        assert not tick().error
        with trouble(server, robot, "away"):
            assert [tick().error.status for _ in range(3)] == [503] * 3
        assert not tick().error
        with trouble(server, robot, "away"):
            robot.end(SEEN, reward=10, terminated=True)
        assert not tick().error  # which begins the next episode, and takes that end along

    rows = np.delete(logged(server)[name], 1)  # without the try whose answer came late
    assert rows["step"].tolist() == [0, 1, 2, 3, 4]
    assert rows["reward"].tolist() == [0, 2, 1, 4, 10]
    assert rows["fallback"].tolist() == [False, True, False, True, False]
    assert rows["overridden"].tolist() == [False, True, True, True, False]
    assert rows["executed_action"][1:4].ravel().tolist() == [0.25, -0.5, 0.25]
    if transport == "grpc":
        with training(server):
            wait_for(lambda: server.status()["episodes"]["finished"], "the join")
        assert server.status()["episodes"]["total_return"] == 17
        # The operator's override is trained on, and the two fallbacks are not.
        assert server.books()["dropped"] == {"retried": 1, "overridden": 2}


def test_no_refusal_stops_the_loop_or_repeats_itself(serve, caplog):
    server = serve(**ARM)
    with client_of(server) as client, Controller(client, POLICY, deadline=60) as robot:
        name = robot.episode_id
        assert not robot.act(SEEN, fallback=BRAKE).error
        for _ in range(2):
            broken = robot.act([math.nan] * 3, fallback=BRAKE)
            assert (broken.action, broken.error.param) == (BRAKE, "observation")
        assert caplog.text.count("so the fallback runs: observation") == 1
        assert not robot.act(SEEN, fallback=BRAKE).error and robot.episode_id == name
        assert robot.act(SEEN, reward=math.nan, fallback=BRAKE).error.param == "reward"
        assert not robot.act(SEEN, reward=1, fallback=BRAKE).error and robot.episode_id != name
        robot.end(object())  # which cannot be sent, and so must not go along with later steps
        assert "TypeError" in str(robot.act(object(), fallback=BRAKE).error)
        assert not robot.act(SEEN, fallback=BRAKE).error
        for field in ({"terminated": False}, {"executed_action": BRAKE}):
            with pytest.raises(TypeError, match=min(field)):
                robot.act(SEEN, fallback=BRAKE, **field)
        server.close()
        assert robot.act(SEEN, fallback=BRAKE).action == BRAKE
        robot.end(SEEN)
    with pytest.raises(ValueError, match="deadline must be above 0"):
        Controller(client, POLICY, deadline=0)


def test_a_deadline_that_is_always_missed_is_warned_of_once(serve, caplog):
    server = serve(**ARM)
    with (
        client_of(server) as client,
        Controller(client, POLICY, deadline=60) as robot,
        trouble(server, robot, "late"),
    ):
        warnings = []
        for _ in range(12):
            assert robot.act(SEEN, fallback=BRAKE).error.code == "deadline"
            warnings.append(caplog.text.count("so the fallback runs: no answer within 0.01 s"))
    assert warnings == [0] * 10 + [1, 1]
