"""Lineage, export, deletion, opting out and retention, through real servers and the trainer."""

import json
import struct

import pytest
import torch
from pyarrow import parquet

from liveloop import Client, LiveloopError
from liveloop_core.log.events import read_events
from liveloop_core.log.records import records_in
from liveloop_core.log.writer import Log
from liveloop_core.privacy import lineage as files
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_policies.language.scorer import LanguageScorer
from liveloop_server.privacy.log_rows import COLUMNS
from liveloop_trainer import relay
from liveloop_trainer.batching import backlog
from tests.archive.helpers import rows_in
from tests.control.stepping import SPACES
from tests.diffusion.pipelines import PROMPT, table, training
from tests.privacy.helpers import places_of
from tests.serving import HELLO, POLICY, ok, publish, refusal
from tests.trainer.running import held_update
from tests.waiting import wait_for

ADA, KEYS = "ada@example.com", Keys(POLICY)
TRAIN = {"batch_size": 4, "lora_rank": 2, "learning_rate": 1e-3}
SECRET = [12345.678, 0, 0, 0]
SECRET_BYTES = struct.pack("<f", SECRET[0])


@pytest.fixture
def start_workflow(start_server, pipelines):
    stages = {"still": table(pipelines["flux"]), "motion": table(pipelines["wan"])}
    return lambda **own: start_server(others=stages, kind="workflow", stages=list(stages), train=TRAIN, **own)


def exported(client, folder, name="log", **span):
    """The rows, which are the same in both formats."""
    lines = client.export_log(POLICY, folder / f"{name}.jsonl", **span).read_text().splitlines()
    found = parquet.read_table(client.export_log(POLICY, folder / f"{name}.parquet", **span))
    rows = list(map(json.loads, lines))
    maps = [name for name, kind in COLUMNS.items() if kind.endswith("by name")]
    assert [row | {n: dict(row[n]) for n in maps if row[n] is not None} for row in found.to_pylist()] == rows
    assert all(list(row) == found.column_names for row in rows)
    return rows


def settle(server):
    wait_for(lambda: not server.books()["waiting"], "the books to settle")


def chats(server, users):
    ids = [server.chat(user=user, temperature=1)["id"] for user in users]
    for at, inference_id in enumerate(ids):
        ok(server.reward(id=inference_id, value=at % 2))
    return ids


def film(client, user, prompt=PROMPT, **options):
    return client.video(client.create_video(POLICY, prompt, user=user, **options).id, wait=True)


def play(client, names, length=4, **options):
    """Side by side, so that they share their records. Returns each one's actions."""
    actions = {name: [] for name in names}
    for number in range(length + 1):
        own = {"step": number, "observation": SECRET, "terminated": number == length}
        told = [{"reward": float(number + at)} if number else {} for at in range(len(names))]
        steps = [own | {"episode_id": name} | more for name, more in zip(names, told, strict=True)]
        for name, action in zip(names, client.act(POLICY, steps, **options).steps, strict=True):
            actions[name].append(action)
    return actions


