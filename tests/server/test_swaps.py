import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from liveloop_core.errors import ConfigError
from liveloop_core.versions.store import Store
from liveloop_policies.language.checkpoint import COMPONENT
from liveloop_policies.weights import read_tensors, write_tensors
from liveloop_server.versions import MAX_FIXED
from tests.policies.helpers import merged, paused
from tests.serving import ENDLESS, HELLO, POLICY, Server, largest_gap, ok, publish, refusal
from tests.tiny_models import build_tiny_model
from tests.waiting import wait_for


def stream(server, model=POLICY, **fields):
    return server.openai.chat.completions.create(
        model=model, messages=HELLO, stream=True, logit_bias=ENDLESS, **{"max_tokens": 6} | fields
    )


def held(server):
    return set(server.policy.sampler._engine._adapters)


def test_50_swaps_under_16_streaming_clients(server, probing_scorer, folder, reference):
    done, answered = threading.Event(), []

    def keep_asking(number):
        # Seeded, or in time a token is drawn at a tie for 40th place, which rounding breaks either way.
        options = {"temperature": 0.6 + number / 20, "seed": number, "extra_body": {"top_k": 40}}
        while not done.is_set():
            chunks = list(stream(server, max_tokens=8 + number, **options))
            assert chunks[-1].choices[0].finish_reason == "length"
            (version,) = {chunk.policy_version for chunk in chunks}
            answered.append((chunks[0].id, version))

    models = {0: reference}
    with ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(keep_asking, number) for number in range(16)]
        try:
            for version in range(1, 51):
                weights = publish(server.policy, probing_scorer)
                wait_for(lambda: any(v == version for _, v in answered), "an answer from it")  # noqa: B023
                models[version] = weights
        finally:
            done.set()
    for client in clients:
        client.result()
    models |= {version: merged(folder, weights) for version, weights in models.items() if version}
    assert server.books()["logged"] == len(answered)
    gaps = []
    for inference_id, version in answered:
        record = server.inference(inference_id)
        assert record["policy_version"] == version
        gaps.append(largest_gap(record, models[version]))
    print(f"{len(answered)} requests, largest gap {max(gaps):.2g}")
    assert max(gaps) < 1e-4
    assert largest_gap(record, models[version - 1]) > 1e-2, "the check cannot tell versions apart"
    wait_for(lambda: held(server) == {50}, "old versions to be dropped")


def test_reload_pins_and_resume_follows_again(server, start_server, probing_scorer):
    other = start_server()
    for _ in range(2):
        publish(server.policy, probing_scorer)
    reply = ok(server.act("reload", version=1))
    assert (reply["pinned"], [replica["version"] for replica in reply["replicas"]]) == (True, [1, 1])
    publish(server.policy, probing_scorer)
    other.policy.follower.sync()
    assert other.chat()["policy_version"] == 1
    assert (other.status()["latest_version"], other.status()["components"]) == (3, {COMPONENT: 1})
    assert ok(other.act("resume"))["version"] == server.chat()["policy_version"] == 3
    assert refusal(server.act("reload", version=9), 404)["code"] == "version_not_found"


def test_each_rollback_goes_one_further_back(server, probing_scorer):
    for _ in range(3):
        publish(server.policy, probing_scorer)
    assert [ok(server.act("rollback"))["version"] for _ in range(3)] == [2, 1, 0]
    assert "nothing was released before" in refusal(server.act("rollback"), 409)["message"]
    assert ok(server.act("rollback", to=2))["version"] == server.chat()["policy_version"] == 2
    publish(server.policy, probing_scorer)
    assert [(v["version"], v["parent"]) for v in server.versions()] == [
        (0, None),
        (1, 0),
        (2, 1),
        (3, 2),
        (4, 2),
    ]


def test_fixed_versions_are_served_beside_the_live_one_up_to_a_limit(server, probing_scorer, folder):
    weights = [publish(server.policy, probing_scorer) for _ in range(MAX_FIXED + 2)]
    server.wait_for_version(MAX_FIXED + 2)
    record = server.inference(server.chat(model=f"{POLICY}@2")["id"])
    assert record["policy_version"] == 2
    assert largest_gap(record, merged(folder, weights[1])) < 1e-4
    for version in range(1, MAX_FIXED + 1):
        server.chat(model=f"{POLICY}@{version}")
    with ExitStack() as streams, paused(server.policy.sampler):
        for version in range(1, MAX_FIXED + 1):
            streams.enter_context(stream(server, f"{POLICY}@{version}"))
        assert "cannot be held" in refusal(server.post_chat(model=f"{POLICY}@0"), 409)["message"]
    wait_for(lambda: server.post_chat(model=f"{POLICY}@0").is_success, "a place to come free")
    assert len(held(server)) == MAX_FIXED + 1


def overwrite(change):
    def spoil(store, component, _):
        store.write(component.weights.path, change(store.read(component.weights.path)))

    return spoil


def rewrite(change):
    def spoil(store, component, _):
        tensors = dict(
            change(name, tensor) for name, tensor in read_tensors(store, component.weights).items()
        )
        component.weights.CopyFrom(write_tensors(store, "spoilt", tensors))

    return spoil


SPOILERS = {
    "truncated": overwrite(lambda data: data[:-4]),
    "checksum": overwrite(lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "missing": lambda store, component, _: store.delete(component.weights.path),
    "non-finite": rewrite(lambda name, tensor: (name, tensor / 0)),
    "shape": rewrite(lambda name, tensor: (name, tensor[1:])),
    "binds to no layer": rewrite(lambda name, tensor: (name.replace("layers", "blocks"), tensor)),
    "probes": rewrite(lambda name, tensor: (name, tensor * 1.5)),
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_a_bad_version_is_refused_and_the_old_one_serves_on(
    server, start_server, probing_scorer, store, reason
):
    publish(server.policy, probing_scorer)
    server.wait_for_version(1)
    publish(server.policy, probing_scorer, lambda m: SPOILERS[reason](store, m.components[COMPONENT], m))
    assert reason in wait_for(lambda: server.status()["replicas"][0]["error"], "the refusal")
    assert reason in refusal(server.act("reload", version=2), 409)["message"]
    assert not server.status()["pinned"]
    assert server.chat()["policy_version"] == start_server().chat()["policy_version"] == 1


def test_a_reload_names_the_replica_that_fails(server, probing_scorer, folder, shared_redis, tmp_path):
    astray = Server(folder, shared_redis.url, Store(str(tmp_path / "elsewhere")), tmp_path / "other.sqlite")
    try:
        publish(server.policy, probing_scorer)
        message = refusal(server.act("reload", version=1), 409)["message"]
        assert astray.service.replica_id in message and "missing from the store" in message
    finally:
        astray.close()


def test_another_base_model_under_the_same_name_is_refused(server, start_server, tmp_path):
    with pytest.raises(ConfigError, match="other weights"):
        start_server(model=build_tiny_model(tmp_path / "other", seed=1))
