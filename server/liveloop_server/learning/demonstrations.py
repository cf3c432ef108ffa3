"""A control policy's file, as examples. They are made one by one, since a dataset may be large."""

import hashlib
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pyarrow as arrow
from google.protobuf.message import DecodeError
from pyarrow import parquet

from liveloop_core.archive.columns import EXAMPLE_COLUMNS, examples_in
from liveloop_core.archive.examples import Example
from liveloop_core.archive.sharing import BLOCKS, blocks_in
from liveloop_core.archive.unbatched import segment_example
from liveloop_core.config import ControlConfig
from liveloop_core.errors import ConfigError, InvalidRequest
from liveloop_core.imports.demonstrations import MAX_BYTES, MAX_EXAMPLES, MAX_STEPS, steps_in
from liveloop_core.imports.tables import read_table
from liveloop_core.log.chains import BrokenChain, joined
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.demonstrations import datasets, logs
from liveloop_policies.control.demonstrations.records import Episode, Recorder, adopted
from liveloop_policies.control.packing import Unreadable
from liveloop_policies.interfaces import Answer

_HDF5 = b"\x89HDF"
_ZIP = b"PK"
_PARQUET = b"PAR1"
_PICKLE = b"\x80"
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
# Of a dataset's `data` folder, and of an archive's. Nothing else is unpacked.
_MEMBER = re.compile(r"metadata\.json|main_data\.hdf5|(\d{1,9}/)?[\w-]{1,100}\.(arrow|parquet)", re.ASCII)
_KNOWN = "a Minari dataset, an export of `liveloop log`, or files of a control policy's archive"


