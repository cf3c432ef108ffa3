"""A server and a trainer on one card."""

import threading

import pytest
import torch

from liveloop_cli import sharing, startup
from liveloop_core.config import config_for_model
from liveloop_core.errors import ConfigError
from liveloop_policies.language.network import Network
from tests.diffusion.pipelines import training
from tests.serving import ok
from tests.waiting import wait_for


@pytest.fixture
def servers_port(monkeypatch):
    """Claimed, as it is while the models load."""
    with startup.claim_port("127.0.0.1", 0) as listener:
        monkeypatch.setenv(sharing.SERVER_ADDRESS, f"127.0.0.1:{listener.getsockname()[1]}")
        yield listener


def test_the_trainer_waits_for_the_server_and_then_keeps_out_of_its_share(
    config_folder, install_cards, servers_port, monkeypatch, caplog
):
    install_cards(24)
    limits = []
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *limit: limits.append(limit))
    caplog.set_level("INFO", "liveloop_cli")
    config = config_for_model(config_folder("Qwen3-8B"))
    trainer = threading.Thread(target=sharing.take_turn, args=[config], daemon=True)
    trainer.start()
    wait_for(lambda: "waiting for the server" in caplog.text, "the trainer to wait")
    assert trainer.is_alive() and not limits
    startup.listen(servers_port)
    trainer.join(30)
    ((share, card),) = limits
    plan = sharing.require_room_for_both(config).language
    own = share * plan.machine.cards[card].bytes
    assert plan.trainers[0].bytes <= own < plan.machine.cards[card].bytes - plan.budget.serving_bytes()[card]


@pytest.mark.timeout(30)
def test_on_a_cpu_the_trainer_does_not_wait(folder, servers_port, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sharing, "is_listening", lambda *_: pytest.fail("it looked for the server"))
    sharing.take_turn(config_for_model(str(folder)))


def test_under_up_a_model_that_only_one_of_them_could_hold_is_refused(
    config_folder, install_cards, servers_port
):
    install_cards(32)
    with pytest.raises(ConfigError, match=r"serving needs .* and training needs"):
        sharing.require_room_for_both(config_for_model(config_folder("Qwen3-14B")))


@pytest.mark.parametrize("algorithm", ["auto", "reinforce"])
def test_an_answer_too_long_to_train_on_costs_only_itself(start_server, monkeypatch, algorithm):
    """It can be scored, and only its gradient does not fit."""
    run = Network.run

    def run_within_memory(network, tokens, *arguments):
        if len(tokens) > 200 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(network, tokens, *arguments)

    server = start_server(train={"batch_size": 6, "lora_rank": 2, "algorithm": algorithm, "max_wait": "1s"})
    monkeypatch.setattr(Network, "run", run_within_memory)
    monkeypatch.setattr("liveloop_policies.language.anchors._CHATS", {"hello": "yes", "yes": "no"})
    lengths = [4, 4, 220, 4, 4, 4]
    ids = [server.chat(max_tokens=length, ignore_eos=True, temperature=1)["id"] for length in lengths]
    for at, own in enumerate(ids):
        ok(server.reward(id=own, value=at % 2))
    with training(server):
        wait_for(lambda: not server.books()["waiting"], "the batch")
    assert server.books() == {"logged": 6, "waiting": 0, "trained": 5, "dropped": {"invalid": 1}}
    (event,) = server.status()["set_aside"]["latest"]
    assert event["name"] == ids[2] and "out of memory" in event["reason"]
