"""Traffic and feedback at the times that a test names, through the real log, join and batches."""

from liveloop_core.log.ids import InferenceId
from liveloop_core.redis.connection import server_time_ms
from liveloop_core.redis.transaction import Change
from tests.core.helpers import KEYS, POLICY, record, reward
from tests.trainer.joining import Join, clock_ahead

_BEGAN_MS = 4_000_000_000_000  # ahead of any real clock, so that the streams go by these times alone


class Site(Join):
    now_ms = _BEGAN_MS

    def wait(self, seconds):
        self.now_ms += round(seconds * 1000)
        pipeline = self.client.pipeline(transaction=False)
        for stream in (KEYS.records, KEYS.rewards):
            pipeline.xadd(stream, {"": ""}, f"{self.now_ms}-0").xdel(stream, f"{self.now_ms}-0")
        pipeline.execute()

    @property
    def ahead(self):
        return (self.now_ms - server_time_ms(self.client)) / 1000

    def wave(self, records, values):
        """Ten seconds after the last. A value of None is no feedback, and the others come a second later."""
        self.wait(10)
        self.send(*records)
        self.wait(1)
        pairs = zip(records, values, strict=True)
        self.send(*(reward(made, value) for made, value in pairs if value is not None))
        return records

    def waves(self, count, values, **fields):
        """Returns the records of them all."""
        return [made for _ in range(count) for made in self.wave([record(**fields) for _ in values], values)]

    def draw(self):
        """The next batch, with its silent samples. None too if it waits for them."""
        joiner = self.joiner()
        with clock_ahead(self.ahead + 0.5):
            while joiner.is_busy or not self.is_idle(self.ahead):
                joiner.step()
                joiner.is_busy = not self.is_idle(self.ahead)
            batch = self.batches.next()
            return batch if batch and self.batches.add_silence(batch) else None

    def commit(self, batch, fates=None):
        """Says whether the write held."""
        self.batches.consume(change := Change(), batch, fates or ["trained"] * len(batch.samples), 1)
        return self.lease.apply(change)[0]

    def drain(self):
        """The silent samples of all batches."""
        silent = []
        while batch := self.draw():
            silent += [sample for sample in batch.samples if sample.is_silent]
            assert self.commit(batch)
        return silent


def ids_of(samples):
    return [sample.answer.record.id for sample in samples]


def as_logged(answer):
    """The record of a sampler's lone answer, with the id that a server would have given it."""
    answer.record.id = str(InferenceId(POLICY))
    return answer.record
