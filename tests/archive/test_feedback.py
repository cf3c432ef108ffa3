"""From the join to the archive: a row for each piece of feedback, which follows it and its deletion."""

import threading
from dataclasses import replace
from pathlib import Path

import pytest
from pyarrow import parquet

from liveloop_core.archive.columns import SCHEMA
from liveloop_core.archive.pending import queue_examples
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.archive.reviews import Reviews
from liveloop_core.config import parse_config
from liveloop_core.imports import staging
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.ready import ReadyQueue
from liveloop_core.privacy.archived import erase_workflow
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms
from liveloop_core.versions.former import remember_settings
from liveloop_core.versions.registry import Registry
from liveloop_policies.contents import Contents
from liveloop_policies.training.samples import Credit
from liveloop_proto.v1.archive_pb2 import Review
from liveloop_proto.v1.version_pb2 import Base
from liveloop_trainer import former
from liveloop_trainer.archiving.archiver import Archiver
from liveloop_trainer.archiving.samples import sample_of
from tests.archive.helpers import example, open_archive, rows_in
from tests.control.stepping import StepJoin, episode, logged
from tests.core.helpers import KEYS, POLICY, correction, discard, pick, record, reward
from tests.privacy.helpers import Admin, places_of
from tests.trainer import sites
from tests.trainer.joining import AnyScorer, Join, clock_ahead

SETTLED = 30  # seconds
STAGE = {"kind": "diffusion", "model": "m"}
WORKFLOW = {"a": STAGE, "b": STAGE, POLICY: {"kind": "workflow", "stages": ["a", "b"], "frozen": ["b"]}}


class Site(Join):
    def __init__(self, redis, store, **sections):
        super().__init__(redis, train={"batch_size": 2, "max_wait": "1s"}, **sections)
        self.store = store
        self.archiver = Archiver(self.lease, store, self.config, Contents())

    def commit(self, *items, fate="trained"):
        self.run(*items, after=SETTLED)
        return self.train(after=3 * 86_400, fate=fate)

    def rows(self, *columns):
        self.archiver.tend()
        assert not self.client.xlen(KEYS.unarchived)
        return [tuple(row[column] for column in columns) for row in rows_in(self.store)]


@pytest.fixture
def site(redis, store):
    return Site(redis, store)


@pytest.mark.parametrize("fate", ["trained", "no_signal", "stale", "rejected", "limited"])
def test_every_answer_that_got_feedback_has_a_row_once_it_is_committed(site, fate):
    up, greedy, unrated, pair = record(), record(greedy=True), record(), record(n=2)
    site.run(up, greedy, unrated, pair, reward(up, 1), reward(greedy, -1), pick(pair, 1), after=SETTLED)
    assert site.rows("id") == []
    site.commit(fate=fate)
    wanted = [(up.id, 0, 1), (greedy.id, 0, -1), (pair.id, 0, 0), (pair.id, 1, 1)]
    assert sorted(site.rows("id", "index", "reward")) == sorted(wanted)
    assert set(site.rows("fate", "reward_weight")) == {(fate, 0 if fate == "limited" else 1)}


def test_outrun_answers_have_rows_in_which_a_named_user_has_no_weight(site):
    anyones, adas = record(), record(user="ada")
    site.run(anyones, adas, reward(anyones, 1), reward(adas, 1), after=SETTLED)
    queue = ReadyQueue(site.lease, site.config)
    queue.skip_groups(queue.choice_entries())
    assert set(site.rows("id", "fate", "reward_weight")) == {
        (anyones.id, "outrun", 1),
        (adas.id, "outrun", 0),
    }


@pytest.mark.parametrize("fate", ["trained", "no_signal", "stale"])
def test_a_row_follows_its_feedback(site, fate):
    own, other = record(), record()
    site.commit(own, other, reward(own, 1), reward(other, 0), fate=fate)
    before = dict(site.rows("id", "sequence"))

    def told():
        return {row[0]: row[1:] for row in site.rows("id", "reward", "correction")}.get(own.id)

    site.commit(reward(own, -1), fate=fate)
    assert told() == (-1, None)
    site.commit(correction(own, "better"), fate=fate)
    assert told() == (-1, "better") and dict(site.rows("id", "sequence")) == before
    site.run(discard(own), after=2 * 3600)
    site.commit(fate=fate)
    assert site.rows("id", "reward") == [(other.id, 0)]


