"""Each guide, followed from its first block to its last. With --long, also through real processes."""

import json
import os
import re
import shlex
import tomllib
from functools import cache, partial
from pathlib import Path

import httpx
import pytest

from liveloop import Client
from tests.api.models import dress
from tests.guides.following import (
    DESKS,
    FEWER_ROUNDS,
    SHORT_SLEEPS,
    SMOL,
    UNLOGGED,
    build_model,
    follow_feedback,
    logprobs,
    served,
)
from tests.guides.machines import link_redis_programs
from tests.guides.reader import GUIDES, NOT_RUN, ROOT, blocks_of
from tests.tiny_models import plain_model
from tests.waiting import wait_for

NAMES = ["try-it", "from-vllm", "feedback", "agent", "control", "pictures", "production", "not-learning"]


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    """By chat template."""
    return cache(
        lambda name: build_model(tmp_path_factory.mktemp(name), partial(dress, template=name, special=True))
    )


@pytest.fixture
def client(machine):
    with Client(machine.url) as client:
        yield client


def first_rows(name, count):
    """A shorter copy of a sample file, as a swap."""
    path = f"examples/tickets/{name}"
    Path(name).write_text(
        "".join(Path(path).read_text(encoding="utf-8").splitlines(keepends=True)[: count + 1]),
        encoding="utf-8",
    )
    return {path: name}


def test_try_it(read, client, model_with):
    sizes = {"--answers 320": "--answers 32", "[:60]": "[:4]", "assistant 5": "assistant 2"}
    sizes |= first_rows("tickets.csv", 20) | first_rows("ratings.csv", 64)
    reader = read("try-it", {SMOL: model_with("hermes")} | sizes)
    assert "feedback on 32 of 32 answers. Version 1 is being served" in reader.through("--noise")
    assert "learned from 64 examples; version 2 is served" in reader.through("liveloop learn")
    learned = logprobs(client, "assistant", "hello", DESKS)
    base = logprobs(client, "assistant@0", "hello", DESKS)
    assert learned != pytest.approx(base, abs=1e-3)
    assert re.fullmatch(
        r"assistant@0: \d of 4 right\nassistant: \d of 4 right\n", reader.through("def route")
    )
    reader.finish()
    assert Path("adapter/adapter_model.safetensors").exists()
    assert logprobs(client, "assistant", "hello", DESKS) == pytest.approx(base, abs=1e-5)
    assert client.status("assistant")["inferences"]["waiting"] == 0  # the comparison was not logged


def test_feedback(read, client, model_with):
    follow_feedback(read("feedback", {SMOL: model_with("hermes")} | FEWER_ROUNDS), client)


def qwen(model):
    return {"Qwen/Qwen3-8B": model, "32k": "1k", "32000": "1000", "max_tokens=20": "max_tokens=4"}


def test_from_vllm(read, client, model_with):
    import peft

    model = model_with("thinking")
    reader = read("from-vllm", qwen(model) | SHORT_SLEEPS)
    from_flags = json.loads(reader.through("liveloop check"))["policies"]["assistant"]
    reader.through("liveloop doctor")
    assert json.loads(reader.through("/v1/models"))["data"][0]["max_model_len"] == 1000
    reader.through("n=32")
    assert client.status("assistant")["inferences"]["trained"] == 32
    reader.through("liveloop rollback")
    assert client.status("assistant")["version"] == 0
    adapted = peft.PeftModel.from_pretrained(plain_model(model), "adapter")
    assert any(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)
    from_file = json.loads(reader.through("liveloop check"))["policies"]["assistant"]
    assert {key for key in from_file if from_file[key] != from_flags[key]} - {"aliases"} == {"release"}


def test_agent(read, client, model_with):
    sizes = {"range(10)": "range(1)", "range(20)": "range(6)", "batch_size = 32": "batch_size = 6"}
    swaps = {"Qwen/Qwen3-4B-Instruct-2507": model_with("hermes"), ">= 32": ">= 6"} | sizes | SHORT_SLEEPS
    reader = read("agent", swaps)
    ids = [line.split()[0] for line in reader.through("def run_agent").splitlines()]
    assert len(ids) == (1 if reader.names["reward"] == 1 else 2)
    reader.through("mean reward")
    served(client, "assistant", 1)
    calls = [client.inference(each) for each in ids]
    assert {(call["reward"], call["fate"]) for call in calls} == {(reader.names["reward"], "trained")}
    reader.finish()
    assert client.status("assistant")["version"] == 0


