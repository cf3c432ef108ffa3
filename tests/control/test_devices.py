"""Control networks on a card: a pretended one, and CUDA where there is any."""

import pytest
import torch

from liveloop_policies.control import blueprint
from liveloop_policies.control.devices import CPU, device_for
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.control.scorer import ControlScorer
from liveloop_policies.weights import Weights
from tests.control import users_networks
from tests.control.arena import BOX, control_config
from tests.control.pretended_card import CARD, PretendedCard, is_on_card
from tests.control.rollouts import QUICK, episodes, train

NETWORKS = {
    "pictures and an LSTM": users_networks.NESTED | {"network": "lstm"},
    "sac": {
        "observation_space": {"type": "picture", "shape": [16, 16]},
        "action_space": {"type": "box", "shape": [1], "low": -1, "high": 1},
        "train": {"algorithm": "sac", "batch_size": 30, "replay_ratio": 0.02},
    },
    "own": {
        "observation_space": BOX,
        "action_space": {"type": "discrete", "n": 3},
        "network": f"{users_networks.__file__}:Remembering",
    },
}


@pytest.fixture(autouse=True)
def tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


def test_auto_gives_a_card_only_pictures_and_large_networks(monkeypatch):
    small = torch.nn.Linear(256, 256, device="meta")
    large = torch.nn.Linear(1024, 1024, device="meta")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device_for("auto", large, has_pictures=True) == CPU
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert device_for("auto", small, has_pictures=False) == CPU
    assert device_for("auto", small, has_pictures=True).type == "cuda"
    assert device_for("auto", large, has_pictures=False).type == "cuda"
    assert device_for("cpu", large, has_pictures=True) == CPU


def test_the_pretended_card_finds_a_stray_tensor():
    with PretendedCard():
        there = torch.ones(2).to(CARD) * 2
        assert (there.cpu() + torch.ones(2)).tolist() == [3, 3]
        with pytest.raises(AssertionError, match="mixes two devices"):
            there + torch.ones(2)


@pytest.mark.parametrize("settings", NETWORKS.values(), ids=NETWORKS)
def test_no_tensor_is_on_the_wrong_device(settings, monkeypatch):
    monkeypatch.setattr(blueprint, "device_for", lambda *_: CARD)

    with PretendedCard():
        _, learner, update = train(control_config(hidden_size=4, **{"train": QUICK} | settings))

    assert update.report["parity_error"] < 1e-5
    assert any(map(is_on_card, learner.scorer.parameters().values()))
    stored = [learner.optimizer_state(), *(own.tensors for own in learner.weights.components.values())]
    assert not any(is_on_card(tensor) for tensors in stored for tensor in tensors.values())
    assert not torch.backends.cudnn.allow_tf32


def test_a_decision_transformer_acts_and_is_scored_on_a_card(monkeypatch):
    monkeypatch.setattr(blueprint, "device_for", lambda *_: CARD)
    config = control_config(env="CartPole-v1", network="decision_transformer", hidden_size=8, layers=1)

    with PretendedCard():
        sampler = ControlSampler(config)
        sampler.load(Weights(), [])
        scorer = ControlScorer(config)
        answer = episodes(sampler, 0, count=1)[0].answer
        scorer.score([answer]).logprobs.sum().backward()  # with dropout
        with torch.no_grad():
            logprobs = scorer.score([answer]).logprobs

    assert logprobs.tolist() == pytest.approx(list(answer.behaviour), abs=1e-5)
    assert any(map(is_on_card, scorer.parameters().values()))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("settings", NETWORKS.values(), ids=NETWORKS)
def test_on_cuda_the_trainer_scores_what_was_served(settings):
    _, learner, update = train(control_config(device="cuda", hidden_size=256, **{"train": QUICK} | settings))

    assert update.report["parity_error"] < 1e-5
    assert any(weight.is_cuda for weight in learner.scorer.parameters().values())
