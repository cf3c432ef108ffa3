"""The parity audit: logged against recomputed log-probabilities, under the version that made them.

It passes over an answer that has none, such as a picture of the stock pipeline.
"""

import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch

from liveloop_core.errors import BadVersion, NotFound
from liveloop_core.log.updates import UpdateLog
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.release import require_stored
from liveloop_policies.growing import read_version
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.checks.guards import Parity, measure_parity
from liveloop_trainer.checks.screening import SCORING_ERRORS, fault_of
from liveloop_trainer.learner.rows import Rows
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.reporting.reports import describe_audit

logger = logging.getLogger(__name__)

_SAMPLE_SIZE = 8
_TIME_SHARE = 0.05


class Arrivals(deque[Answer]):
    """An instance's newest answers."""

    def __init__(self) -> None:
        super().__init__(maxlen=_SAMPLE_SIZE)

    def notice(self, record: Record) -> None:
        """Called by a join, on its thread, for every record: rewarded or not."""
        self.extend(Answer(record, at) for at, output in enumerate(record.outputs) if output.delivered)


class Auditor:
    def __init__(
        self, learner: Learner, registry: Registry, log: UpdateLog, arrivals: Arrivals | None = None
    ) -> None:
        self.latest: Parity | None = None
        self.arrivals = Arrivals() if arrivals is None else arrivals
        self._learner = learner
        self._registry = registry
        self._log = log
        self._due_at = 0.0
        self._may_have_report = True  # of its own, or of an earlier trainer

    @property
    def has_passed(self) -> bool:
        return self.latest is not None and self.latest.passed

    def audit_arrivals(self) -> None:
        """Check the newest arrivals, as often as a fixed share of the trainer's time allows."""
        started = time.monotonic()
        if not self.arrivals or started < self._due_at:
            return
        answers = [self.arrivals.popleft() for _ in range(len(self.arrivals))]
        self.audit([answer for answer in answers if not fault_of(self._learner.scorer, answer)])
        self._due_at = started + (time.monotonic() - started) / _TIME_SHARE

    def audit(self, answers: Sequence[Answer]) -> Parity | None:
        """And report it. An answer that a swap cut through is scored under each version, for its span."""
        if answers and not any(answer.output.logprobs for answer in answers):
            self._withdraw()
            return None
        answers = [answer for answer in answers if answer.output.logprobs]
        rows = Rows(self._learner.scorer, answers)
        passes = {}
        weights = None  # the version before, from which the next may be a delta
        for version in sorted({version for answer in answers for version in answer.versions}):
            made = torch.tensor([at for at, answer in enumerate(answers) if version in answer.versions])
            try:
                weights = self._weights(version, weights)
                passes[version] = self._learner.forward_under(weights, rows, made)
            except (BadVersion, NotFound, *SCORING_ERRORS) as error:
                logger.warning(
                    "answers of %s@%d are not audited: %s", self._registry.instance, version, error
                )
        parity = measure_parity(passes, self._learner.config)
        if parity:
            self.latest = parity
            self._may_have_report = True
            self._log.report_audit(describe_audit(parity))
        return parity

    def weights_of(self, version: int) -> Weights | None:
        """None once they are gone."""
        with suppress(BadVersion, NotFound):
            return self._weights(version, None)
        return None

    def _withdraw(self) -> None:
        """An audit of the traffic before would stand for good, since no other will replace it."""
        self.latest = None
        if self._may_have_report:
            self._log.withdraw_audit()
            self._may_have_report = False

    def _weights(self, version: int, earlier: Weights | None) -> Weights:
        if version == self._learner.weights.version:
            return self._learner.weights
        require_stored(self._registry.release(), version)
        manifest = self._registry.manifest(version)
        return read_version(self._registry.store, manifest, self._learner.scorer, earlier)
