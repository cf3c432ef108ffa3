"""A deleted episode and a Decision Transformer's replay buffer."""

from liveloop import Client
from liveloop_policies.control.hindsight.replay import from_tensor
from liveloop_policies.weights import read_tensors
from tests.control.stepping import HINDSIGHT, SPACES
from tests.diffusion.pipelines import training
from tests.serving import POLICY
from tests.waiting import wait_for


def play(client, name, length, reward):
    told = {"target_return": 1.0}
    for number in range(length + 1):
        step = {"episode_id": name, "step": number, "observation": [0] * 4, "terminated": number == length}
        (action,) = client.act(POLICY, [step | told]).steps
        told = {"reward": reward, "state": action.state}


def test_a_deleted_episode_leaves_the_buffer_and_a_later_one_of_its_name_stays(start_server, store):
    train = {"batch_size": 8, "windows": 4, "minibatches": 1, "learning_rate": 1e-6}
    server = start_server(kind="control", **SPACES, **HINDSIGHT, train=train)
    registry = server.policy.registry

    def lengths_after(names, length):
        for at, name in enumerate(names):
            play(client, name, length, float(at))
        with training(server):  # anew, so that the buffer comes from the store
            wait_for(lambda: not server.books()["waiting"], "the update")
        state = read_tensors(store, registry.manifest(registry.release().head).optimizer)
        return sorted(rows - 1 for rows, _ in from_tensor(state["hindsight/index"]))

    with Client(server.url) as client:
        assert lengths_after(["hers", "other"], 4) == [4, 4]
        client.delete(POLICY, episode_id="hers")
        assert lengths_after(["hers", "third"], 5) == [4, 5, 5]
        assert lengths_after(["fourth", "fifth"], 6) == [4, 5, 5, 6, 6]
