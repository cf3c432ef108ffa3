"""The join of a policy that streams steps. A step that names no episode is joined as an answer is."""

from collections.abc import Callable

from liveloop_core.config import PolicyConfig, Segmentation
from liveloop_core.log.consumer import Page
from liveloop_core.log.open_episodes import OpenEpisodes
from liveloop_core.log.step_rows import as_record
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.store import Store
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.join.joiner import ENTRIES_PER_READ, Joiner
from liveloop_trainer.steps.filing import StepFiling

_FIRST_READ = 8  # entries, before their size is known
_BYTES_PER_READ = 2 << 20  # a record of steps can be large, and one write files all that was read
_AUDITED_SEGMENTS = 2  # of each read
_RECENT_BATCHES = 4  # steps come so fast that a shorter span might hold no update


class StepJoiner(Joiner):
    def __init__(
        self,
        lease: Lease,
        config: PolicyConfig,
        segmentation: Segmentation,
        on_record: Callable[[Record], None],
        store: Store | None = None,
    ) -> None:
        super().__init__(lease, config, on_record, store)
        self._segmentation = segmentation
        self._per_read = _FIRST_READ
        self._recent_inferences = max(self._recent_inferences, _RECENT_BATCHES * config.train.batch_size)

    def _file_steps(self, records: list[tuple[str, Record]], change: Change) -> bool:
        if not records:
            return False
        segments = self._filing(change).add(records)
        for segment in segments[-_AUDITED_SEGMENTS:]:
            self._on_record(as_record(segment))
        return bool(segments)

    def _expire_episodes(self, now_ms: int) -> bool:
        change = Change()
        segments = self._filing(change).expire(now_ms)
        if not change.is_empty:
            self._apply(change)
        return bool(segments)

    def _fit_reads_to(self, page: Page) -> None:
        size = page.record_bytes
        if size:
            fitting = _BYTES_PER_READ * len(page.record_entries) // size
            self._per_read = max(1, min(ENTRIES_PER_READ, fitting))

    def _filing(self, change: Change) -> StepFiling:
        return StepFiling(OpenEpisodes(self._lease, change), self._config, self._segmentation)
