"""Keeping a policy's archive up to date and within its limits, whether or not it is being trained."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace

from liveloop_core.archive.archive import Archive
from liveloop_core.archive.backfill import backfill_pages
from liveloop_core.archive.contents import ContentOf
from liveloop_core.archive.files import Folder
from liveloop_core.archive.pending import CHANGED, FOUND, Pending, hand_down, trim_pending
from liveloop_core.config import PolicyConfig
from liveloop_core.redis.lease import Lease
from liveloop_core.versions.store import Store

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_STEPS_LOOK_SECONDS = 5.0


class Archiver:
    def __init__(
        self,
        lease: Lease,
        store: Store,
        config: PolicyConfig,
        content_of: ContentOf,
        folder: Folder | None = None,
    ) -> None:
        self.archive = Archive(lease, store, config.archive, content_of, folder)
        self._lease = lease
        self._config = config
        self._failure = ""

    def backfill(self) -> None:
        """Before the join runs, which would trim the log. Raises OSError if the store fails."""
        for changes in backfill_pages(self._lease, self._config):
            self.archive.apply(changes, self._hand_down)

    def catch_up(self) -> None:
        """So that an update can replay all that was committed. Raises OSError if the store fails."""
        # Streamed steps come in many small updates, and are far cheaper to write seconds' worth at a time.
        if not self._config.segmentation:
            self.archive.flush()

    def tend(self) -> None:
        """While the store fails, what is pending waits in Redis, within limits."""
        try:
            self.archive.trim()  # first, since it may make room on a full disk
            self.archive.flush(self._hand_down)
            self._failure = ""
        except OSError as error:
            if not self._failure:
                logger.warning("the archive of %s waits: the store fails: %s", self._lease.instance, error)
            self._failure = str(error)
            trim_pending(self._lease, self._config)

    def run(self, ended: threading.Event) -> None:
        """On a thread of its own, until `ended` is set."""
        seconds = _STEPS_LOOK_SECONDS if self._config.segmentation else _LOOK_SECONDS
        self.tend()
        while not ended.wait(seconds):
            self.tend()
        self.tend()

    def _hand_down(self, changes: Sequence[Pending]) -> None:
        """A workflow's stages archive what they train on, but must be told of what reaches no batch."""
        for name in self._config.trained_stages:
            own = [
                Pending(kind, replace(example, record=stage, trained_into=None))
                for kind, example in changes
                for stage in example.record.workflow.stages
                if kind in (CHANGED, FOUND) and stage.instance == name
            ]
            hand_down(self._lease.client, name, self._config, own)
