"""A control policy with two actions, of which the second is the good one."""

from itertools import count

import torch

from liveloop_core.gates.decline.watch import read_watch
from liveloop_core.versions import publishing
from liveloop_policies.control.scorer import ControlScorer
from liveloop_policies.weights import ComponentWeights, write_component, write_tensors
from liveloop_proto.v1.version_pb2 import Manifest
from tests.control.arena import BOX
from tests.serving import POLICY, ok
from tests.waiting import wait_for

BANDIT = {
    "kind": "control",
    "hidden_size": 8,
    "observation_space": BOX,
    "action_space": {"type": "discrete", "n": 2},
}
CANARY = {"mode": "canary", "canary": {"share": 0.25, "min_units": 20}}

_episodes = count()


def publish(server, lean):
    """A version whose logit of the good action is `lean` above the other's."""
    policy, scorer = server.policy, ControlScorer(server.policy.config)
    before, parts = policy.registry.release(), {part: scorer.base_tensors(part) for part in scorer.components}
    (bias,) = (name for name, tensor in parts["actor"].items() if tensor.shape == (2,))
    parts["actor"] |= {bias: torch.tensor([0.0, lean])}
    version = before.latest + 1
    stored = {
        part: write_component(policy.registry.store, POLICY, version, ComponentWeights(tensors), None)
        for part, tensors in parts.items()
    }
    manifest = Manifest(
        instance=POLICY, version=version, parent=before.head, base=scorer.base, components=stored
    )
    manifest.optimizer.CopyFrom(write_tensors(policy.registry.store, f"{POLICY}/optimizer", {}))
    publishing.publish(policy.registry, policy.replicas, policy.config, lambda *_: manifest)
    return version


def damage(server, version):
    registry = server.policy.registry
    registry.store.write(registry.manifest(version).components["actor"].weights.path, b"?")


def act(server, steps):
    return ok(server.http.post(f"/v1/policies/{POLICY}/act", json={"steps": steps}))["steps"]


def pull(server, how_many=32, rewarded_at=None):
    """Lone steps, each rewarded by its id. Returns the versions that took them."""
    steps = act(server, [{"observation": [0, 0, 0]}] * how_many)
    rewards = [{"id": step["id"], "value": step["action"]} for step in steps]
    ok((rewarded_at or server).http.post("/v1/rewards", json=rewards))
    return [step["policy_version"] for step in steps]


def play(servers, how_many=32):
    """Episodes of two actions, whose steps go to each server in turn. Returns the versions in each."""
    steps = [{"episode_id": f"e{next(_episodes)}", "observation": [0, 0, 0]} for _ in range(how_many)]
    carried, versions = [{}] * how_many, []
    for number in range(3):
        common = {"step": number, "terminated": number == 2}
        asked = [step | own | common for step, own in zip(steps, carried, strict=True)]
        replies = act(servers[number % len(servers)], asked)
        carried = [{"state": reply.get("state"), "reward": reply["action"]} for reply in replies]
        versions.append([reply["policy_version"] for reply in replies])
    return list(map(set, zip(*versions, strict=True)))


def decisions(server, policy=POLICY):
    return ok(server.http.get(f"/admin/policies/{policy}/decisions"))["decisions"]


def actions(server):
    return [(entry["action"], entry["by"], entry["version"]) for entry in decisions(server)]


def wait_for_canary(version, *servers):
    wait_for(
        lambda: all(s.policy.versions.split.candidate == version for s in servers), f"the canary {version}"
    )


def until(server, action, traffic):
    """Send traffic until the newest decision is this. Returns it, and all that the traffic returned."""
    seen, before = [], len(decisions(server))

    def found():
        seen.extend(traffic())
        return next((entry for entry in decisions(server)[before:] if entry["action"] == action), None)

    def is_stored():
        stored = read_watch(server.policy.client, POLICY)
        number = stored.comparison.number if stored and stored.comparison else 0
        return number == server.policy.registry.release().comparison.number

    decision = wait_for(found, action, 120)
    wait_for(is_stored, "the watch, which is stored just after its decision")
    return decision, seen


def watch(server):
    return server.status()["watch"]


def become_good(server, version, traffic):
    server.wait_for_version(version)

    def is_good():
        traffic()
        found = watch(server)
        return found["good_version"] == version and found["trend"]["to"] is not None

    wait_for(is_good, "a good version")
