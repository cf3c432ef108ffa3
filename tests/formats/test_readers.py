"""Each stored thing through its own reader, and through that of a release which is too old for it."""

import json
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch

from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.config import OffPolicyConfig, RewardsConfig
from liveloop_core.errors import NotOwner, UnknownFormat
from liveloop_core.formats import decode
from liveloop_core.gates.canary.experiment import read_tally
from liveloop_core.gates.off_policy import judge_off_policy
from liveloop_core.graders.grading import read_transcript
from liveloop_core.log.extras import take_job
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.names import name_digest
from liveloop_core.log.writer import Log
from liveloop_core.privacy.deletion import _answers_in
from liveloop_core.privacy.lineage import read_lineage
from liveloop_core.privacy.scrubbing import scrub_streams
from liveloop_core.privacy.tombstones import Tombstones
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import RELEASE_CONTROLLER, Lease
from liveloop_core.versions import release as releases
from liveloop_core.versions.decisions import Decision
from liveloop_core.versions.ownership import Ownership
from liveloop_core.versions.replicas import Replicas
from liveloop_policies.weights import read_tensors
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.language.transcripts import order_extras
from liveloop_server.spool import Spool
from liveloop_trainer.learner.shards import read_shards
from tests.archive.helpers import open_archive, rows_in
from tests.formats.snapshots import MESSAGES, messages_in, names
from tests.serving import POLICY

KEYS = Keys(POLICY)


@pytest.fixture
def read(monkeypatch):
    """What a reader gives, once it has refused the same in a release that reads no format yet."""

    def read(reader, what):
        with monkeypatch.context() as patch:
            patch.setattr("liveloop_core.formats.FORMAT", 0)
            patch.setattr("liveloop_core.formats.LATEST", {})
            with pytest.raises(UnknownFormat, match=rf"{what}\S* is in format \d+, .* upgrade it"):
                reader()
        return reader()

    return read


@pytest.mark.parametrize("name", names())
def test_every_message_opens_with_all_its_fields(restore, name, read):
    for key, data in messages_in(restore(name).keys):
        message = read(partial(decode, MESSAGES[key], data), MESSAGES[key].__name__)
        message.DiscardUnknownFields()
        assert message.ByteSize() == len(data), key


@pytest.mark.parametrize("name", names())
def test_the_store_alone_restores_the_versions(restore, name, redis, read):
    registries = list(map((snapshot := restore(name).load()).registry, snapshot.notes["policies"]))
    stored = [(registry.release(), registry.manifests(100)) for registry in registries]
    redis.flushall()
    for registry, (release, manifests) in zip(registries, stored, strict=True):
        read(partial(registry.last_known, manifests[0].base), "release.json")
        read(partial(registry.open, manifests[0].base, []), "versions/")
        assert (registry.release(), registry.manifests(100)) == (release, manifests)


@pytest.mark.parametrize("name", names("control", "canary"))
def test_what_an_earlier_releases_rollback_undid_is_recalled_from_the_audit_log(restore, name):
    registry = restore(name).load().registry(POLICY)
    before = registry.release()

    def roll_back(now, change):
        Decision("rolled_back", "admin", now.version).enter(change, POLICY, 0)
        after = releases.roll_back(now, 0)
        after.ClearField("past")  # which that release did not know
        return after

    registry.decide(roll_back)
    registry.open(registry.manifest(0).base, [])
    undone = {*before.history, before.version, before.trial.candidate} - {0}
    assert undone and list(registry.release().past.rejected) == sorted(undone)


# The first has no update, and a family's own update writes no details.
@pytest.mark.parametrize("name", sorted(set(names()) - set(names("responses", "finished"))))
def test_every_updates_details_open(restore, name):
    snapshot = restore(name).load()
    registries = map(snapshot.registry, snapshot.notes["policies"])
    reports = [json.loads(own.report or "{}") for registry in registries for own in registry.manifests(100)]
    paths = list(Path().glob("store/*/updates/*"))
    assert paths
    for path in paths:
        (report,) = (own for own in reports if own.get("details") == path.relative_to("store").as_posix())
        tensors = safetensors.torch.load(data := path.read_bytes())
        assert len(_answers_in(data)) == len(tensors["lengths"])
        if "reviews" in report:  # whose ratings are not the traffic's
            assert (len(tensors["rewards"]), report["reward_mean"]) == (report["reviews"], None)
        else:
            assert tensors["rewards"].mean() == pytest.approx(report["reward_mean"])