def test_a_language_policy(start_server, redis, store, tmp_path, probing_scorer):
    server = start_server(grpc=True, train=TRAIN)
    with Client(server.url) as client, Client(f"grpc://{server.grpc_address}") as rpc:
        with training(server):
            first = chats(server, [ADA, "bob", "bob", "eve"])
            settle(server)
            chats(server, ["bob", "bob", "eve", "eve"])
            settle(server)
        edited = server.chat(user=ADA, n=2, metadata={"task": "t"})
        ok(server.reward(id=edited["id"], index=1, correction="1 Elm Street"))

        found = client.lineage(POLICY, 1)
        assert found == rpc.lineage(POLICY, 1) and (found["version"], found["parent"]) == (1, 0)
        assert sorted(each["id"] for each in found["inferences"]) == sorted(first)
        assert len({each["user_digest"] for each in found["inferences"]}) == 3
        assert client.lineage(POLICY, 0) == {
            "policy": POLICY,
            "version": 0,
            "parent": None,
            "inferences": [],
            "replayed": [],
        }

        rows, shown = exported(client, tmp_path), server.inference(first[1])
        assert len(rows) == server.books()["logged"] == 10 and rows == exported(rpc, tmp_path, "rpc")
        wanted = {"id": first[1], "user": "bob", "version": 0, "arm": "live", "arm_probability": 1}
        wanted |= {"reward": 1, "rewards": {"reward": 1}, "fate": "trained", "trained_into": 1}
        wanted |= {name: shown["choices"][0][name] for name in ("logprobs", "token_ids")}
        assert rows[1].items() >= wanted.items() and "hello world" in rows[1]["prompt"]
        archived = {row["id"]: row | {"text": row["answer"]} for row in rows_in(store, POLICY)}
        same = (
            "user",
            "prompt",
            "prompt_token_ids",
            "text",
            "token_ids",
            "logprobs",
            "reward",
            "trained_into",
        )
        assert len(archived) == 8
        assert all(archived[row["id"]][name] == row[name] for row in rows[:8] for name in same)
        assert [row["text"] for row in rows[8:]] == [c["message"]["content"] for c in edited["choices"]]
        assert [(row["correction"], row["fate"]) for row in rows[8:]] == [
            (None, "waiting"),
            ("1 Elm Street", "waiting"),
        ]
        assert exported(client, tmp_path, "new", since_ms=rows[8]["created_ms"]) == rows[8:]
        assert exported(client, tmp_path, "none", until_ms=rows[0]["created_ms"]) == []

        assert rpc.delete(POLICY, user=ADA) == {
            "policy": POLICY,
            "deleted": 3,
            "versions": [f"{POLICY}@1", f"{POLICY}@2"],
        }
        assert places_of(redis, tmp_path / "store", ADA, "Elm Street") == []
        assert [store.exists(each["report"]["details"]) for each in server.versions()[1:]] == [False, True]
        refusal(server.http.get(f"/admin/inferences/{first[0]}"), 404)
        assert server.books() == {"logged": 10, "waiting": 0, "trained": 8, "dropped": {"deleted": 2}}
        assert exported(client, tmp_path, "rest") == rows[1:8]
        redis.delete(KEYS.records, *redis.keys(KEYS.inference("*")))  # as they expire
        assert client.delete(POLICY, user="bob")["versions"] == [f"{POLICY}@1", f"{POLICY}@2"]
        assert client.lineage(POLICY, 1) == found

        client.export_version(POLICY, 1, tmp_path / "adapter")
        imported = client.import_version(POLICY, tmp_path / "adapter")["version"]
        assert client.lineage(POLICY, imported)["inferences"] == []
        publish(server.policy, probing_scorer)
        store.delete(server.versions()[2]["report"]["lineage"])
        for version, cause in [(imported + 1, "kept no lineage"), (2, "no longer"), (99, "does not exist")]:
            with pytest.raises(LiveloopError, match=cause):
                client.lineage(POLICY, version)


def test_a_safety_identifier_is_a_user(start_server, redis, tmp_path):
    server = start_server(grpc=True, train=TRAIN)
    with Client(server.url) as client, Client(f"grpc://{server.grpc_address}") as rpc:
        named = {"max_tokens": 2, "safety_identifier": ADA}
        ids = [
            server.chat(**named)["id"],
            server.openai.responses.create(
                model=POLICY, input="a", max_output_tokens=2, safety_identifier=ADA
            ).id,
            rpc.chat(POLICY, HELLO, **named).id,
            rpc.complete(POLICY, "hello", **named).id,
        ]
        assert [server.inference(each)["user"] for each in ids] == [ADA] * 4
        assert client.delete(POLICY, user=ADA)["deleted"] == 4

        with training(server):
            for at, name in enumerate(["ada", "bob", "eve", "joe"]):
                both = server.chat(user=name, safety_identifier=f"{name}@example.com", temperature=1)
                ok(server.reward(id=both["id"], value=at % 2))
            settle(server)
        assert server.inference(both["id"])["user"] == "joe"
        assert client.delete(POLICY, user="joe")["deleted"] == client.delete(POLICY, user=ADA)["deleted"] == 1
        assert places_of(redis, tmp_path / "store", ADA, "joe@") == []
        redis.delete(KEYS.records, *redis.keys(KEYS.inference("*")))  # as they expire
        assert client.delete(POLICY, user="bob@example.com")["versions"] == [f"{POLICY}@1"]


