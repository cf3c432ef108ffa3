import asyncio
import io
import tarfile

import pytest

from liveloop_policies.critic import CRITIC
from liveloop_policies.weights import Weights, write_component
from tests.policies.choosing import choice, reference_value, with_critic
from tests.policies.helpers import finish, prompt, request, start_scorer
from tests.serving import POLICY, plain_version, publish
from tests.waiting import wait_for


def publish_with_critic(policy, scorer):
    def add(manifest):
        critic = with_critic(Weights(manifest.version), 32).components[CRITIC]
        stored = write_component(policy.registry.store, policy.name, manifest.version, critic)
        manifest.components[CRITIC].CopyFrom(stored)

    weights = with_critic(publish(policy, scorer, add), 32)
    wait_for(lambda: policy.versions.live == weights.version, "the swap")
    return weights


def served_values(policy):
    async def run():
        requests = [request(prompt(9), n=2), choice(prompt(9))]
        return [await finish(policy.sampler.begin(asked, policy.versions.live)) for asked in requests]

    return [value for record in asyncio.run(run()) for output in record.outputs for value in output.values]


@pytest.mark.parametrize("rank", [4, 0])
def test_a_critic_comes_and_goes_with_its_version(start_server, folder, rank):
    train = {"lora_rank": rank}
    server, scorer = start_server(train=train), start_scorer(folder, train=train)
    for _ in range(2):
        weights = publish_with_critic(server.policy, scorer)
        expected = [reference_value(plain_version(folder, weights), weights, prompt(9))] * 3
        assert served_values(server.policy) == pytest.approx(expected, abs=1e-3)
    wait_for(lambda: list(server.policy.sampler._critics._held) == [2], "the old critic to go")
    exported = server.http.get(f"/admin/policies/{POLICY}/versions/2/export")
    with tarfile.open(fileobj=io.BytesIO(exported.content)) as tar:
        (name,) = (name for name in tar.getnames() if name.endswith(".safetensors"))
        assert b"hidden.weight" not in tar.extractfile(name).read()
    server.close()

    server = start_server(train=train)  # to which a critic's snapshot must not look like full weights
    assert served_values(server.policy) == pytest.approx(expected, abs=1e-3)
    publish(server.policy, scorer)
    server.wait_for_version(3)
    assert served_values(server.policy) == []


def test_policies_that_share_an_engine_keep_their_own_critics(start_server, probing_scorer, folder):
    server = start_server(others={"twin": {}})
    twin = server.service.policies["twin"]
    publish(server.policy, probing_scorer)
    server.wait_for_version(1)
    weights = publish_with_critic(twin, probing_scorer)
    expected = reference_value(plain_version(folder, weights), weights, prompt(9))
    assert served_values(twin) == pytest.approx([expected] * 3, abs=1e-3)
    assert served_values(server.policy) == []
