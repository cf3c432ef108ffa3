"""Runs of a conversation's blocks that the archive's files share. Each is a small file that never changes.

A Parquet file's footer names the chunks that its rows need, and there is no other count of references. A
chunk is written before the first file that names it, and removed after the last has ceased to.

A writer finds a chunk only through a file that names it, and gives a new one a name that none has had. So a
chunk that no file names is never needed again, and a writer that stalls may remove it however late.
"""

import gzip
import logging
import secrets
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial

from liveloop_core.archive.lock import ArchiveLock
from liveloop_core.formats import FORMAT, require_known
from liveloop_core.log.chains import BLOCK_BYTES, NAME_BYTES, Blocks, name_of
from liveloop_core.versions.store import Store

logger = logging.getLogger(__name__)

BLOCKS_PER_CHUNK = 32  # fewer would make more files, and more would leave each Parquet file a longer tail
MAX_PER_FILE = 384  # names, which must leave the footer short enough to be read
MAX_NAMES = 1 << 21  # in all footers together, as those stay in memory: 44 MB

# A name is in hex: the start of its last block's name, a random part, and its size.
_KEY_DIGITS = 8
_RANDOM_DIGITS = 8
_SIZE_DIGITS = 4
_LISTED_LENGTH = _KEY_DIGITS + _RANDOM_DIGITS + _SIZE_DIGITS + 1
_FOLDERS = "0123456789abcdef"  # by a name's first digit, so that few names are worked on at once
_SUFFIX = ".gz"

Run = dict[bytes, bytes]  # a chunk's blocks by name, from the first to the last


class Chunks:
    """`lists` are the footers' names, a string for each file.

    What takes the lock needs them as they are under it. Raises OSError if the store fails.
    """

    def __init__(self, store: Store, instance: str) -> None:
        self._store = store
        self._root = f"{instance}/archive-chunks"
        self.read = lru_cache(MAX_PER_FILE)(partial(_read, store, self._root))

    def gather(self, tips: Iterable[bytes], blocks: dict[bytes, bytes], listed: str) -> None:
        """Add to a file's own blocks those that these chains need of the chunks that it lists."""
        by_key = _by_key(listed.split())
        seen = set()
        for name in tips:
            while name not in seen:
                seen.add(name)
                if name not in blocks:
                    for chunk in by_key[_key(name)]:
                        blocks.update(self.read(chunk))
                if name in blocks:
                    name = blocks[name][:NAME_BYTES]

    def keep(
        self, lock: ArchiveLock, runs: Sequence[Run], own: str, lists: Sequence[str]
    ) -> tuple[list[str], int]:
        """For the file that has listed `own` so far: each run's chunk, and the bytes of those that are new.

        A name is empty where the limits allow no more.
        """
        # A reader may have the file as it was, so the rows that stay keep their chunks.
        by_key = _by_key(own.split())
        names = [next((name for name in by_key[_key_of(run)] if self.read(name) == run), "") for run in runs]
        room = min(MAX_PER_FILE - sum(map(bool, names)), MAX_NAMES - sum(map(len, lists)) // _LISTED_LENGTH)
        places = [place for place, name in enumerate(names) if not name][: max(room, 0)]
        if not places:
            return names, 0
        keys = {_key_of(runs[place]) for place in places}
        by_key = _by_key({name for name in _names(lists) if name[:_KEY_DIGITS] in keys})
        added_bytes = 0
        for place in places:
            lock.renew()
            run = runs[place]
            # Read anew, so that one which has been damaged costs no further rows.
            intact = (name for name in by_key[_key_of(run)] if _read(self._store, self._root, name) == run)
            names[place] = next(intact, "")
            if not names[place]:
                names[place] = self._write(lock, run)
                added_bytes += _size_of(names[place])
        return names, added_bytes

    def release(self, lock: ArchiveLock, names: Collection[str], lists: Sequence[str]) -> int:
        """Remove those of these that no file names. Returns their bytes."""
        going = set(names).difference(_names(lists)) if names else set()
        for name in going:
            lock.renew()  # after `lists` were read, which thus lack nothing that a later holder could use
            self._store.delete(_path(self._root, name))
        return sum(map(_size_of, going))

    def remove_strays(self, lock: ArchiveLock, lists: Sequence[str]) -> None:
        """What a crash or a damaged footer has left with no file to name it."""
        for folder in self._store.names(self._root):
            stored = {name.removesuffix(_SUFFIX) for name in self._store.names(f"{self._root}/{folder}")}
            lock.renew()
            for name in stored.difference(_names(lists)):
                lock.renew()  # after the listing, which thus has nothing of a later holder's
                self._store.delete(_path(self._root, name))

    def _write(self, lock: ArchiveLock, run: Run) -> str:
        blocks = list(run.values())
        content = bytes([FORMAT]) + blocks[0] + b"".join(block[NAME_BYTES:] for block in blocks[1:])
        data = gzip.compress(content, mtime=0)
        name = f"{_key_of(run)}{secrets.token_hex(_RANDOM_DIGITS // 2)}{len(data):0{_SIZE_DIGITS}x}"
        lock.replace(_path(self._root, name), data)
        return name


def _size_of(name: str) -> int:
    return int(name[-_SIZE_DIGITS:], 16)


def total_size(lists: Sequence[str]) -> int:
    """Each chunk counts once."""
    lists = list(filter(None, lists))
    distinct = ({name for name in _names(lists) if name[0] == folder} for folder in _FOLDERS)
    return sum(_size_of(name) for names in distinct for name in names)


def _read(store: Store, root: str, name: str) -> Blocks:
    """One that is gone or damaged has no blocks."""
    path = _path(root, name)
    try:
        content = gzip.decompress(store.read(path))
        number = content[0]
    except FileNotFoundError:
        return {}
    except (gzip.BadGzipFile, zlib.error, EOFError, IndexError) as error:
        logger.error("%s is damaged: %s", path, error)
        return {}
    require_known(path, number)
    run = {}
    parent = content[1 : 1 + NAME_BYTES]
    for start in range(1 + NAME_BYTES, len(content), BLOCK_BYTES):
        block = parent + content[start : start + BLOCK_BYTES]
        parent = name_of(block)
        run[parent] = block
    return run


def _path(root: str, name: str) -> str:
    return f"{root}/{name[0]}/{name}{_SUFFIX}"


def _names(lists: Iterable[str]) -> Iterator[str]:
    for listed in lists:
        yield from listed.split()


def _key(block_name: bytes) -> str:
    return block_name.hex()[:_KEY_DIGITS]


def _key_of(run: Run) -> str:
    return _key(next(reversed(run)))


def _by_key(names: Iterable[str]) -> defaultdict[str, list[str]]:
    """A key only narrows the search: two chunks may have the same."""
    found = defaultdict(list)
    for name in names:
        found[name[:_KEY_DIGITS]].append(name)
    return found
