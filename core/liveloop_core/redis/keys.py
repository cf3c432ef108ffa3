"""Every Redis key of a model instance. One hash tag keeps them in one Cluster slot."""

from collections.abc import Iterator

from liveloop_core.redis.commands import Redis

RECORDS_GROUP = "trainer"
GRADERS_GROUP = "graders"

_KEYS_PER_SCAN = 1024


class Keys:
    def __init__(self, instance: str) -> None:
        self.prefix = prefix = f"liveloop:v1:{{{instance}}}:"
        self.records = prefix + "records"  # stream of RecordBatch
        self.rewards = prefix + "rewards"  # stream of Reward
        self.ready = prefix + "ready"  # stream of ReadyGroup
        self.unarchived = prefix + "unarchived"  # stream of ArchiveChange
        self.archive = prefix + "archive"  # who last changed the archive's files, and how far it is filled
        self.archiving = prefix + "archiving"  # held by whoever changes them
        self.due = prefix + "due"  # what the join looks at next, by time
        self.holds = prefix + "holds"  # unfinished units, by the time of their oldest record
        self.extras = prefix + "extras"  # list of ExtrasJob
        self.unfilled = prefix + "unfilled"  # inferences, by when their group stops waiting for extra samples
        self.open = prefix + "open"  # OpenEpisode by id
        self.silent = prefix + "silent"  # those ids, by when they expire
        self.outcomes = prefix + "outcomes"  # stream of StepOutcomes
        self.returns = prefix + "returns"  # EpisodeReturns
        self.counts = prefix + "counts"
        self.marks = prefix + "marks"  # earlier copies of the counts, and the groups that are taken
        self.monitoring = prefix + "monitoring"  # what the verdict, the diagnosis and the charts' marks need
        self.release = prefix + "release"  # Release; also the channel that announces a change
        self.versions = prefix + "versions"  # Manifest by number
        self.feedback = prefix + "feedback"  # what the trainer remembers of rewards and users, as JSON
        self.silence = prefix + "silence"  # Silence: whether the feedback has only one side
        self.milestones = prefix + "milestones"  # the times of some entries of `records`, to sample it by
        self.reports = prefix + "reports"  # the trainer's last update and audit, as JSON
        self.events = prefix + "events"  # stream of the latest optimiser steps, as JSON
        self.history = prefix + "history"  # stream of the latest batches' figures, as JSON
        self.decisions = prefix + "decisions"  # stream of the audit log, as JSON
        self.dead_letters = prefix + "set_aside"  # stream of what could not be read or scored, and why
        self.erasing = prefix + "erasing"  # held by a deletion while it changes the state of the join
        self.scrubbing = prefix + "scrubbing"  # held by a deletion while it copies the streams
        self.scrubbed = prefix + "scrubbed"  # the copy of a stream that it is making
        self.erased = prefix + "erased"  # digests of deleted users and episodes, by the time of that
        self.deleted = prefix + "deleted"  # the same for good, so that no old log brings them back
        self.catch_ups = prefix + "catch_ups"  # what the trainer is to learn from the archive, as JSON by id
        self.reviews = prefix + "reviews"  # operators' reviews that wait for an update, by time
        self.caught_up = prefix + "caught_up"  # those that have ended
        self.release_controller = prefix + "steward"  # the lease of the replica that takes release decisions
        self.notified = prefix + "notified"  # the last decision that the webhook has had
        self.estimate = prefix + "estimate"  # the trainer's evidence for the off-policy gate
        self.checkpoint = prefix + "checkpoint"  # UpdateCheckpoint
        self.replicas = prefix + "replicas"  # heartbeats, as JSON
        self.lease = prefix + "lease"

    def inference(self, inference_id: str) -> str:
        return f"{self.prefix}inference:{inference_id}"

    def request_name(self, digest: str) -> str:
        return f"{self.prefix}request:{digest}"

    def response(self, inference_id: str) -> str:
        return f"{self.prefix}response:{inference_id}"

    def conversation(self, digest: str) -> str:
        return f"{self.prefix}conversation:{digest}"

    def experiment(self, name: str) -> str:
        return f"{self.prefix}experiment:{name}"

    def counted(self, name: str) -> str:
        return f"{self.prefix}counted:{name}"

    def turn(self, number: int) -> str:
        return f"{self.prefix}turn:{number}"

    def job(self, inference_id: str) -> str:
        return f"{self.prefix}job:{inference_id}"

    def episode(self, episode_id: str) -> str:
        return f"{self.prefix}episode:{episode_id}"

    def shelf(self, episode_id: str) -> str:
        return f"{self.prefix}shelf:{episode_id}"

    def pieces(self, episode_id: str) -> str:
        return f"{self.prefix}pieces:{episode_id}"

    def group(self, group_id: str) -> str:
        return f"{self.prefix}group:{group_id}"

    def unit(self, unit_id: str) -> str:
        return f"{self.prefix}unit:{unit_id}"


def scan_keys(client: Redis, keys: Keys) -> Iterator[list[str]]:
    """All that an instance has, in pages that may be empty. One key can come twice."""
    cursor = 0
    while True:
        # No policy's name has a character that means something in a pattern.
        cursor, found = client.scan(cursor, keys.prefix + "*", _KEYS_PER_SCAN)
        yield [key.decode() for key in found]
        if not cursor:
            return


def all_scrubbing() -> str:
    """A pattern for the channels of that name. Without a key's prefix, it is not routed to another slot."""
    return "*}:scrubbing"