def test_a_thumb_that_returns_to_what_was_learned_needs_no_batch(site):
    own, other = record(), record()
    site.commit(own, other, reward(own, 1), reward(other, 0))
    site.run(discard(own), after=SETTLED)
    assert site.rows("id") == [(other.id,)]
    site.run(reward(own, 1), after=SETTLED)
    assert not site.ready() and site.rows("id", "reward") == [(other.id, 0), (own.id, 1)]


def test_a_sample_comes_back_as_it_went_in_with_what_the_limit_left(site):
    turns = [record(episode_id="chat", step=step, episode_end=step) for step in range(2)]
    site.run(*turns, reward(turns[1], 1), correction(turns[1], "better"), reward("chat", 2), after=SETTLED)
    with clock_ahead(3 * 86_400):
        batch = site.batches.next()
    batch.allowed = {at: replace(own, reward_weight=0.5) for at, own in enumerate(batch.samples)}
    site.batches.consume(change := Change(), batch, ["trained"] * 2, 7)
    site.lease.apply(change)
    assert site.rows("trained_into") == [(7,), (7,)]
    samples = [sample_of(row, AnyScorer()) for row in site.archiver.archive.scan()]
    assert [replace(sample, group=0) for sample in samples] == list(batch.allowed.values())
    assert samples[0].group == samples[1].group and samples[0].credit == Credit(True, 1, 0, 2)
    (copy,) = site.archiver.archive.read([0])
    assert not sample_of(replace(copy, source="digest"), AnyScorer()).answer.was_sampled
    assert sample_of(replace(copy, reward_weight=0, correction_weight=0), AnyScorer()) is None


def test_silent_answers_have_rows_until_they_get_feedback(redis, store, monkeypatch):
    monkeypatch.setattr("liveloop_trainer.join.joiner._BLOCK_MS", None)
    site = sites.Site(redis, train={"batch_size": 16})
    _, edited, _, unshown, _, unrated, *_ = site.waves(4, [1, None] * 4)
    assert site.commit(site.draw())
    site.run(correction(edited, "better"), discard(unshown), after=site.ahead + 2 * 3600)
    site.train(after=3 * 86_400)
    Archiver(site.lease, store, site.config, Contents()).tend()
    rows = {row["id"]: (row["reward"], row["correction"], row["is_silent"]) for row in rows_in(store)}
    assert [rows.get(own.id) for own in (edited, unshown, unrated)] == [
        (None, "better", False),
        None,
        (0, None, True),
    ]


@pytest.mark.parametrize("failing", ["write", "move", "acknowledge"])
def test_a_flush_that_is_cut_short_neither_loses_nor_doubles_a_row(site, store, monkeypatch, failing):
    answers = [record() for _ in range(4)]
    site.commit(*answers, *(reward(own, at) for at, own in enumerate(answers)))
    site.commit(discard(answers[0]), reward(answers[1], -1))

    def fail(*_):
        raise OSError("it is down")

    with monkeypatch.context() as patch:
        patch.setattr(
            *((site.archiver, "_hand_down") if failing == "acknowledge" else (store, failing)), fail
        )
        site.archiver.tend()
    assert site.client.xlen(KEYS.unarchived) and len(rows_in(store)) == 3 * (failing == "acknowledge")
    site.archiver = Archiver(site.lease, store, site.config, Contents())
    assert sorted(site.rows("reward")) == [(-1,), (2,), (3,)]


@pytest.mark.parametrize(("days", "kept"), [(0, ["outrun", "trained"]), (2, ["trained"]), (31, [])])
def test_what_waits_for_a_failing_store_is_bounded(site, store, monkeypatch, days, kept):
    change = Change()
    queue_examples(change, KEYS, site.config, [replace(example(), fate=own) for own in ("outrun", "trained")])
    site.lease.apply(change)

    def fail(*_):
        raise OSError("it is full")

    with monkeypatch.context() as patch:
        patch.setattr(store, "write", fail)
        patch.setattr("liveloop_core.archive.pending.server_time_ms", lambda *_: now_ms() + days * 86_400_000)
        site.archiver.tend()
    assert [fate for (fate,) in site.rows("fate")] == kept


def test_what_was_settled_before_there_was_an_archive_reaches_it_once(redis, store):
    before = Site(redis, store, archive={"retention": "0s"})
    up, down, withdrawn, waiting = answers = [record() for _ in range(4)]
    before.commit(*answers, reward(up, 1), reward(down, 0), reward(withdrawn, 1))
    before.commit(discard(withdrawn))
    before.run(correction(down, "better"), reward(waiting, 1), after=SETTLED)
    assert before.rows("id") == [] and store.names(f"{POLICY}/archive") == []

    site = Site(redis, store)
    site.archiver.backfill()
    assert site.rows("id", "reward", "trained_into") == [(up.id, 1, 1), (down.id, 0, 1)]
    site.commit()
    assert site.rows("reward", "correction") == [(1, None), (0, "better"), (1, None)]
    store.delete_folder(f"{POLICY}/archive")
    Archiver(site.lease, store, site.config, Contents()).backfill()
    assert rows_in(store) == []