@pytest.mark.parametrize("name", names("control", "canary"))
def test_a_spool_opens_in_order(restore, name, read):
    notes = restore(name).notes
    with closing(read(partial(Spool, Path("spool.sqlite")), "spool.sqlite")) as spool:
        reward, first, *_, last = (item for _, item in spool.oldest(100).values())
    assert (reward.inference_id, reward.slots[0].value) == (notes["lone"], 0.5)
    assert (first.id, last.id) == (InferenceId.parse(notes["spooled"]).place()[0], notes["unrewarded"])


@pytest.mark.parametrize("name", names("control", "canary"))
def test_a_fleet_that_still_runs_is_seen_and_its_leases_hold(restore, name, redis, monkeypatch):
    snapshot = restore(name).load(brief=True)
    monkeypatch.setattr("liveloop_core.versions.replicas.server_time_ms", lambda *_: 0)
    (replica,) = Replicas(redis, POLICY).live()
    assert replica.version == snapshot.registry(POLICY).release().version and replica.version in replica.held
    assert not Lease(redis, POLICY).acquire()
    is_free = Lease(redis, POLICY, RELEASE_CONTROLLER).acquire()
    assert is_free == name.endswith("control")  # which needs no release controller


@pytest.mark.parametrize("name", names("archive"))
def test_an_archive_opens_and_takes_what_was_pending(restore, name, redis, read, monkeypatch):
    store = restore(name).load(brief=True).registry(POLICY).store
    rows = read(lambda: list(ArchiveReader(store, POLICY).scan()), "parquet")
    assert sorted(row.record.context.episode_id for row in rows) == [f"archived-{at}" for at in range(4)]
    monkeypatch.setattr("liveloop_core.archive.archive.now_ms", lambda: rows[0].archived_ms)  # or they expire
    open_archive(redis, store, POLICY).flush()
    assert [row["trained_into"] for row in rows_in(store, POLICY)] == [1] * 4 + [2] * 4
    assert store.names(f"{POLICY}/archive-staging") == []


@pytest.mark.parametrize("name", names("conversation", "chunks"))
def test_an_archived_chat_is_whole_also_once_its_file_is_written_anew(restore, name, redis, read):
    store = restore(name).load(brief=True).registry(POLICY).store
    rows = read(lambda: list(ArchiveReader(store, POLICY).scan()), "parquet")
    assert len(rows) == 4 and all(len(row.record.language.prompt_token_ids) > 600 for row in rows)
    assert bool(store.names(f"{POLICY}/archive-chunks")) == name.endswith("chunks")
    open_archive(redis, store, POLICY).add(rows[-1:])
    assert [row.record for row in ArchiveReader(store, POLICY).scan()] == [row.record for row in rows]


@pytest.mark.parametrize("name", names("deletion"))
def test_a_stores_owner_is_known_and_a_half_made_copy_does_no_harm(restore, name, redis, read):
    store = restore(name).load(brief=True).registry(POLICY).store
    ownership = Ownership(redis, store, POLICY)
    read(ownership.require_unopposed, "deployment.json")
    before = redis.xrange(KEYS.records)
    assert redis.xlen(KEYS.scrubbed) == 1 and redis.delete(KEYS.scrubbing)  # as it lapses
    scrub_streams(redis, POLICY)
    assert redis.xrange(KEYS.records) == before
    redis.flushall()
    with pytest.raises(NotOwner):
        ownership.require_unopposed()


