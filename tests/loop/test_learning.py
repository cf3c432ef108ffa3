"""The whole loop, in separate processes, through the public API."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import fmean

import pytest
from safetensors.torch import load_file

from liveloop import Client
from tests.control.live import training
from tests.loop.users import visit, wait_until_settled
from tests.policies.helpers import MIXED_SETTINGS
from tests.processes import Up
from tests.server.test_transfer import save_adapter
from tests.serving import POLICY, largest_gap, ok
from tests.tiny_models import build_tiny_model, plain_model
from tests.waiting import wait_for

TRAIN = {"batch_size": 32, "learning_rate": 5e-3, "lora_rank": 4}
SEEDS = count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An adapter leaves the head alone. With one 32 wide, learning can climb only to about 0.87."""
    return build_tiny_model(tmp_path_factory.mktemp("model"), hidden_size=64)


@pytest.fixture(scope="module")
def reference(folder):
    return plain_model(folder)


@pytest.fixture(scope="module")
def running(tmp_path_factory, folder):
    with Up(tmp_path_factory.mktemp("up"), folder, train=TRAIN | {"max_wait": "3s"}) as up:
        yield up


@pytest.fixture
def up(running):
    wait_until_settled(running)
    ok(running.act("rollback", to=0))
    return running


def mean_reward_by_round(up, rounds, **options):
    means, diagnoses = [], []
    for _ in range(rounds):
        means.append(fmean(visit(up, TRAIN["batch_size"], next(SEEDS), **options)[1]))
        diagnoses.append(wait_until_settled(up)["diagnosis"])
    return means, diagnoses


def test_it_learns_from_prompts_seen_once_but_not_from_shuffled_rewards(up):
    real, diagnoses = mean_reward_by_round(up, 24)
    # Once every answer is liked, a batch has nothing to teach, and the diagnosis says that instead.
    assert "Learning" in [own for own in diagnoses if "nothing to teach" not in own][-1]
    ok(up.act("rollback", to=0))
    shuffled, _ = mean_reward_by_round(up, 24, shuffle=True)
    print(f"first {fmean(real[:2]):.2f}, last {fmean(real[-4:]):.2f}, shuffled {fmean(shuffled[-4:]):.2f}")
    assert fmean(real[:2]) < 0.7 < 0.9 < fmean(real[-4:])
    assert fmean(shuffled[-4:]) < 0.8


def test_logged_and_recomputed_logprobs_agree_under_mixed_settings(up, reference):
    def ask(number):
        settings = dict(MIXED_SETTINGS[number % len(MIXED_SETTINGS)])
        beyond_openai = {
            name: settings.pop(name) for name in ("top_k", "repetition_penalty") if name in settings
        }
        messages = [
            {"role": "system", "content": "hello world"},
            {"role": "user", "content": "yes" * (number % 5)},
        ]
        return up.openai.chat.completions.create(
            model=POLICY, messages=messages, max_tokens=24, seed=number, extra_body=beyond_openai, **settings
        )

    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(ask, range(32)))
    gap = max(largest_gap(up.inference(answer.id), reference) for answer in answers)
    thumbs = [{"id": answer.id, "value": at % 2} for at, answer in enumerate(answers)]
    ok(up.http.post("/v1/rewards", json=thumbs))
    status = wait_until_settled(up)
    print(f"largest gap {gap:.2g}, parity_error {status['last_update']['parity_error']:.2g}")
    assert gap < 1e-4
    assert (status["last_update"]["outcome"], status["last_update"]["parent"]) == ("published", 0)
    assert status["last_update"]["parity_error"] < 1e-4
    assert up.versions()[-1]["report"] == status["last_update"]
    assert up.inference(answers[0].id)["trained_into"] == status["version"]
    assert up.inference(answers[1].id)["fate"] == "trained"  # a greedy one


