"""What `learn` sends: a file as it is, or a dataset's or an archive's folder as a zip file."""

import os
import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from liveloop._types import LiveloopError

MAX_BYTES = 1 << 30  # the server's limit, which spares copying a folder that it would refuse

_METADATA = "metadata.json"
_DATA_FILES = (_METADATA, "main_data.hdf5", "*/*.arrow", "*/*.parquet")
_DATASET_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


@contextmanager
def as_one_file(path: Path) -> Iterator[Path]:
    try:
        members = _members(path.expanduser())
        if not members:
            yield path
            return
        if sum(member.stat().st_size for member in members.values()) > MAX_BYTES:
            raise LiveloopError(f"{path} is larger than {MAX_BYTES >> 30} GiB: send fewer episodes")
        with tempfile.TemporaryDirectory(prefix="liveloop-") as scratch:
            zipped = Path(scratch, "dataset.zip")
            with zipfile.ZipFile(zipped, "w", strict_timestamps=False) as archive:
                for name, member in members.items():
                    archive.write(member, name)
            yield zipped
    except OSError as error:
        raise LiveloopError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _members(path: Path) -> dict[str, Path]:
    """By their names in the zip file. None for a file that goes alone."""
    if not path.exists() and _DATASET_ID.fullmatch(path.as_posix()):
        root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")
        if not (root / path).is_dir():
            raise LiveloopError(
                f"{path} is no file, and no Minari dataset in {root}: `minari download {path}` fetches one"
            )
        path = root / path
    if path.is_file() and path.name in _DATA_FILES and path.with_name(_METADATA).is_file():
        path = path.parent
    if not path.is_dir():
        return {}
    data = path / "data" if (path / "data").is_dir() else path
    is_dataset = any((data / name).is_file() for name in _DATA_FILES)
    patterns = _DATA_FILES if is_dataset else ("[0-9]" * 15 + ".parquet",)
    members = {
        own.relative_to(data).as_posix(): own for pattern in patterns for own in sorted(data.glob(pattern))
    }
    if not members:
        raise LiveloopError(f"{path} is not a file, nor the folder of a Minari dataset or of an archive")
    return members
