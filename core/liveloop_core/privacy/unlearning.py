"""Going back to the last version that had not learned from a user or an episode, for good.

A version is *tainted* if it or one of its ancestors learned from them, or if that is not known.
"""

from dataclasses import dataclass

from liveloop_core.archive.examples import Example
from liveloop_core.archive.pending import pending_pages
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.config import PolicyConfig
from liveloop_core.imports.jobs import Job, Jobs
from liveloop_core.imports.selection import ancestry, lineages, mark_of_row, select
from liveloop_core.log.files import has_its_files
from liveloop_core.log.ids import InferenceId
from liveloop_core.privacy.lineage import is_import
from liveloop_core.privacy.sources import Source
from liveloop_core.privacy.subjects import Subject, subjects_of
from liveloop_core.privacy.tombstones import ever_deleted
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions import publishing
from liveloop_core.versions import release as releases
from liveloop_core.versions.decisions import Decision, enter_ended_trial
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.workflows import stage_versions
from liveloop_proto.v1.version_pb2 import Release

_VERSIONS_PER_READ = 256


@dataclass(frozen=True)
class Plan:
    """What going back would take, and cost."""

    head: int  # when it was made
    base: int
    examples: int = 0  # that are learned again
    start: int = 0  # no row before this sequence is among them
    lost: int = 0  # examples that the archive no longer has
    is_exact: bool = True  # else it is not known what some of the undone versions learned from
    lost_import: int | None = None  # imported weights that have been collected

    @property
    def has_loss(self) -> bool:
        return bool(self.lost or self.lost_import or not self.is_exact)

    def describe_loss(self, instance: str) -> str:
        losses = []
        if self.lost:
            losses.append(
                f"what {self.lost:,} examples taught, which cannot be learned from the archive again"
            )
        if not self.is_exact:
            losses.append("whatever the versions that have no lineage learned from and the archive lacks")
        if self.lost_import:
            losses.append(f"the weights that were imported as version {self.lost_import}")
        return (
            f"{instance} would go back to version {self.base}, learn {self.examples:,} examples again, "
            f"and lose {', and '.join(losses)}"
        )


