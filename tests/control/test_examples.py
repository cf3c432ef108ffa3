"""examples/robot and examples/shop, as they stand."""

import random
import runpy
import threading
import tomllib
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from time import monotonic
from types import SimpleNamespace

import gymnasium
import pytest

from liveloop import Client
from tests.control.live import training
from tests.processes import Up
from tests.serving import POLICY
from tests.waiting import wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"


def loop_of(name):
    return runpy.run_path(str(EXAMPLES / name / f"{name}.py"))["run"]


def config_of(name):
    return (EXAMPLES / name / "liveloop.toml").read_text()


@contextmanager
def running(name, folder):
    """`liveloop up`, with the example's policy beside the one that `Up` waits for."""
    up = Up(folder, None, kind="control", env="CartPole-v1")
    up.config.write_text(f"{up.config.read_text()}\n{config_of(name)}")
    with up, Client(up.url) as client:
        yield up, client


def paced(client, monkeypatch, rounds):
    """The shop's rates. Its visitors wait for the trainer every few rounds, however loaded the machine is."""
    replaced = set()
    clicked = set()
    send = client.rewards

    def noted(items):
        replaced.update((item["id"], item["index"]) for item in items if "replaced" in item)
        clicked.update(item["id"] for item in items if (item["id"], item["index"]) not in replaced)
        return send(items)

    def has_caught_up():
        status = client.status("shelf")
        books = status["inferences"]
        left = len(clicked) - books["trained"] - sum(books["dropped"].values())
        newest = (status["last_update"] or {}).get("version") or 0
        return left < 8 and status["version"] >= newest  # fewer clicks would wait for train.max_wait

    monkeypatch.setattr(client, "rewards", noted)
    for number, rate in enumerate(loop_of("shop")(client, rounds, pause=0), 1):
        yield rate
        if number % 8 == 0:
            wait_for(has_caught_up, "the trainer", seconds=300)


def test_the_robot_runs_an_episode(serve, monkeypatch):
    server = serve(others=tomllib.loads(config_of("robot"))["policies"])
    run = loop_of("robot")
    # At this rate no deadline is missed, however loaded the machine is, and the ticks need not be waited out.
    monkeypatch.setitem(run.__globals__, "time", SimpleNamespace(monotonic=monotonic, sleep=lambda _: None))
    sticks = iter([None, None, [1.0]] * 10)
    monkeypatch.setitem(run.__globals__, "joystick", lambda _: next(sticks))
    monkeypatch.setattr(gymnasium, "make", partial(gymnasium.make, max_episode_steps=30))
    with Client(f"grpc://{server.grpc_address}") as client:
        ((total, drivers),) = run(client, hz=0.01, episodes=1)
        assert drivers == {"policy": 20, "operator": 10} and total < 0
        assert client.status("arm")["inferences"]["logged"] == 30
        assert next(client.inferences("arm", limit=1))["user"] == "arm-1"


def test_the_shop_has_its_clicks_and_its_rule_accepted(serve, monkeypatch):
    server = serve(others=tomllib.loads(config_of("shop"))["policies"])
    receipts = Counter()
    with Client(server.url) as client:
        send = client.rewards

        def counted(items):
            for item, receipt in zip(items, send(items), strict=True):
                receipts["replaced" in item, receipt.status, receipt.reason] += 1

        monkeypatch.setattr(client, "rewards", counted)
        rates = list(loop_of("shop")(client, rounds=5, pause=0))
        assert receipts.keys() == {(True, "accepted", None), (False, "accepted", None)}
        assert receipts[False, "accepted", None] == round(50 * sum(rates))
        (page,) = client.inferences("shelf", limit=1, metadata={"page": "home"})
        assert page["user"].startswith("visitor-") and len(set(client.inference(page["id"])["action"])) == 3


@pytest.mark.long
def test_the_shop_learns(tmp_path, monkeypatch):
    with running("shop", tmp_path) as (_, client):
        rates = list(paced(client, monkeypatch, rounds=120))
        books = client.status("shelf")["inferences"]
    print(fmean(rates[:10]), fmean(rates[-30:]), books)
    # By their odds, a random shelf earns about 0.17 clicks a page, and the best one about 0.48.
    assert fmean(rates[-30:]) > 0.3 and "limited" not in books["dropped"]


@pytest.mark.long
@pytest.mark.parametrize("is_one_user", [True, False])
def test_one_user_cannot_put_an_item_on_top(serve, monkeypatch, is_one_user):
    """They click it as often as all the visitors click anything. Under ever new names, that works."""
    server = serve(
        action_space=None, hidden_size=None, **tomllib.loads(config_of("shop"))["policies"]["shelf"]
    )
    run = loop_of("shop")
    catalogue = run.__globals__["CATALOGUE"]
    pushed = catalogue[1]
    chance = random.Random(0)

    def page(user, first=pushed):
        """For a visitor who wants another kind, of which the second candidate is."""
        wanted, other = chance.sample([item for item in catalogue if item["kind"] != pushed["kind"]], 2)
        return {
            "user": user,
            "observation": {"interest": wanted["kind"]},
            "candidates": [first, wanted, other],
        }

    with Client(server.url) as client, training(server):
        act = partial(client.act, POLICY)
        monkeypatch.setattr(client, "act", lambda _, steps: act(steps))
        for number, _ in enumerate(run(client, rounds=60, pause=0.3)):
            answers = act([page("mallory" if is_one_user else f"m-{number}-{at}") for at in range(15)]).steps
            client.rewards([{"id": own.id, "index": own.action.index(0), "value": 1} for own in answers])
        wait_for(lambda: act([]).backlog == 0, "the trainer")

        def share_on_top(item):
            answers = act([page("new", item) for _ in range(400)], capture=False).steps
            return fmean(own.action[0] == 0 for own in answers)

        on_top = share_on_top(pushed)
        of_its_kind = fmean(map(share_on_top, catalogue[5::4]))
        heard = len(list(client.inferences(POLICY, user="mallory", fate="trained")))
    print(on_top, of_its_kind, heard, server.status()["version"], server.books())
    assert on_top < 1 / 3 if is_one_user else on_top > 2 / 3


@pytest.mark.long
def test_the_robot_outlives_its_server(tmp_path, monkeypatch):
    monkeypatch.setattr(gymnasium, "make", partial(gymnasium.make, max_episode_steps=20))
    episodes = []
    has_seen_enough = threading.Event()

    def drive(client):
        for episode in loop_of("robot")(client, hz=4, episodes=100):
            episodes.append(episode)
            if has_seen_enough.is_set():
                return

    with running("robot", tmp_path) as (up, client):
        robot = threading.Thread(target=drive, args=(client,))
        robot.start()
        try:
            wait_for(lambda: any(own["policy"] for _, own in episodes), "the policy in control")
            up.child("serve").kill()
            wait_for(lambda: not up.is_ready(), "the outage")
            up.wait_until_whole()
            before = len(episodes)
            wait_for(lambda: any(own["policy"] for _, own in episodes[before:]), "the policy's return")
        finally:
            has_seen_enough.set()
            robot.join()
        wait_for(lambda: client.status("arm")["episodes"]["finished"], "an episode that was joined")
        status = client.status("arm")
    print(episodes, status["inferences"], status["episodes"])
    assert all(drivers.total() == 20 for _, drivers in episodes)
    assert any(drivers["fallback"] for _, drivers in episodes)
