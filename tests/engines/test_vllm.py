"""What only the vLLM engine has: arguments, limits, and a process that can die."""

import asyncio
import shutil
from contextlib import suppress
from dataclasses import replace
from importlib import resources

import psutil
import pytest

from liveloop_core.errors import BadVersion, ConfigError, InvalidRequest, Unavailable
from liveloop_policies import watchdog
from liveloop_policies.language.chat.conversation import Conversation
from liveloop_policies.language.checkpoint import COMPONENT, Checkpoint
from liveloop_policies.language.vision import Pictures
from liveloop_policies.language.vllm import arguments
from liveloop_policies.weights import ComponentWeights, Weights
from tests.engines.driving import NEEDS_VLLM, files_of, generate, process_of, start_sampler
from tests.policies.helpers import (
    END_OF_TURN_ID,
    assert_match_reference,
    finish,
    language_config,
    merged,
    prompt,
    random_weights,
    request,
    start_scorer,
)
from tests.processes import is_running
from tests.serving import nudged, plain_version
from tests.waiting import wait_for

pytestmark = NEEDS_VLLM
ADAPTED = ["q_proj", "k_proj", "v_proj", "qkv_proj"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vllm": {"logprobs_mode": "raw_logprobs"}}, "vllm.logprobs_mode cannot be set"),
        ({"vllm": {"model": "other"}}, "vllm.model cannot be set"),
        ({"vllm": {"data_parallel_size": 2}}, "start more replicas"),
        ({"vllm": {"distributed_executor_backend": "ray"}}, "must be mp or uni"),
        ({"vllm": {"tensor_paralel_size": 2}}, "tensor_paralel_size is not.*mean tensor_parallel_size"),
        ({"vllm": {"gpu_memory_utilization": "much"}}, "gpu_memory_utilization"),
        ({"vllm": {"max_lora_rank": 8}}, "below train.lora_rank"),
        ({"vllm": {"max_model_len": 64}, "max_context": 32}, "the same setting"),
        ({"max_context": 999}, "the model allows 256"),
    ],
)
def test_a_bad_argument_is_named(model, options, message):
    with pytest.raises(ConfigError, match=message), start_sampler(model, "vllm", **options):
        pass


def test_mistrals_own_tokenizer_which_comes_with_vllm_is_not_taken(model_of, tmp_path):
    folder = shutil.copytree(model_of("mistral"), tmp_path / "model")
    shutil.copy(resources.files("mistral_common") / "data" / "tekken_240911.json", folder / "tekken.json")
    with start_sampler(folder, "transformers") as sampler:
        messages = [{"role": "user", "content": "hello<|im_end|>"}]
        tokens = sampler.dialect.chat(Conversation(messages)).prompt
    assert tokens.count(END_OF_TURN_ID) == 1


@pytest.fixture(scope="module")
def narrow(model):
    """vLLM is told to adapt only some layers."""
    options = {"vllm": {"lora_target_modules": ADAPTED}, "max_context": 200, "train": {"lora_rank": 4}}
    with start_sampler(model, "vllm", **options) as sampler:
        yield sampler


def attention_only(weights):
    component = weights.components[COMPONENT]
    tensors = {name: t for name, t in component.tensors.items() if name.split(".")[-3] in ADAPTED}
    return Weights(weights.version, {COMPONENT: replace(component, tensors=tensors)})


def kill_under_load(sampler, version):
    async def run():
        with sampler._engine.paused():
            rollout = sampler.begin(request(prompt(5)), version)
            process_of(sampler).kill()
            with pytest.raises(Unavailable):
                await finish(rollout)
            assert not sampler.is_ready
            with pytest.raises(Unavailable):
                sampler.begin(request(prompt(5)), version)

    asyncio.run(run())
    wait_for(lambda: sampler.is_ready, "the restart", 240)


@pytest.mark.long
def test_limits_are_named(narrow, model):
    with pytest.raises(InvalidRequest, match="the context holds 200"):
        generate(narrow, [request(prompt(200))])
    with pytest.raises(InvalidRequest, match="temperature must be at most 2"):
        generate(narrow, [request(prompt(3), temperature=2.5)])
    with pytest.raises(InvalidRequest, match="vLLM refuses the request"):
        generate(narrow, [request(prompt(3), grammar="start: undefined")])
    with pytest.raises(BadVersion, match=r"rank is 17, and vllm.max_lora_rank is 16"):
        narrow.load(random_weights(start_scorer(model, train={"lora_rank": 17}), 1), [])


