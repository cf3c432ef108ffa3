"""Feeding the watch from the log and carrying out its rulings, for as long as one lease is held. Blocks."""

import math
from functools import partial

from liveloop_core.gates.decline.answers import Answers
from liveloop_core.gates.decline.returns import Returns
from liveloop_core.gates.decline.turns import Turn
from liveloop_core.gates.decline.watch import LOOK_EVERY, WATCH, Ruling, Watch, read_watch, write_watch
from liveloop_core.log.finality import window_ms
from liveloop_core.log.silence import read_silence
from liveloop_core.redis.lease import Lease
from liveloop_core.versions import release as releases
from liveloop_core.versions.decisions import Decision
from liveloop_proto.v1.ledger_pb2 import Silence
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.policy import Policy
from liveloop_server.release import moving
from liveloop_server.release.earnings_keeper import EarningsKeeper
from liveloop_server.release.trials import REFUSAL_MS

_SILENCE_MS = 86_400_000  # beyond the window: a comparison that gets no reward for so long ends
_WRITE_MS = 2000  # between two writes of the watch, unless the status would otherwise mislead


class Watcher:
    def __init__(self, policy: Policy, lease: Lease) -> None:
        self.lease = lease
        self._policy = policy
        self._on_decline = policy.config.release.holdback.on_decline
        now_ms = policy.queries.now_ms()
        stored = read_watch(policy.client, policy.name)
        self._release = policy.registry.release()
        self._watch = stored or Watch.adopt(self._release)
        # What came while nobody held the lease is passed over, and so nothing counts twice.
        since_ms = now_ms if stored else min(now_ms, policy.started_ms)
        self._answers = self._open_answers(since_ms, self._read_silence())
        self._returns: Returns | None = None
        if policy.config.segmentation:
            self._returns = Returns(policy.client, policy.name, policy.config, since_ms)
        self._earnings = EarningsKeeper(policy, lease)
        self._turn = Turn(now_ms)
        self._refused_ms: int | None = None
        self._written = self._progress()
        self._written_ms = 0

    def step(self) -> bool:
        """Says whether there is more to read at once. After any fault this object must not be used."""
        now_ms = self._policy.queries.now_ms()
        self._follow_silence(now_ms)
        observations = self._answers.read(now_ms)
        if self._returns:
            observations += self._returns.read(now_ms, is_urgent=self._watch.comparison is not None)
        self._release = self._policy.registry.release()
        self._earnings.add(observations, self._release.latest, now_ms)
        watch = self._watch
        watch.follow(self._release, now_ms)
        if not self._release.pinned:  # a pin is a person's word
            for seen in observations:
                if math.isfinite(seen.reward):
                    for ruling in watch.observe(seen, now_ms, may_restore=self._on_decline == "rollback"):
                        self._carry_out(ruling, now_ms)
            self._tend_comparison(now_ms)
            if watch.into(self._release) != self._release:
                self._decide(None, now_ms)
        progress = self._progress()
        if progress != self._written and (
            progress[1] != self._written[1] or now_ms > self._written_ms + _WRITE_MS
        ):
            self._write(now_ms)
        return self._answers.is_behind or bool(self._returns and self._returns.is_behind)

    def _follow_silence(self, now_ms: int) -> None:
        silence = self._read_silence()
        if self._watch.count_silence(silence.reward if silence.HasField("reward") else None):
            self._answers = self._open_answers(now_ms, silence)
        elif self._watch.silence is not None:
            self._answers.follow(silence)
        if self._earnings.silence != self._watch.silence:
            self._earnings.measure_anew(self._watch.silence, self._open_answers(0, silence), now_ms)

    def _read_silence(self) -> Silence:
        return read_silence(self._policy.client, self.lease.keys, self._policy.config.rewards)

    def _open_answers(self, since_ms: int, silence: Silence) -> Answers:
        policy = self._policy
        counted = None if self._watch.silence is None else silence
        return Answers(policy.client, policy.name, policy.config, since_ms, counted)

    def _carry_out(self, ruling: Ruling, now_ms: int) -> None:
        policy = self._policy
        release = self._release
        why = partial(
            Decision, by=WATCH, version=release.version, reason=ruling.reason, evidence=ruling.evidence
        )
        if ruling.restores is None:
            self._decide(why(ruling.action), now_ms)
        elif ruling.action == "resumed" or self._on_decline == "rollback":
            self.lease.require_held()  # since the release is written without its fence
            self._release = moving.roll_back_to(
                policy, ruling.restores, why(ruling.action), self._require_same, then=self._watch.into
            )
            self._write(now_ms)
        elif self._on_decline == "pause" and not release.paused:
            self._decide(None, now_ms)
            moving.pause(policy, why("paused"))
        else:
            self._decide(why("declined"), now_ms)

    def _tend_comparison(self, now_ms: int) -> None:
        comparison = self._watch.comparison
        if not comparison:
            self._turn = Turn(now_ms)
            self._refused_ms = None
            return
        policy = self._policy
        replicas = policy.replicas.live()
        is_refused = replicas and all(replica.failed_version == comparison.version for replica in replicas)
        # A heartbeat that tells of no refusal proves nothing, since each swap wipes the last one.
        if any(comparison.version in replica.held for replica in replicas):
            self._refused_ms = None
        elif is_refused and not self._refused_ms:
            self._refused_ms = now_ms
        if is_refused and self._refused_ms and now_ms - self._refused_ms > REFUSAL_MS:
            self._watch.forget(comparison.version)
            self._give_up(f"the comparison ends undecided: {replicas[0].error}", now_ms)
        elif now_ms - comparison.heard_ms > _SILENCE_MS + window_ms(policy.config.rewards):
            self._give_up("the comparison ends undecided, as no rewards come", now_ms)
        elif policy.sampler.holds_one_version:
            has_turn = self._release.comparison.has_turn
            is_served = all((replica.version == comparison.version) == has_turn for replica in replicas)
            if self._turn.is_over(is_served, policy.ledger.books().counts["logged"], now_ms):
                self._turn = Turn(now_ms)
                self._release = moving.decide(
                    policy, lambda now: releases.with_turn(self._require_same(now), not has_turn), None
                )

    def _give_up(self, reason: str, now_ms: int) -> None:
        self._refused_ms = None
        self._watch.abandon()
        self._decide(Decision("cleared", WATCH, self._release.version, reason), now_ms)

    def _decide(self, why: Decision | None, now_ms: int) -> None:
        self.lease.require_held()
        self._release = moving.decide(
            self._policy, lambda now: self._watch.into(self._require_same(now)), why
        )
        self._write(now_ms)

    def _require_same(self, now: Release) -> Release:
        """New versions may have been served since it was read, but nothing may have gone back."""
        before = self._release
        is_same = now.comparison.number == before.comparison.number and now.held == before.held
        if not is_same or now.pinned or now.version < before.version or now.good != before.good:
            raise moving.Overtaken("a person has acted first")
        return now

    def _progress(self) -> tuple[int, object]:
        """How far the watch has counted, and what the status claims of it."""
        trend = self._watch.trend.describe()
        return self._watch.rewards // LOOK_EVERY, (trend["direction"], trend["to"] is None)

    def _write(self, now_ms: int) -> None:
        write_watch(self.lease, self._watch)
        self._written = self._progress()
        self._written_ms = now_ms
