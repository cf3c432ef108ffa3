"""Arrivals: each record is filed under its unit, and each reward calls for another look at its own."""

from collections.abc import Sequence

from liveloop_core.config import RewardsConfig
from liveloop_core.log.comparisons import is_comparison
from liveloop_core.log.fates import GREEDY, UNDELIVERED
from liveloop_core.log.ids import CLOSED
from liveloop_core.log.records import has_gradient, is_cut_short
from liveloop_core.log.units import LateWord, OpenUnits
from liveloop_core.redis.connection import entry_time_ms
from liveloop_proto.v1.ledger_pb2 import Header, Reward
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_trainer.join.groups import MAX_MEMBERS, sealed_at


class Filing:
    """For one read of the log: add its records, and then its rewards."""

    def __init__(self, units: OpenUnits, config: RewardsConfig) -> None:
        self._units = units
        self._config = config
        self._unfiled: dict[str, Header] = {}  # greedy answers that need no unit until they get feedback

    def add_record(self, entry: str, record: Record) -> None:
        header = _header_of(entry, record, self._config)
        reasons = header.drop_reasons
        for index, reason in enumerate(reasons):
            if reason:
                self._units.drop_choice(record.id, index, reason)
        is_trainable = not all(reasons)
        awaits_feedback = not is_trainable and bool(header.rewardable)
        if awaits_feedback:
            self._units.await_feedback(record.id, header)
        # Even an answer that cannot be trained on counts towards its group, and ends or rewards its episode.
        if is_trainable or header.context.episode_id or header.context.group_id:
            self._units.add(self._choose_unit(record.id, header), record.id, header)
            return
        self._units.leave_out(record.id)
        if awaits_feedback:
            self._unfiled[record.id] = header

    def add_rewards(self, rewards: Sequence[tuple[str, Reward]]) -> None:
        """Their slots are written already, by the server that accepted them."""
        # These may have had their feedback before their record came.
        for inference_id in self._units.rewarded_among(list(self._unfiled)):
            self._units.add(inference_id, inference_id, self._unfiled[inference_id])
        for word in self._units.late_words(rewards):
            if not self._reopen(word):
                self._units.count_too_late(word)
        self._units.release_holds([entry for entry, _ in rewards])
        self._units.wake(rewards)

    def _reopen(self, word: LateWord) -> bool:
        """A closed group or episode is kept. A lone answer's unit is made again from its record."""
        if word.unit.startswith(CLOSED):
            return self._units.reopen(word)
        record = self._units.record_of(word)
        if record is None:
            return False
        header = _header_of(word.entry, record, self._config)
        header.ClearField("context")
        self._units.add(CLOSED + record.id if word.is_closed else record.id, record.id, header)
        return True

    def _choose_unit(self, inference_id: str, header: Header) -> str:
        """That of the record's episode, else of its group, else a new one named after the record.

        What the record is too late to join is cleared from its header.
        """
        context = header.context
        if not context.episode_id:
            return self._choose_group(inference_id, header)
        closed_ms = self._units.episode_closed_ms(context.episode_id)
        if closed_ms is not None:
            # A turn that was slow to be logged still earns the episode's reward. A later one stands alone.
            context.ClearField("group_id")
            if header.created_ms > closed_ms:
                self._units.end_revisions(context.episode_id)
                context.ClearField("episode_id")
            return inference_id
        unit = self._units.unit_of_episode(context.episode_id)
        if not unit:
            unit = self._choose_group(inference_id, header)
        elif len(self._units.members(unit)) >= MAX_MEMBERS:
            context.ClearField("group_id")
            unit = inference_id
        self._units.link_episode(context.episode_id, unit)
        return unit

    def _choose_group(self, inference_id: str, header: Header) -> str:
        group_id = header.context.group_id
        if not group_id:
            return inference_id
        unit = self._units.unit_of_group(group_id)
        if unit and entry_time_ms(header.entry) < sealed_at(self._units.members(unit), self._config):
            return unit
        self._units.link_group(group_id, inference_id)
        return inference_id


def _header_of(entry: str, record: Record, config: RewardsConfig) -> Header:
    reasons = [_drop_reason(record, output, config) for output in record.outputs]
    greedy = [index for index, reason in enumerate(reasons) if reason == GREEDY]
    header = Header(
        entry=entry,
        created_ms=record.created_ms,
        context=record.context,
        drop_reasons=reasons,
        cut_short=[index for index, output in enumerate(record.outputs) if is_cut_short(output)],
        rewardable=[index for index in greedy if has_gradient(record, record.outputs[index])],
    )
    header.context.ClearField("request_id")  # a closed unit may outlast the record, by which a deletion goes
    header.context.ClearField("metadata")
    if is_comparison(record):  # it names its prompt's episode only so that a deletion finds it
        header.context.ClearField("episode_id")
    return header


def _drop_reason(record: Record, output: Output, config: RewardsConfig) -> str:
    """Most greedy answers never get feedback, and wait in no unit. Where silence has a value, all get it."""
    if not output.delivered:
        return UNDELIVERED
    will_teach = (config.missing != "drop" or is_comparison(record)) and has_gradient(record, output)
    return GREEDY if output.deterministic and not will_teach else ""
