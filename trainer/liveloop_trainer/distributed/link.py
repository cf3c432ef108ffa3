"""The connection between the ranks, and the vote that lets all of them give up a piece of work together.

A rank that fails in mid-pass, for lack of memory say, would leave the others waiting in their next
collective. So each collective is preceded by a vote over gloo, as is the end of the work. A rank that has
failed votes once, against, and the others stop at whichever vote they have reached.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from liveloop_policies.folders import gist
from liveloop_trainer.distributed import messages
from liveloop_trainer.distributed.launch import local_rank

PATIENCE = timedelta(minutes=10)  # with a rank that neither answers nor closes its connection
_END = -1


class RankLost(BaseException):
    """Ends the job. It is no Exception, so that nothing takes it for a fault of the batch."""


class Abandoned(BaseException):
    """The vote was lost. It is no Exception, so that no model's code carries on after it."""


class Link:
    """For one thread at a time."""

    def __init__(self) -> None:
        has_card = local_rank() < torch.cuda.device_count()
        self.card = torch.device("cuda", local_rank()) if has_card else None
        self.loss: RankLost | None = None
        self._has_voted_last = False
        with self._guarded():
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_card else "gloo", timeout=PATIENCE)
            # Apart from the model's collectives, which may still be under way.
            self._control = dist.new_group(backend="gloo", timeout=PATIENCE)
        self.rank = dist.get_rank()
        self.ranks = dist.get_world_size()

    def close(self) -> None:
        if not self.loss:  # NCCL would wait for the missing rank
            dist.destroy_process_group()

    @contextmanager
    def work(self) -> Iterator[None]:
        """All ranks leave this normally, or else all with an error: their own, or Abandoned."""
        if self.card:
            torch.cuda.set_device(self.card)  # each thread has its own
        self._has_voted_last = False
        try:
            yield
            self.agree(_END)
        except Exception:
            if not self._has_voted_last:
                self._vote(True, _END)
            raise

    def agree(self, about: int) -> None:
        """Before a collective. `about` is any number that differs if the ranks are at different ones."""
        if self._has_voted_last or not self._vote(False, about):
            raise Abandoned

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        self.agree(tensor.numel())
        dist.all_reduce(tensor)
        return tensor

    def scatter(self, value_for: Callable[[int], Any]) -> Any:
        """Only rank 0 calls `value_for`, and for one rank at a time."""
        with self._guarded():
            if self.rank:
                return self._receive(0)
            for rank in range(1, self.ranks):
                self._send(value_for(rank), rank)
            return value_for(0)

    def gather(self, value: Any) -> Sequence[Any]:
        """Empty, except on rank 0."""
        with self._guarded():
            if not self.rank:
                return [value, *map(self._receive, range(1, self.ranks))]
            self._send(value, 0)
            return []

    def _vote(self, has_failed: bool, about: int) -> bool:
        ballot = torch.tensor([has_failed, about, -about], dtype=torch.int64, device="cpu")
        with self._guarded():
            dist.all_reduce(ballot, dist.ReduceOp.MAX, self._control)
        any_failed, highest, lowest_negated = ballot.tolist()
        self._has_voted_last = bool(any_failed or highest != -lowest_negated)
        return not self._has_voted_last

    def _send(self, value: Any, rank: int) -> None:
        data = messages.as_tensor(messages.encode(value))
        dist.send(torch.tensor([len(data)]), rank, self._control)
        dist.send(data, rank, self._control)

    def _receive(self, rank: int) -> Any:
        dist.recv(size := torch.tensor([0]), rank, self._control)
        dist.recv(data := torch.empty(int(size), dtype=torch.uint8), rank, self._control)
        return messages.decode(messages.as_bytes(data))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """After an exchange that broke off, no later one could be told from its remains."""
        if self.loss:
            raise self.loss
        try:
            yield
        except Exception as error:
            self.loss = RankLost(f"the trainer's ranks cannot reach each other: {gist(error)}")
            raise self.loss from error
