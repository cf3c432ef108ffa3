"""Pictures and candidates, from a server's rows through the log and the join into the archive."""

import base64
import json

import numpy as np
import pytest

from liveloop_core.archive import pending
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.archive.unbatched import segment_example
from liveloop_core.errors import ConfigError
from liveloop_core.log import step_rows
from liveloop_core.log.blocks import block_keys
from liveloop_core.log.ids import StepIds
from liveloop_core.units import now_ms
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.hindsight.logged_episodes import relabelled_episodes
from liveloop_policies.interfaces import Answer
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.steps.logged_episodes import whole_episodes
from tests.archive.helpers import open_archive
from tests.control.stepping import HINDSIGHT, ROW, StepJoin, again, as_array, control_config, episode, logged
from tests.core.helpers import KEYS, POLICY
from tests.privacy.helpers import Admin, places_of
from tests.serving import ok

SIDE = 16
PLANE = SIDE * SIDE
STACKS = {  # of three frames, each shaped (height, width, channels)
    "frames first": ([3, SIDE, SIDE, 2], np.stack),
    "channels last": ([SIDE, SIDE, 6], lambda frames: np.concatenate(frames, -1)),
    "channels first": ([6, SIDE, SIDE], lambda frames: np.concatenate(frames, -1).transpose(2, 0, 1)),
}
BLOCKS, _ = block_keys(KEYS)


class Camera:
    def __init__(self, redis, stack="frames first", segment_length=4):
        shape, self._stack = STACKS[stack]
        spaces = {"observation_space": {"type": "picture", "shape": shape}, "hidden_size": 4}
        self.join = StepJoin(redis, train={"segment_length": segment_length}, **spaces)
        self.blueprint = Blueprint(self.join.config)
        self.frames = {}

    def film(self, name, actions, **settings):
        noise = np.random.default_rng(len(self.frames))
        self.frames[name] = frames = noise.integers(256, size=(actions + 3, SIDE, SIDE, 2), dtype=np.uint8)
        rows = episode(name, actions, created_ms=now_ms(), **settings)
        return [row | {"pictures": self._stack(frames[at : at + 3]).ravel()} for at, row in enumerate(rows)]

    def logged(self, *rows):
        array = np.zeros(len(rows), self.blueprint.row_type)
        for name in {name for row in rows for name in row} & set(array.dtype.names):
            array[name] = [row.get(name, 0) for row in rows]
        record = Record(id=StepIds(POLICY, len(rows)).record_id, control=self.blueprint.pack(array))
        record.created_ms = rows[-1]["created_ms"]
        record.control.episode_ids.extend(row["episode_id"] for row in rows)
        return record

    def planes(self, name):
        return [frame[..., channel].tobytes() for frame in self.frames[name] for channel in range(2)]

    def check(self, record, rows):
        found = self.blueprint.rows_of(Answer(record))
        assert self.blueprint.fault(Answer(record)) is None
        np.testing.assert_array_equal(found["pictures"], [rows[step]["pictures"] for step in found["step"]])


@pytest.mark.parametrize("stack", STACKS)
def test_each_frame_is_once_in_the_log_in_the_joins_state_and_in_a_segment(redis, stack):
    camera = Camera(redis, stack)
    rows = camera.film("a", 6, end=None)
    for row in rows:
        camera.join.run(camera.logged(row))
    assert sorted(block[-PLANE:] for block in redis.hgetall(BLOCKS).values()) == sorted(camera.planes("a"))
    assert all(len(fields[b"batch"]) < 4 * PLANE for _, fields in redis.xrange(KEYS.records))
    (segment,) = camera.join.segments()
    assert sorted(piece.data for piece in segment.control.pieces) == sorted(camera.planes("a")[:14])
    assert sorted(redis.hgetall(KEYS.pieces("a")).values()) == sorted(camera.planes("a")[8:])
    camera.check(segment, rows)

    for _ in range(2):  # the episode and its records expire, and then the blocks go
        camera.join.run(after=3600)
    camera.check(camera.join.segments()[1], rows)
    assert not redis.exists(KEYS.pieces("a"), BLOCKS)


