"""Learning operators' reviews from the rows that hold them. As with a file, the books stay as they are."""

import time
from dataclasses import dataclass, field, replace

from liveloop_core.archive.archive import Archive
from liveloop_core.archive.examples import Example
from liveloop_core.archive.pending import REVIEW_LEARNED, Pending, hand_down, queue_examples
from liveloop_core.archive.reviews import Reviews, Ticket
from liveloop_core.config import PolicyConfig
from liveloop_core.log.comparisons import is_comparison
from liveloop_core.log.fates import EVICTED, GREEDY, INVALID, NO_SIGNAL, TRAINED
from liveloop_core.log.files import has_its_files
from liveloop_core.log.records import has_gradient
from liveloop_core.log.updates import UpdateLog
from liveloop_core.privacy.fence import WITHDRAWALS, wait_at_fence
from liveloop_core.privacy.sources import Source, source_of
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.registry import Registry
from liveloop_policies.training.samples import Revised, Sample
from liveloop_trainer.archiving.samples import sample_of
from liveloop_trainer.batching.ancestry import Ancestry
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.catching_up.repeats import repeat_reviews
from liveloop_trainer.catching_up.unlimited import Unlimited
from liveloop_trainer.checks.audit import Auditor
from liveloop_trainer.checks.screening import find_culprits
from liveloop_trainer.commit import Committer
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.feedback.levels import THUMBS, Levels
from liveloop_trainer.feedback.scale import RewardScale
from liveloop_trainer.journal import StoredJournal
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.publisher import Publisher
from liveloop_trainer.replay.replayer import Replayer

_FIRST_SCALE = RewardScale(((0.0, "down"), (1.0, "up")))  # until the traffic's rewards show a scale


@dataclass(kw_only=True)
class ReviewBatch(Batch):
    """It takes nothing from the queue."""

    tickets: list[Ticket]
    rows: list[Example] = field(default_factory=list)  # one for each sample
    unfit: list[Example] = field(default_factory=list)  # that make no sample, each with its fate


