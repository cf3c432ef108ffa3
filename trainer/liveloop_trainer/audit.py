"""The parity audit: logged against recomputed log-probabilities, under the version that made them."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Sequence

import torch

from liveloop_core.errors import BadVersion, NotFound
from liveloop_core.registry import Registry
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import read_weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.learner import Learner, Parity

logger = logging.getLogger(__name__)

_SAMPLE_SIZE = 8
_TIME_SHARE = 0.05


class Auditor:
    def __init__(self, learner: Learner, registry: Registry) -> None:
        self.latest: Parity | None = None
        self._learner, self._registry = learner, registry
        self._arrivals: deque[Answer] = deque(maxlen=_SAMPLE_SIZE)
        self._rested_at = 0.0

    def notice(self, record: Record) -> None:
        """Called by the join, on its thread, for every record: rewarded or not."""
        self._arrivals.extend(
            Answer(record, at) for at, output in enumerate(record.outputs) if output.delivered
        )

    def audit_arrivals(self) -> Parity | None:
        """Check the newest arrivals, as often as a fixed share of the trainer's time allows."""
        started = time.monotonic()
        if not self._arrivals or started < self._rested_at:
            return None
        answers = [self._arrivals.popleft() for _ in range(len(self._arrivals))]
        parity = self.audit([answer for answer in answers if not self._learner.scorer.fault(answer)])
        self._rested_at = started + (time.monotonic() - started) / _TIME_SHARE
        return parity

    def audit(self, answers: Sequence[Answer]) -> Parity | None:
        by_version: dict[int, list[Answer]] = defaultdict(list)
        for answer in answers:
            by_version[answer.record.version].append(answer)
        checked: list[Answer] = []
        recomputed: list[torch.Tensor] = []
        for version, made in by_version.items():
            try:
                weights = self._learner.weights
                if version != weights.version:
                    weights = read_weights(self._registry.store, self._registry.manifest(version))
                recomputed += self._learner.audit(made, weights)
                checked += made
            except (BadVersion, NotFound, RuntimeError) as error:
                logger.warning(
                    "answers of %s@%d are not audited: %s", self._registry.instance, version, error
                )
        if not checked:
            return None
        self.latest = self._learner.parity(checked, recomputed)
        return self.latest