def test_a_segment_keeps_its_frames_while_its_rows_are_shelved(redis, monkeypatch):
    monkeypatch.setattr("liveloop_trainer.steps.segmenting.SPILL_BYTES", 0)
    camera = Camera(redis)
    rows = camera.film("a", 5)
    for at in (0, 1, 3, 2, 4, 5):
        camera.join.run(camera.logged(rows[at]))
    assert camera.join.spans() == [[0, 1, 2, 3, 4], [4, 5]] and not redis.exists(KEYS.pieces("a"))
    for record in camera.join.segments():
        camera.check(record, rows)


def test_a_step_that_is_asked_for_again_and_again_keeps_only_its_last_tries_frames(redis, monkeypatch):
    monkeypatch.setattr("liveloop_trainer.steps.segmenting.SPILL_BYTES", 0)
    monkeypatch.setattr("liveloop_trainer.steps.linking.MAX_TRIES", 1)
    camera = Camera(redis)
    rows = camera.film("a", 1, end=None)
    camera.join.run(camera.logged(*rows))
    for later in camera.film("later", 4):  # a robot that misses every deadline, while its camera runs on
        camera.join.run(camera.logged(again(rows[1], pictures=later["pictures"])))
    held = camera.planes("a")[:6] + camera.planes("later")[-6:]
    assert sorted(redis.hgetall(KEYS.pieces("a")).values()) == sorted(held)


def test_a_transformer_refuses_the_log_of_a_policy_with_candidates(redis):
    join = StepJoin(redis, action_space=None, candidates={"features": 2})
    blueprint = Blueprint(join.config)
    rows = np.zeros(2, blueprint.row_type)
    rows[["step", "attempt", "terminated"]] = [(0, 1, False), (1, 2, True)]
    rows["action_mask"] = True
    record = Record(id=StepIds(POLICY, 2).record_id, control=blueprint.pack(rows))
    record.control.episode_ids.extend("aa")
    join.send(record)
    with pytest.raises(ConfigError, match="its spaces differ: it has pictures or candidates"):
        list(relabelled_episodes(whole_episodes(redis, POLICY), Blueprint(control_config(**HINDSIGHT))))


def test_greedy_steps_leave_no_frames_behind(redis):
    camera = Camera(redis)
    for row in camera.film("a", 9, end=None, deterministic=True):
        camera.join.run(camera.logged(row))
    assert sorted(redis.hgetall(KEYS.pieces("a")).values()) == sorted(camera.planes("a")[-6:])


def test_a_deletion_takes_an_episodes_frames_and_leaves_those_logged_beside_them(redis, store, tmp_path):
    camera = Camera(redis)
    hers, his = (camera.film(name, 6, end=None) for name in ("hers", "his"))
    camera.join.run(*(camera.logged(*pair) for pair in zip(hers, his, strict=True)))
    open_archive(redis, store).add(map(segment_example, camera.join.segments()))
    assert len(places_of(redis, tmp_path, *camera.planes("hers"))) == 4  # the log, the join, ready, archive

    Admin(camera.join, store).delete(episode_id="hers")
    assert places_of(redis, tmp_path, *camera.planes("hers")) == []
    (example,) = ArchiveReader(store, POLICY).scan()
    camera.check(example.record, his)
    for row, (_, fields) in zip(his, redis.xrange(KEYS.records), strict=True):
        assert row["pictures"].reshape(3, PLANE, 2)[2, :, 0].tobytes() in fields[b"batch"]


def test_neighbouring_segments_share_their_frames_in_the_archive(redis, store):
    camera = Camera(redis, segment_length=2)
    rows = camera.film("a", 8)
    camera.join.run(camera.logged(*rows))
    archive = open_archive(redis, store)
    for record in camera.join.segments():
        archive.add([segment_example(record)])
    assert sorted(block[-PLANE:] for block in archive._folder.blocks(0).values()) == sorted(
        camera.planes("a")
    )
    examples = list(ArchiveReader(store, POLICY).scan())
    assert len(examples) == 4
    for example in examples:
        camera.check(example.record, rows)