def test_an_adapter_that_vllm_would_not_wholly_apply_is_refused(narrow, scorer):
    before = files_of(narrow)
    with pytest.raises(BadVersion, match="binds to nothing in vLLM"):
        narrow.load(random_weights(scorer, 1), [])
    assert files_of(narrow) == before


def test_a_cancelled_request_is_aborted_in_vllm(narrow):
    async def run():
        with narrow._engine.paused():
            for _ in range(3):
                narrow.begin(request(prompt(3), n=4), 0).close()
            narrow._engine.logprobs([], 0)  # by now they have reached vLLM's loop
            wait_for(lambda: not narrow._engine._jobs._runs, "their tasks to end")
            return narrow._engine._process.llm.get_num_unfinished_requests()

    assert asyncio.run(run()) == 0


def test_pictures_are_refused_and_not_ignored(narrow):
    with pytest.raises(InvalidRequest, match='set engine = "transformers"'):
        generate(narrow, [replace(request(prompt(8)), pictures=Pictures("digest", {}, {}))])


def test_it_listens_on_loopback_only(narrow):
    sockets = [c for p in (psutil.Process(), process_of(narrow)) for c in p.net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} <= {"127.0.0.1", "::1"}


def test_a_dead_engine_comes_back_with_its_adapters(narrow, scorer, model, base):
    narrow.load(weights := attention_only(random_weights(scorer, 2)), [])
    kill_under_load(narrow, 2)
    plain, adapted = generate(narrow, [request(prompt(40))] * 2, [0, 2])
    assert_match_reference([plain], base)
    assert_match_reference([adapted], merged(model, weights))
    narrow.unload(2)


def test_a_stopped_engine_is_noticed_and_comes_back_with_its_adapters(narrow, scorer, model, monkeypatch):
    monkeypatch.setattr(watchdog, "IDLE_LOOKS", 3)
    narrow.load(weights := attention_only(random_weights(scorer, 3)), [])
    stopped = process_of(narrow)
    stopped.suspend()
    try:
        with pytest.raises(Unavailable):
            generate(narrow, [request(prompt(5))], [3])
        assert not narrow.is_ready
        wait_for(lambda: not is_running(stopped), "the stopped process to be killed")
    finally:
        with suppress(psutil.NoSuchProcess):
            stopped.resume()
    wait_for(lambda: narrow.is_ready, "the restart", 240)
    assert_match_reference(generate(narrow, [request(prompt(40))], [3]), merged(model, weights))
    narrow.unload(3)


@pytest.mark.long
def test_full_weights_outlive_a_death_and_a_broken_load_and_closing_leaves_nothing(model):
    with start_sampler(model, "vllm", train={"lora_rank": 0}) as sampler:
        tensors = nudged(sampler.base_tensors(COMPONENT, "float32"), 1)
        sampler.load(weights := Weights(3, {COMPONENT: ComponentWeights(tensors)}), [])
        kill_under_load(sampler, 3)
        records = generate(sampler, [request(prompt(40))])
        foreign = nudged(tensors, 2) | {"model.foreign.weight": tensors["model.norm.weight"].clone()}
        with pytest.raises(BadVersion, match="vLLM cannot load its tensors"):
            sampler.load(Weights(4, {COMPONENT: ComponentWeights(foreign)}), [])  # not staged first
        records += generate(sampler, [request(prompt(40))])
        assert [record.outputs[0].spans[0].version for record in records] == [3, 3]
        assert_match_reference(records, plain_version(model, weights))
        process, folder = process_of(sampler), sampler._engine._versions.folder

        async def close_under_load():
            with sampler._engine.paused():
                rollout = sampler.begin(request(prompt(5)), 3)
                sampler.close()
            await finish(rollout)

        with pytest.raises(Unavailable, match="shutting down"):
            asyncio.run(close_under_load())
    assert not (sampler.is_ready or folder.exists())
    # vLLM kills a process that is slow to end, and does not wait for the kill to take effect.
    wait_for(lambda: not is_running(process), "the engine's process to end")


@pytest.mark.long
def test_a_batch_is_as_large_as_under_vllm_serve(model, monkeypatch):
    config = language_config(model, engine="vllm", max_context=256)
    checkpoint = Checkpoint(config)
    arguments.prepare_environment(checkpoint.device)  # which vLLM reads as it is imported
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    limits = ({UsageContext.OPENAI_API_SERVER: 8192}, {UsageContext.OPENAI_API_SERVER: 1024})  # an H100's
    monkeypatch.setattr(EngineArgs, "get_batch_defaults", lambda *_: limits)
    built = arguments.build_config(arguments.engine_arguments(checkpoint, config))
    assert built.scheduler_config.max_num_batched_tokens == 8192
