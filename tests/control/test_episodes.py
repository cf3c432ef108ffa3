"""Episodes through the real server and log: their states, their ratio, and what they survive."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from liveloop.gym import drive
from tests.control.arena import BOX, Memory
from tests.control.live import client_of, logged, publish, training
from tests.redis_server import RedisServer
from tests.serving import POLICY
from tests.waiting import wait_for

TIGHT = {"type": "box", "shape": [2], "low": -0.01, "high": 0.01}
SEEN = [0.5, -1.0, 2.0]


class Counting(gymnasium.Env):
    """It shows its length and its step, which is also its reward. Odd lengths are time-outs."""

    observation_space, action_space = gymnasium.spaces.Box(0, 99, (3,)), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.at = self.np_random.integers(1, 7), 0
        return self._seen()

    def step(self, action):
        assert action == self.at % 2, "the mask was not kept to"
        self.at += 1
        (seen, info), is_over, is_odd = self._seen(), self.at == self.length, self.length % 2 == 1
        return seen, float(self.at), is_over and not is_odd, is_over and is_odd, info

    def _seen(self):
        info = {"action_mask": np.arange(2) == self.at % 2, "secret": np.float32([self.at + 0.5])}
        return np.float32([self.length, self.at, 0]), info


class Steering(Memory):
    action_space = gymnasium.spaces.Box(-0.01, 0.01, (2,))

    def step(self, action):
        assert action in self.action_space
        seen, _, *rest = super().step(0)
        return seen, float(action[0]), *rest


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_driver_logs_each_episode_as_it_was_played(serve, mode):
    server = serve(critic_observation_space={"type": "box", "shape": [1]}, max_queue=3)
    envs = SyncVectorEnv([Counting] * 4, copy=False, autoreset_mode=mode)
    with client_of(server, "grpc") as client:
        episodes = list(drive(client, POLICY, envs, steps=100, seed=0, critic_observation="secret"))
    found = logged(server)
    assert len(episodes) > 15 and 96 < server.books()["logged"] <= 100
    for episode in episodes:
        rows, steps = found.pop(episode.id), list(range(episode.length + 1))
        assert rows["observation"].tolist() == [[episode.length, at, 0] for at in steps]
        assert rows["step"].tolist() == rows["reward"].tolist() == steps
        assert rows["critic_observation"][:, 0].tolist() == [at + 0.5 for at in steps]
        assert (rows["terminated"][-1], rows["truncated"][-1]) == (episode.terminated, episode.length % 2)
        assert episode.total_reward == sum(steps) and episode.terminated == (episode.length % 2 == 0)
    assert all(rows["truncated"][-1] for rows in found.values())  # those under way at the end


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_a_driver_that_is_interrupted_ends_its_episodes(serve, fault):
    class Failing(Memory):
        def step(self, action):
            if self.left == 1:
                raise fault
            return super().step(action)

    server = serve(network="gru", train={"learning_rate": 0, "max_wait": "100ms"})
    with client_of(server) as client, pytest.raises(fault):
        list(drive(client, POLICY, SyncVectorEnv([Failing] * 4), seed=0))
    assert [rows["truncated"][-1] for rows in logged(server).values()] == [True] * 4
    with training(server):
        wait_for(lambda: not server.books()["waiting"], "the audit")


def test_the_driver_keeps_a_key_that_looks_like_a_mask_of_info(serve):
    space = gymnasium.spaces.Dict(x=Memory.observation_space, _x=Memory.observation_space)

    def make():
        return gymnasium.wrappers.TransformObservation(Memory(), lambda seen: {"x": seen, "_x": seen}, space)

    server = serve(observation_space={"type": "dict", "spaces": {"x": BOX, "_x": BOX}})
    with client_of(server) as client:
        assert list(drive(client, POLICY, SyncVectorEnv([make]), steps=10, seed=0))


def next_state(tensors, network, observation, state):
    """One step of one episode, by the cell's equations."""
    own = {name.removeprefix("body."): tensor.double() for name, tensor in tensors.items()}
    normalised = (torch.tensor(observation) - own["intake.mean"]) / own["intake.spread"]
    features = (own["intake.linear.weight"] @ normalised + own["intake.linear.bias"]).tanh()
    hidden, cell = state.chunk(2) if network == "lstm" else (state, None)
    seen = own["cell.weight_ih_l0"] @ features + own["cell.bias_ih_l0"]
    held = own["cell.weight_hh_l0"] @ hidden + own["cell.bias_hh_l0"]
    if network == "gru":
        reset, keep, _ = (seen + held).sigmoid().chunk(3)
        return (1 - keep) * (seen.chunk(3)[2] + reset * held.chunk(3)[2]).tanh() + keep * hidden
    enter, forget, fresh, leave = (seen + held).chunk(4)
    cell = forget.sigmoid() * cell + enter.sigmoid() * fresh.tanh()
    return torch.cat([leave.sigmoid() * cell.tanh(), cell])