def test_steps_that_wait_for_a_failing_store_are_bounded(redis, monkeypatch):
    camera = Camera(redis, segment_length=2)
    camera.join.run(camera.logged(*camera.film("a", 40)))
    changes = [pending.Pending(pending.SETTLED, segment_example(own)) for own in camera.join.segments()]
    pending.hand_down(redis, POLICY, camera.join.config, changes)
    ((newest, _),) = redis.xrevrange(KEYS.unarchived, count=1)
    monkeypatch.setattr(pending, "MAX_WAITING_BYTES", 100 * PLANE)
    pending.trim_pending(camera.join.lease, camera.join.config)
    assert 0 < redis.xlen(KEYS.unarchived) < 10 and redis.xrange(KEYS.unarchived, newest)


def test_a_frame_that_is_lost_makes_its_segment_invalid(redis):
    camera = Camera(redis)
    camera.join.run(camera.logged(*camera.film("a", 2)))
    (record,) = camera.join.segments()
    del record.control.pieces[3]
    assert "missing" in camera.blueprint.fault(Answer(record))


def test_an_episode_goes_on_across_an_upgrade_and_is_cut_where_its_features_change(redis):
    join, rows = StepJoin(redis), episode("a", 6)
    released = np.dtype([(name, ROW[name]) for name in ROW.names if name != "fallback"])
    first, last = logged(*rows[:2]), logged(*rows[4:])
    packed = step_rows.pack(as_array(rows[:2])[list(released.names)].astype(released))
    first.control.rows = packed.rows
    del first.control.columns[-1]
    last.control.features = "other"
    join.run(first, logged(*rows[2:4]), last)
    assert join.spans() == [[0, 1, 2, 3], [4, 5, 6]]
    assert join.books() == {"waiting": 5, "no_reward": 1}


def test_the_room_for_candidates_costs_the_log_nothing():
    def sizes(most):
        blueprint = Blueprint(control_config(action_space=None, candidates={"features": 8, "max": most}))
        rows = np.zeros(2, blueprint.row_type)
        rows["action_mask"][0, :3] = rows["action_mask"][1] = rows["terminated"][1] = True
        rows["candidates"][0, :3] = np.arange(24).reshape(3, 8)
        record = blueprint.segment_record(rows)
        np.testing.assert_array_equal(blueprint.rows_of(Answer(record))["candidates"], rows["candidates"])
        assert blueprint.pad([Answer(record)])[0]["candidates"].shape == (1, 2, 3, 8)
        return [len(piece.data) for piece in record.control.pieces], len(record.control.rows)

    assert sizes(1024) == sizes(4) and sizes(4)[0] == [3 * 8 * 4, 3 * 5, 8 * 4, 5]


def test_a_picture_is_shown_and_exported_as_bytes(serve):
    server = serve(observation_space={"type": "picture", "shape": [SIDE, SIDE, 3]})
    name = server.policy.name
    picture = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    steps = [{"observation": picture.tolist()} | more for more in ({}, {"episode_id": "a", "step": 0})]
    replies = ok(server.http.post(f"/v1/policies/{name}/act", json={"steps": steps}))["steps"]
    for reply in replies:
        assert base64.b64decode(server.inference(reply["id"])["observation"]) == picture.tobytes()
    listed = ok(server.http.get(f"/admin/policies/{name}/inferences"))["inferences"]
    assert [own["input"] for own in listed] == ['"picture 16x16x3"'] * 2
    exported = server.http.get(f"/admin/policies/{name}/log", params={"format": "jsonl"}).text.splitlines()
    planes = picture.transpose(2, 0, 1).tobytes()
    assert [base64.b64decode(json.loads(line)["pictures"]) for line in exported] == [planes] * 2
