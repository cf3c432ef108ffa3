"""Today's server and trainer take over from each snapshot, as after an upgrade."""

import logging
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.imports.jobs import DELETED
from liveloop_core.redis.keys import Keys
from liveloop_policies.control.hindsight.replay import from_tensor
from liveloop_policies.diffusion.scorer import DiffusionScorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.chat.recovery import read_note
from liveloop_policies.weights import read_tensors, read_weights
from liveloop_proto.v1.record_pb2 import RecordBatch
from liveloop_trainer.learner.checkpoint import ONE_PROCESS
from tests.archive.helpers import rows_in
from tests.diffusion.pipelines import played, table
from tests.formats.snapshots import names
from tests.formats.traffic import (
    act,
    ask,
    film,
    learn_chats,
    offer,
    play,
    rate,
    status,
    teach,
    training,
    wait_until,
    webhook,
)
from tests.formats.write import GROWN
from tests.pictures.models import about, plain
from tests.serving import POLICY, ok
from tests.waiting import wait_for


def oldest_first(scene):
    """Only the oldest snapshot runs without `--long`. test_readers.py opens them all."""
    oldest, *others = names(scene)
    return [oldest, *(pytest.param(name, marks=pytest.mark.long) for name in others)]


@pytest.fixture(autouse=True)
def no_complaints(caplog):
    """The product gets over much that it cannot read, with only a warning."""
    caplog.set_level(logging.INFO, "liveloop_trainer.journal")
    yield
    said = caplog.get_records("call")
    assert not [r.message for r in said if r.name.startswith("liveloop") and r.levelno >= logging.WARNING]


@pytest.fixture
def posted():
    with webhook() as decisions:
        yield decisions


