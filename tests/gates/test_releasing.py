"""Each gate on a real replica, with nobody acting."""

import pytest

from liveloop_core.redis.keys import Keys
from tests.control.live import training
from tests.gates.helpers import Rows
from tests.releases.bandit import BANDIT, actions, decisions, publish, pull
from tests.serving import POLICY
from tests.waiting import wait_for

OFF_POLICY = {"off_policy": {"samples": 300}}


@pytest.fixture
def serve_with_traffic(start_server):
    """A server, and a way to send it 100 steps in which action 1 earns 1."""

    def start(**train):
        server = start_server(**BANDIT, release=OFF_POLICY, train={"batch_size": 100} | train)
        server.policy.sampler.noise.manual_seed(0)

        def send():
            pull(server, 100)
            wait_for(lambda: not server.books()["waiting"], "the trainer")

        return server, send

    return start


def test_the_evaluation_gate_releases_a_better_version_and_rolls_back_a_worse(start_server, tmp_path):
    rows = Rows(tmp_path, [{"observation": [0, 0, at], "do": "answer['action']"} for at in range(5)])
    server = start_server(**BANDIT, release={"evaluation": rows.table})
    server.wait_for_version(publish(server, 1.0))
    publish(server, -1.0)
    wait_for(lambda: len(decisions(server)) == 3, "the second finding")
    assert actions(server) == [
        ("gate_passed", "evaluation", 1),
        ("promoted", "gates", 1),
        ("rolled_back", "evaluation", 2),
    ]
    release = server.policy.registry.release()
    assert (release.version, release.head, len(rows.graded())) == (1, 1, 15)


def test_the_off_policy_gate_rolls_back_a_worse_version_on_the_live_ones_traffic(serve_with_traffic):
    server, send = serve_with_traffic(learning_rate=0.0)
    publish(server, -1.0)
    with training(server):
        for _ in range(3):
            send()
        (decision,) = wait_for(lambda: decisions(server), "the finding")
    assert actions(server) == [("rolled_back", "off_policy", 1)]
    value = decision["evidence"]["candidate"]
    assert value["low"] < 0.269 < value["high"] < 0.4  # the chance of action 1 at log-odds of -1


def test_the_trainers_own_version_is_weighed_only_on_what_came_after_it(serve_with_traffic, redis):
    server, send = serve_with_traffic()
    with training(server):
        weighed = []
        for _ in range(4):
            assert server.status()["version"] == 0
            send()
            weighed.append(redis.hget(Keys(POLICY).estimate, "samples"))
        server.wait_for_version(1)
    assert weighed == [None, b"100", b"200", b"300"]
    assert actions(server) == [("gate_passed", "off_policy", 1), ("promoted", "gates", 1)]
    assert decisions(server)[0]["evidence"]["difference"]["low"] > 0
