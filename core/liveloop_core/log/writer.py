"""The servers' side of the log: appending records and rewards. Both are safe to repeat."""

from collections.abc import Sequence

from liveloop_core.formats import encode
from liveloop_core.log.addressing import addressed
from liveloop_core.log.appending import RecordAppender
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.names import RequestNames, name_of
from liveloop_core.log.slots import MAX_FIELDS, delivery_field, slot_field, slot_value
from liveloop_core.log.verdicts import Verdict as Verdict
from liveloop_core.log.verdicts import overall
from liveloop_core.redis.commands import Argument
from liveloop_core.redis.connection import Redis, entry_time_ms
from liveloop_core.redis.errors import OutOfMemoryError, RedisError
from liveloop_core.redis.keys import Keys
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record

# With the entry of a correction, a revision or a greedy answer's reward, it keeps their records until the
# join has read that.
CORRECTION_HOLD = "correction:"
WAIT_MS = 1000  # for replicas
# In the counts: when the newest record that went early to make room was logged, and when it was served.
SHED_LOGGED = "shed_logged_ms"
SHED_SERVED = "shed_served_ms"
_UNLOGGED_MS = 86_400_000  # for which a note of delivery waits for a record that is in another spool

# KEYS: rewards, counts, target, holds. ARGV: reward, received_us, past_window, then fields and values.
# Slots are written here, not by the trainer, so that the answer to the client is the truth.
# A value that its slot holds already is a repeat, unless a discard or a slot for the same choice and name
# has overruled it since. A repeat only moves the slot's time, so that a delayed older write still loses.
# Only what is said of a choice and name for the first time counts as a reward; the rest changes one.
# To tell that, only a discard and a word for all of an inference's choices have to search the hash.
# `counted` is the entry of the last that did, of a target that the join may have let go.
# A closed target is `revisable` by what was received up to a time, however long that lay in a spool. The
# field's second number is when its unit's oldest record was logged. A greedy answer is `correctable` while
# it awaits feedback. A target is `revised` or `corrected` until the join has dealt with that.
_APPEND_REWARD = f"""#!lua
local now, stored, names = tonumber(ARGV[2]), nil, nil
local function parts(field)
  local index = string.match(field, '^correction:(.*)')
  if index then return index, true end
  local kind, target, name = string.match(field, '^(%l+):(.-):(.*)')
  if kind == 'slot' then return target, name end
  if kind == 'text' or kind == 'teacher' or kind == 'replaced' then return target, kind .. ':' .. name end
end
local function is_first(field)
  local index, name = parts(field)
  local for_all = string.gsub(field, ':[^:]*', ':*', 1)
  if redis.call('HEXISTS', KEYS[3], field) + redis.call('HEXISTS', KEYS[3], for_all) > 0 then return false end
  local has_choices = string.find(KEYS[3], '^[^}}]*}}:inference:')
  if name ~= '' and not (index == '*' and has_choices) then return true end
  names = names or redis.call('HKEYS', KEYS[3])
  for _, own in ipairs(names) do
    local its_index, its_name = parts(own)
    if its_index and (index == its_index or index == '*' or its_index == '*')
      and (name == its_name or name == '') then return false end
  end
  return true
end
local function overruled(field, since)
  local index, name = parts(field)
  stored = stored or redis.call('HGETALL', KEYS[3])
  for at = 1, #stored, 2 do
    local its_index, its_name = parts(stored[at])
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
local index, name = parts(ARGV[4])
local corrects, discards = name == true, name == '' and #ARGV == 5
local entry, unit, closed, revisable, correctable, corrected =
  unpack(redis.call('HMGET', KEYS[3], 'entry', 'unit', 'closed', 'revisable', 'correctable', 'corrected'))
local deadline, oldest = string.match(revisable or '', '(%d+) (%d+)')
local revises = deadline and now <= tonumber(deadline) * 1000
local function is_shed()
  local logged, served = unpack(redis.call('HMGET', KEYS[2], '{SHED_LOGGED}', '{SHED_SERVED}'))
  if not logged then return false end
  if oldest then return tonumber(oldest) <= tonumber(logged) end
  if entry then
    return redis.call('PTTL', KEYS[3]) > 0 and tonumber(string.match(entry, '%d+')) <= tonumber(logged)
  end
  local body = string.match(KEYS[3], '^[^}}]*}}:inference:.*%-(%x+)$')  -- which begins with the id's time
  return body and tonumber(string.sub(body, 1, 12), 16) <= tonumber(served)
end
local refusal = ARGV[3] == '1' and 'past_window'
  or is_shed() and 'shed'
  or closed and not (revises or correctable and (corrects or discards and corrected)) and 'closed'
  or redis.call('HLEN', KEYS[3]) >= {MAX_FIELDS} and 'full'
if refusal then
  redis.call('HINCRBY', KEYS[2], 'rewards:too_late', 1)
  return refusal
end
local stamp = redis.call('XADD', KEYS[1], '*', 'reward', ARGV[1])
for at = 1, #writes, 2 do
  if is_first(writes[at]) then
    redis.call('HINCRBY', KEYS[2], 'rewards:accepted', 1)
    if closed or correctable then redis.call('HSET', KEYS[3], 'counted', stamp) end
    break
  end
end
redis.call('HSET', KEYS[3], 'rewarded', stamp, unpack(writes))
local fate = redis.call('HGET', KEYS[3], 'fate:' .. (index == '*' and 0 or index))
if revises then
  redis.call('HSET', KEYS[3], 'revised', 1)
  redis.call('PERSIST', KEYS[3])
  redis.call('ZADD', KEYS[4], oldest, '{CORRECTION_HOLD}' .. stamp)
  return corrects and fate == 'undelivered' and 'untrainable' or 'accepted'
end
if not corrects and (unit or not correctable) then
  return not unit and redis.call('HEXISTS', KEYS[3], 'fate:0') == 1 and 'untrainable' or 'accepted'
end
if corrects then redis.call('HSET', KEYS[3], 'corrected', 1) end
if correctable then redis.call('PERSIST', KEYS[3]) end
if entry then redis.call('ZADD', KEYS[4], string.match(entry, '%d+'), '{CORRECTION_HOLD}' .. stamp) end
return fate and not (fate == 'greedy' and (unit or correctable)) and 'untrainable' or 'accepted'
"""

