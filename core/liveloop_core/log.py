"""The servers' side of the log: appending records and rewards. Both are safe to repeat."""

from collections.abc import Sequence
from enum import Enum

from liveloop_core.connection import Redis
from liveloop_core.formats import encode
from liveloop_core.keys import Keys
from liveloop_core.slots import slot_field, slot_value
from liveloop_core.transaction import Argument
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record, RecordBatch

MAX_FIELDS = 4096  # in one inference's or episode's hash, which bounds the reward names it can be sent

# KEYS: records, counts, inference. ARGV: batch, choices.
_APPEND_RECORD = """#!lua
if redis.call('HEXISTS', KEYS[3], 'entry') == 1 then return 0 end
redis.call('HSET', KEYS[3], 'entry', redis.call('XADD', KEYS[1], '*', 'batch', ARGV[1]))
return redis.call('HINCRBY', KEYS[2], 'logged', ARGV[2])
"""

# KEYS: rewards, counts, target. ARGV: reward, received_us, past_window, then a field and value per slot.
# Slots are written here, not by the trainer, so that the answer to the client is the truth.
# A value that its slot holds already is a repeat, unless a discard or a slot for the same choice and name
# has overruled it since. A repeat only moves the slot's time, so that a delayed older write still loses.
_APPEND_REWARD = f"""#!lua
local now, stored = tonumber(ARGV[2]), nil
local function overruled(field, since)
  local index, name = string.match(field, '^slot:(.-):(.*)')
  stored = stored or redis.call('HGETALL', KEYS[3])
  for at = 1, #stored, 2 do
    local its_index, its_name = string.match(stored[at], '^slot:(.-):(.*)')
    if its_index and (index == its_index or index == '*' or its_index == '*')
      and (name == its_name or name == '' or its_name == '') then
      local received = tonumber(string.match(stored[at + 1], '%d+'))
      if since < received and received <= now then return true end
    end
  end
end
local writes, changed = {{}}, false
for at = 4, #ARGV, 2 do
  local received, value = string.match(redis.call('HGET', KEYS[3], ARGV[at]) or '', '(%d+) (.*)')
  received = tonumber(received or 0)
  if received <= now then
    changed = changed or value ~= ARGV[at + 1] or overruled(ARGV[at], received)
    writes[#writes + 1] = ARGV[at]
    writes[#writes + 1] = ARGV[2] .. ' ' .. ARGV[at + 1]
  end
end
if not changed then
  if #writes > 0 then redis.call('HSET', KEYS[3], unpack(writes)) end
  return 'accepted'
end
local refusal = ARGV[3] == '1' and 'past_window'
  or redis.call('HEXISTS', KEYS[3], 'closed') == 1 and 'closed'
  or redis.call('HLEN', KEYS[3]) >= {MAX_FIELDS} and 'full'
if refusal then
  redis.call('HINCRBY', KEYS[2], 'rewards:too_late', 1)
  return refusal
end
redis.call('HSET', KEYS[3], 'rewarded', redis.call('XADD', KEYS[1], '*', 'reward', ARGV[1]), unpack(writes))
redis.call('HINCRBY', KEYS[2], 'rewards:accepted', 1)
local fate, unit = unpack(redis.call('HMGET', KEYS[3], 'fate:0', 'unit'))
return fate and not unit and 'untrainable' or 'accepted'
"""


class Verdict(Enum):
    ACCEPTED = "accepted"
    UNTRAINABLE = "untrainable"  # kept, though every choice was dropped on arrival
    PAST_WINDOW = "past_window"
    CLOSED = "closed"
    FULL = "full"
    SPOOLED = "spooled"


class Log:
    def __init__(self, client: Redis) -> None:
        self._client = client
        self._append_record = client.register_script(_APPEND_RECORD)
        self._append_reward = client.register_script(_APPEND_REWARD)

    def append(self, items: Sequence[tuple[str, Record | Reward]]) -> list[Verdict]:
        """Append each (instance, item) in order and at once, so that rewards sent together count together."""
        pipeline = self._client.pipeline()
        for instance, item in items:
            keys = Keys(instance)
            if isinstance(item, Record):
                arguments: list[Argument] = [encode(RecordBatch(records=[item])), len(item.outputs)]
                self._append_record([keys.records, keys.counts, keys.inference(item.id)], arguments, pipeline)
            else:
                arguments = [encode(item), item.received_us, int(item.past_window)]
                for slot in item.slots:
                    arguments += [slot_field(slot), slot_value(slot)]
                self._append_reward([keys.rewards, keys.counts, target_key(keys, item)], arguments, pipeline)
        replies = pipeline.execute()
        return [
            Verdict(reply.decode()) if isinstance(reply, bytes) else Verdict.ACCEPTED for reply in replies
        ]

    def count_lost(self, instance: str, choices: int, reason: str) -> None:
        """Enter inferences whose records could not be kept, so that the books still balance."""
        counts = Keys(instance).counts
        pipeline = self._client.pipeline()
        pipeline.hincrby(counts, "logged", choices).hincrby(counts, f"dropped:{reason}", choices).execute()


def target_key(keys: Keys, reward: Reward) -> str:
    return keys.inference(reward.inference_id) if reward.inference_id else keys.episode(reward.episode_id)
