"""Every kind of space through a server, over both transports, and through its trainer."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Text, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from liveloop.gym import drive
from liveloop_policies.control.flat import category_hash
from tests.control.live import client_of, training
from tests.serving import POLICY

TRANSPORTS = ("rest", "grpc")
FRAME = np.arange(16 * 16 * 3).astype(np.uint8).reshape(16, 16, 3)
BIG_ID = 2**53 + 1  # no float holds it


class Everything(gymnasium.Env):
    observation_space = Dict(
        arm=Tuple([Box(-1, 1, (2,)), Discrete(3, start=-1), Dict(lamps=MultiBinary((2, 2)))]),
        eyes=Tuple([Box(0, 255, (16, 16, 3), np.uint8), Box(0, 255, (2, 16, 16), np.uint8)]),
        order=Text(4),
    )
    action_space = Dict(
        grip=MultiBinary(2), move=Tuple([Box(-0.1, 0.1, (2,), np.float64), Discrete(3, start=5)])
    )

    def reset(self, seed=None, options=None):
        self.left = 5
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.left -= 1
        return self.observation_space.sample(), float(action["grip"][0]), not self.left, False, {}


gymnasium.register("Everything-v0", Everything)


def served_rows(server, monkeypatch):
    """Fills with the rows that reach the networks."""
    rows = []
    act = server.policy.sampler.act
    monkeypatch.setattr(
        server.policy.sampler, "act", lambda own, *rest: rows.extend(own.copy()) or act(own, *rest)
    )
    return rows


def replies(server, steps):
    """The actions and the errors, which are the same over both transports."""
    found = []
    for transport in TRANSPORTS:
        server.policy.sampler.noise.manual_seed(0)
        with client_of(server, transport) as client:
            answers = client.act(POLICY, steps).steps
        found.append([own.error.param if own.error else own.action for own in answers])
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize("network", ["mlp", pytest.param("lstm", marks=pytest.mark.long)])
def test_an_environment_with_every_space_is_driven_and_trained(serve, network):
    server = serve(
        env=f"{__name__}:Everything-v0",
        network=network,
        train={"batch_size": 60, "passes": 1, "critic_epochs": 2},
    )
    with training(server):
        for transport, mode in zip(
            TRANSPORTS, (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP), strict=True
        ):
            with client_of(server, transport) as client:
                envs = SyncVectorEnv([Everything] * 4, autoreset_mode=mode)
                assert len(list(drive(client, POLICY, envs, steps=40, pace=False))) == 8
        server.wait_for_version(1)
    assert not server.books()["dropped"]


def test_nested_steps_reach_the_networks_as_they_were_sent(serve, monkeypatch):
    server = serve(env=f"{__name__}:Everything-v0")
    rows = served_rows(server, monkeypatch)
    grey = FRAME.transpose(2, 0, 1)[:2]  # not contiguous
    arm = ([0.5, 0.25], -1, {"lamps": np.eye(2, dtype=np.int8)})
    seen = {"arm": arm, "eyes": (FRAME, grey), "order": "left"}
    good = [seen, seen | {"eyes": [FRAME.tolist(), list(grey)]}]
    spoilt = [
        ("observation.arm.1", {"arm": (arm[0], 2, arm[2])}),
        ("observation.arm.1", {"arm": (arm[0], None, arm[2])}),
        ("observation.arm.0", {"arm": ([0.5, math.nan], *arm[1:])}),
        ("observation.arm", {"arm": (*arm, 1)}),
        ("observation.arm.0", {"arm": ([0.5, None], *arm[1:])}),
        ("observation.arm.0", {"arm": (np.ma.masked_invalid([0.5, math.nan]), *arm[1:])}),
        ("observation.eyes.0", {"eyes": (np.ma.masked_equal(FRAME, 0), grey)}),
        ("observation.arm", {"arm": 1}),
        ("observation.eyes.0", {"eyes": (FRAME / 255, grey)}),
        ("observation.eyes.0", {"eyes": (FRAME.transpose(2, 0, 1), grey)}),
        ("observation.order", {"order": "x" * 257}),
        ("observation.order", {"order": 1.5}),
    ]
    found = replies(server, [{"observation": own} for own in good + [seen | own for _, own in spoilt]])
    assert found[2:] == [param for param, _ in spoilt]
    assert all(own.keys() == {"grip", "move"} and own["move"][1] in (5, 6, 7) for own in found[:2])
    assert len(rows) == 4
    for row in rows:
        assert row["pictures"].tobytes() == FRAME.tobytes() + grey.tobytes()
        np.testing.assert_equal(row["observation"], [0.5, 0.25, 0, 1, 0, 0, 1, category_hash("left")])

    broken = [{"uint8": "AAAA", "shape": [16, 16, 3]}, {"uint8": 1, "shape": [1]}, {"shape": "x"}, "AAAA"]
    body = {"steps": [{"observation": {"eyes": [own, None]}} for own in broken]}
    refused = server.http.post(f"/v1/policies/{POLICY}/act", json=body).json()["steps"]
    assert {own["error"]["param"] for own in refused} == {"observation.eyes.0"}

    for transport in TRANSPORTS:
        with client_of(server, transport) as client:
            steps = [{"episode_id": transport + name, "step": 0, "observation": seen} for name in "abc"]
            told = [own.action for own in client.act(POLICY, steps).steps]
            executed = [told[0], told[1] | {"move": [[0, 0], 7]}, {"grip": [0, 1]}]
            later = [
                step | {"step": 1, "executed_action": own} for step, own in zip(steps, executed, strict=True)
            ]
            assert client.act(POLICY, later).steps[2].error.param == "executed_action.move.0"
        assert [row["overridden"] for row in rows[-2:]] == [False, True]
        assert rows[-1]["executed_action"][2:].tolist() == [0, 0, 2]


def test_a_shops_strings_and_gaps_reach_the_networks_and_a_list_comes_back(serve, monkeypatch):
    tags = {"type": "category", "shape": [2], "buckets": 16}
    customer = {"age": "number", "country": tags | {"shape": []}, "viewed": tags}
    features = {"id": tags | {"shape": []}, "price": "number", "tags": tags}
    server = serve(
        observation_space={"type": "dict", "spaces": customer},
        action_space=None,
        candidates={"features": features, "max": 4, "show": 3},
    )
    rows = served_rows(server, monkeypatch)
    items = [{"id": BIG_ID, "tags": ["new"]}, {"id": "b", "price": 2.5, "tags": ["old", 7]}]
    step = {"observation": {"country": "fr", "viewed": ["b", BIG_ID]}, "candidates": items}
    columns = {"id": [BIG_ID, "b"], "price": [None, 2.5], "tags": [["new"], ["old", "7"]]}
    bare = {"observation": {"viewed": []}, "candidates": [{"id": BIG_ID}, {}]}
    spoilt = [
        ("candidates", []),
        ("candidates", [[1, 2]]),
        ("candidates.colour", [{"id": 1, "colour": "red"}]),
        ("candidates.price", [{"price": "cheap"}]),
        ("candidates.price", [{"price": math.nan}]),
        ("candidates.price", {"id": [1, 2], "price": [1]}),
        ("candidates.tags", [{"tags": ["a", "b", "c"]}]),
    ]
    found = replies(
        server,
        [step, step | {"candidates": columns}, bare] + [step | {"candidates": own} for _, own in spoilt],
    )
    assert [sorted(own) for own in found[:3]] == [[0, 1]] * 3
    assert found[3:] == [param for param, _ in spoilt]
    fr, b, big, new, old, seven = map(category_hash, ("fr", "b", str(BIG_ID), "new", "old", "7"))
    for row in rows[:2] + rows[3:5]:
        np.testing.assert_equal(row["observation"], [math.nan, fr, b, big])
        np.testing.assert_equal(row["candidates"][:2], [[big, math.nan, new, 0], [b, 2.5, old, seven]])
    for row in (rows[2], rows[5]):
        np.testing.assert_equal(row["observation"], [math.nan, 0, 0, 0])
        np.testing.assert_equal(row["candidates"][:2], [[big, math.nan, 0, 0], [0, math.nan, 0, 0]])

    later = step | {"episode_id": "e", "step": 1}
    shown = replies(server, [later | {"executed_action": own} for own in ([1, 1], [4], [1])])
    assert shown[:2] == ["executed_action"] * 2 and rows[-1]["executed_action"].tolist() == [2, 0, 0]


def test_a_box_takes_null_where_there_are_candidates(serve, monkeypatch):
    seen = {"type": "tuple", "parts": ["number", {"type": "box", "shape": [2]}]}
    server = serve(observation_space=seen, action_space=None, candidates={"features": 2, "max": 2})
    rows = served_rows(server, monkeypatch)
    assert replies(server, [{"observation": [None, [1, None]], "candidates": [[None, 2]]}]) == [0]
    for row in rows:
        np.testing.assert_equal(row["observation"], [math.nan, 1, math.nan])
        np.testing.assert_equal(row["candidates"][0], [math.nan, 2])


def test_a_robots_earlier_callers_are_served_once_its_spaces_have_grown(serve, monkeypatch):
    def joints(count):
        return {"type": "box", "shape": [count]}

    camera = {"type": "picture", "shape": [16, 16, 3]}
    serve(observation_space=camera, critic_observation_space=joints(2)).close()
    grown = {"type": "dict", "spaces": {"unnamed": camera, "grip": joints(1)}}
    server = serve(observation_space=grown, critic_observation_space=joints(3))
    rows = served_rows(server, monkeypatch)

    sent = ([1, 2], [1, None], [1, 2, None], [1])
    found = replies(server, [{"observation": FRAME, "critic_observation": own} for own in sent])

    assert found[1:] == ["critic_observation"] * 3 and len(rows) == 2
    for row in rows:
        assert row["pictures"].tobytes() == FRAME.tobytes()
        np.testing.assert_equal([*row["observation"], *row["critic_observation"]], [math.nan, 1, 2, math.nan])


def test_a_transformer_takes_tuples_and_mixed_actions_but_no_gap(serve):
    parts = [{"type": "box", "shape": [1], "low": 0, "high": 1}, {"type": "multi_binary", "n": 2}]
    space = {"type": "tuple", "parts": parts}
    server = serve(observation_space=space, action_space=space, network="decision_transformer")
    steps = [{"observation": [[own], [0, 1]], "target_return": 1} for own in (0.5, None)]
    (amount, bits), refused = replies(server, steps)
    assert 0 <= amount[0] <= 1 and set(bits) <= {0, 1} and refused == "observation.0"