@pytest.mark.parametrize("network", ["lstm", "gru"])
def test_stored_states_match_a_reference_when_environments_end_at_different_times(serve, network):
    server = serve(network=network)
    weights = publish(server).components
    with client_of(server) as client:
        episodes = list(drive(client, POLICY, SyncVectorEnv([Memory] * 4), steps=100, seed=0))
    assert len({episode.length for episode in episodes}) > 1
    for rows in logged(server).values():
        states = torch.zeros(rows["state"].shape[1], dtype=torch.float64)
        for row in rows:
            assert row["state"] == pytest.approx(states.numpy(), abs=1e-5)
            parts = zip(("actor", "critic"), states.chunk(2), strict=True)
            states = torch.cat(
                [next_state(weights[name].tensors, network, row["observation"], own) for name, own in parts]
            )
        assert np.abs(rows["state"][-1]).max() > 0.1


@pytest.mark.parametrize("network", ["mlp", "lstm", "gru", "decision_transformer"])
def test_the_ratio_is_one_through_the_real_log(serve, network):
    train = {"learning_rate": 0, "segment_length": 3, "batch_size": 65536, "max_wait": "100ms"}
    server = serve(network=network, action_space=TIGHT, train=train)
    publish(server)
    target = 1.0 if network == "decision_transformer" else None
    with client_of(server, "grpc") as client:
        list(drive(client, POLICY, SyncVectorEnv([Steering] * 5), steps=200, seed=0, target_return=target))
    with training(server):
        wait_for(lambda: not server.books()["waiting"], "the audit")
    status = server.status()
    print(f"{network}: parity error {status['last_update']['parity_error']:.1e}")
    assert status["inferences"]["dropped"] == {"audit_only": status["inferences"]["logged"]}
    assert status["last_update"]["parity_error"] < 1e-4


def test_an_episode_survives_a_retry_a_swap_another_replica_and_an_outage(serve, tmp_path):
    def act(server, number, **fields):
        step = {"episode_id": "e", "step": number, "observation": SEEN, "reward": number, "state": state}
        with client_of(server) as client:
            (action,) = client.act(POLICY, [step | fields]).steps
        assert not action.error
        return action

    with RedisServer(tmp_path / "redis") as redis:
        train = {"learning_rate": 0, "max_wait": "100ms"}
        one, other = (serve(redis_url=redis.url, network="lstm", train=train) for _ in range(2))
        state = None
        state = act(one, 0).state
        lost, received = act(one, 1), act(other, 1)
        state = received.state
        publish(one)
        state = (swapped := act(one, 2)).state
        one.status(), other.status()
        redis.kill()
        state = act(one, 3).state
        redis.start()
        act(one, 4, terminated=True)
        wait_for(lambda: one.http.get(f"/admin/policies/{POLICY}").is_success, "Redis")
        wait_for(lambda: one.books()["logged"] == 5, "the replay")
        with training(one):
            wait_for(lambda: not one.books()["waiting"], "the audit")
        assert one.books()["dropped"] == {"audit_only": 4, "retried": 1}
        assert [one.inference(each.id)["fate"] for each in (lost, received)] == ["retried", "audit_only"]
        assert swapped.policy_version == 1 and one.status()["episodes"]["total_return"] == 10
        one.close(), other.close()


def test_a_paced_driver_learns_a_cue_and_never_outruns_the_trainer(serve):
    server = serve(network="lstm", hidden_size=64, train={"batch_size": 512, "learning_rate": 3e-3})
    recent = []
    with training(server), client_of(server, "grpc") as client:
        wait_for(lambda: server.status()["trainer_running"], "the trainer")
        for episode in drive(client, POLICY, SyncVectorEnv([Memory] * 16), steps=100_000, seed=0):
            if sum(recent := [*recent[-199:], episode.total_reward]) >= 180:
                break
        books = server.books()
    assert sum(recent) >= 180
    assert books["dropped"].get("outrun", 0) < books["logged"] / 4