def test_an_update_that_holds_a_deleted_user_is_made_again_without_them(start_server, store):
    server = start_server(train=TRAIN)
    with training(server), Client(server.url) as client:
        with held_update() as reached:
            ids = chats(server, [ADA, "bob", "bob", "eve"])
            assert reached.wait(60)
            assert client.delete(POLICY, user=ADA)["versions"] == []
        ids += chats(server, ["eve"])
        settle(server)
        assert sorted(each["id"] for each in client.lineage(POLICY, 1)["inferences"]) == sorted(ids[1:])
        assert server.books() == {"logged": 5, "waiting": 0, "trained": 4, "dropped": {"deleted": 1}}
        assert client.delete(POLICY, user=ADA)["versions"] == []  # though the void update left its lineage
        assert len(store.names(f"{POLICY}/updates")) == 1


@pytest.mark.parametrize(
    ("error", "only_for_a_gradient"), [(IndexError, False), (torch.OutOfMemoryError, True)]
)
def test_a_record_that_makes_the_scorer_raise_costs_no_other_its_update(
    start_server, redis, monkeypatch, error, only_for_a_gradient
):
    score = LanguageScorer.score

    def score_or_raise(scorer, answers, **options):
        is_odd = any(answer.record.context.user == "odd" for answer in answers)
        if is_odd and (torch.is_grad_enabled() or not only_for_a_gradient):
            raise error("out of its depth")
        return score(scorer, answers, **options)

    monkeypatch.setattr(LanguageScorer, "score", score_or_raise)
    server = start_server(train=TRAIN)
    ids = chats(server, ["odd", "", "", ""])
    with training(server):
        settle(server)
    assert server.books() == {"logged": 4, "waiting": 0, "trained": 3, "dropped": {"invalid": 1}}
    (event,) = read_events(redis, KEYS.dead_letters, 10)
    assert server.status()["set_aside"] == {"count": 1, "latest": [event]}
    assert event["name"] == ids[0] and "out of its depth" in event["reason"]


def test_a_control_policy(start_server, redis, tmp_path):
    server = start_server(kind="control", **SPACES, hidden_size=8, train={"batch_size": 8, "passes": 1})
    with Client(server.url) as client:
        with training(server):
            actions = play(client, ["hers", "other"])
            settle(server)
        found = client.lineage(POLICY, 1)["inferences"]
        spans = {(each["id"], each["first_step"], each["steps"]) for each in found}
        assert spans == {(own[0].id, 0, 4) for own in actions.values()}
        rows = exported(client, tmp_path)
        own = [row for row in rows if row["episode_id"] == "other"]
        assert [row["id"] for row in own] == [action.id for action in actions["other"]]
        assert [row["reward"] for row in own] == [2, 3, 4, 5, None] and own[4]["episode_end"] == "terminated"
        assert [(row["fate"], row["trained_into"]) for row in own] == [("trained", 1)] * 4 + [(None, None)]
        assert own[1]["logprobs"] == pytest.approx([actions["other"][1].logprob])
        assert own[1]["observation"] == pytest.approx(SECRET) and own[1]["action"] == [
            actions["other"][1].action
        ]

        before = server.inference(own[1]["id"])
        spooled = [each for _, fields in redis.xrange(KEYS.records) for each in records_in(fields)]
        reply = client.delete(POLICY, episode_id="hers")
        assert (reply["deleted"], reply["versions"]) == (4, [f"{POLICY}@1"])
        refusal(server.http.get(f"/admin/inferences/{actions['hers'][1].id}"), 404)
        assert server.inference(own[1]["id"]) == before and exported(client, tmp_path, "rest") == own
        assert places_of(redis, tmp_path / "store", "hers") == []

        client.delete(POLICY, episode_id="other")
        redis.delete(*(KEYS.inference(each.id) for each in spooled))  # as if they had never been logged
        Log(redis).append([(POLICY, each) for each in spooled])
        assert redis.xlen(KEYS.records) and exported(client, tmp_path, "none") == []
        assert ok(server.http.get(f"/admin/policies/{POLICY}/inferences"))["inferences"] == []


