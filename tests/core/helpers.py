"""Records and rewards as a server writes them, for tests that need no model."""

from itertools import count

from liveloop_core.config import PolicyConfig, TrainConfig
from liveloop_core.log.ids import InferenceId
from liveloop_core.redis.keys import Keys
from liveloop_core.units import now_ms
from liveloop_proto.v1.ledger_pb2 import Reward, Slot
from liveloop_proto.v1.record_pb2 import Context, Output, Record

POLICY = "assistant"
KEYS = Keys(POLICY)

_microseconds = count(now_ms() * 1000)


def policy_config(**sections) -> PolicyConfig:
    return PolicyConfig.model_validate(sections | {"train": TrainConfig(**sections.get("train", {}))})


def record(n=1, greedy=False, delivered=1, noise_id=0, **context) -> Record:
    return Record(
        id=str(InferenceId(POLICY, n)),
        created_ms=now_ms(),
        noise_id=noise_id,
        context=Context(**context),
        outputs=[Output(logprobs=[-1.0], delivered=delivered, deterministic=greedy)] * n,
    )


def reward(target: Record | str, value: float, name="reward", index=None, **fields) -> Reward:
    """For an inference, or for the episode that a string names. Each is received later than the last."""
    return _feedback(target, [Slot(name=name, value=value, index=index)], **fields)


def discard(target: Record | str, index=None) -> Reward:
    return _feedback(target, [Slot(discard=True, index=index)])


def correction(target: Record, text: str, index=None, **fields) -> Reward:
    return _feedback(target, [Slot(correction=text, index=index)], **fields)


def pick(target: Record, chosen: int, shown=None) -> Reward:
    slots = [
        Slot(name="reward", value=float(index == chosen), index=index)
        if shown is None or index in shown
        else Slot(discard=True, index=index)
        for index in range(len(target.outputs))
    ]
    return _feedback(target, slots)


def _feedback(target: Record | str, slots: list[Slot], **fields) -> Reward:
    fields |= {"episode_id": target} if isinstance(target, str) else {"inference_id": target.id}
    return Reward(slots=slots, received_us=next(_microseconds), **fields)
