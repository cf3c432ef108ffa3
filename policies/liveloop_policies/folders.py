"""Finding a base model's folder, and fingerprinting its files."""

import hashlib
import re
import threading
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download

from liveloop_core.errors import ConfigError

# transformers and diffusers change torch's global state while they build a model: code on other threads must
# name dtypes.
BUILDING = threading.RLock()


def locate(model: str, revision: str | None, wanted: list[str], unwanted: list[str]) -> Path:
    """The patterns say which of a hub model's files are downloaded."""
    if Path(model).is_dir():
        return Path(model)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise ConfigError(f"the model folder {model} does not exist")
    try:
        folder = snapshot_download(model, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted)
    except Exception as error:  # the hub's errors have no common base
        raise ConfigError(f"{model} is no folder, and the hub does not give it: {gist(error)}") from None
    return Path(folder)


def fingerprint(files: Iterable[Path]) -> str:
    return hashlib.sha256("".join(map(_sha256, files)).encode()).hexdigest()


def _sha256(path: Path) -> str:
    # The hub's cache names large files by this very hash, which saves reading them.
    if re.fullmatch(r"[0-9a-f]{64}", name := path.resolve().name):
        return name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
