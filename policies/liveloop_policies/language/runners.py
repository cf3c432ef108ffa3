"""One step of the transformers engine: from the running sequences to their next logits."""

import random
from array import array
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch

from liveloop_policies.language.attention import Strand
from liveloop_policies.language.engine import Job
from liveloop_policies.language.grammar import Constraint
from liveloop_policies.language.lora import Adapter, LoraHost
from liveloop_policies.language.network import Network
from liveloop_policies.language.prefix_cache import Node, PrefixCache

_CACHE_BYTES = 2 << 30
_CUDA_CACHE_SHARE = 0.4  # the trainer may share the card


@dataclass(eq=False)
class Running:
    job: Job
    adapter: Adapter
    tokens: list[int]
    noise: random.Random
    slots: "array[int]" = field(default_factory=lambda: array("q"))  # of the tokens computed so far
    state: Any = None  # the runner's own
    constraint: Constraint | None = None


class Runner(Protocol):
    capacity: int

    def step(self, running: list[Running]) -> tuple[list[Running], torch.Tensor]:
        """Advance, oldest first. Returns those that are ready for a token, and a row of logits for each."""

    def release(self, sequence: Running) -> None: ...

    def forget(self, version: int) -> None: ...

    def reset(self) -> None:
        """Distrust everything cached: a pass has failed half-way."""


class PackedRunner:
    """Prefill and decoding share one pass, over a cache in which equal prefixes are held once."""

    def __init__(self, network: Network, lora: LoraHost, capacity: int | None) -> None:
        self._network, self._lora = network, lora
        # A long prompt is fed in parts, so that it delays the running streams by this much at most.
        self._step_tokens = 512 if network.device.type == "cpu" else 4096
        samples = self._cache_layout()
        self.capacity = capacity or self._default_capacity(sum(k.nbytes + v.nbytes for k, v in samples))
        self._layers = [
            tuple(held.new_empty(self.capacity, *held.shape[1:]) for held in pair) for pair in samples
        ]
        self.reset()

    def reset(self) -> None:
        self._prefixes = PrefixCache(self.capacity)

    def forget(self, version: int) -> None:
        self._prefixes.forget(version)

    def release(self, sequence: Running) -> None:
        if sequence.state:
            self._prefixes.release(sequence.state)
        sequence.state, sequence.slots = None, array("q")

    def step(self, running: list[Running]) -> tuple[list[Running], torch.Tensor]:
        scheduled = sorted(self._schedule(running), key=lambda pair: pair[0].job.version)
        tokens: list[int] = []
        written: list[int] = []
        self._lora.active = []
        for _, pairs in groupby(scheduled, key=lambda pair: pair[0].job.version):
            start = len(tokens)
            for sequence, rows in pairs:
                done = len(sequence.slots)
                tokens += sequence.tokens[done - rows : done]
                written += sequence.slots[done - rows :]
            self._lora.active.append((sequence.adapter, slice(start, len(tokens))))
        row_of = {slot: row for row, slot in enumerate(written)}
        ready = [sequence for sequence, _ in scheduled if len(sequence.slots) == len(sequence.tokens)]
        strands = [Strand(np.array(sequence.slots), rows) for sequence, rows in scheduled if rows]
        targets, layers = torch.tensor(written, device=self._network.device), iter(self._layers)

        def cache(keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            all_keys, all_values = next(layers)
            return all_keys.index_copy_(0, targets, keys), all_values.index_copy_(0, targets, values)

        return ready, self._network.run(tokens, strands, [row_of[s.slots[-1]] for s in ready], cache)

    def _schedule(self, running: list[Running]) -> list[tuple[Running, int]]:
        """How many rows each sequence gets. When the cache is full the newest gives way, and starts again."""
        scheduled = []
        computing: set[int] = set()
        queue, budget = running[::-1], self._step_tokens
        while queue and (budget > 0 or queue[-1].state):
            sequence = queue.pop()
            self._take_cached(sequence)
            missing = len(sequence.tokens) - len(sequence.slots)
            while missing > self._prefixes.available and queue:
                self.release(queue.pop(0))
            if missing > self._prefixes.available:
                self.release(sequence)
                break
            rows = min(missing, max(budget, 1))
            for token in sequence.tokens[len(sequence.slots) :][:rows]:
                self._append(sequence, self._prefixes.add(sequence.state, token))
            if not rows and sequence.slots[-1] not in computing:
                rows = 1  # all is cached, but logits are not
            computing.update(sequence.slots[len(sequence.slots) - rows :])
            scheduled.append((sequence, rows))
            budget -= rows
        return scheduled

    def _take_cached(self, sequence: Running) -> None:
        starting = sequence.state is None
        if starting:
            sequence.state = self._prefixes.root(sequence.job.version)
        for token in sequence.tokens[len(sequence.slots) :]:
            if not (node := self._prefixes.follow(sequence.state, token)):
                break
            self._append(sequence, node)
        if starting and len(sequence.tokens) == len(sequence.job.prompt):
            sequence.job.cached_tokens = len(sequence.slots)

    @staticmethod
    def _append(sequence: Running, node: Node) -> None:
        sequence.state = node
        sequence.slots.append(node.slot)

    def _cache_layout(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """One token's keys and values in each layer: running the model is the one way that fits them all."""
        samples = []

        def note(keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            samples.append((keys, values))
            return keys, values

        self._network.run([0], [Strand(np.zeros(1, dtype=np.int64), 1)], [0], note)
        return samples

    def _default_capacity(self, token_bytes: int) -> int:
        device = self._network.device
        budget = (
            torch.cuda.mem_get_info(device)[0] * _CUDA_CACHE_SHARE if device.type == "cuda" else _CACHE_BYTES
        )
        return min(int(budget // token_bytes), 1 << 20)


class PlainRunner:
    """For models that cannot be packed: the sequences take turns, each with the model's own cache."""

    def __init__(self, network: Network, lora: LoraHost, capacity: int | None) -> None:
        self._network, self._lora = network, lora
        self.capacity = capacity or 8192

    def step(self, running: list[Running]) -> tuple[list[Running], torch.Tensor]:
        return list(running), torch.stack([self._advance(sequence) for sequence in running])

    def _advance(self, sequence: Running) -> torch.Tensor:
        self._lora.active = [(sequence.adapter, slice(None))]
        tokens = torch.tensor([sequence.tokens[-1:] if sequence.state else sequence.tokens])
        output = self._network.model(
            tokens.to(self._network.device), use_cache=True, **(sequence.state or {})
        )
        # The cache's name depends on the model and the release of transformers. It goes back in as it came.
        names = ("cache", "past_key_values", "cache_params")
        sequence.state = {name: held for name, held in output.items() if name in names}
        logits: torch.Tensor = output.logits[0, -1]
        return logits

    def release(self, sequence: Running) -> None:
        sequence.state = None

    def forget(self, version: int) -> None:
        """Nothing is cached beyond a sequence's life."""

    def reset(self) -> None:
        """Nothing is shared between sequences."""
