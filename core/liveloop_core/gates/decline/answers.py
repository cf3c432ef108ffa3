"""The rewards that are sent by id, read from the log as they come. Blocks.

A canary waits for rewards to be final, which takes a whole window where some answers get none. A decline
cannot wait so long, so here a request counts with the first feedback that has every weighted name, as it
stands `rewards.settle` later.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import decode
from liveloop_core.gates.decline.ratings import Ratings, RatingSizes
from liveloop_core.gates.decline.samples import Observation, group_of
from liveloop_core.gates.decline.sampling import Allowance, Tail, is_watched
from liveloop_core.log.dead_letters import UNREADABLE
from liveloop_core.log.finality import is_graded, window_ms
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.records import is_cut_short, readable_records
from liveloop_core.log.silence import LEAST_AGE_MS, as_inferred, kind_of
from liveloop_core.log.slots import Feedback, awaited_names, is_unread, weighted_sum
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.streams import Fields
from liveloop_proto.v1.ledger_pb2 import Reward, Silence
from liveloop_proto.v1.record_pb2 import Record

ENTRIES_PER_SECOND = 200  # of each stream; beyond them it reads a sample
_ENTRIES_AT_ONCE = 4000
_REMEMBERED = 20_000  # episodes; and requests that have counted
_RECORDS_PER_READ = 16
_EARLY_MS = 2000  # silence is read this much before the window's end, at which its record may be let go


@dataclass(slots=True)
class _Episode:
    seen: Observation  # of its first turn, less the reward
    ratings: Ratings = field(default_factory=Ratings)
    has_counted: bool = False


class Answers:
    def __init__(
        self,
        client: Redis,
        instance: str,
        config: PolicyConfig,
        since_ms: int,
        silence: Silence | None = None,
    ) -> None:
        """With `silence`, the feedback has one side, and an answer that was passed over is the other."""
        self._client = client
        self._keys = Keys(instance)
        self._ledger = Ledger(client, instance)
        self._config = as_inferred(config.rewards, silence) if silence else config.rewards
        window = window_ms(config.rewards)
        # Where silence has a value, a request counts once its window is over, with or without a reward.
        self._counts_silence = self._config.missing != "drop"
        self._longest_lag_ms = max(window - _EARLY_MS, window * 9 // 10)
        self._lag_ms = self._longest_lag_ms if self._counts_silence else 0
        self._kinds: set[int] | None = None  # of traffic whose silence counts; None: all
        if silence:
            self.follow(silence)
        self._quiet_ms = min(window, config.release.canary.span * 1000)
        self._reads_records = self._counts_silence or not config.segmentation
        self._records = Tail(client, self._keys.records, b"batch", since_ms - self._lag_ms)
        self._rewards = Tail(client, self._keys.rewards, b"reward", since_ms)
        self._allowances = {
            tail: Allowance(ENTRIES_PER_SECOND, _ENTRIES_AT_ONCE) for tail in (self._records, self._rewards)
        }
        self._counted: OrderedDict[str, None] = OrderedDict()
        self._episodes: OrderedDict[str, _Episode] = OrderedDict()
        self._due: OrderedDict[str, int] = OrderedDict()  # episodes, by when they were last heard of
        self._rating_sizes = RatingSizes()

    @property
    def is_behind(self) -> bool:
        return self._records.is_behind or self._rewards.is_behind

    def follow(self, silence: Silence) -> None:
        """Wait as long for feedback as the trainer does, and hear the same traffic."""
        self._lag_ms = min(self._longest_lag_ms, max(LEAST_AGE_MS, silence.patience_ms))
        self._kinds = set(silence.kinds)

    def read(self, now_ms: int) -> list[Observation]:
        records = list(self._new_records(now_ms)) if self._reads_records else []
        ended: list[str] = []
        if not self._counts_silence:
            records = []
            if not self._records.is_behind:  # or an episode's reward would come before the episode
                records, ended = self._rewarded(now_ms)

        found = []
        hashes = self._hashes([self._keys.inference(record.id) for record in records])
        for record, fields in zip(records, hashes, strict=True):
            shown = self._shown(record, fields)
            if not shown:
                continue
            reward = self._reward_of(shown)
            episode_id = record.context.episode_id
            if episode_id:
                self._hear_turn(record, reward, now_ms)
                ended += [episode_id] if record.context.episode_end and reward is not None else []
            elif reward is not None or self._counts_silence:
                self._counted[record.id] = None
                found.append(_observe(record)._replace(reward=self._or_missing(reward)))
        while len(self._counted) > _REMEMBERED:
            self._counted.popitem(last=False)
        return found + list(self._close([*ended, *self._quiet(now_ms)]))

    def close_episodes(self) -> list[Observation]:
        """Those that wait for further turns, for a reader that will read no more."""
        return list(self._close(list(self._due)))

    def _sample(self, tail: Tail, until_ms: int) -> list[tuple[str, bytes]]:
        if self._allowances[tail].is_spent:
            tail.skip(until_ms)
            return []
        entries = tail.read(until_ms)
        self._allowances[tail].spend(len(entries))
        return entries

    def _new_records(self, now_ms: int) -> Iterator[Record]:
        """Their episodes are remembered, since an episode's own reward names no record."""
        for _, data in self._sample(self._records, now_ms - self._lag_ms):
            for record in readable_records(data):
                if self._kinds is not None and kind_of(record, 0) not in self._kinds:
                    continue
                if is_watched(record) and any(output.delivered for output in record.outputs):
                    if record.context.episode_id:
                        self._episode(record)
                    yield record

    def _rewarded(self, now_ms: int) -> tuple[list[Record], list[str]]:
        """The records that have had feedback, and the episodes that have had their own."""
        rewards = []
        for _, data in self._sample(self._rewards, now_ms - int(self._config.settle * 1000)):
            with suppress(*UNREADABLE):
                rewards.append(decode(Reward, data))
        named = dict.fromkeys(reward.inference_id for reward in rewards)
        ids = [each for each in named if each and each not in self._counted]
        pipeline = self._client.pipeline(transaction=False)
        for each in ids:
            pipeline.hget(self._keys.inference(each), "entry")
        entries = [entry.decode() for entry in pipeline.execute() if entry]
        records: dict[str, Record] = {}
        for at in range(0, len(entries), _RECORDS_PER_READ):
            for record in self._ledger.records(entries[at : at + _RECORDS_PER_READ]).values():
                record.ClearField(record.WhichOneof("input") or "control")  # a prompt can be long
                records[record.id] = record
        rewarded = [records[each] for each in ids if each in records and is_watched(records[each])]
        return rewarded, [reward.episode_id for reward in rewards if not reward.inference_id]

    def _shown(self, record: Record, fields: Fields) -> list[Feedback]:
        """What the choices were told that count. A grader that failed has not said "nothing"."""
        shown = []
        for index, output in enumerate(record.outputs):
            told = Feedback.read(fields, index, self._config)
            # Silence says nothing of an answer that was cut short, or whose hash is gone.
            was_seen = bool(fields) and not is_cut_short(output) and not is_unread(fields, index)
            if (told.values or was_seen) and not told.discarded and is_graded(told, self._config):
                shown.append(told)
        return shown

    def _reward_of(self, shown: list[Feedback]) -> float | None:
        """Their mean. None while none has a whole reward."""
        heard = [weighted_sum(each.values, self._config) for each in shown if self._is_whole(each)]
        if heard and self._counts_silence:
            heard += [self._or_missing(None)] * (len(shown) - len(heard))
        return fmean(heard) if heard else None

    def _is_whole(self, told: Feedback) -> bool:
        """Once the window is over, no name is waited for."""
        return bool(told.values) and (self._counts_silence or told.heard >= awaited_names(self._config))

    def _or_missing(self, reward: float | None) -> float:
        return float(self._config.missing) if reward is None else reward

    def _episode(self, record: Record) -> _Episode:
        episode_id = record.context.episode_id
        if episode_id not in self._episodes:
            self._episodes[episode_id] = _Episode(_observe(record))
            if len(self._episodes) > _REMEMBERED:
                self._due.pop(self._episodes.popitem(last=False)[0], None)
        return self._episodes[episode_id]

    def _hear_turn(self, record: Record, reward: float | None, now_ms: int) -> None:
        episode = self._episode(record)
        if episode.has_counted or (reward is None and not self._counts_silence):
            return
        if reward is None:
            episode.ratings.silent_turns += 1
        else:
            episode.ratings.add(record, reward)
        self._due[record.context.episode_id] = now_ms
        self._due.move_to_end(record.context.episode_id)

    def _quiet(self, now_ms: int) -> Iterator[str]:
        """A chat seldom says that it has ended."""
        for episode_id, heard_ms in self._due.items():
            if heard_ms + self._quiet_ms > now_ms:
                return
            yield episode_id

    def _close(self, episode_ids: list[str]) -> Iterator[Observation]:
        """An episode counts once, with what its turns' ratings come to, plus its own reward."""
        silence = self._or_missing(None) if self._counts_silence else 0.0
        known = [each for each in episode_ids if each in self._episodes]
        hashes = self._hashes(list(map(self._keys.episode, known)))
        for episode_id, fields in zip(known, hashes, strict=True):
            episode = self._episodes[episode_id]
            self._due.pop(episode_id, None)
            own = Feedback.read(fields, None, self._config)
            ratings = episode.ratings
            parts = [self._rating_sizes.combine(ratings, silence)] if ratings.by_turn else []
            parts += [weighted_sum(own.values, self._config)] if own.values else []
            if not episode.has_counted and not own.discarded and (parts or self._counts_silence):
                episode.has_counted = True
                episode.ratings = Ratings()
                yield episode.seen._replace(reward=self._or_missing(sum(parts) if parts else None))

    def _hashes(self, keys: list[str]) -> list[Fields]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.hgetall(key)
        return pipeline.execute()


def _observe(record: Record) -> Observation:
    context = record.context
    group = group_of(context.user or context.episode_id or record.id)
    return Observation(0.0, group, record.version, record.created_ms, record.assignment.comparison)