# KEYS: inference. ARGV: field. It counts as no reward, and the join reads it when the window ends.
_NOTE_DELIVERY = f"""#!lua
if redis.call('HEXISTS', KEYS[1], 'closed') == 1 then return 0 end
if redis.call('EXISTS', KEYS[1]) == 1 then return redis.call('HSET', KEYS[1], ARGV[1], 1) end
redis.call('HSET', KEYS[1], ARGV[1], 1)
return redis.call('PEXPIRE', KEYS[1], {_UNLOGGED_MS})
"""


class Log:
    def __init__(self, client: Redis, *, replicated: bool = True) -> None:
        """Unless `replicated`, it does not wait for the replicas that the Redis URL asks for."""
        self._client = client
        self._replicas: int = client.wait_replicas if replicated else 0
        self._append_record = RecordAppender(client)
        self._append_reward = client.register_script(_APPEND_REWARD)
        self._note_delivery = client.register_script(_NOTE_DELIVERY)
        self._names = RequestNames(client)
        self._has_failed = False

    def append(self, items: Sequence[tuple[str, Record | Reward]]) -> list[Verdict]:
        """Append each (instance, item) in order, and each instance's at once, so that rewards sent together
        count together. After a RedisError any of them may be in the log.
        """
        by_instance: dict[str, list[Record | Reward]] = {}
        for instance, item in items:
            by_instance.setdefault(instance, []).append(item)
        try:
            # Or what does get through would be sent at every try, and a late reward counted as often.
            for instance in by_instance if self._has_failed else ():
                self._append_to(Keys(instance), [])
            replies = {name: iter(self._append(Keys(name), own)) for name, own in by_instance.items()}
        except RedisError as error:
            self._has_failed = True
            if "discarded because of: OOM" in str(error):  # it filled up between MULTI and EXEC
                raise OutOfMemoryError(str(error)) from None
            raise
        self._has_failed = False
        return [next(replies[instance]) for instance, _ in items]

    def _append(self, keys: Keys, items: list[Record | Reward]) -> list[Verdict]:
        """A reward that goes by a name is appended under its inference's id, by whoever finds that out."""
        named = [item for item in items if isinstance(item, Reward) and name_of(item)]
        if not named:
            return self._append_to(keys, items)
        claims = self._names.enter(keys, named)
        plain = [item for item in items if isinstance(item, Record) or not name_of(item)]
        fitted = [self._fit(keys, reward, inference) for reward, inference in claims.found]
        claimed = [reward for own in fitted if isinstance(own, list) for reward in own]
        verdicts = self._append_to(keys, [*plain, *claimed])
        self._names.release(keys, claims)

        of_plain = iter(verdicts[: len(plain)])
        of_claimed = iter(verdicts[len(plain) :])
        by_name = dict.fromkeys(claims.unclaimed, Verdict.UNCLAIMED)
        for (reward, _), own in zip(claims.found, fitted, strict=True):
            verdict = overall([next(of_claimed) for _ in own]) if isinstance(own, list) else own
            by_name[reward.request_name, reward.received_us] = verdict

        def verdict_on(item: Record | Reward) -> Verdict:
            if isinstance(item, Record) or not name_of(item):
                return next(of_plain)
            if item.gives_name:
                return Verdict.ACCEPTED
            return by_name.get((item.request_name, item.received_us), Verdict.FULL)

        return list(map(verdict_on, items))

    def _fit(self, keys: Keys, by_name: Reward, inference: InferenceId) -> list[Reward] | Verdict:
        rewards = addressed(by_name.slots, inference)
        for reward in rewards if isinstance(rewards, list) else ():
            reward.received_us = by_name.received_us
            reward.past_window = self._is_late(keys, reward, inference.created_ms, by_name.window_ms)
        return rewards

    def _is_late(self, keys: Keys, reward: Reward, began_ms: int, window_ms: int) -> bool:
        """The window opens when the answer ends, which only a reward that seems late needs to look up."""
        opened_by_ms = reward.received_us // 1000 - window_ms
        if began_ms >= opened_by_ms:
            return False
        entry = self._client.hget(keys.inference(reward.inference_id), "entry")
        return entry is not None and entry_time_ms(entry.decode()) < opened_by_ms

    def _append_to(self, keys: Keys, items: list[Record | Reward]) -> list[Verdict]:
        # MULTI is spelt out, since WAIT must follow EXEC on the same connection.
        pipeline = self._client.pipeline(transaction=False).execute_command("MULTI")
        for item in items:
            if isinstance(item, Record):
                self._append_record(keys, item, pipeline)
            elif item.slots and item.slots[0].HasField("delivered"):
                self._note_delivery([target_key(keys, item)], [delivery_field(item.slots[0])], pipeline)
            else:
                arguments: list[Argument] = [_as_logged(item), item.received_us, int(item.past_window)]
                for slot in item.slots:
                    arguments += [slot_field(slot), slot_value(slot)]
                touched = [keys.rewards, keys.counts, target_key(keys, item), keys.holds]
                self._append_reward(touched, arguments, pipeline)
        if self._replicas or not items:
            # A repeat may write nothing, and WAIT would then not wait for what the first try wrote.
            pipeline.hincrby(keys.counts, "logged", 0)
        pipeline.execute_command("EXEC")
        if self._replicas:
            *_, replies, copies = pipeline.wait(self._replicas, WAIT_MS).execute()
        else:
            replies = pipeline.execute()[-1]
            copies = 0
        for reply in replies:
            if isinstance(reply, RedisError):
                raise reply
        if copies < self._replicas:
            raise RedisError(
                f"{copies} replicas took the write in time, and wait_replicas is {self._replicas}"
            )
        return [_verdict(reply) for reply in replies[: len(items)]]

    def count_lost(self, instance: str, choices: int, reason: str) -> None:
        """Enter inferences whose records could not be kept, so that the books still balance."""
        counts = Keys(instance).counts
        pipeline = self._client.pipeline()
        pipeline.hincrby(counts, "logged", choices).hincrby(counts, f"dropped:{reason}", choices).execute()


def _as_logged(reward: Reward) -> bytes:
    """Readers take the slots from the hash, so a teacher's scores need not lie in the stream as well."""
    logged = Reward()
    logged.CopyFrom(reward)
    for slot in logged.slots:
        if slot.HasField("teacher"):
            slot.teacher.Clear()
    return encode(logged)


def _verdict(reply: bytes | int) -> Verdict:
    return Verdict(reply.decode()) if isinstance(reply, bytes) else Verdict.ACCEPTED


def target_key(keys: Keys, reward: Reward) -> str:
    if reward.request_name:  # only in a spool
        return keys.request_name(reward.request_name)
    return keys.inference(reward.inference_id) if reward.inference_id else keys.episode(reward.episode_id)