def test_a_constant_reward_publishes_nothing_and_moves_nothing(up):
    def stored():
        files = (up.folder / ".liveloop" / "store" / POLICY).glob("*/*.safetensors")
        return {path: path.read_bytes() for path in files}

    def served():
        # By its number, since the watch may give half of the traffic to an earlier version.
        model = f"{POLICY}@{up.status()['version']}"
        return up.chat(model=model, seed=0, logprobs=True, metadata={"capture": False})["choices"]

    visit(up, TRAIN["batch_size"], next(SEEDS))  # so that the optimiser has a state that could move them
    before = wait_until_settled(up)
    served()  # a cold cache rounds differently
    files, answer = None, served()
    for _ in range(3):
        ids, _ = visit(up, TRAIN["batch_size"], next(SEEDS), reward=lambda *_: 1.0)
        after = wait_until_settled(up)
        files = files or stored()
    assert after["version"] == after["latest_version"] == before["latest_version"]
    assert (up.inference(ids[0])["fate"], after["last_update"]["outcome"]) == ("no_signal", "no_signal")
    assert "Every reward of the last batch was 1" in after["diagnosis"]
    assert (stored(), served()) == (files, answer)


def test_a_reward_that_was_trained_on_can_be_repeated_or_changed(up):
    ids, earned = visit(up, TRAIN["batch_size"], next(SEEDS))
    wait_until_settled(up)
    assert ok(up.reward(id=ids[0], value=earned[0]))["status"] == "accepted"
    assert up.inference(ids[0])["reward"] == earned[0]
    first = up.inference(ids[0])["trained_into"]
    assert ok(up.reward(id=ids[0], value=1 - earned[0]))["status"] == "accepted"
    wait_for(lambda: (up.inference(ids[0])["trained_into"] or 0) > first, "the last word")
    assert up.inference(ids[0])["reward"] == 1 - earned[0]


def test_an_episode_reward_reaches_every_turn(up):
    turns = {
        name: [up.chat(metadata={"episode_id": name})["id"] for _ in range(2)] for name in ("won", "lost")
    }
    discarded = up.chat()["id"]
    items = [{"policy": POLICY, "episode_id": name, "value": 1 if name == "won" else -1} for name in turns]
    ok(up.http.post("/v1/rewards", json=[*items, {"id": discarded, "discard": True}]))
    wait_until_settled(up)
    records = [up.inference(turn) for name in turns for turn in turns[name]]
    assert [(record["reward"], record["fate"]) for record in records] == [(1, "trained")] * 2 + [
        (-1, "trained")
    ] * 2
    assert up.inference(discarded)["fate"] == "discarded"


def train_from_an_import(up, folder, tmp_path):
    """Returns the update's steps, and how far each tensor has moved."""
    save_adapter(folder, tmp_path, r=3)
    with Client(up.url) as client:
        imported = client.import_version(POLICY, tmp_path)["version"]
        up.wait_for_version(imported)
        visit(up, TRAIN["batch_size"], next(SEEDS))
        report = wait_until_settled(up)["last_update"]
        client.export_version(POLICY, report["version"], tmp_path / "trained")
    assert (report["parent"], report["outcome"]) == (imported, "published")
    assert report["parity_error"] < 1e-4
    before, after = (
        load_file(path / "adapter_model.safetensors") for path in (tmp_path, tmp_path / "trained")
    )
    assert before.keys() == after.keys()
    return len(report["grad_norms"]), [(after[name] - before[name]).abs().max() for name in before]


def test_training_continues_from_an_import(start_server, folder, tmp_path):
    server = start_server(train=TRAIN | {"algorithm": "reinforce"})
    with training(server):
        _, moves = train_from_an_import(server, folder, tmp_path)
    assert all(0 < move < 2 * TRAIN["learning_rate"] for move in moves)


def test_so_does_a_fit_of_several_steps(up, folder, tmp_path):
    steps, moves = train_from_an_import(up, folder, tmp_path)
    assert all(0 < move < steps * TRAIN["learning_rate"] for move in moves)
