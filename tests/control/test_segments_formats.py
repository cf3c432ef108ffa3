"""Steps' ids, their count in the books, and what format 1 stored of them, which must open for good."""

import pytest

from liveloop_core.formats import decode
from liveloop_core.log.ids import MAX_ROWS, InferenceId, StepIds
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.outcomes import Outcome, find_outcome
from liveloop_core.log.returns import describe_returns
from liveloop_core.log.step_rows import as_record
from liveloop_proto.v1.ledger_pb2 import ReadyGroup
from liveloop_proto.v1.record_pb2 import RecordBatch
from liveloop_server.outbox import Outbox
from liveloop_server.spool import Spool
from tests.control.stepping import StepJoin, column, episode, logged
from tests.core.helpers import KEYS, POLICY
from tests.core.test_formats import GOLDEN
from tests.waiting import wait_for


def test_a_steps_id_tells_its_record_row_and_attempt():
    ids = StepIds("pole", MAX_ROWS, captured=False)
    texts = ids.texts()
    assert len(set(texts)) == MAX_ROWS and ids.record_id not in texts and all(ids.attempts)
    for row in (0, 255, MAX_ROWS - 1):
        parsed = InferenceId.parse(texts[row])
        assert (parsed.policy, parsed.captured, parsed.created_ms) == ("pole", False, ids.created_ms)
        assert (parsed.place(), int.from_bytes(parsed.nonce)) == ((ids.record_id, row), ids.attempts[row])
    with pytest.raises(ValueError, match="at most"):
        StepIds("pole", MAX_ROWS + 1)


def test_lost_steps_are_counted_by_their_actions(redis, tmp_path, monkeypatch):
    monkeypatch.setattr("liveloop_server.outbox.MAX_QUEUED", 0)
    outbox, ledger = Outbox(redis, Spool(tmp_path / "spool.sqlite")), Ledger(redis, POLICY)
    outbox.send([(POLICY, logged(*episode("a", 3), *episode("b", 2, "truncated")))])
    wait_for(lambda: ledger.books().dropped, "the loss to be entered")
    outbox.close()
    assert ledger.books().counts == {"logged": 5, "dropped:spool_full": 5}


def stored(name):
    return (GOLDEN / name).read_bytes()


def test_a_stored_episode_goes_on_with_stored_steps(redis):
    """Steps 0 and 1 are linked, step 3 waits, and the record brings step 2."""
    redis.hset(KEYS.open, "pole-1", stored("open_episode.pb"))
    (join := StepJoin(redis)).run(*decode(RecordBatch, stored("steps_batch.pb")).records)
    (segment,) = join.segments()
    assert segment == as_record(decode(ReadyGroup, stored("ready_segment.pb")).segment)
    assert (column(segment, "attempt"), segment.outputs[0].rewards) == ([101, 102, 103, 104], [1, 2, 3])
    assert (segment.context.task, segment.version, column(segment, "observation")[0]) == (
        "t",
        3,
        [1, 2, 3, 4],
    )


def test_stored_outcomes_returns_and_ids_still_open(redis):
    redis.xadd(KEYS.outcomes, {"outcomes": stored("step_outcomes.pb")})
    assert find_outcome(redis, KEYS, 101, 0, is_greedy=False) == Outcome("trained", 0.5, 4)
    redis.set(KEYS.returns, stored("episode_returns.pb"))
    assert describe_returns(redis, KEYS) == {"finished": 3, "total_return": 9, "recent_mean_return": 4}
    step_id, record_id = stored("step_id.txt").decode().split()
    assert InferenceId.parse(step_id).place() == (record_id, 2)