@pytest.mark.parametrize("name", names("language"))
def test_a_job_for_extra_samples_is_taken_up(restore, name, redis, read, monkeypatch):
    snapshot = restore(name).load(brief=True)
    monkeypatch.setattr("liveloop_core.log.extras.server_time_ms", lambda *_: 0)
    record = take_job(redis, "graded")
    assert record.id == snapshot.notes["unfilled"]
    order = read(partial(order_extras, record), "a recipe")
    assert (order.work.prompt, order.work.n) == (record.language.prompt_token_ids, 1)
    (answer,) = read(partial(read_transcript, record), "a transcript")
    assert answer["messages"] == [{"role": "user", "content": "hello"}]
    (state,) = Ledger(redis, "graded").states(record.id, 1, RewardsConfig())
    assert state.rewards == {"length": len(answer["text"])}


@pytest.mark.parametrize("name", names("language"))
def test_the_marks_tell_recent_traffic(restore, name, redis):
    restore(name).load()
    ledger = Ledger(redis, POLICY)
    assert (ledger.books().counts["logged"], ledger.since_mark(ledger.books()).counts["logged"]) == (7, 3)


@pytest.mark.parametrize("name", names("request_names"))
def test_a_name_still_leads_to_its_request_and_a_reward_still_waits_for_its_own(restore, name, redis):
    snapshot = restore(name).load()
    named, digest = snapshot.notes["named"], name_digest("unclaimed")
    (waiting,) = (decode(Reward, data) for data in redis.hvals(KEYS.request_name(digest)))
    late = str(InferenceId(POLICY))
    later = {"received_us": waiting.received_us, "window_ms": waiting.window_ms}
    by_name = Reward(request_name=name_digest("named"), slots=[{"name": "reward", "value": 1}], **later)
    Log(redis).append([(POLICY, by_name), (POLICY, Reward(inference_id=late, gives_name=digest, **later))])
    states = [Ledger(redis, POLICY).states(own, 1, RewardsConfig())[0] for own in (named, late)]
    assert [(own.rewards["reward"], own.feedback) for own in states] == [(1, "shorter"), (0, "shorter")]


@pytest.mark.parametrize("name", names("canary"))
def test_evidence_lineage_and_deletions_open(restore, name, redis, read):
    snapshot = restore(name).load()
    registry = snapshot.registry(POLICY)
    trial, manifest = registry.release().trial, registry.manifest(1)
    gate = OffPolicyConfig(**snapshot.notes["policies"][POLICY]["release"]["off_policy"])
    finding = read(partial(judge_off_policy, redis, POLICY, trial, gate), "evidence")
    then = json.loads(trial.gates)["off_policy"]["evidence"]
    assert (finding.evidence["samples"], finding.evidence["ess"]) == (32, pytest.approx(then["ess"]))
    assert read(partial(read_tally, redis, POLICY, "canary"), "an experiment").began_ms == trial.canary_ms
    sources = read(partial(read_lineage, registry, manifest), "lineage/")
    assert [(source.first_step, source.steps) for source in sources] == [(0, 4)] * 4
    records = [Record(context={"episode_id": f"first-{at}"}) for at in range(4)]
    assert list(map(Tombstones.of(redis, KEYS, records).cover, records)) == [False, True, False, False]


@pytest.mark.parametrize("name", names("ranks"))
def test_shards_open_at_any_number_of_ranks(restore, name, read):
    registry = restore(name).load().registry(POLICY)
    manifest = registry.manifest(1)
    whole = read(partial(read_shards, registry.store, manifest.optimizer_shards), "optimizer/")
    thirds = [read_shards(registry.store, manifest.optimizer_shards, rank, 3) for rank in range(3)]
    assert not read_tensors(registry.store, manifest.optimizer).keys() & whole.keys()
    by_token = ("embed_tokens.weight:exp_avg_sq", "embed_tokens.weight:row_means")
    (name,) = (name for name in whole if name.endswith(by_token))
    assert [row for third in thirds for row in third[name].tolist()] == whole[name].tolist()
    assert len(whole[name]) == json.loads(Path("model/config.json").read_text(encoding="utf-8"))["vocab_size"]