class Reviewer:
    noun = "reviewed examples"

    def __init__(
        self,
        learner: Learner,
        registry: Registry,
        lease: Lease,
        config: PolicyConfig,
        archive: Archive,
        replayer: Replayer,
        publisher: Publisher,
        auditor: Auditor,
    ) -> None:
        self._learner = learner
        self._registry = registry
        self._lease = lease
        self._config = config
        self._archive = archive
        self._replayer = replayer
        self._log = UpdateLog(lease)
        self._reviews = Reviews(lease.client, registry.instance)
        self._ancestry = Ancestry(registry)
        self._committer = Committer(registry, lease, self, publisher, auditor)
        self._culprits: set[tuple[str, int]] = set()
        self._outcomes: list[Example] = []  # of the last commit that was tried

    def step(self) -> bool:
        """Says whether any review waited."""
        tickets = self._reviews.waiting(self._config.train.batch_size)
        if not tickets:
            return False
        self._archive.flush()  # after the read, so that the rows have all of those
        history = FeedbackHistory.from_json(self._log.feedback_history())
        scale = history.scale if history.scale.levels else _FIRST_SCALE
        assert scale.levels
        batch = self._take(tickets, scale.levels)
        self._outcomes = []
        if batch.samples:
            self._learn(batch, replace(history, scale=scale, influence=Unlimited()))
        else:
            change = Change()
            self.consume(change, batch, [], None)
            self._lease.apply(change)
        if self._reviews.waiting(1) != tickets[:1]:  # so the commit held
            self._tell_workflows()
        self._archive.flush()
        return True

    def lineage_sources(self, batch: Batch, fates: list[str], policy: str) -> list[Source]:
        assert isinstance(batch, ReviewBatch)
        trained = (row for row, fate in zip(batch.rows, fates, strict=True) if fate == TRAINED)
        return [source_of(row.record, row.choice, row.source or policy) for row in trained]

    def consume(self, change: Change, batch: Batch, fates: list[str], version: int | None) -> None:
        assert isinstance(batch, ReviewBatch)
        self._culprits = set()
        wait_at_fence(self._lease.client, self._lease.keys)
        change.expect_all(batch.guards)
        self._outcomes = batch.unfit + [
            replace(row, fate=fate, trained_into=version) for row, fate in zip(batch.rows, fates, strict=True)
        ]
        queue_examples(change, self._lease.keys, self._config, self._outcomes, REVIEW_LEARNED)
        self._reviews.finish(change, batch.tickets)

    def _learn(self, batch: ReviewBatch, history: FeedbackHistory) -> None:
        """The history is not kept: operators pick the worst answers, which say nothing of the traffic."""
        learner = self._learner
        learner.feedback = history
        if learner.scorer.recipe.forget(self._log.deleted_until):
            self._log.discard_checkpoint()
        began = time.monotonic()
        journal = StoredJournal(self._registry, self._log, batch, learner)
        parent = learner.weights
        result = self._replayer.learn(batch.samples, journal)
        if result.outcome == "rejected" and (culprits := find_culprits(learner.try_alone, batch.samples)):
            self._culprits.update(culprits)
            return
        repeat_reviews(learner, self._replayer, parent, batch.samples, result)
        result.report["reviews"] = len(batch.samples)
        # For the same reason their ratings are no point on the chart of rewards.
        unrated = [replace(sample, reward=None) for sample in batch.samples]
        self._committer.commit(replace(batch, samples=unrated), result, journal, Change(), began)

    def _take(self, tickets: list[Ticket], levels: Levels) -> ReviewBatch:
        """A ticket whose row is gone, or was learned along with an earlier ticket's, is only used up."""
        guards = wait_at_fence(self._lease.client, self._lease.keys, WITHDRAWALS)
        batch = ReviewBatch({}, guards=guards, tickets=tickets)
        for row in self._archive.find([ticket.example for ticket in tickets]).values():
            if row.review is None or not row.review.unlearned:
                continue
            sample = self._sample(row, levels, group=len(batch.samples))
            if isinstance(sample, Sample):
                batch.samples.append(sample)
                batch.rows.append(row)
            else:
                batch.unfit.append(replace(row, fate=sample))
        return batch

    def _sample(self, row: Example, levels: Levels, group: int) -> Sample | str:
        """Of what has not been learned yet. Or else the row's fate."""
        assert row.review is not None
        unlearned = row.review.unlearned
        train = self._config.train
        if not train.learning_rate:
            return "audit_only"
        if train.strict_on_policy:
            return "off_policy"
        if not has_gradient(row.record, row.record.outputs[row.choice]):
            return GREEDY
        if not has_its_files(self._registry.store, row.record):
            return EVICTED
        revised = self._revised(row, levels) if "reward" in unlearned else None
        lesson = Example(
            record=row.record,
            choice=row.choice,
            source=row.source,
            reward=revised.last if revised else None,
            correction=row.correction if "correction" in unlearned else None,
            feedback=row.feedback if "feedback" in unlearned else None,
            group=group,
            is_rated=revised is not None,
        )
        if not lesson.has_feedback:
            return NO_SIGNAL
        sample = sample_of(lesson, self._learner.scorer)
        if sample is None or row.key in self._culprits:
            return INVALID
        return replace(sample, revised=revised, reviewed=frozenset(unlearned))

    def _revised(self, row: Example, levels: Levels) -> Revised | None:
        """A rating comes alone, and is held against the reward that it undoes, or else the usual one.

        One that is taken back becomes the usual reward, as a user's does.
        """
        assert row.review is not None
        review = row.review
        if is_comparison(row.record):
            levels = THUMBS
        is_held = review.HasField("learned_reward") and self._ancestry.is_in_head(review.learned_into)
        last = review.reward if review.HasField("reward") else levels.mean
        first = review.learned_reward if is_held and review.learned_reward != last else levels.mean
        if first == last:
            return None
        deviation = (levels.high - levels.low) / 2
        is_withdrawn = not review.HasField("reward")
        return Revised(first, last, self._config.train.batch_size, deviation, is_withdrawn=is_withdrawn)

    def _tell_workflows(self) -> None:
        """A workflow's own row waits for what becomes of its stages'."""
        for row in self._outcomes:
            if row.record.policy not in ("", self._registry.instance) and not row.source:
                outcome = Pending(REVIEW_LEARNED, replace(row, trained_into=None))
                hand_down(self._lease.client, row.record.policy, self._config, [outcome])
