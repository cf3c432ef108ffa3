"""An actor of the user's own, and first weights."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from liveloop_cli.main import main
from liveloop_cli.startup import require_stored_fit
from liveloop_core.config import Config, load_config
from liveloop_core.errors import ConfigError
from liveloop_core.versions import publishing
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.weights import Weights, write_component
from liveloop_proto.v1.version_pb2 import Manifest
from tests.control import users_networks
from tests.control.arena import BOX, control_config
from tests.control.live import client_of
from tests.control.rollouts import QUICK, random_rows, train
from tests.serving import POLICY

FILE = users_networks.__file__
ARM = {"observation_space": BOX, "action_space": {"type": "box", "shape": [2], "low": -1, "high": 1}}
CHOICE = {"observation_space": BOX, "action_space": {"type": "discrete", "n": 3}}


def own(name, spaces=ARM, **settings):
    return control_config(network=f"{FILE}:{name}", hidden_size=8, **spaces, **settings)


@pytest.fixture
def home(tmp_path):
    """A module that has run in training, and its file."""
    module = users_networks.Plain()
    module(torch.randn(9, 3) + 3)
    save_file(module.state_dict(), tmp_path / "home.safetensors")
    return module.eval(), str(tmp_path / "home.safetensors")


def test_version_0_acts_as_at_home_and_an_export_loads_there(serve, home, tmp_path):
    module, weights = home
    server = serve(network=f"{FILE}:Plain", weights=weights, **ARM)
    seen = torch.randn(4, 3)
    steps = [{"observation": row, "deterministic": True} for row in seen.tolist()]
    mean, log_std = module(seen.clone())

    with client_of(server) as client:
        answers = client.act(POLICY, steps).steps
        client.export_version(POLICY, 0, tmp_path / "out")
        assert client.import_version(POLICY, tmp_path / "out")["version"] == 1

    np.testing.assert_allclose([own.action for own in answers], mean.detach().clamp(-1, 1), atol=1e-6)
    expected = torch.distributions.Normal(mean, log_std.exp()).log_prob(mean).sum(1).detach()
    np.testing.assert_allclose([own.logprob for own in answers], expected, atol=1e-5)
    torch.testing.assert_close(load_file(tmp_path / "out/actor.safetensors"), dict(module.state_dict()))
    assert server.policy.sampler.is_pretrained


@pytest.mark.parametrize(
    ("name", "spaces"),
    [("Plain", ARM), ("Squashing", ARM), ("Remembering", CHOICE), ("Nested", users_networks.NESTED)],
)
def test_the_trainer_scores_what_was_served_and_trains_only_what_it_may(name, spaces):
    sampler, learner, update = train(own(name, spaces, train=QUICK))

    assert update.report["parity_error"] < 1e-5
    first = sampler.base_tensors("actor")
    now = learner.weights.components["actor"].tensors
    moved = {name for name in first if not torch.equal(first[name], now[name])}
    assert moved == {name for name, weight in learner.scorer.actor.named_parameters() if weight.requires_grad}
    assert not sampler.is_pretrained


def test_a_module_needs_to_take_only_what_is_in_its_space_and_another_step_fails_alone(serve):
    spaces = ARM | {"observation_space": BOX | {"low": 0, "high": 1}}
    server = serve(network=f"{FILE}:Untidy", train=QUICK, **spaces)
    train(server.policy.config)

    with client_of(server) as client:
        good, bad = client.act(POLICY, [{"observation": [0.5, 0.5, own]} for own in (0.5, -1)]).steps

    assert len(good.action) == 2 and bad.error.param == "observation"


def test_nested_parts_reach_the_module_as_callers_give_them_and_masks_hold():
    sampler = ControlSampler(own("Nested", users_networks.NESTED))
    sampler.load(Weights(), [])
    module = sampler.networks(Weights())[0].module
    rows = random_rows(sampler, 6)
    rows["action_mask"][:, 4] = False

    sampler.act(rows, np.zeros((6, 0), np.float32), 0)

    flat = torch.tensor(rows["observation"].copy())
    camera = torch.tensor(rows["pictures"].copy()).reshape(6, 16, 16, 3)
    with torch.no_grad():
        given = module({"camera": camera, "body": (flat[:, 0].long() - 1, flat[:, 1:])})
    logged = torch.tensor(rows["distribution"].copy())
    torch.testing.assert_close(logged[:, [1, 3]].exp(), given["lamps"].sigmoid())
    torch.testing.assert_close(logged[:, 5:7], given["tool"][:, 1:].log_softmax(1))
    torch.testing.assert_close(logged[:, 7:], torch.cat(given["arm"], 1))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("NoDeviation", r"the pair \(mean, log_std\) for the action, not a float32 tensor"),
        ("TooWide", r"the mean of the action as floats shaped \(5, 2\), not .* \(5, 8\)"),
        ("Squeezing", r"shaped \(1, 2\), not .* \(2,\)"),
        ("AlwaysDropping", "other outputs for the same inputs"),
        ("Centring", "other outputs alone than in a batch"),
        ("Counting", "changes its rest.0.running_mean"),
        ("Detached", "no gradient"),
        ("Failing", r"AttributeError: .*no_such_thing.*users_networks.py, line"),
        ("Demanding", "missing a required argument: 'width'"),
        ("number", "must be a torch.nn.Module, not a int"),
        ("Absent", "named Absent"),
    ],
)
def test_a_broken_contract_is_refused_with_its_cause(name, cause):
    with pytest.raises(ConfigError, match=cause):
        ControlSampler(own(name))


def test_sac_trains_a_module_of_ones_own():
    sampler, learner, update = train(own("Plain", train={"algorithm": "sac", "replay_ratio": 0.02}))

    assert update.report["parity_error"] < 1e-5
    first = sampler.base_tensors("actor")
    now = learner.weights.components["actor"].tensors
    assert torch.equal(first["module.frozen.weight"], now["module.frozen.weight"])
    assert not torch.equal(first["module.log_std"], now["module.log_std"])


def test_weights_that_knew_no_tanh_are_refused_for_sac(home):
    with pytest.raises(ConfigError, match="squashed = True"):
        ControlSampler(own("Plain", weights=home[1], train={"algorithm": "sac"}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"log_std": None}, "log_std is missing"),
        ({"extra": torch.zeros(1)}, "extra binds to no part"),
        ({"log_std": torch.zeros(3)}, r"log_std has the shape \(3,\)"),
        ({"log_std": torch.tensor([0, torch.nan])}, "non-finite"),
        ({"log_std": torch.zeros(2, dtype=torch.int8)}, "must be a float"),
        (b"PK a pickle", "not a safetensors file"),
        (None, "does not exist"),
    ],
)
def test_check_refuses_weights_that_do_not_fit(home, tmp_path, capsys, change, cause):
    if isinstance(change, dict):
        tensors = {name: own for name, own in (load_file(home[1]) | change).items() if own is not None}
        save_file(tensors, tmp_path / "given.safetensors")
    elif change:
        (tmp_path / "given.safetensors").write_bytes(change)
    shutil.copy(FILE, tmp_path / "nets.py")
    (tmp_path / "liveloop.toml").write_text(
        '[policies.arm]\nkind = "control"\nnetwork = "nets.py:Plain"\nweights = "given.safetensors"\n'
        'observation_space = { type = "box", shape = [3] }\naction_space = { type = "box", shape = [2] }'
    )

    assert main(["check", str(tmp_path / "liveloop.toml")])
    with pytest.raises(ConfigError, match=cause) as refusal:
        ControlSampler(load_config(tmp_path / "liveloop.toml").policies["arm"])
    assert f"policies.arm: {refusal.value}" in capsys.readouterr().err


def test_weights_load_as_a_compiled_and_distributed_module_saves_them(home, tmp_path):
    wrapped = {f"_orig_mod.module.{name}": tensor.double() for name, tensor in load_file(home[1]).items()}
    save_file(wrapped, tmp_path / "wrapped.safetensors")

    sampler = ControlSampler(own("Plain", weights=f"{tmp_path}/wrapped.safetensors"))

    torch.testing.assert_close(sampler.networks(Weights())[0].module.state_dict(), home[0].state_dict())


def test_a_built_in_network_starts_from_an_export(tmp_path):
    sampler, learner, _ = train(control_config(hidden_size=8, train=QUICK, **CHOICE), updates=1)
    sampler.write_folder(learner.weights, tmp_path, merged=False)

    started = ControlSampler(control_config(hidden_size=8, weights=f"{tmp_path}/actor.safetensors", **CHOICE))

    torch.testing.assert_close(started.base_tensors("actor"), learner.weights.components["actor"].tensors)


def test_stored_versions_outlive_a_move_or_a_comment_but_no_other_function_or_weights(serve, home, tmp_path):
    server = serve(network=f"{FILE}:Plain", weights=home[1], train=QUICK, **ARM)
    policy = server.policy
    store = policy.registry.store
    sampler, learner, update = train(policy.config, updates=1)
    stored = {
        name: write_component(store, POLICY, 1, own) for name, own in learner.weights.components.items()
    }
    manifest = Manifest(
        instance=POLICY, version=1, base=sampler.base, components=stored, probes=update.probes
    )
    publishing.publish(policy.registry, policy.replicas, policy.config, lambda *_: manifest)
    server.wait_for_version(1)

    def edited(name, old, new):
        (tmp_path / name).write_text(Path(FILE).read_text("utf-8").replace(old, new))
        return policy.config.model_copy(update={"network": f"{tmp_path / name}:Plain"})

    commented = edited("commented.py", "# in place", "# doubled")
    assert ControlSampler(commented).base.hashes == sampler.base.hashes
    require_stored_fit(Config(policies={POLICY: commented}), store.location)
    with pytest.raises(ConfigError, match="no longer computes what it did for version 1"):
        require_stored_fit(Config(policies={POLICY: edited("other.py", "*= 2", "*= 3")}), store.location)
    save_file(load_file(home[1]) | {"log_std": torch.zeros(2)}, tmp_path / "other.safetensors")
    server.close()
    with pytest.raises(ConfigError, match="other weights"):
        serve(network=f"{FILE}:Plain", weights=f"{tmp_path}/other.safetensors", train=QUICK, **ARM)


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_the_example_carries_a_stable_baselines3_policy_over(env, tmp_path):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    envs = VecNormalize(make_vec_env(env), clip_obs=1.5)
    model = PPO("MlpPolicy", envs, n_steps=32, batch_size=32, n_epochs=1, learning_rate=0.01, seed=0).learn(
        32
    )
    model.save(tmp_path / "model.zip")
    envs.save(tmp_path / "statistics.pkl")
    convert = runpy.run_path(str(Path(__file__).parents[2] / "examples/sb3/convert.py"))["main"]

    convert(
        [
            f"{tmp_path}/model.zip",
            f"{tmp_path}/out",
            f"--env={env}",
            f"--statistics={tmp_path}/statistics.pkl",
        ]
    )

    with pytest.raises(SystemExit, match="behind a wrapper"):
        convert([f"{tmp_path}/model.zip", f"{tmp_path}/other", "--env=Acrobot-v1", "--no-statistics"])
    sampler = ControlSampler(load_config(tmp_path / "out/liveloop.toml").policies["imported"])
    sampler.load(Weights(), [])
    rows = random_rows(sampler, 32)
    rows["deterministic"][:16] = True
    acted = sampler.act(rows, np.zeros((32, 0), np.float32), 0)
    seen = envs.normalize_obs(rows["observation"])
    assert 0 < (np.abs(seen) == 1.5).mean() < 1
    greedy, _ = model.predict(seen[:16], deterministic=True)
    np.testing.assert_allclose(sampler.spaces.as_actions(acted.actions[:16]), greedy, atol=1e-5)
    sampled = torch.tensor(rows["action"].copy()).reshape(32, *model.action_space.shape)
    logprobs = model.policy.get_distribution(torch.tensor(seen)).log_prob(sampled)
    np.testing.assert_allclose(rows["logprob"], logprobs.detach(), atol=1e-5)