@pytest.mark.parametrize(
    ("context", "subject"),
    [
        ({"user": "ada-lovelace"}, {"user": "ada-lovelace"}),
        ({"user": "u", "user_alias": "ada-lovelace"}, {"user": "ada-lovelace"}),
        ({"episode_id": "ada-lovelace", "episode_end": 1}, {"episode_id": "ada-lovelace"}),
    ],
)
def test_a_deletion_reaches_the_files_what_is_pending_and_copies(
    site, redis, store, tmp_path, context, subject
):
    admin, expired, kept, pending = (
        Admin(site, store),
        example(**context),
        example(user="bo"),
        record(**context),
    )
    site.archiver.archive.add([expired, kept])
    site.commit(pending, reward(pending, 1))
    Registry(redis, store, "heir").open(Base(), [])
    heir = open_archive(redis, store, "heir")
    only_copied, namesake = example(source=POLICY, **context), example(**context)
    namesake.record.id = str(InferenceId("heir"))
    heir.add([replace(expired, source=POLICY), replace(kept, source=POLICY), only_copied, namesake])
    for copy in (only_copied, replace(kept, source=POLICY)):
        Reviews(redis, "heir").send(site.config, replace(copy, review=Review(time_us=1, reward=0)))
    redis.delete(KEYS.lease)  # no trainer runs

    assert admin.delete(**subject)["deleted"] == 3
    assert [own.example.key for own in Reviews(redis, "heir").unarchived()] == [kept.key]
    assert [row["id"] for row in rows_in(store)] == [kept.record.id]
    assert places_of(redis, tmp_path / "store" / POLICY, "ada-lovelace") == []
    heir.add([only_copied, example(source=POLICY)])  # it was read before the deletion
    assert [row["user"] for row in rows_in(store, "heir")] == ["bo", context.get("user"), None]
    assert admin.delete(**subject)["deleted"] == 0


@pytest.mark.parametrize("stalled_in", ["names", "write", "move"])
def test_a_flush_that_a_deletion_overtakes_brings_nothing_back(site, redis, store, monkeypatch, stalled_in):
    admin, adas, bos = Admin(site, store), record(user="ada"), record(user="bo")
    site.archiver.archive.add([example(user="ada")])
    site.commit(adas, bos, reward(adas, 1), reward(bos, 0))
    real = getattr(store, stalled_in)

    def stalled(*arguments):
        monkeypatch.undo()
        redis.delete(KEYS.archiving)  # the lock lapses
        assert admin.delete(user="ada")["deleted"] == 2
        return real(*arguments)

    monkeypatch.setattr(store, stalled_in, stalled)
    with pytest.raises((LeaseLost, FileNotFoundError)):
        site.archiver.archive.flush()
    assert rows_in(store) == [] and site.rows("user") == [("bo",)]
    assert [row.record.id for row in ArchiveReader(store, POLICY).scan()] == [bos.id]


@pytest.mark.parametrize("column", ["user", "logprobs", None])
def test_a_deletion_removes_a_damaged_file_that_may_hold_the_user(site, store, column):
    admin = Admin(site, store)
    site.archiver.archive.add([example(user="ada")])
    (path,) = Path(store.name, POLICY, "archive").iterdir()
    data = bytearray(path.read_bytes())
    end = len(data)  # of the footer
    if column:
        chunk = parquet.read_metadata(path).row_group(0).column(SCHEMA.names.index(column))
        end = chunk.data_page_offset + chunk.total_compressed_size
    data[end - 1] ^= 0xFF
    path.write_bytes(data)
    admin.delete(user="ada")
    assert rows_in(store) == []


def test_a_deletion_voids_an_update_that_may_be_replaying_the_rows(site, store):
    admin, fresh = Admin(site, store), [record(), record()]
    site.archiver.archive.add([example(user="ada")])
    site.run(*fresh, *(reward(own, 1) for own in fresh), after=SETTLED)
    site.batches.consume(change := Change(), site.batches.next(), ["trained"] * 2, 1)
    admin.delete(user="ada")
    assert site.lease.apply(change) == [False] and site.rows("id") == []


