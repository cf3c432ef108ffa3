"""A comparison and its rollback on vLLM, with requests under way throughout."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.driving import NEEDS_VLLM, settings_for
from tests.policies.helpers import start_scorer
from tests.releases.bandit import until
from tests.serving import ENDLESS, largest_gap, ok, plain_version, publish
from tests.waiting import wait_for

pytestmark = NEEDS_VLLM


@pytest.mark.long
@pytest.mark.parametrize("rank", [4, 0], ids=["adapter", "full weights"])
def test_a_decline_is_undone_and_no_request_fails(start_server, model, rank):
    train = {"lora_rank": rank}
    server = start_server(model=model, **settings_for("vllm", train=train, release={"keep": 1}))
    scorer = start_scorer(model, train=train)
    weights = {1: publish(server.policy, scorer)}
    server.wait_for_version(1)
    last_of_arm = {}

    def ask(_):
        answer = server.chat(max_tokens=3, logit_bias=ENDLESS)
        ok(server.reward(id=answer["id"], value=int(answer["policy_version"] == 1)))
        return answer

    def traffic():
        with ThreadPoolExecutor(4) as clients:
            answers = list(clients.map(ask, range(16)))
        for shown in (server.inference(answer["id"]) for answer in answers):
            last_of_arm[shown["arm"], shown["policy_version"]] = shown
        return [answer["policy_version"] for answer in answers]

    wait_for(lambda: traffic() and server.status()["watch"]["trend"]["to"] == 1, "a good version")
    for version in (2, 3):
        weights[version] = publish(server.policy, scorer)
    undoing, _ = until(server, "rolled_back", traffic)
    assert (undoing["by"], undoing["version"], undoing["serving"]) == ("watch", 3, 1)
    wait_for(lambda: traffic() and server.policy.versions.held() == [1], "the good version alone")
    assert set(traffic()) == {1}
    for arm, version in (("live", 3), ("earlier", 1), ("live", 1)):
        assert largest_gap(last_of_arm[arm, version], plain_version(model, weights[version])) < 1e-3
