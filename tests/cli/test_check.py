"""`check` refuses what a start would, and both refuse a setting that cannot take effect."""

import json
import tomllib

import pytest

from liveloop_cli.main import main
from liveloop_core.config import parse_config
from liveloop_core.config.ignored import ignored_keys
from liveloop_core.errors import ConfigError
from liveloop_core.versions.adapter_settings import require_in_effect
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.version_pb2 import Manifest
from tests.policies.helpers import language_config, start_scorer
from tests.processes import run, write_config
from tests.samplers import make_sampler
from tests.serving import POLICY, ok, publish
from tests.test_docs import PAGES, blocks

LANGUAGE = 'kind = "language"\nmodel = "some/model"\n'
DIFFUSION = 'kind = "diffusion"\nmodel = "some/model"\n'
ONE_STEP_OF_GSPO = 'train.algorithm = "gspo"\ntrain.passes = 1\ntrain.minibatches = 1\n'
CONTROL = 'kind = "control"\nenv = "CartPole-v1"\n'


@pytest.fixture
def complaint(tmp_path, capsys, monkeypatch):
    """Of `check` about a policy's table, or the empty string."""
    monkeypatch.chdir(tmp_path)

    def complain(table, *flags):
        (tmp_path / "liveloop.toml").write_text(f"[policies.{POLICY}]\n{table}", "utf-8")
        status = main(["check", "liveloop.toml", *flags])
        said = capsys.readouterr().err
        assert status == (2 if said else 0)
        return said

    return complain


@pytest.mark.parametrize(
    ("table", "setting", "remedy"),
    [
        (LANGUAGE, "train.gae_lambda = 0.5", 'train.algorithm = "ppo"'),
        (LANGUAGE, "train.critic_epochs = 5", 'train.algorithm = "vtrace"'),
        (LANGUAGE, "train.max_value_weight = 2.0", 'train.algorithm = "vtrace"'),
        (LANGUAGE, "train.clip_range = 0.1", 'train.algorithm = "gspo"'),
        (LANGUAGE + ONE_STEP_OF_GSPO, "train.clip_range = 0.1", None),
        (LANGUAGE, "train.momentum = 0.9", "train.minibatches = 2"),
        (LANGUAGE, "train.target_kl = 0.1", "train.passes = 2"),
        (LANGUAGE, 'swap = "in_flight"', "train.lora_rank = 0"),
        (LANGUAGE, "explore.temperature = 0.5", "explore.share = 0.1"),
        (LANGUAGE, "release.canary.share = 0.3", 'release.mode = "canary"'),
        (LANGUAGE, "release.canary.guards = {length = {max_rise = 9}}", 'release.mode = "canary"'),
        (LANGUAGE, "release.holdback.margin = 0.1", "release.holdback.share = 0.1"),
        (LANGUAGE + "rewards.missing = 0\n", 'rewards.settle = "1m"', None),
        (DIFFUSION, "train.clip_range = 0.1", "train.passes = 2"),
        (DIFFUSION, "release.remember = 5", None),
        (DIFFUSION, "train.correction_weight = 2.0", None),
        (DIFFUSION + "explore.share = 0.0\n", "explore.noise = 0.5", None),
        (CONTROL, "train.entropy_cap = 1.0", "train.entropy_bonus = 0.01"),
        (CONTROL + 'network = "decision_transformer"\n', "train.discount = 0.5", None),
        (LANGUAGE + 'engine = "transformers"\n', "vllm = {enforce_eager = true}", None),
        ('kind = "language"\nmodel = "."\n', 'revision = "v2"', None),
    ],
)
def test_a_key_that_the_other_keys_leave_without_effect_is_named(complaint, table, setting, remedy):
    assert complaint(table) == ""
    assert f"policies.{POLICY}.{setting.split()[0]} has no effect" in complaint(table + setting)
    if remedy:
        assert complaint(f"{table}{setting}\n{remedy}") == ""


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (CONTROL + 'action_space = {type = "dict", spaces.a = "category"}', "holds no number, category"),
        (CONTROL + 'observation_space = {type = "multi_discrete", nvec = [65536, 2]}', "65538 numbers"),
        ('kind = "control"\nenv = "Nowhere-v0"', "cannot make the environment"),
        (CONTROL + 'train.algorithm = "sac"', "needs continuous actions"),
        (LANGUAGE + 'vllm.dtype = "float16"', "vllm.dtype cannot be set"),
        (LANGUAGE + "vllm.max_loras = 2\ntrain.lora_rank = 0", "vllm.max_loras has no effect"),
        (LANGUAGE + "vllm.gpu_memory_utilization = 0.5\ncache_tokens = 99", "both size the cache"),
    ],
)
def test_what_a_server_would_refuse_with_no_model_loaded_is_refused(complaint, table, cause):
    assert cause in complaint(table)


