import random

import pytest

from liveloop_core.errors import BadVersion
from liveloop_core.versions import expiring
from liveloop_core.versions.expiring import ExpiringFiles


@pytest.fixture
def clock(monkeypatch):
    now = [10**12]
    monkeypatch.setattr(expiring, "now_ms", lambda: now[0])
    return now


def test_equal_contents_are_kept_once_and_last_their_lifetime(store, clock):
    files = ExpiringFiles(store, "p", 160, 1 << 30)
    first = files.put(b"a")
    clock[0] += 9_000
    assert files.put(b"a") == first
    clock[0] += 159_000
    later = files.put(b"a")
    files.sweep()
    assert store.get(first) == b"a"
    clock[0] += 3_000
    ExpiringFiles(store, "p", 160, 1 << 30).sweep()  # as another replica, or the next, does
    assert store.get(later) == b"a"
    with pytest.raises(BadVersion, match="missing"):
        store.get(first)


def test_the_quota_holds_and_the_oldest_go_first(store, clock, tmp_path):
    files, blobs, quota = ExpiringFiles(store, "p", 3600, 1 << 20), [], 1 << 20
    for _ in range(400):
        clock[0] += 1
        blobs.append(files.put(random.randbytes(random.randrange(5000, 15_000))))
        used = sum(path.stat().st_size for path in (tmp_path / "store").glob("p/*/*"))
        assert used <= quota + 2 * 15_000
    kept = [store.exists(blob.path) for blob in blobs]
    assert kept == sorted(kept) and used > 0.8 * quota