def as_far_as(then, now):
    """`now`, less the fields that have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {name: as_far_as(then[name], now[name]) for name in then if name in now}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return list(map(as_far_as, then, now))
    return now


def check_told(server, told):
    for path, then in told.items():
        assert as_far_as(then, ok(server.http.get(path))) == then, path


def take_over(snapshot):
    """One replica shows that all is as it was. The one that is returned has the spool."""
    first = snapshot.load().serve()
    check_told(first, snapshot.notes["told"])
    first.close()
    return snapshot.serve("spool.sqlite")


def books_then(snapshot, policy=POLICY):
    return snapshot.notes["told"][f"/admin/policies/{policy}"]["inferences"]


def optimizer_state(server, version, policy=POLICY):
    registry = server.service.policies[policy].registry
    manifest = registry.manifest(version)
    return ONE_PROCESS.read(registry.store, manifest.optimizer, manifest.optimizer_shards)


def check_optimizer_went_on(server, version, policy=POLICY):
    """Adam has counted every step since version 1."""
    reports = [v["report"] for v in ok(server.http.get(f"/admin/policies/{policy}/versions"))["versions"]]
    state = optimizer_state(server, version, policy)
    counts = {
        int(t) for name, t in state.items() if name.endswith((":step", ":steps")) and "critic" not in name
    }
    assert counts == {sum(len(report["grad_norms"]) for report in reports[1 : version + 1])}


def finish_steps(server, snapshot, caplog):
    """The update that was under way ends, and all the steps that waited make the next."""
    notes, then = snapshot.notes, books_then(snapshot)
    latest = server.status()["latest_version"]
    wait_for(lambda: server.books()["logged"] == then["logged"] + 3, "the spool")
    assert ok(server.reward(id=notes["unrewarded"], value=1))["status"] == "accepted"
    play(server, ["open"], 2, first=2, last=notes["open"])
    with training(server):
        wait_until(server, latest_version=latest + 2)
    assert "goes on after step 1" in caplog.text
    trained = then["trained"] + 32
    assert server.books() == then | {"logged": then["logged"] + 5, "waiting": 0, "trained": trained}
    for name in (notes["open"][0]["id"], notes["lone"], notes["spooled"], notes["unrewarded"]):
        shown = server.inference(name)
        assert (shown["fate"], shown["trained_into"]) == ("trained", latest + 2)
    assert server.inference(notes["lone"])["reward"] == 0.5
    check_optimizer_went_on(server, latest + 2)
    return latest + 2


@pytest.mark.parametrize("name", oldest_first("control"))
def test_control_policies_go_on(restore, name, caplog):
    server = take_over(snapshot := restore(name).with_earlier_defaults())
    play(server, ["long"], 1, "imitator", first=120, last=snapshot.notes["long"])
    server.wait_for_version(version := finish_steps(server, snapshot, caplog))
    lineage = ok(server.http.get(f"/admin/policies/{POLICY}/versions/{version}/lineage"))["inferences"]
    assert sorted(source.get("steps", 1) for source in lineage) == [1, 1, 2, 4, 4, 4]
    with training(server):
        assert wait_until(server, "imitator", version=2)["inferences"]["trained"] == 8 + 121
    state = optimizer_state(server, 2, "imitator")
    (replay,) = (from_tensor(tensor) for name, tensor in state.items() if name.endswith("index"))
    assert [rows - 1 for rows, _ in replay] == [4, 4, 121]
    ok(server.act("rollback", to=1))
    assert play(server, ["after"], 1)[0][0]["policy_version"] == 1


def test_under_todays_defaults_the_update_begins_again_and_warms_the_critic_up(restore):
    snapshot = restore("1/control")
    server = take_over(snapshot)
    latest = server.status()["latest_version"]
    with training(server):
        shown = wait_until(server, latest_version=latest + 1)
    assert shown["last_update"]["warm_up_steps"] == 10_000
    assert shown["inferences"]["trained"] == books_then(snapshot)["trained"] + 16


@pytest.mark.parametrize("name", names("canary"))
def test_a_canary_goes_on_to_its_verdict(posted, restore, name, caplog):
    server = take_over(snapshot := restore(name).with_earlier_defaults())
    wait_for(lambda: server.policy.versions.split.candidate == 2, "the canary")
    finish_steps(server, snapshot, caplog)

    then = snapshot.notes["told"][f"/admin/policies/{POLICY}"]
    assert "off_policy" in then["trial"]["gates"] and sum(then["trial"]["units"].values())

    def units(shown):
        """Each is in an arm of the trial, or is held back."""
        return sum(shown["trial"]["units"].values()) + shown["holdback"]["units"]["base"]

    # The open episode held up the four that came after it.
    wait_for(lambda: units(server.status()) == units(then) + 1 + 4, "the units that waited")
    numbers = count()

    def is_promoted():
        play(server, [f"e{next(numbers)}" for _ in range(64)], 1, worth=lambda step: step["policy_version"])
        return posted

    decision = wait_for(is_promoted, "a verdict")[0]  # and nothing older is posted again
    assert (decision["action"], decision["by"], decision["version"]) == ("promoted", "canary", 2)


@pytest.mark.parametrize("name", oldest_first("language"))
def test_language_policies_go_on(restore, name):
    server = take_over(snapshot := restore(name))
    notes = snapshot.notes
    wait_for(lambda: server.books()["logged"] == books_then(snapshot)["logged"] + 1, "the spool")
    ok(server.reward(id=notes["unrewarded"], value=1))
    teach(server, "full")
    with training(server):
        books = wait_until(server, version=2)["inferences"]
        wait_until(server, "full", version=3)
        wait_for(lambda: status(server, "graded")["backlog"]["ready"] == 3, "the group with no extras")
        ask(server, "graded")
        wait_for(lambda: status(server, "graded")["graders"]["length"]["answers"] == 5, "the grader")
    assert books == {"logged": 8, "waiting": 0, "trained": 8, "dropped": {}}
    assert server.inference(notes["turn"])["reward"] == -1
    rows = rows_in(server.policy.registry.store, POLICY)  # also of what the earlier release had trained on
    assert [row["trained_into"] for row in rows] == [1] * 4 + [2] * 4 and all(row["prompt"] for row in rows)
    check_optimizer_went_on(server, 2)
    check_optimizer_went_on(server, 3, "full")


@pytest.mark.parametrize("name", names("clicks"))
def test_an_update_goes_on_with_the_silent_steps_that_it_had_drawn(restore, name, caplog):
    server = take_over(restore(name).with_earlier_defaults())
    latest = server.status()["latest_version"]
    with training(server):
        report = wait_until(server, latest_version=latest + 1)["last_update"]
    assert "goes on after step 1" in caplog.text
    lineage = ok(server.http.get(f"/admin/policies/{POLICY}/versions/{latest + 1}/lineage"))["inferences"]
    assert report["silent"] and len(lineage) == report["samples"] + report["silent"]


@pytest.mark.parametrize("name", names("ranks"))
def test_one_process_goes_on_from_two_ranks(restore, name, caplog):
    server = take_over(restore(name))
    assert len(server.policy.registry.manifest(1).optimizer_shards) == 2
    with training(server):
        books = wait_until(server, version=2)["inferences"]
    assert "goes on after step 1" in caplog.text
    assert books == {"logged": 8, "waiting": 0, "trained": 8, "dropped": {}}
    check_optimizer_went_on(server, 2)


def forget_versions(snapshot):
    for policy in snapshot.notes["policies"]:
        store = snapshot.registry(policy).store
        snapshot.client.delete(Keys(policy).release, Keys(policy).versions)
        store.delete_folder(f"{policy}/versions")
        store.delete_folder(f"{policy}/owner")
        store.delete(f"{policy}/release.json")


@pytest.mark.parametrize("name", oldest_first("media"))
def test_a_workflows_records_and_videos_open(restore, name, pipeline_of):
    """The snapshot lacks its base models, so new ones stand in, and its versions are not served."""
    snapshot = restore(name)
    for kind in ("flux", "wan"):
        Path(kind).symlink_to(pipeline_of(kind))
    stored = snapshot.load().registry("motion")
    adapter = read_weights(stored.store, stored.manifest(1))
    assert read_tensors(stored.store, stored.manifest(1).optimizer)
    forget_versions(snapshot)
    server, job = snapshot.serve(), snapshot.notes["job"]
    told = {path: then for path, then in snapshot.notes["told"].items() if "/inferences/" in path}
    check_told(server, told | {f"/v1/videos/{job['id']}": job})
    assert played(server.http.get(f"/v1/videos/{job['id']}/content?index=3").content).shape == (5, 16, 16, 3)
    record, _ = server.policy.ledger.look_up(job["id"], server.policy.config.rewards)
    scorer = DiffusionScorer(server.policy.stages["motion"].config, stored.store)
    scorer.load(adapter)
    logprobs = scorer.score([Answer(record.workflow.stages[1], at) for at in range(4)]).logprobs
    assert logprobs.shape == (4,) and logprobs.isfinite().all()


@pytest.mark.parametrize("name", oldest_first("finished"))
def test_finished_pictures_open_from_the_log_and_the_archive(restore, name, pipeline_of):
    """New base models stand in here too."""
    snapshot = restore(name).load()
    for kind in ("flux", "z-image"):
        Path(kind).symlink_to(pipeline_of(kind))
    forget_versions(snapshot)
    server = snapshot.serve()
    check_told(
        server, {path: then for path, then in snapshot.notes["told"].items() if "/inferences/" in path}
    )
    store = server.policy.registry.store

    def score(policy, answers):
        scorer = DiffusionScorer(server.service.policies[policy].config, store)
        scores = scorer.score([part for answer in answers for part in scorer.recipe.parts(answer)])
        assert len(scores.outline) == len(answers) and scores.outline.isfinite().all()

    for policy, logged in zip((POLICY, "mixed"), snapshot.notes["ids"][1:], strict=True):
        own = server.service.policies[policy]
        record, _ = own.ledger.look_up(logged, own.config.rewards)
        score(policy, [Answer(record)])
    assert record.outputs[0].diffusion.steps[0].HasField("mixing")
    store.delete_folder(f"{POLICY}/samples")
    rows = list(ArchiveReader(store, POLICY).scan())
    assert [row.reward for row in rows] == [0, 1, 0, 0]
    score(POLICY, [Answer(row.record, row.choice) for row in rows])
    assert ok(server.act("delete", user="ada"))["deleted"] == 4
    assert not list(Path("store", POLICY).glob("archive-pictures/*/*"))


@pytest.mark.long
def test_stochastic_steps_that_waited_are_trained_on_under_the_new_default(start_server, pipeline_of, redis):
    train = {"batch_size": 8, "max_wait": "1h", "lora_rank": 1}
    ids = []
    for algorithm in ("flow_grpo", "nft"):
        server = start_server(**table(pipeline_of("flux"), algorithm, train=train))
        ids.append(ok(server.http.post("/v1/images/generations", json={"model": POLICY, "n": 4}))["id"])
        ok(server.reward(id=ids[-1], chosen=1))
        if algorithm == "flow_grpo":
            server.close()
    logged = [RecordBatch.FromString(fields[b"batch"]) for _, fields in redis.xrange(Keys(POLICY).records)]
    assert [batch.format for batch in logged] == [1, 4]
    with training(server):
        assert wait_until(server, version=1)["inferences"]["trained"] == 8


@pytest.mark.parametrize("name", oldest_first("reviews"))
def test_a_review_that_waited_is_learned(restore, name):
    server = take_over(restore(name))
    with training(server):
        wait_until(server, version=3)
    found = ok(server.http.get(f"/admin/policies/{POLICY}/inferences", params={"metadata": "prompt=v1"}))
    assert [own["trained_into"] for own in found["inferences"][0]["choices"]] == [3, 2, 1, 1]


@pytest.mark.parametrize("name", oldest_first("catching_up"))
def test_a_queued_file_is_learned_and_an_earlier_one_counts_once(restore, name, redis):
    server = take_over(restore(name))
    redis.delete(Keys(POLICY).erased)  # as after 30 days
    with training(server):
        wait_until(server, version=3)
        assert learn_chats(server, "yes")["state"] == "done"
        assert learn_chats(server, "yes", user="eve")["left_out"] == {DELETED: 4}
    rows = list(ArchiveReader(server.policy.registry.store, POLICY).scan())
    assert [row.correction for row in rows if row.source] == ["yes"] * 4 + ["no"] * 4
    (note,) = {row.record.language.conversation for row in rows if not row.source}
    assert [message["content"] for message in read_note(note).messages] == ["a", "b"]


@pytest.mark.parametrize("name", oldest_first("pictures"))
def test_pictures_that_waited_and_archived_ones_are_trained_on(restore, name):
    server = take_over(restore(name))
    ok(server.reward(id=server.chat(messages=about(plain("green")), n=2)["id"], chosen=0))
    with training(server):
        assert wait_until(server, version=2)["inferences"]["trained"] == 8
    lineage = ok(server.http.get(f"/admin/policies/{POLICY}/versions/2/lineage"))
    assert len(lineage["replayed"]) == 4
    ok(server.act("delete", user="ann"))
    assert len(list(Path("store").rglob("*.png"))) == 2 * 2  # the others', in the log and in the archive


def grow(snapshot):
    """One replica restarts with more room, more features and a list. The other does not."""
    (asked,) = (path for path in snapshot.notes["told"] if "inferences" in path)
    shown = snapshot.notes["told"][asked]
    del shown["candidates"][3:], shown["action_mask"][3:]  # that release showed its padding too
    old = take_over(snapshot)
    snapshot.notes["policies"][POLICY] |= {"candidates": GROWN}
    new = snapshot.serve()
    assert ok(new.http.get(asked))["candidates"][0] == {"brand": None, "unnamed": [1, 0, None]}
    return old, new


def test_a_released_bandit_acts_as_before_with_more_room_features_and_a_list(restore):
    old, new = grow(restore("2/shelf"))
    for version in (0, 1, 2):
        assert chances(new, version) == pytest.approx(chances(old, version), abs=1e-6)
    assert chances(new, 2) != pytest.approx(chances(new, 0), abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["ppo", None])
def test_a_released_bandit_that_has_grown_trains_on_the_steps_of_both_replicas(restore, algorithm):
    snapshot = restore("2/shelf")
    if not algorithm:  # today's default for candidates takes over
        del snapshot.notes["policies"][POLICY]["train"]["algorithm"]
        del snapshot.notes["told"][f"/admin/policies/{POLICY}"]
    old, new = grow(snapshot)
    with training(new):
        rate(new, snapshot.notes["late"])
        assert wait_until(new, version=3)["inferences"]["trained"] == 12
        rate(new, offer(new, 40, brand="acme"))
        wait_until(new, version=4)
        old.wait_for_version(4)
        rate(old, offer(old, 2))
        assert wait_until(new, version=5)["inferences"]["trained"] == 20
    if algorithm:
        steps = sum(len(own["report"]["grad_norms"]) for own in new.versions()[1:])
        assert optimizer_state(new, 5)["candidates.linear.weight:step"] == steps
    assert chances(old, 5) == pytest.approx(chances(new, 5), abs=1e-6)
    ok(new.act("rollback", to=2))
    assert offer(new, 3)[0]["policy_version"] == 2


@pytest.mark.long
@pytest.mark.parametrize("name", names("grown"))
def test_a_shop_a_camera_sac_and_demonstrations_go_on(restore, name):
    snapshot = restore(name).with_earlier_defaults("taught").with_earlier_defaults("camera")
    server = take_over(snapshot)
    film(server, "open", 4, 5, ends=True, last=snapshot.notes["open"], user="ann")
    play(server, ["c", "d"], 52, "sac", worth=lambda reply: reply["action"][0])
    rate(server, snapshot.notes["late"] + offer(server, 3, "bob", brand="acme")[:1])
    with training(server):
        assert wait_until(server, version=4)["inferences"]["trained"] == 8
        assert wait_until(server, "camera", version=2)["inferences"]["trained"] == 8
        assert wait_until(server, "sac", version=2)["inferences"]["trained"] == 208
    assert list(ArchiveReader(server.policy.registry.store, "taught").demonstrations())
    sampler = server.service.policies["camera"].sampler
    first = next(ArchiveReader(server.policy.registry.store, "camera").scan())
    assert sampler.rows_in(first.record.control)["pictures"][:, 0].tolist() == [0, 7, 14]


def chances(server, version):
    """Of three candidates for the first place, for a caller that knows only the first config."""
    step = {"observation": [1, 0, 1], "candidates": [[1, 0], [0, 1], [-1, 2]]}
    (reply,) = act(server, [step], f"{POLICY}@{version}")
    server.status()  # which waits for the outbox
    record, _ = server.policy.ledger.look_up(reply["id"], server.policy.config.rewards)
    return np.exp(server.policy.sampler.rows_in(record.control)["distribution"][0, :3]).tolist()
