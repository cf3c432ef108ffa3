"""Reading the reply to an answer as feedback on it: a reward, a reward and a hint, or nothing."""

import asyncio
from contextlib import AbstractContextManager, AsyncExitStack
from typing import Protocol

from liveloop_core.config import RewardsConfig
from liveloop_core.config.graders import NextMessageConfig
from liveloop_core.config.rewards import NEXT_MESSAGE
from liveloop_core.graders.grades import Failure
from liveloop_core.graders.replies import QUESTIONS, Reading, Reply
from liveloop_core.graders.tallies import MISSED, REPLIES
from liveloop_core.log.finality import window_ms
from liveloop_core.log.grading_consumer import REPLIES_GROUP, GradingConsumer
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.links import Link, exchange_of, link_of
from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import entry_time_ms
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.user_code import describe_discreetly
from liveloop_proto.v1.ledger_pb2 import Reward, Slot
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.graders.api import MALFORMED, Api, ApiError
from liveloop_trainer.graders.reading import Warnings, reading, write_patiently

_LEAST_CHANCE = 0.7  # that a judge gives its own verdict, where it says


class ReplyJudge(Protocol):
    async def read(self, reply: Reply) -> Reading | Failure: ...


class ApiJudge:
    def __init__(self, config: NextMessageConfig) -> None:
        self._config = config
        self._api = Api(config)

    async def read(self, reply: Reply) -> Reading | Failure:
        question = QUESTIONS[reply.role]
        try:
            completion = await self._api.chat(question.messages(reply), self._config.request)
        except ApiError as error:
            return Failure(str(error))
        word = completion.text.strip("*`\"'. ").lower()
        if word not in question.verdicts:
            advice = ", and was cut off: raise max_tokens in its request" if completion.is_cut_off else ""
            return Failure(f"its verdict is none of {', '.join(question.verdicts)}{advice}")
        # The verdicts begin differently, so the first token decides, unless the judge reasoned before it.
        is_decisive = word.startswith(completion.first_token.strip().lower())
        is_doubted = is_decisive and completion.first_chance < _LEAST_CHANCE
        return Reading.UNSURE if is_doubted else question.verdicts[word]

    async def aclose(self) -> None:
        await self._api.aclose()


def reading_replies(
    lease: Lease, config: RewardsConfig, base_judge: ReplyJudge | None = None
) -> AbstractContextManager[None]:
    """On a thread, while the block runs. `base_judge` is for a config that names none."""
    log = GradingConsumer(lease, REPLIES_GROUP)
    own = config.next_message
    return reading(log, lease.instance, _Replies(lease, log, own, config, base_judge) if own else None)


class _Replies:
    def __init__(
        self,
        lease: Lease,
        log: GradingConsumer,
        config: NextMessageConfig,
        rewards: RewardsConfig,
        judge: ReplyJudge | None,
    ) -> None:
        self._lease = lease
        self._log = log
        self._config = config
        self._window_ms = window_ms(rewards)
        self._judge = judge
        self._writer = Log(lease.client, replicated=False)  # a verdict that a fail-over loses is given again
        self._warnings = Warnings()
        self.most_entries = config.concurrency

    def open(self, stack: AsyncExitStack) -> None:
        if self._config.url:
            judge = ApiJudge(self._config)
            stack.push_async_callback(judge.aclose)
            self._judge = judge

    async def handle(self, entry: str, records: list[Record]) -> None:
        """The counts are written with the acknowledgement, and so once."""
        change = Change()
        for record in records:
            link = await asyncio.to_thread(self._first_link, record) if record.turn.follows else None
            outcome = await self._read(entry, record, link) if link else None
            if isinstance(outcome, Failure):
                self._warnings.warn(NEXT_MESSAGE, record.id, outcome)
            if outcome:
                REPLIES.enter(change, self._lease.keys, outcome)
        await asyncio.to_thread(self._log.acknowledge, entry, change)

    def _first_link(self, record: Record) -> Link | None:
        """A reply comes again when the next answer is regenerated, or when it is edited. The first counts."""
        link = link_of(self._lease.client, self._lease.keys, record)
        if link is None or link.branch or self._log.is_deleted(record):
            return None
        answer = InferenceId.parse(link.inference_id)
        return link if answer and record.created_ms - answer.created_ms <= self._window_ms else None

    async def _read(self, entry: str, record: Record, link: Link) -> str | Failure | None:
        slot = Slot(index=link.choice, name=NEXT_MESSAGE)
        state = await asyncio.to_thread(self._log.answer_state, link.inference_id, slot)
        if state.value is not None:  # by a trainer that died before it could acknowledge
            return Reading.THANKS if state.value == self._config.thanks else Reading.COMPLAINT
        # This bounds the backlog of a judge that is slow.
        if not state.is_logged or state.now_ms - entry_time_ms(entry) > self._window_ms:
            return MISSED
        reply = _reply_in(record)
        if isinstance(reply, Failure):
            return reply
        assert self._judge
        verdict = await self._judge.read(reply) if reply.text else Reading.NEITHER
        if isinstance(verdict, Failure):
            return verdict
        if verdict not in (Reading.COMPLAINT, Reading.THANKS):
            return verdict  # any slot would keep the answer from counting as a silent one
        if await asyncio.to_thread(self._log.is_deleted, record):  # while it was judged
            return None
        await write_patiently(self._writer, self._lease.instance, self._reward(record, link, reply, verdict))
        return verdict

    def _reward(self, record: Record, link: Link, reply: Reply, verdict: Reading) -> Reward:
        is_complaint = verdict is Reading.COMPLAINT
        value = self._config.complaint if is_complaint else self._config.thanks
        slots = [Slot(index=link.choice, name=NEXT_MESSAGE, value=value)]
        if is_complaint:
            slots.append(Slot(index=link.choice, name=NEXT_MESSAGE, text=reply.hint))
        # It was given when the user replied, however late it is read.
        return Reward(inference_id=link.inference_id, received_us=record.created_ms * 1000, slots=slots)


def _reply_in(record: Record) -> Reply | Failure:
    try:
        exchange = exchange_of(record)
        if exchange is None:
            return Failure("the record has no reply's text: give the servers the same config as the trainer")
        return Reply.of(exchange)
    except MALFORMED as error:
        return Failure(f"the reply cannot be read: {describe_discreetly(error)}")
