"""`act`, over both transports."""

import asyncio
import base64
import math
from collections import Counter

import grpc
import numpy as np
import pytest

from liveloop import AsyncClient, LiveloopError, _carried
from liveloop_proto.v1.inference_pb2 import ActRequest
from liveloop_proto.v1.inference_pb2_grpc import InferenceStub
from liveloop_proto.v1.tensor_pb2 import Tensor
from tests.control.arena import BOX
from tests.control.live import client_of, logged, publish, training
from tests.serving import POLICY, refusal
from tests.waiting import wait_for

SEEN = [0.5, -1.0, 2.0]
TRANSPORTS = ["rest", "grpc"]
NESTED = {
    "type": "dict",
    "spaces": {
        "picture": {"type": "box", "shape": [2, 2]},
        "gear": {"type": "discrete", "n": 3},
        "more": {"type": "dict", "spaces": {"dials": {"type": "multi_discrete", "nvec": [2, 4]}}},
    },
}
TIGHT = {"type": "box", "shape": [1, 2], "low": [-0.01, 3.0], "high": [0.01, 3.1]}


@pytest.mark.parametrize(
    ("space", "observation", "action", "shape"),
    [
        (BOX, np.float32(SEEN), TIGHT, (1, 2)),
        ({"type": "discrete", "n": 5}, 4, {"type": "multi_discrete", "nvec": [2, 3]}, (2,)),
        ({"type": "multi_discrete", "nvec": [2, 3]}, np.array([1, 2]), {"type": "discrete", "n": 4}, ()),
        (NESTED, {"picture": np.eye(2), "gear": 2, "more": {"dials": [1, 3]}}, TIGHT, (1, 2)),
    ],
)
def test_both_transports_give_the_same_actions(serve, space, observation, action, shape):
    server = serve(observation_space=space, action_space=action, network="gru")
    publish(server)
    found = []
    for transport in TRANSPORTS:
        server.policy.sampler.noise.manual_seed(0)
        with client_of(server, transport) as client:
            steps = [{"episode_id": f"{transport}{at}", "step": 0, "observation": observation} for at in "ab"]
            first = client.act(POLICY, steps).steps
            then = client.act(POLICY, [steps[0] | {"step": 1}, steps[1] | {"step": 1, "truncated": True}])
        found.append([(each.action, each.logprob, each.policy_version) for each in first + then.steps])
    assert found[0] == found[1] and found[0][3] == (None, None, 1)
    assert all(np.shape(action) == shape and math.isfinite(logprob) for action, logprob, _ in found[0][:3])
    assert server.books()["logged"] == 6


def test_actions_keep_to_their_bounds_and_the_sample_is_what_is_logged(serve):
    server = serve(action_space=TIGHT)
    with client_of(server) as client:
        steps = [{"episode_id": str(at), "step": 0, "observation": SEEN} for at in range(200)]
        given = np.float32([each.action[0] for each in client.act(POLICY, steps).steps])
    sampled = np.concatenate(list(logged(server).values()))["action"]
    assert (given != sampled).any()
    assert (given == sampled.clip(np.float32(TIGHT["low"]), np.float32(TIGHT["high"]))).all()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_masks_and_candidates_limit_the_choice(serve, transport):
    server = serve(action_space=None, candidates={"features": 2, "max": 5})
    step = {"observation": SEEN, "candidates": [[0, 1], [1, 0], [1, 1]]}
    with client_of(server, transport) as client:
        actions = client.act(POLICY, [step] * 100 + [step | {"action_mask": [1, 0, 1]}] * 100).steps
        (none,) = client.act(POLICY, [step | {"action_mask": [0, 0, 0]}]).steps
    assert {each.action for each in actions[:100]} == {0, 1, 2}
    assert {each.action for each in actions[100:]} == {0, 2}
    assert actions[-1].logprob == pytest.approx(math.log(1 / 2), abs=0.05)
    assert "allows no action" in str(none.error)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_bad_step_is_named_and_spoils_nothing(serve, transport):
    server = serve(network="lstm")
    with client_of(server, transport) as client:
        first = {"episode_id": "e", "step": 0, "observation": SEEN}
        state = client.act(POLICY, [first]).steps[0].state
        flipped = bytearray(base64.b64decode(state))
        flipped[20] ^= 1
        good = first | {"step": 1, "state": state}
        spoilt = [
            ("observation", {"observation": [1, 2]}),
            ("observation", {"observation": [SEEN]}),
            ("observation", {"observation": [1, "2", 3]}),
            ("observation", {"observation": [1, math.nan, 3]}),
            ("observation", {"observation": [1, 1e39, 3]}),
            ("observation", {"observation": None}),
            ("reward", {"reward": math.inf}),
            ("step", {"step": -1}),
            ("step", {"step": 1.5}),
            ("state", {"state": base64.b64encode(flipped).decode()}),
            ("state", {"state": state[:-8]}),
            ("state", {"state": "not base64!"}),
            ("state", {"state": None}),
            ("state", {"episode_id": "another"}),
            ("state", {"step": 2}),
            ("episode_id", {"episode_id": "e" * 257}),
            ("executed_action", {"executed_action": 2}),
            ("action_mask", {"action_mask": [1, 1, 1]}),
            ("target_return", {"target_return": 1}),
            ("attention", {"attention": True}),
            ("rewrad", {"rewrad": 1}),
        ]
        *refused, kept = client.act(POLICY, [good | change for _, change in spoilt] + [good]).steps
    assert [each.error.param for each in refused] == [name for name, _ in spoilt]
    assert all(each.error.param in str(each.error) and each.action is None for each in refused)
    assert kept.action in (0, 1) and not kept.error
    assert server.books()["logged"] == 2