def test_a_diffusion_policy(start_server, pipelines, redis, store, tmp_path):
    server = start_server(**table(pipelines["flux"]) | {"train": TRAIN})
    with Client(server.url) as client:
        own, other = (client.generate_images(POLICY, PROMPT, user=user, n=4) for user in (ADA, "bob"))
        client.pick(own.id, 0), client.pick(other.id, 0)
        rows = exported(client, tmp_path)
        assert client.delete(POLICY, user=ADA) == {"policy": POLICY, "deleted": 4, "versions": []}
        assert [store.exists(row["media"]) for row in rows] == [False] * 4 + [True] * 4
        with training(server):  # so the embedding of the prompt, which they share, is still there
            settle(server)
        assert server.books() == {"logged": 8, "waiting": 0, "trained": 4, "dropped": {"deleted": 4}}
        archived = [(row["prompt"], row["media"], row["reward"]) for row in rows_in(store, POLICY)]
        assert archived == [(PROMPT, row["media"], row["index"] == 0) for row in rows[4:]]
        assert client.delete(POLICY, user="bob")["versions"] == [f"{POLICY}@1"]
    assert places_of(redis, tmp_path / "store", ADA, PROMPT) == []
    assert list((tmp_path / "store" / POLICY / "samples").glob("*/*")) == []


def test_a_workflow(start_workflow, redis, store, tmp_path):
    server = start_workflow()
    with Client(server.url) as client:
        with training(server):
            trained = film(client, ADA, "her house", n=4)
            client.pick(trained.id, 1)
            settle(server)
            wait_for(lambda: server.versions()[-1]["stage_versions"] == {"still": 1, "motion": 1}, "both")
            ok(server.act("pause"))
            own, other = (
                film(client, ADA, "her house", n=2, seed=1),
                film(client, "robert", n=4, seed=1, safety_identifier="bob"),
            )
            client.pick(own.id, 0), client.pick(other.id, 0)
            wait_for(lambda: redis.xlen(Keys("motion").ready) == 2, "the hand-over")
        numbers = [version["version"] for version in server.versions()[1:]]
        found = [each for number in numbers for each in client.lineage(POLICY, number)["inferences"]]
        assert sorted((e["id"], e["stage"], e["stage_version"], e["index"]) for e in found) == [
            (trained.id, stage, 1, index) for stage in ("motion", "still") for index in range(4)
        ]
        rows = exported(client, tmp_path)
        assert (rows[1]["prompt"], rows[1]["reward"], rows[1]["fate"]) == ("her house", 1, "trained")
        assert rows[1]["stage_versions"] == {"still": 0, "motion": 0} and store.exists(rows[1]["media"])

        reply = client.delete(POLICY, user=ADA)
        assert reply["deleted"] == 6
        assert reply["versions"] == ["motion@1", "still@1", *(f"{POLICY}@{number}" for number in numbers)]
        assert places_of(redis, tmp_path / "store", ADA, "her house") == []
        assert not redis.exists(KEYS.job(own.id)) and not store.exists(rows[1]["media"])
        with pytest.raises(LiveloopError, match="expired"):
            client.video_content(own.id)
        ok(server.act("resume"))
        with training(server):
            settle(server)
        for name in (POLICY, "still", "motion"):  # what both requests shared is still there for the other
            books = client.status(name)["inferences"]
            assert books == {"logged": 10, "waiting": 0, "trained": 8, "dropped": {"deleted": 2}}
        client.delete(POLICY, user="bob")
        kept = [
            path
            for kind in ("samples", "videos")
            for path in (tmp_path / "store" / POLICY / kind).glob("*/*")
        ]
        assert kept == []
        assert client.video_content(film(client, ADA, metadata={"capture": False}, seed=1).id)


