"""Watching and holding up the runs that share a sampler."""

from contextlib import contextmanager

from liveloop_policies.diffusion.batching import Seat
from liveloop_policies.diffusion.rows import rows_of
from liveloop_policies.weights import Weights


@contextmanager
def passes_of(sampler, before=lambda rows: None):
    """The rows in each pass of a denoiser that ended."""
    passes = []

    def count(_, given, named):
        return rows_of({str(at): value for at, value in enumerate(given)} | named)

    hooks = []
    for model in sampler._models.values():
        hooks.append(model.register_forward_pre_hook(lambda *call: before(count(*call)), with_kwargs=True))
        hooks.append(
            model.register_forward_hook(lambda *call: passes.append(count(*call[:3])), with_kwargs=True)
        )
    yield passes
    for hook in hooks:
        hook.remove()


def queued(sampler):
    return sum(len(sampler._batcher._turns.waiting(can_wait)) for can_wait in (False, True))


@contextmanager
def busy(sampler):
    """No run goes on during the block."""
    seat = Seat(Weights())
    sampler._batcher.admit([seat])
    with sampler._batcher.turns(seat):
        yield
