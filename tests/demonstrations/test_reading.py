"""The files that a control policy learns from, as people have them."""

import json
import pickle
import shutil
import zipfile
from itertools import count

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Text, Tuple

from liveloop._datasets import as_one_file
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.archive.unbatched import segment_example
from liveloop_core.errors import InvalidRequest
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.flat import category_hash
from liveloop_server.learning.demonstrations import DemonstrationFile
from tests.archive.helpers import open_archive
from tests.control.arena import BOX, control_config
from tests.core.helpers import POLICY
from tests.demonstrations.teachers import samples_of, signs, write_dataset

SPACES = {"observation_space": BOX, "action_space": {"type": "discrete", "n": 2}, "hidden_size": 4}
PICTURE = {"type": "picture", "shape": [32, 32, 3]}


@pytest.fixture
def read(tmp_path):
    """What the client would send of a path, as the server reads it: each example's rows, and the digest."""
    numbers = count()

    def rows_in(path, **settings):
        config = control_config(**{key: own for key, own in (SPACES | settings).items() if own})
        blueprint = Blueprint(config)
        upload = tmp_path / f"upload-{next(numbers)}" / "file"
        upload.parent.mkdir()
        with as_one_file(path) as whole:
            shutil.copy(whole, upload)
        file = DemonstrationFile("p", config, blueprint, upload, path.name)
        return [blueprint.rows_in(own.record.control) for own in file.examples()], file.digest

    return rows_in


def test_a_dataset_is_the_same_in_every_form(read, tmp_path):
    episodes = list(signs(2, 3))
    folder = write_dataset(tmp_path / "set", episodes)
    (first, _), digest = read(folder)
    assert np.array_equal(first["observation"], episodes[0][0])
    assert first["action"][:-1, 0].tolist() == episodes[0][1].tolist()
    assert (first["reward"].tolist(), first["terminated"].tolist()) == ([0, 1, 1, 1], [0, 0, 0, 1])

    alone = shutil.copy(folder / "data" / "main_data.hdf5", tmp_path / "renamed.h5")
    zipped = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "set")
    forms = [folder / "data", folder / "data" / "metadata.json", alone, tmp_path / zipped]
    forms += [write_dataset(tmp_path / own, episodes[::-1], data_format=own) for own in ("arrow", "parquet")]
    assert [read(form)[1] for form in forms] == [digest] * len(forms)


@pytest.mark.parametrize("is_jpeg", [False, True])
def test_every_kind_of_space_comes_back_flat(read, tmp_path, is_jpeg):
    seen = {"eye": Box(0, 255, (32, 32, 3), np.uint8), "name": Text(9), "price": Box(-9, 9, ())}
    seen["pair"] = Tuple([Discrete(3, start=-1), MultiBinary(2)])
    done = Dict({"gear": Discrete(2, start=5), "push": Box(-1, 1, (1,))})
    frames = np.full((3, 32, 32, 3), [[[[40]]], [[[120]]], [[[200]]]], np.uint8)
    observations = {"eye": frames, "name": ["a", "b", "a"], "price": np.float32([1, np.nan, 3])}
    observations["pair"] = (np.array([-1, 0, 1]), np.int8([[0, 1], [1, 1], [0, 0]]))
    actions = {"gear": np.array([6, 5]), "push": np.float32([[0.5], [-1]])}
    episodes = [(observations, actions, [0.0, 1.0])]
    folder = write_dataset(tmp_path / "set", episodes, Dict(seen), done, jpeg_encoding=is_jpeg)

    pair = [{"type": "discrete", "n": 3, "start": -1}, {"type": "multi_binary", "n": 2}]
    observed = {"eye": PICTURE, "name": {"type": "category"}, "price": {"type": "number"}}
    observed["pair"] = {"type": "tuple", "parts": pair}
    acted = {"gear": {"type": "discrete", "n": 2, "start": 5}}
    acted["push"] = {"type": "box", "shape": [1], "low": -1, "high": 1}
    (rows,), _ = read(
        folder,
        observation_space={"type": "dict", "spaces": observed},
        action_space={"type": "dict", "spaces": acted},
    )
    a, b = category_hash("a"), category_hash("b")
    expected = [[a, 0, 0, 1, 1], [b, 1, 1, 1, np.nan], [a, 2, 0, 0, 3]]
    assert np.array_equal(rows["observation"], np.float32(expected), equal_nan=True)
    assert np.array_equal(rows["pictures"], frames.reshape(3, -1))
    assert rows["action"][:-1].tolist() == [[1, 0.5], [0, -1]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_space": {"type": "box", "shape": [1], "low": -2, "high": 2}}, r"actions are in Box\(-1"),
        ({"action_space": {"type": "discrete", "n": 2}}, "its action_space is Box"),
        ({"observation_space": {"type": "box", "shape": [4]}}, "its observation_space is Box"),
        ({"action_space": None, "candidates": {"features": 2}}, "does not have the candidates"),
        ({"archive": {"max_gib": 1e-6}, "action_space": {"type": "box", "shape": [1]}}, "up to . steps"),
    ],
)
def test_a_dataset_for_another_policy_is_refused(read, tmp_path, settings, message):
    episodes = [(seen, np.float32(done)[:, None]) for seen, done in signs(1)]
    with pytest.raises(InvalidRequest, match=message):
        read(write_dataset(tmp_path / "set", episodes, action_space=Box(-1, 1, (1,))), **settings)


