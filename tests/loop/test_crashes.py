"""Whatever is killed, no accepted reward is lost, none is trained on twice, and versions only rise."""

import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from liveloop_core.redis.connection import connect
from liveloop_core.redis.keys import Keys
from liveloop_core.versions.store import Store
from tests.archive.helpers import wait_for_rows
from tests.loop.users import visit, wait_until_settled
from tests.ports import port_flags
from tests.processes import Up, is_running, run
from tests.serving import ENDLESS, POLICY
from tests.waiting import wait_for

BATCH = 16
# One long answer per pass, so that an update lasts long enough to be interrupted.
TRAIN = {"batch_size": BATCH, "learning_rate": 1e-4, "micro_batch_tokens": 1}


def first_logprob(up, answer_id):
    """A reward that differs between any two answers, so that every batch has a signal."""
    return up.inference(answer_id)["choices"][0]["logprobs"][0]


LONG = {"max_tokens": 100, "logit_bias": ENDLESS, "reward": first_logprob}


def kill_trainer_in_mid_update(up):
    trainer = up.child("train")
    with connect((up.folder / ".liveloop" / "redis.url").read_text()) as client:
        version = up.status()["latest_version"]
        trainer.suspend()
        ids, _ = visit(up, 6 * BATCH, 1, **LONG)
        trainer.resume()
        wait_for(lambda: up.status()["latest_version"] > version, "an update")
        time.sleep(0.02)
        trainer.kill()
        wait_for(lambda: not is_running(trainer), "the trainer to die")
        assert client.xlen(Keys(POLICY).ready) >= BATCH, "it had run out of work, and so was not in an update"
    return ids


def assert_books_balance(up, ids):
    status, versions = wait_until_settled(up), up.versions()
    books, records = status["inferences"], [up.inference(answer_id) for answer_id in ids]
    assert books["logged"] == len(ids) == books["trained"] + sum(books["dropped"].values())
    assert Counter(record["fate"] for record in records) == Counter(
        books["dropped"], trained=books["trained"]
    )
    assert set(books["dropped"]) <= {"no_signal"}
    trained_into = Counter(record["trained_into"] for record in records if record["fate"] == "trained")
    assert trained_into == {v["version"]: v["report"]["fates"]["trained"] for v in versions[1:]}
    assert [(v["version"], v["parent"]) for v in versions[1:]] == [
        (n + 1, n) for n in range(status["version"])
    ]
    state = up.folder / ".liveloop"
    with connect((state / "redis.url").read_text()) as client:
        rows = wait_for_rows(client, Store(str(state / "store")), POLICY)
    shown = ("id", "reward", "fate", "trained_into")
    assert {tuple(map(row.get, shown)) for row in rows} == {tuple(map(own.get, shown)) for own in records}
    return [version | {"standing": None} for version in versions]  # which a newer version changes


@pytest.mark.timeout(900)
def test_up_survives_the_death_of_each_part_and_of_everything(tmp_path, folder):
    with Up(tmp_path, folder, train=TRAIN) as up:
        ids = kill_trainer_in_mid_update(up)
        versions = assert_books_balance(up, ids)

        for part in ("redis", "serve"):
            victim = up.child(part)
            victim.kill()
            psutil.wait_procs([victim], 60)
            up.wait_until_whole()
        assert "another `liveloop up`" in run("up", up.config, *port_flags(), cwd=tmp_path).stderr

        # A power cut, with rewards accepted and not yet trained on.
        up.child("train").suspend()
        ids += visit(up, 2 * BATCH, 2, **LONG)[0]
        for process in [psutil.Process(up.process.pid), *up.children()]:
            with suppress(psutil.NoSuchProcess):  # a child leaves by itself once its parent has gone
                process.kill()
        up.process.wait()
        up.start()
        later = assert_books_balance(up, ids)
        assert later[: len(versions)] == versions and len(later) == len(versions) + 2

        children = up.children()
        assert up.stop() == 0
        assert len(children) >= 3 and not any(map(is_running, children))
        up.start()
        assert assert_books_balance(up, ids) == later
        assert up.chat()["policy_version"] == later[-1]["version"]

        children = up.children()
        up.process.kill()
        wait_for(lambda: not any(map(is_running, children)), "the orphans to leave")