def test_vllms_arguments_are_refused_where_auto_takes_another_engine(folder):
    with pytest.raises(ConfigError, match=r"vllm\.quantization has no effect"):
        make_sampler(language_config(folder, vllm={"enforce_eager": True, "quantization": "fp8"}))


def test_a_rank_that_a_stored_version_overrides_is_refused_until_a_rollback_to_the_base(
    complaint, server, folder, probing_scorer, tmp_path
):
    table, store = f'kind = "language"\nmodel = "{folder}"\n', f"--store={tmp_path / 'store'}"
    changed = table + "train.lora_rank = 4"
    assert complaint(changed, store) == ""
    publish(server.policy, probing_scorer)
    assert complaint(table, store) == complaint(table + "train.lora_rank = 0", store) == ""
    cause = "train.lora_rank = 4 has no effect, as training goes on from version 1, which has 16"
    assert cause in complaint(changed, store)
    for command in ("serve", "train"):
        result = run(command, "liveloop.toml", store, cwd=tmp_path)
        assert result.returncode == 2 and cause in result.stderr

    ok(server.act("rollback", to=0))
    assert complaint(changed, store) == ""
    # As after an import: the adapter's rank is its own, and a restart with the same config must work.
    publish(server.policy, start_scorer(folder, train={"lora_rank": 2}))
    assert complaint(table + "train.lora_rank = 16", store) == ""
    assert complaint(table + "train.lora_rank = 2", store) == ""
    assert "which has 2" in complaint(changed, store)


def test_a_control_policy_is_held_against_its_stored_versions(complaint, redis, store):
    def table(width=3, more=""):
        return f'{CONTROL}observation_space = {{type = "box", shape = [{width}]}}\n{more}'

    first = make_sampler(parse_config({"policies": {POLICY: tomllib.loads(table())}}).policies[POLICY])
    Registry(redis, store, POLICY).open(first.base, first.components)
    flag = f"--store={store.location}"

    assert complaint(table(), flag) == complaint(table(4), flag) == complaint(table(2)) == ""
    assert "cannot keep what it has learned" in complaint(table(2), flag)
    assert "other network settings" in complaint(table(more="hidden_size = 8"), flag)


def test_a_denoisers_layers_and_versions_that_name_no_settings():
    def require(stored, layout=None, **train):
        config = parse_config({"policies": {"p": {"kind": "diffusion", "model": "m", "train": train}}})
        components = {"unet": layout or {"lora": {"rank": 8}}}
        require_in_effect(config.policies["p"], Manifest(components=components, adapter_settings=stored))

    require({"lora_rank": "8", "layers": '"up"'}, lora_rank=8, layers="up")
    with pytest.raises(ConfigError, match=r'train\.layers = "down" has no effect.*which has "up"'):
        require({"lora_rank": "8", "layers": '"up"'}, lora_rank=8, layers="down")
    with pytest.raises(ConfigError, match="lora_rank = 16 has no effect"):
        require({"lora_rank": "8", "layers": '""'})
    with pytest.raises(ConfigError, match=r"full weights: set train\.lora_rank = 0"):
        require({}, {"full": {"crc32": 1}})
    require({})
    with pytest.raises(ConfigError, match="lora_rank = 4 has no effect"):
        require({}, lora_rank=4)


def test_the_configs_in_the_docs_set_only_what_takes_effect():
    tables = [tomllib.loads(block).get("policies", {}) for page in PAGES for block in blocks(page, "toml")]
    whole = [policies for policies in tables if policies and all("kind" in own for own in policies.values())]
    assert len(whole) > 5
    for policies in whole:
        for name, policy in parse_config({"policies": policies}).policies.items():
            assert ignored_keys(policy, is_stage=False) == [], name


def test_an_ascii_locale_changes_nothing(tmp_path):
    (folder := tmp_path / "modèle").mkdir()
    path = write_config(folder / "é.toml", ".", rewards={'weights."bien 好"': 1.0})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = run("check", path, **ascii_only)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["policies"][POLICY]["rewards"]["weights"] == {"bien 好": 1.0}
    write_config(path, ".", **{'"größe"': 1})
    assert "unknown key 'größe'" in run("check", path, **ascii_only).stderr