def test_a_paused_workflow_skips_a_group_for_all_its_stages(start_workflow, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_READY_GROUPS", 1)
    monkeypatch.setitem(TRAIN, "batch_size", 2)  # so 8 are handed over, and 4 more wait
    server = start_workflow()
    ok(server.act("pause"))
    with Client(server.url) as client, training(server):
        for _ in range(14):
            client.reward(film(client, "", steps=2).id, 1)
        wait_for(lambda: server.books()["dropped"] == {"outrun": 2}, "the skipping")
        ok(server.act("resume"))
        settle(server)
        assert server.books()["dropped"] == {"outrun": 2, "no_signal": 12}
        assert [client.status(name)["inferences"]["logged"] for name in ("still", "motion")] == [12, 12]


def test_a_group_that_a_stage_cannot_read_does_not_stall_its_workflow(start_workflow, redis):
    server, lease = start_workflow(), Lease(redis, POLICY)
    with Client(server.url) as client:
        client.reward(film(client, "", steps=2).id, 1)
    redis.set(KEYS.lease, lease.token)
    relaying = relay.Relay(lease, POLICY, server.policy.config, {}, 4, server.policy.registry.store)
    wait_for(lambda: relaying.step() or redis.xlen(Keys("motion").ready), "the hand-over")
    assert server.books()["waiting"] == 1
    redis.delete(Keys("still").ready, Keys("motion").ready)  # as setting it aside does
    relaying.step()
    assert server.books()["dropped"] == {"invalid": 1}


@pytest.fixture
def every_family(start_server, pipelines):
    def start(**settings):
        others = {"pole": {"kind": "control"} | SPACES, "still": table(pipelines["flux"])}
        server = start_server(others={name: own | settings for name, own in others.items()}, **settings)
        return server, Client(server.url)

    return start


def ask_each(client, capture):
    labels = {"user": ADA, "metadata": {"capture": capture, "episode_id": "chat-of-ada"}}
    answer = client.chat(POLICY, [{"role": "user", "content": "her house"}], max_tokens=2, **labels)
    client.generate_images("still", "her house", **labels)
    steps = [{"observation": SECRET, "episode_id": "chat-of-ada", "step": 0}, {"observation": SECRET}]
    client.act("pole", steps, capture=capture)
    return answer.id


def stored_files(store):
    """At a moment when none is half written."""

    def listed():
        paths = set(store.rglob("*"))
        return not any(path.suffix == ".partial" for path in paths) and paths

    return wait_for(listed, "a write to end")


def test_opting_out_leaves_nothing(every_family, redis, tmp_path):
    server, client = every_family()
    with client:
        files_before = stored_files(tmp_path / "store")
        inference_id = ask_each(client, capture=False)
        assert server.reward(id=inference_id, correction="her house").status_code >= 400
        assert [client.status(name)["inferences"]["logged"] for name in (POLICY, "pole", "still")] == [0] * 3
    assert places_of(redis, tmp_path, ADA, "chat-of-ada", "her house", SECRET_BYTES, inference_id) == []
    assert stored_files(tmp_path / "store") == files_before
    assert not any(redis.exists(Keys(name).records) for name in (POLICY, "pole", "still"))


def test_retention_removes_all_content(every_family, redis, tmp_path):
    server, client = every_family(
        capture={"retention": "0.5s"}, rewards={"window": "0.5s"}, train={"max_wait": 0}
    )
    secrets = (ADA, "chat-of-ada", "her house", SECRET_BYTES)
    with client:
        server.reward(id=ask_each(client, capture=True), correction="her house")
        assert all(client.status(name)["inferences"]["logged"] for name in (POLICY, "pole", "still"))
        assert all(places_of(redis, tmp_path / "store", secret) for secret in secrets)
        with training(server):
            wait_for(lambda: not places_of(redis, tmp_path / "absent", *secrets), "the trimming")
        wait_for(lambda: not list((tmp_path / "store/still/samples").iterdir()), "the sweep")
    assert places_of(redis, tmp_path / "store", *secrets) == []


def test_lineage_is_kept_for_a_bounded_number_of_versions(start_server, store, monkeypatch):
    monkeypatch.setattr(files, "KEPT_FOLDERS", 1)
    registry = start_server(kind="control", **SPACES).policy.registry
    paths = [files.write_lineage(registry, version, []) for version in (999, 1000, 2999)]
    assert list(map(store.exists, paths)) == [False, True, True]