class DemonstrationFile:
    """`path` has a scratch folder to itself."""

    def __init__(
        self, policy: str, config: ControlConfig, blueprint: Blueprint, path: Path, name: str
    ) -> None:
        self._config = config
        self._blueprint = blueprint
        self._recorder = Recorder(blueprint, policy)
        self._path = path
        self._name = name
        self._folder = path.with_name("unpacked")
        self._notes: list[str] = []
        self._keys: set[str] = set()
        self._episodes: set[str] = set()
        self._steps = 0

    @property
    def digest(self) -> str:
        """Once it has been read: of what it teaches, whatever its name and the order of its episodes."""
        return f"file-{hashlib.sha256(' '.join(sorted(self._keys)).encode()).hexdigest()[:32]}"

    @property
    def notes(self) -> list[str]:
        episodes = len(self._episodes)
        size = f"{self._steps:,} steps" + (
            f" of {episodes:,} episode{'s' * (episodes > 1)}" if episodes else ""
        )
        return [f"{self._name}: {note}" for note in (*self._notes, size)]

    def examples(self) -> Iterator[Example]:
        """Raises InvalidRequest, perhaps after many."""
        # The archive spares demonstrations only while they take half of it.
        most_bytes = min(MAX_BYTES, self._config.archive.max_bytes // 2)
        try:
            for example in self._read():
                if example.record.id in self._keys:
                    continue
                self._keys.add(example.record.id)
                self._episodes.update(filter(None, [example.record.context.episode_id]))
                self._steps += steps_in(example) or 1
                size = self._steps * self._blueprint.row_type.itemsize
                if len(self._keys) > MAX_EXAMPLES or self._steps > MAX_STEPS or size > most_bytes:
                    steps = min(MAX_STEPS, most_bytes // self._blueprint.row_type.itemsize)
                    raise ConfigError(
                        f"this policy takes up to {steps:,} steps and {MAX_EXAMPLES:,} episodes at once: "
                        "send fewer"
                    )
                yield example
            if self._steps < 2:
                raise ConfigError(f"it has {self._steps or 'no'} whole step, and at least two are needed")
        except ConfigError as error:
            raise InvalidRequest(f"{self._name}: {error}\nnothing was learned") from None

    def _read(self) -> Iterable[Example]:
        with self._path.open("rb") as file:
            start = file.read(4)
        self._folder.mkdir()
        if not start:
            raise ConfigError("it is empty")
        if start.startswith(_ZIP):
            _unzip(self._path, self._folder)
            if any((self._folder / name).exists() for name in (datasets.METADATA, datasets.HDF5_FILE)):
                return self._of_dataset()
            return self._of_archive(sorted(self._folder.glob("*.parquet")))
        if start == _HDF5:
            self._path.rename(self._folder / datasets.HDF5_FILE)
            return self._of_dataset()
        if start == _PARQUET and "example" in _open_parquet(self._path).schema_arrow.names:
            return self._of_archive([self._path])
        if start.startswith(_PICKLE) or Path(self._name).suffix.lower() not in _TABLES:
            raise ConfigError(f"it is not {_KNOWN}. Pickles are never loaded")
        return self._of_log()

    def _of_dataset(self) -> Iterator[Example]:
        self._require_no_more_than_observations("a Minari dataset")
        datasets.complete_copy(self._folder, self._blueprint.spaces)
        return self._of_episodes(map(Episode, datasets.dataset_episodes(self._folder, self._blueprint)))

    def _of_log(self) -> Iterator[Example]:
        self._require_no_more_than_observations("an export of the log")
        if self._blueprint.spaces.observation.picture_bytes:
            raise ConfigError("an export of the log has no pictures: use --from, or the archive's files")
        table = read_table(self._path, logs.COLUMNS, Path(self._name))
        self._notes += table.notes
        needs_rewards = self._config.train.algorithm in ("sac", "hindsight")
        return self._of_episodes(logs.log_episodes(table.rows, self._blueprint, needs_rewards))

    def _of_episodes(self, episodes: Iterable[Episode]) -> Iterator[Example]:
        for episode in episodes:
            yield from map(segment_example, self._recorder.records(episode))

    def _of_archive(self, paths: list[Path]) -> Iterator[Example]:
        if not paths:
            raise ConfigError(f"it is not {_KNOWN}")
        for row in (row for path in paths for row in _archived(path)):
            if not row.record.HasField("control"):
                raise ConfigError("it is of an archive of another kind of policy")
            try:
                record = adopted(row.record, self._blueprint)
                fault = self._blueprint.fault(Answer(record, was_sampled=False))
            except Unreadable as error:
                fault = str(error)
            if fault:
                raise ConfigError(f"the row of sequence {row.sequence} does not fit: {fault}")
            if row.has_feedback or row.is_silent:
                yield replace(row, record=record, fate="", trained_into=None, review=None)

    def _require_no_more_than_observations(self, source: str) -> None:
        """Only an archive has the rest."""
        if self._config.candidates:
            lacking = "the candidates that were offered"
        elif self._config.critic_observation_space and self._config.train.algorithm == "sac":
            lacking = "the critic's observations, which sac learns from"
        else:
            return
        raise ConfigError(f"{source} does not have {lacking}: use --from, or the archive's files")


def _unzip(path: Path, folder: Path) -> None:
    """What is in the shallowest folder that has a dataset or an archive, however it was zipped."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(own.filename.replace("\\", "/")): own for own in archive.infolist()}
            marks = [
                name for name in members if _MEMBER.fullmatch(name.name) and "__MACOSX" not in name.parts
            ]
            depth = min((len(name.parts) for name in marks), default=0)
            roots = {name.parent for name in marks if len(name.parts) == depth}
            if len(roots) > 1:
                raise ConfigError(f"it holds {len(roots)} datasets: send one at a time")
            inside = {
                name.relative_to(root): members[name]
                for root in roots
                for name in marks
                if root in name.parents
            }
            wanted = {name: own for name, own in inside.items() if _MEMBER.fullmatch(str(name))}
            if sum(own.file_size for own in wanted.values()) > MAX_BYTES or len(wanted) > 2 * MAX_EXAMPLES:
                raise ConfigError(
                    f"it unpacks to more than {MAX_BYTES >> 30} GiB, or {2 * MAX_EXAMPLES:,} files"
                )
            # Python unpacks any other method with no bound on memory, whatever size a member declares.
            if {own.compress_type for own in wanted.values()} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise ConfigError("it is not compressed by Deflate: zip it so, or send its folder")
            for name, member in wanted.items():
                (folder / name).parent.mkdir(exist_ok=True)
                with archive.open(member) as source, (folder / name).open("wb") as target:
                    shutil.copyfileobj(source, target, 1 << 20)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise ConfigError(f"it is not a whole zip file: {error!s:.200}") from None
    path.unlink()


def _open_parquet(path: Path) -> parquet.ParquetFile:
    try:
        return parquet.ParquetFile(path, page_checksum_verification=True)
    except (arrow.ArrowException, OSError) as error:
        raise ConfigError(f"it cannot be read as Parquet: {error!s:.200}") from None


def _archived(path: Path) -> Iterator[Example]:
    file = _open_parquet(path)
    names = file.schema_arrow.names
    if not set(EXAMPLE_COLUMNS) <= set(names):
        raise ConfigError(f"{path.name} is not a file of an archive")
    if sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)) > MAX_BYTES:
        raise ConfigError(f"it unpacks to more than {MAX_BYTES >> 30} GiB")
    try:
        blocks = blocks_in(file.read([BLOCKS.name])) if BLOCKS.name in names else {}
        for example in examples_in(file.read(EXAMPLE_COLUMNS)):
            yield replace(example, record=joined(example.record, blocks))
    except (arrow.ArrowException, OSError, DecodeError, BrokenChain, TypeError, ValueError) as error:
        raise ConfigError(f"it is damaged: {error!s:.200}") from None