class Unlearning:
    """Of one instance that has weights. Raises OSError if the store fails."""

    def __init__(self, client: Redis, registry: Registry, config: PolicyConfig, subject: Subject) -> None:
        self._client = client
        self._registry = registry
        self._config = config
        self._subject = subject
        self._clean = {0}
        self._judged_through = 0

    def plan(self) -> Plan:
        """It changes nothing."""
        registry = self._registry
        release = registry.release()
        base = self._base(release)
        if base == release.head:
            return Plan(base, base)
        selection = select(registry, base, release.head, self._of_others)
        missing = set(selection.wanted or ())

        def is_wanted(example: Example) -> bool:
            if example not in selection or not has_its_files(registry.store, example.record):
                return False
            missing.discard(mark_of_row(example))
            return self._subject not in subjects_of(example.record)

        # Before the files, to which these are on their way.
        pages = pending_pages(Lease(self._client, registry.instance))
        found = {own.example.key for page in pages for own in page.changes if is_wanted(own.example)}
        archive = ArchiveReader(registry.store, registry.instance)
        start = archive.sequences().stop
        examples = len(found)
        for example in filter(is_wanted, archive.scan()):
            start = min(start, example.sequence)
            examples += example.key not in found
        imports = (own.version for own in ancestry(registry, release.head) if is_import(own))
        lost_import = next((version for version in imports if version > base), None)
        lost = len(missing)
        if not self._can_learn_again:
            lost += examples
            examples = 0
        return Plan(release.head, base, examples, start, lost, selection.is_exact, lost_import)

    def rewind(self, plan: Plan) -> tuple[list[int], Job | None]:
        """Once the subject is deleted. Returns the versions that are withdrawn, and the job that follows."""
        registry = self._registry
        jobs = Jobs(self._client, registry.instance)
        while True:
            change = Change()
            before = registry.read_for(change)
            base = self._base(before)
            tainted = [version for version in before.stored if version not in self._clean]
            after = releases.withdraw(before, tainted, base, self._config.own_release)
            job = None
            # Versions made since the plan may have learned from any row, such as a file's earlier ones.
            is_as_planned = (before.head, base) == (plan.head, plan.base)
            may_have_rows = plan.examples or not is_as_planned
            if base != before.head and may_have_rows and self._can_learn_again:
                job = Job(
                    id=f"retrain-{before.head}-{before.rewinds}",
                    cursor=plan.start if is_as_planned else 0,
                    base=base,
                    undone=before.head,
                    examples=plan.examples,
                )
                jobs.enter(change, job)
            # An interrupted update may have replayed the subject's rows.
            change.add("DEL", Keys(registry.instance).checkpoint)
            _note(change, registry.instance, before, after, tainted)
            if registry.try_replace(after, change):
                break
        publishing.delete_files(registry, registry.manifests_of(list(before.stored)), after, self._config)
        if tainted:  # a checkpoint has weights that descend from the head
            registry.store.delete_folder(f"{registry.instance}/checkpoints")
        return tainted, job

    @property
    def _can_learn_again(self) -> bool:
        train = self._config.train
        return bool(train.learning_rate) and not train.strict_on_policy

    def _base(self, release: Release) -> int:
        """The nearest ancestor of the head that is not tainted and still has its weights."""
        self._judge(release.latest)
        usable = self._clean.intersection(release.stored)
        return next(
            (own.version for own in ancestry(self._registry, release.head) if own.version in usable), 0
        )

    def _judge(self, latest: int) -> None:
        """Oldest first, as a parent's number is lower than its child's. Each version is read once."""
        digest = self._subject.digest
        for first in range(self._judged_through + 1, latest + 1, _VERSIONS_PER_READ):
            numbers = list(range(first, min(first + _VERSIONS_PER_READ, latest + 1)))
            for manifest, sources in lineages(self._registry, self._registry.manifests_of(numbers)):
                is_own_clean = sources is not None and not any(digest in _digests(own) for own in sources)
                if is_import(manifest) or (is_own_clean and manifest.parent in self._clean):
                    self._clean.add(manifest.version)
        self._judged_through = max(latest, self._judged_through)

    def _of_others(self, sources: list[Source]) -> list[Source]:
        """Nobody who has been deleted is a loss, be it here or from the policy that served them."""
        digests = list({digest for source in sources for digest in _digests(source)})
        ids = filter(None, (InferenceId.parse(source.id or "") for source in sources))
        gone = {self._subject.digest}
        for policy in {self._registry.instance, *(parsed.policy for parsed in ids)}:
            gone.update(ever_deleted(self._client, policy, digests))
        return [source for source in sources if gone.isdisjoint(_digests(source))]


def withdraw_from_workflow(registry: Registry, config: PolicyConfig, stages: list[Registry]) -> list[int]:
    """After its stages have gone back: its versions that name weights which they no longer have."""
    while True:
        change = Change()
        before = registry.read_for(change)
        usable = {stage.instance: {0, *stage.release().stored} for stage in stages}
        tainted = [
            manifest.version
            for manifest in registry.manifests_of(list(before.stored))
            if any(version not in usable[name] for name, version in stage_versions(manifest, usable).items())
        ]
        base = max((v for v in before.stored if v <= before.head and v not in tainted), default=0)
        after = releases.withdraw(before, tainted, base, config.own_release)
        _note(change, registry.instance, before, after, tainted)
        if registry.try_replace(after, change):
            return tainted


def _note(change: Change, instance: str, before: Release, after: Release, tainted: list[int]) -> None:
    if tainted:
        reason = f"{len(tainted)} versions may hold what was deleted; training goes on from {after.head}"
        decision = Decision("withdrawn", "admin", tainted[-1], reason, {"versions": tainted})
        decision.enter(change, instance, after.version)
        enter_ended_trial(change, instance, before, after, decision)


def _digests(source: Source) -> list[str]:
    return [digest for digest in (source.user, source.user_alias, source.episode) if digest]