def test_control(read, client):
    reader = read("control", {"50_000": "2_500"})
    reader.through("drive(")
    served(client, "pole", 1)
    finished = client.status("pole")["episodes"]["finished"]
    returns = [float(line.split()[-1]) for line in reader.through("def play").splitlines()]
    assert len(returns) == 2 and min(returns) >= 8  # in fewer steps the pole cannot fall
    wait_for(lambda: client.status("pole")["episodes"]["finished"] >= finished + 2, "the loop's episodes")
    reader.finish()
    step = {"observation": [0.0] * 4}
    assert client.act("pole", [step], capture=False).steps[0].policy_version == 0


def test_pictures(read, client, tmp_path):
    from tests.diffusion.pipelines import build, played

    models = {
        "google/ddpm-cifar10-32": build("ddpm", tmp_path / "ddpm"),
        "black-forest-labs/FLUX.1-schnell": build("flux", tmp_path / "flux"),
        "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": build("wan", tmp_path / "wan"),
    }
    short_text = "\narguments.max_sequence_length = 8"
    sizes = {"steps = 10": "steps = 2\ntrain.batch_size = 8\ntrain.replay = 0\n", ">= 16": ">= 8"}
    sizes |= {"steps = 4": f"steps = 2{short_text}", "steps = 30": f"steps = 2{short_text}"}
    sizes |= {"range(32)": "range(1)", "n=8": "n=2", "832x480": "16x16", "frames = 33": "frames = 5"}
    reader = read("pictures", models | sizes | SHORT_SLEEPS)
    reader.through("def redness")
    assert len(list(Path().glob("picture-*.png"))) == 4
    assert served(client, "painter", 1)["inferences"]["trained"] == 8

    def paint(model):
        return client.generate_images(model, seed=0, **UNLOGGED).images

    assert paint("painter") != paint("painter@0")
    reader.through("liveloop rollback")
    assert paint("painter") == paint("painter@0")
    assert list(Path("adapter").glob("**/*.safetensors"))
    reader.finish()
    assert len(played(Path("waves.mp4").read_bytes())) == 5
    assert client.inference(reader.names["job"].id)["reward"] == 1


def test_production(read, machine, model_with, tmp_path):
    link_redis_programs(tmp_path)
    reader = read("production", {SMOL: model_with("hermes")} | first_rows("ratings.csv", 32))
    reader.through("/readyz")
    assert Path("keys.env").stat().st_mode & 0o077 == 0
    asker = {"authorization": f"Bearer {os.environ['LIVELOOP_API_KEY']}"}
    with httpx.Client(base_url=machine.url, trust_env=False) as http, Client(machine.url) as client:
        assert http.get("/v1/models").status_code == 401
        assert http.get("/v1/models", headers=asker).is_success
        assert http.post("/v1/rewards", json={"id": "any", "value": 1}, headers=asker).is_client_error
        assert "version 0 on 2 replicas" in reader.through("liveloop learn")
        wait_for(lambda: "Version 1 is a canary" in client.status("assistant")["diagnosis"], "the canary")
        assert "version 1 on 2 replicas" in reader.through("liveloop promote")
        audit = reader.through("liveloop rollback")
        assert "version 0 (pinned)" in audit and "assistant@1 promoted" in audit
        reader.through("redis-cli")
        assert Path("backup/dump.rdb").stat().st_size and list(Path("backup/store").rglob("*.safetensors"))
        client.chat("assistant", [{"role": "user", "content": "hello"}], max_tokens=1, user="ada")
        assert reader.through("liveloop delete").startswith("1 inferences deleted")
        assert not list(client.inferences("assistant", user="ada"))


def test_not_learning(read, client, model_with):
    earlier = read("feedback", {SMOL: model_with("hermes")})
    earlier.through("liveloop up")
    earlier.leave()
    for _ in range(3):
        client.chat("assistant", [{"role": "user", "content": "hello"}], max_tokens=1)
    reader = read("not-learning", {})
    reader.finish()
    (choice,) = client.inference(reader.names["answer"].id)["choices"]
    assert choice["review"]["correction"] == "Crumb and Crust."


def test_the_quoted_diagnoses_are_the_servers():
    source = "".join(path.read_text() for path in (ROOT / "server/liveloop_server/monitoring").glob("*.py"))
    quotes = re.findall(r'^\| "(.*?)" \|', (GUIDES / "not-learning.md").read_text(), re.MULTILINE)
    assert quotes and [quote for quote in quotes if quote not in source] == []


def test_every_guide_is_followed():
    assert sorted(path.stem for path in GUIDES.glob("*.md")) == sorted(NAMES)
    assert all(f"test_{name.replace('-', '_')}" in globals() for name in NAMES)


def test_the_blocks_that_are_not_run_name_what_exists():
    assert set(NOT_RUN) <= {block.text for name in NAMES for block in blocks_of(name)}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for word in shlex.split(" ".join(NOT_RUN)):
        if word.startswith(".["):
            assert word[2:-1] in extras
        if word.startswith("examples/"):
            assert (ROOT / word).exists()
