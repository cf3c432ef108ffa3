"""An archive with no trainer, and its folder as users read it."""

import duckdb
import pandas

from liveloop_core.archive.archive import Archive
from liveloop_core.archive.examples import Example
from liveloop_core.config import ArchiveConfig
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_policies.contents import Contents
from tests.core.helpers import POLICY, record
from tests.waiting import wait_for


def take_lease(redis, instance=POLICY):
    """From whoever holds it. It never lapses, however slow the machine."""
    lease = Lease(redis, instance)
    redis.set(lease.keys.lease, lease.token)
    return lease


def open_archive(redis, store, instance=POLICY, **settings):
    return Archive(take_lease(redis, instance), store, ArchiveConfig(**settings), Contents())


def example(reward=1.0, source="", **context):
    return Example(record=record(**context), reward=reward, source=source)


def wait_for_rows(redis, store, instance=POLICY):
    """Once nothing is pending."""
    wait_for(lambda: not redis.xlen(Keys(instance).unarchived), "the archive")
    return rows_in(store, instance)


def rows_in(store, instance=POLICY):
    """As DuckDB reads them, in order, with a check that pandas agrees and that none is doubled."""
    folder = f"{store.name}/{instance}/archive"
    if not store.names(f"{instance}/archive"):
        return []
    with duckdb.connect(config={"threads": 1}) as database:
        found = database.execute(f"SELECT * FROM read_parquet('{folder}/*.parquet') ORDER BY sequence")
        names = [column[0] for column in found.description]
        rows = [dict(zip(names, values, strict=True)) for values in found.fetchall()]
    assert list(pandas.read_parquet(folder)["id"]) == [row["id"] for row in rows]
    assert (
        len({(row["id"], row["index"]) for row in rows})
        == len({row["sequence"] for row in rows})
        == len(rows)
    )
    return rows