def test_what_is_empty_cut_or_no_dataset_is_refused(read, tmp_path):
    folder = write_dataset(tmp_path / "set", signs(2))
    data = folder / "data" / "main_data.hdf5"
    zipped = tmp_path / shutil.make_archive(tmp_path / "zipped", "zip", folder)
    contents = {
        "empty.hdf5": (b"", "it is empty"),
        "cut.hdf5": (data.read_bytes()[:-2000], "it is damaged.*truncated"),
        "cut.zip": (zipped.read_bytes()[:-30], "not a whole zip file"),
        "cut.parquet": (b"PAR1 and no more", "cannot be read as Parquet"),
        "episodes.jsonl": (pickle.dumps([1]), "Pickles are never loaded"),
        "chats.jsonl": (b'{"messages": []}', "no column 'observation'"),
    }
    for name, (content, message) in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InvalidRequest, match=message):
            read(tmp_path / name)
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_BZIP2) as archive:
        archive.write(data, data.name)
    with pytest.raises(InvalidRequest, match="not compressed by Deflate"):
        read(zipped)
    with pytest.raises(InvalidRequest, match=r"no episodes|it is damaged"):
        read(write_dataset(tmp_path / "none", []))
    with h5py.File(data, "a") as file:
        file["episode_2"] = h5py.ExternalLink(tmp_path / "elsewhere.hdf5", "episode_0")
    with pytest.raises(InvalidRequest, match="episode_2 is only a link"):
        read(folder)


def logged(step, **cells):
    return {
        "episode_id": "e",
        "step": step,
        "observation": [step, 0, 0],
        "action": [0],
        "reward": step,
    } | cells


def write_log(folder, rows):
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "log.jsonl"


def test_a_log_is_cut_where_it_does_not_show_what_was_done(read, tmp_path):
    rows = [
        logged(1, executed_action=[1], fallback=True),
        logged(0, fate="overridden"),
        logged(1, action=[1], fate="retried"),
        logged(2, fate="overridden"),  # and no row says by what
        {name.upper(): cell for name, cell in logged(3).items()} | {"observation": [3, 0, 0], "action": [0]},
        logged(4, action=None, episode_end="terminated"),
        logged(0),  # the id is used again
        logged(1),
        logged(None, episode_id=None, observation=[7, 7, 7], reward=5),
    ]
    (lone, before, after, again), _ = read(write_log(tmp_path, rows))
    assert [own["step"].tolist() for own in (before, after, again)] == [[0, 1, 2], [3, 4], [0, 1]]
    assert before[["overridden", "fallback", "reward"]].tolist() == [(0, 0, 0), (1, 1, 0), (0, 0, 1)]
    assert not before["action"].any()
    assert [own["terminated"][-1] for own in (lone, before, after, again)] == [True, False, True, False]
    assert lone["reward"].tolist() == [0, 5]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"observation": [1, 2]}, "observation has 2 numbers, and the policy's observation has 3"),
        ({"observation": [1, None, 2]}, "observation holds a number that is not finite"),
        ({"action": [2]}, "action is outside its space"),
        ({"action": [0.5]}, "action is outside its space"),
        ({"action": None}, "it has no action"),
        ({"reward": float("nan")}, "reward must be a number"),
        ({"step": -1}, "step must be a whole number"),
    ],
)
def test_a_bad_row_of_a_log_is_named(read, tmp_path, cells, message):
    with pytest.raises(InvalidRequest, match=f"line 2: {message}"):
        read(write_log(tmp_path, [logged(0), logged(1) | cells, logged(2)]))


def frames_of(seed, steps=4):
    return np.random.default_rng(seed).integers(256, size=(steps + 1, 3072), dtype=np.uint8), np.zeros(steps)


def test_an_archives_files_bring_their_pictures_to_another_network(read, redis, store, tmp_path):
    teacher = Blueprint(control_config(**SPACES | {"observation_space": PICTURE, "network": "lstm"}))
    (sample,) = samples_of(teacher, [frames_of(0)])
    open_archive(redis, store).add([segment_example(sample.answer.record)])
    folder = tmp_path / store.location / POLICY / "archive"
    for path in (folder, *folder.glob("*.parquet")):
        (rows,), _ = read(path, observation_space=PICTURE)
        assert np.array_equal(rows["pictures"], frames_of(0)[0])
    with pytest.raises(InvalidRequest, match="does not fit"):
        read(folder)


def test_no_flood_pushes_demonstrations_out_of_the_archive(redis, store):
    blueprint = Blueprint(control_config(**SPACES | {"observation_space": PICTURE}))
    records = [own.answer.record for own in samples_of(blueprint, map(frames_of, range(60)))]
    archive = open_archive(redis, store, max_gib=2**-12)  # 256 KiB, or 16 of these
    archive.add([segment_example(records[0]), *(segment_example(own, source="a") for own in records[1:4])])
    archive.add(map(segment_example, records[4:40]))
    kept = [row.sequence for row in ArchiveReader(store, POLICY).scan()]
    assert kept[:3] == [1, 2, 3] and kept[3] > 20 and kept[-1] == 39
    assert [row.sequence for row in ArchiveReader(store, POLICY).demonstrations()] == [3, 2, 1]

    # Nor do they leave the traffic no room.
    archive.add(segment_example(own, source="b") for own in records[40:56])
    archive.add(map(segment_example, records[56:]))
    assert [row.sequence for row in ArchiveReader(store, POLICY).scan()][-4:] == [56, 57, 58, 59]
    assert store.size_of_folder(f"{POLICY}/archive") <= 2**18