def test_a_request_that_is_wrong_as_a_whole_is_refused(serve):
    server = serve(max_queue=3)
    for transport in TRANSPORTS:
        with client_of(server, transport) as client:
            for policy, count, code in ((POLICY, 4, "too_many_steps"), ("other", 1, "model_not_found")):
                with pytest.raises(LiveloopError) as caught:
                    client.act(policy, [{"observation": SEEN}] * count)
                assert caught.value.code == code
    assert refusal(server.post_chat(), 400)["code"] == "wrong_kind"


def test_deterministic_steps_repeat_and_uncaptured_ones_are_not_logged(serve):
    server = serve()
    publish(server)
    with client_of(server) as client:
        steps = [{"observation": SEEN, "deterministic": True}] * 20
        assert len({each.action for each in client.act(POLICY, steps).steps}) == 1
        (unlogged,) = client.act(f"{POLICY}@0", steps[:1], capture=False).steps
        assert (unlogged.policy_version, client.reward(unlogged.id, 1).reason) == (0, "not_captured")
    with training(server):
        wait_for(lambda: not server.books()["waiting"], "the join")
    assert server.books() == {"logged": 20, "waiting": 0, "trained": 0, "dropped": {"greedy": 20}}


def test_only_an_action_that_differs_counts_as_overridden(serve):
    server = serve()
    with client_of(server) as client:
        steps = [{"episode_id": name, "step": 0, "observation": SEEN} for name in ("same", "other")]
        same, other = (each.action for each in client.act(POLICY, steps).steps)
        executed = zip(steps, (same, 1 - other), strict=True)
        client.act(POLICY, [step | {"step": 1, "executed_action": action} for step, action in executed])
    assert {name: rows["overridden"][1] for name, rows in logged(server).items()} == {"same": 0, "other": 1}


def test_the_steps_of_many_callers_share_a_batch(serve, monkeypatch):
    server, sizes = serve(), Counter()
    act = server.policy.sampler.act
    monkeypatch.setattr(
        server.policy.sampler, "act", lambda rows, *rest: sizes.update([len(rows)]) or act(rows, *rest)
    )

    async def play(client, name):
        for number in range(5):
            step = {"episode_id": name, "step": number, "observation": SEEN}
            assert not (await client.act(POLICY, [step])).steps[0].error

    async def crowd():
        async with AsyncClient(f"grpc://{server.grpc_address}") as client:
            await asyncio.gather(*(play(client, str(name)) for name in range(64)))

    asyncio.run(crowd())
    assert max(sizes) > 1
    assert all((rows["follows"][1:] == rows["attempt"][:-1]).all() for rows in logged(server).values())


def test_one_stream_carries_raw_tensors_and_outlives_a_bad_one(serve):
    server, data = serve(), np.float32([SEEN, SEEN]).tobytes()

    def request(data):
        message = ActRequest(policy=POLICY, count=2)
        message.tensors.add(name="observation", tensor=Tensor(dtype="F32", shape=[2, 3], data=data))
        return message

    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        replies = list(InferenceStub(channel).Act(map(request, (data, data[:-1], data))))
    assert [[error.param for error in reply.errors] for reply in replies] == [[], ["observation"] * 2, []]
    assert (replies[2].actions.dtype, replies[2].actions.shape, len(replies[2].ids)) == ("I64", [2], 2)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_transformer_counts_its_target_down_and_shows_its_attention(serve, transport):
    server = serve(network="decision_transformer", transformer={"context": 2})
    step = {"episode_id": "e", "step": 0, "observation": SEEN}
    with client_of(server, transport) as client:
        assert client.act(POLICY, [step]).steps[0].error.param == "target_return"
        client.act(POLICY, [step | {"target_return": 10}])
        (action,) = client.act(POLICY, [step | {"step": 1, "reward": 3, "attention": True}]).steps
    attention = np.array(action.attention)
    assert attention.shape == (2, 2, 6, 6) and ((attention > 0) == np.tri(6, dtype=bool)).all()
    carried = np.frombuffer(base64.b64decode(action.state)[:-4], server.policy._states.contents)
    assert carried["network"].reshape(2, -1)[:, 0].tolist() == [10, 7]


def test_a_long_context_shows_the_attention_of_fewer_steps(serve, monkeypatch):
    monkeypatch.setattr("liveloop_server.control.checking.MAX_ATTENTION", 2 * (2 * 2 * 6 * 6))
    step = {"observation": SEEN, "target_return": 1, "attention": True}
    with client_of(serve(network="decision_transformer", transformer={"context": 2})) as client:
        *shown, refused = client.act(POLICY, [step] * 3).steps
    assert all(each.attention for each in shown) and "at most 2" in str(refused.error)


def test_the_client_carries_states_for_a_repeated_step_and_only_so_many(serve, monkeypatch):
    monkeypatch.setattr(_carried, "MAX_BYTES", 3500)  # two episodes

    def error(name, number):
        step = {"episode_id": name, "step": number, "observation": SEEN}
        return client.act(POLICY, [step]).steps[0].error

    with client_of(serve(network="lstm")) as client:
        assert not any(error("a", number) for number in (0, 1, 1, 2))
        assert not any(error(name, number) for name in "bc" for number in (0, 1))
        assert "state is missing" in str(error("a", 3)) and not error("b", 2)
