from concurrent.futures import ThreadPoolExecutor

import pytest

from liveloop_core.config import TrainConfig
from liveloop_core.errors import ConfigError
from tests.policies.helpers import start_scorer
from tests.serving import ENDLESS, HELLO, POLICY, largest_gap, ok, plain_version, publish, refusal
from tests.tiny_models import reference_logprobs
from tests.waiting import wait_for

FULL = {"train": {"lora_rank": 0}}


@pytest.fixture(scope="module")
def scorer(folder):
    return start_scorer(folder, train=TrainConfig(lora_rank=0))


@pytest.fixture
def begin_slowly(monkeypatch):
    """Starts a stream whose engine takes no third step until the function that comes with it is called."""

    def begin(server, **fields):
        engine, steps, allowed = server.policy.sampler._engine, [], [2]
        step = engine._step
        monkeypatch.setattr(
            engine, "_step", lambda: [] if len(steps) >= allowed[0] else steps.append(1) or step()
        )
        stream = server.openai.chat.completions.create(
            **{"model": POLICY} | fields, messages=HELLO, stream=True, logit_bias=ENDLESS, max_tokens=10
        )
        wait_for(lambda: len(steps) == 2, "two tokens")
        return stream, lambda: allowed.__setitem__(0, 10**9)

    return begin


@pytest.mark.parametrize(("swap", "model"), [("drain", POLICY), ("in_flight", f"{POLICY}@0")])
def test_a_drain_lets_running_requests_end_while_arrivals_queue(
    start_server, scorer, begin_slowly, folder, reference, swap, model
):
    server = start_server(**FULL, swap=swap, max_running=1, max_queue=0)
    stream, carry_on = begin_slowly(server, model=model)
    weights, versions = publish(server.policy, scorer), server.policy.versions
    wait_for(lambda: versions._arrivals is not None, "the drain")
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(server.chat)
        wait_for(lambda: versions._arrivals, "an arrival")
        assert "swapped" in refusal(server.post_chat(), 429)["message"]
        carry_on()
    old, new = server.inference(list(stream)[-1].id), server.inference(queued.result()["id"])
    assert (old["choices"][0]["versions"], new["policy_version"]) == ([{"start": 0, "version": 0}], 1)
    assert largest_gap(old, reference) < 1e-4
    assert largest_gap(new, plain_version(folder, weights)) < 1e-4


def test_in_flight_each_span_names_its_version(start_server, scorer, begin_slowly, folder, reference):
    server = start_server(**FULL, swap="in_flight")
    stream, carry_on = begin_slowly(server)
    weights = publish(server.policy, scorer)
    server.wait_for_version(1)
    carry_on()
    record = server.inference(list(stream)[-1].id)
    (choice,) = record["choices"]
    assert choice["versions"] == [{"start": 0, "version": 0}, {"start": 2, "version": 1}]
    old, new = (
        reference_logprobs(model, record["prompt_token_ids"], choice["token_ids"], logit_bias=ENDLESS)
        for model in (reference, plain_version(folder, weights))
    )
    assert choice["logprobs"] == pytest.approx(old[:2] + new[2:], abs=1e-4)


def test_failed_probes_put_the_old_weights_back(start_server, scorer, folder):
    def spoil(manifest):
        manifest.probes[0].outputs[0].logprobs[0] -= 1

    server = start_server(**FULL)
    weights = publish(server.policy, scorer)
    server.wait_for_version(1)
    publish(server.policy, scorer, spoil)
    assert "probes" in refusal(server.act("reload", version=2), 409)["message"]
    record = server.inference(server.chat()["id"])
    assert record["policy_version"] == 1
    assert largest_gap(record, plain_version(folder, weights)) < 1e-4


def test_a_late_replica_catches_up_and_a_rollback_reaches_the_base(start_server, scorer, folder, reference):
    server = start_server(**FULL, release={"keep": 2})
    for _ in range(25):
        weights = publish(server.policy, scorer)
    late = start_server(**FULL)
    assert largest_gap(late.inference(late.chat()["id"]), plain_version(folder, weights)) < 1e-4
    assert "full weights" in refusal(late.post_chat(model=f"{POLICY}@24"), 409)["message"]
    ok(server.act("rollback", to=0))
    assert largest_gap(late.inference(late.chat()["id"]), reference) < 1e-4


def test_adapters_are_merged_when_the_config_turns_to_full_weights_but_not_the_reverse(
    start_server, probing_scorer, scorer, folder
):
    lora = start_server()
    weights = publish(lora.policy, probing_scorer)
    full = start_server(**FULL)
    assert largest_gap(full.inference(full.chat()["id"]), plain_version(folder, weights)) < 1e-4
    ok(full.act("rollback", to=0))
    publish(full.policy, scorer)
    assert "lora_rank = 0" in refusal(lora.act("reload", version=2), 409)["message"]
    with pytest.raises(ConfigError, match="lora_rank = 0"):
        start_server()
