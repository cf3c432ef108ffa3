"""Picks, corrections, slow rewards and PPO, each through the public API and the real daemons."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import fmean

import pytest

from tests.loop.users import wait_until_settled
from tests.processes import Up
from tests.serving import POLICY, ok
from tests.waiting import wait_for

LETTERS = ["A", "B", "C", "D"]
WANTED = {10: "A", 11: "D"}
BATCH = 16
TRAIN = {"algorithm": "ppo", "batch_size": BATCH, "learning_rate": 1e-3, "lora_rank": 4, "max_wait": "2s"}


@pytest.fixture(scope="module")
def running(tmp_path_factory, folder):
    with Up(tmp_path_factory.mktemp("up"), folder, train=TRAIN) as up:
        yield up


@pytest.fixture
def up(running):
    wait_until_settled(running)
    ok(running.act("rollback", to=0))
    running.asked = count()
    return running


def ask(up, topics, **fields):
    """Each answer's id, topic and letters."""

    def one(topic, seed):
        body = {"model": POLICY, "prompt": [100 + seed % 100, topic, topic, topic], "seed": seed}
        reply = ok(
            up.http.post("/v1/completions", json=body | {"structured_outputs": {"choice": LETTERS}} | fields)
        )
        return reply["id"], topic, [choice["text"] for choice in reply["choices"]]

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(one, topics, [next(up.asked) for _ in topics]))


def send(up, items):
    assert {receipt["status"] for receipt in ok(up.http.post("/v1/rewards", json=items))} == {"accepted"}


def share_wanted(up, wanted=WANTED):
    answers = ask(up, [*wanted] * 8, n=32, metadata={"capture": False})
    return fmean(letter == wanted[topic] for _, topic, letters in answers for letter in letters)


@pytest.mark.long
def test_picks_alone_teach_a_task_and_a_served_critic_comes_with_it(up):
    before = share_wanted(up)
    for _ in range(20):
        answers = ask(up, [*WANTED] * 4, n=2)
        picks = [
            letters.index(WANTED[topic]) if WANTED[topic] in letters else 0 for _, topic, letters in answers
        ]
        send(up, [{"id": name, "chosen": pick} for (name, _, _), pick in zip(answers, picks, strict=True)])
        status = wait_until_settled(up)
    print(f"picks: from {before:.2f} to {(after := share_wanted(up)):.2f}")
    assert before < 0.35 < 0.55 < after
    assert "critic" in status["components"] and up.inference(answers[0][0])["choices"][0]["value"] is not None
    events = ok(up.http.get(f"/admin/policies/{POLICY}/events", params={"limit": 1}))["events"]
    assert events[0]["grad_norm"] == status["last_update"]["grad_norms"][-1]


@pytest.mark.long
def test_corrections_of_greedy_answers_alone_teach_a_task(up):
    before = share_wanted(up)
    for _ in range(16):
        answers = ask(up, [*WANTED] * 8, temperature=0)
        send(up, [{"id": name, "correction": WANTED[topic]} for name, topic, _ in answers])
        wait_for(lambda: up.inference(answers[-1][0])["fate"] not in ("greedy", "waiting"), "the update")  # noqa: B023
        status = wait_until_settled(up)
    print(f"corrections: from {before:.2f} to {(after := share_wanted(up)):.2f}")
    assert before < 0.35 < 0.55 < after
    assert (status["last_update"]["corrections"], status["last_update"]["reward_mean"]) == (BATCH, None)


@pytest.mark.long
def test_a_slower_but_better_answer_wins(up):
    """D earns 1 after four more rounds. The others earn less, at once."""
    values, held, lags = {"A": 0.6, "B": 0.2, "C": 0.0, "D": 1.0}, [], []

    def is_caught_up():
        status = up.status()
        is_served = status["version"] == status["released_version"]
        return is_served and status["inferences"]["waiting"] - sum(map(len, held)) < BATCH

    before = share_wanted(up, {10: "D"})
    for _ in range(24):
        items = [{"id": name, "value": values[letters[0]]} for name, _, letters in ask(up, [10] * BATCH)]
        held.append([item for item in items if item["value"] == 1])
        late = held.pop(0) if len(held) > 4 else []
        lags += [item["id"] for item in late]
        if due := [item for item in items if item["value"] < 1] + late:
            send(up, due)
        wait_for(is_caught_up, "the trainer")
    after = share_wanted(up, {10: "D"})
    send(up, [{"id": item["id"], "discard": True} for items in held for item in items])
    trained = [record for record in map(up.inference, lags) if record["fate"] == "trained"]
    lag = fmean(record["trained_into"] - max(record["policy_version"], 1) for record in trained)
    print(f"the slow answer: from {before:.2f} to {after:.2f}, {lag:.1f} versions late")
    assert before < 0.35 < 0.55 < after and lag > 2