def test_segments_have_rows_whether_trained_or_outrun_and_go_with_their_episode(redis, store, monkeypatch):
    monkeypatch.setattr("liveloop_core.archive.archive.now_ms", lambda: episode("-", 1)[0]["created_ms"])
    join = StepJoin(redis, train={"batch_size": 4, "segment_length": 2})
    join.run(*(logged(*episode(name, 2)) for name in "abcde"))
    join.commit(batch := join.next())
    archiver = Archiver(join.lease, store, join.config, Contents())
    archiver.tend()
    rows = rows_in(store)
    assert [(row["episode_id"], row["fate"]) for row in rows] == [
        *((name, "outrun") for name in "abc"),
        *((name, "trained") for name in "de"),
    ]
    assert [sample_of(row, AnyScorer()).answer for row in archiver.archive.scan(3)] == [
        sample.answer for sample in batch.samples
    ]
    assert [len(rows[0][name]) for name in ("observations", "actions", "logprobs", "step_rewards")] == [
        8,
        2,
        2,
        2,
    ]
    redis.delete(KEYS.records)  # as they expire
    assert Admin(join, store).delete(episode_id="b")["deleted"] == 2
    assert [row["episode_id"] for row in rows_in(store)] == list("acde")


def test_a_stage_hears_of_a_withdrawal_and_forgets_a_retired_workflow(site, redis, store):
    flow = parse_config({"policies": WORKFLOW}).policies[POLICY]
    site.archiver = Archiver(site.lease, store, flow, Contents())
    Registry(redis, store, "a").open(Base(), [])
    stage, answers = open_archive(redis, store, "a"), [record(), record()]
    for own in answers:
        own.workflow.stages.add(
            id=own.id, policy=POLICY, instance="a", created_ms=own.created_ms, outputs=own.outputs
        )
    stage.add([*(replace(example(), record=own.workflow.stages[0]) for own in answers), example(2.0)])
    site.commit(*answers, *(reward(own, 1) for own in answers), fate="no_signal")
    site.commit(discard(answers[0]), fate="no_signal")
    assert site.rows("id") == [(answers[1].id,)]
    stage.flush()
    assert [row["reward"] for row in rows_in(store, "a")] == [1, 2]
    assert erase_workflow(redis, store, "a", POLICY) == 1
    assert [row["reward"] for row in rows_in(store, "a")] == [2]


def test_the_archive_of_a_policy_that_has_left_the_config_is_filled_and_expires(
    site, redis, store, monkeypatch
):
    Admin(site, store)
    remember_settings(redis, POLICY, site.config)
    own = record()
    site.commit(own, reward(own, 1))
    redis.delete(KEYS.lease)
    monkeypatch.setattr(former, "_LONGEST_RESTART_SECONDS", 0)
    archives = former.FormerArchives()
    for days, count in [(29, 1), (31, 0)]:
        monkeypatch.setattr(
            "liveloop_core.archive.archive.now_ms", lambda days=days: now_ms() + days * 86_400_000
        )
        assert former._trim(redis, store, POLICY, threading.Event(), {}, archives)
        assert len(rows_in(store)) == count


def test_a_file_that_waits_for_a_policy_that_has_left_the_config_expires(site, redis, store, monkeypatch):
    Admin(site, store)
    remember_settings(redis, POLICY, site.config)
    folder = staging.new_folder(POLICY)
    staging.write_part(store, folder, 0, [example(source="digest")])
    redis.delete(KEYS.lease)
    monkeypatch.setattr(former, "_LONGEST_RESTART_SECONDS", 0)
    for days, count in [(29, 1), (31, 0)]:
        monkeypatch.setattr(staging, "now_ms", lambda days=days: now_ms() + days * 86_400_000)
        assert former._trim(redis, store, POLICY, threading.Event(), {}, former.FormerArchives())
        assert len(store.names(folder)) == count


def test_capture_retention_is_the_limit_until_the_archive_has_its_own():
    def retentions(**tables):
        config = parse_config({"policies": WORKFLOW | {POLICY: WORKFLOW[POLICY] | tables}})
        return [policy.archive.retention / 3600 for policy in config.policies.values()]

    assert retentions() == retentions(capture={"rate": 0.5}) == [720, 720, 720]
    assert retentions(capture={"retention": "2h"}, archive={"max_gib": 1}) == [2, 720, 2]
    assert retentions(capture={"retention": "2h"}, archive={"retention": "60d"}) == [720, 720, 1440]
