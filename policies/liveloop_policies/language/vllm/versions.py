"""The versions that the engine holds, kept so that they can be put into a new process.

Tensors reach vLLM as safetensors files in a folder that only this user can read.
"""

import asyncio
import itertools
import json
import logging
import shutil
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from liveloop_core.errors import BadVersion, Unavailable
from liveloop_policies.adapters import adapted_layers, bound_tensors, tensor_name
from liveloop_policies.language import full
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.lora import adaptable_layers
from liveloop_policies.language.vllm.process import EngineProcess
from liveloop_policies.language.vllm.worker import checksum
from liveloop_policies.weights import ComponentWeights, Tensors
from liveloop_proto.v1.version_pb2 import Lora

logger = logging.getLogger(__name__)


class Versions:
    def __init__(self, checkpoint: Checkpoint, max_rank: int | None) -> None:
        self.adapters: dict[int, Any] = {}  # vLLM's LoRARequest, or None for the base model
        self.full: Tensors | None = None  # None: those in the checkpoint
        self._checkpoint, self._max_rank = checkpoint, max_rank
        self._temporary = tempfile.TemporaryDirectory(prefix="liveloop-vllm-", ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        self._staging = self.folder / "weights.safetensors"
        self._staged: tuple[Tensors, int] | None = None  # what that file holds, and its checksum
        # vLLM keeps old weights under a reused id, and cached prefixes under a reused name.
        self._ids = itertools.count(1)
        self._checksum_at_start: int | None = None

    async def restore(self, process: EngineProcess) -> None:
        """Into a process that has just started."""
        if not self._max_rank:
            self._checksum_at_start = (await process.on_workers("liveloop_checksum"))[0]
        for adapter in filter(None, list(self.adapters.values())):
            await process.call(process.llm.add_lora(adapter))
        if self.full is not None:
            await self.overwrite(process, self.full)

    def stand_in_for_base(self) -> ComponentWeights | None:
        """On a CPU, vLLM gives a request with no adapter the one in its last slot. This one adds zero."""
        if not self._max_rank or self._checkpoint.device.type == "cuda":
            return None
        layer, (inputs, outputs) = next(iter(adaptable_layers(self._checkpoint.skeleton).items()))
        sides = {"A": torch.zeros(1, inputs), "B": torch.zeros(outputs, 1)}
        return ComponentWeights(
            {tensor_name(layer, side): sides[side] for side in sides}, Lora(rank=1, alpha=1)
        )

    def write_adapter(self, weights: ComponentWeights) -> Any:
        """The files stay until it is removed: vLLM reads them again after it has evicted the adapter."""
        from vllm.lora.request import LoRARequest

        layers = adapted_layers(weights, adaptable_layers(self._checkpoint.skeleton))
        assert weights.lora is not None and self._max_rank
        if (rank := weights.lora.rank) > self._max_rank:
            raise BadVersion(f"the adapter's rank is {rank}, and vllm.max_lora_rank is {self._max_rank}")
        number = next(self._ids)
        folder = self.folder / f"adapter-{number}"
        folder.mkdir(parents=True)
        try:
            settings = {"r": rank, "lora_alpha": weights.lora.alpha, "target_modules": list(layers)}
            (folder / "adapter_config.json").write_text(json.dumps(settings), "utf-8")
            _save(bound_tensors(weights.tensors, layers), folder / "adapter_model.safetensors")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return LoRARequest(folder.name, number, str(folder))

    async def add_adapter(self, process: EngineProcess, adapter: Any) -> None:
        try:
            await process.call(process.llm.add_lora(adapter))
        except Unavailable:
            raise
        except Exception as error:  # vLLM passes on only the text
            raise BadVersion(f"vLLM cannot load the adapter: {str(error)[:300]}") from None
        # In a pipeline each worker has only some of the layers.
        by_worker = await process.on_workers("liveloop_unbound", adapter.lora_int_id)
        if unbound := set.intersection(*map(set, by_worker)):
            raise BadVersion(f"the adapter's layer {min(unbound)} binds to nothing in vLLM")

    async def remove_adapter(self, process: EngineProcess, adapter: Any) -> None:
        try:
            with suppress(Unavailable):
                await process.call(process.llm.remove_lora(adapter.lora_int_id))
        finally:
            shutil.rmtree(adapter.lora_path, ignore_errors=True)

    async def stage(self, tensors: Tensors) -> int:
        """Puts them where vLLM will read them, unless they are there. Returns their checksum."""
        if not self._staged or self._staged[0] is not tensors:
            self._unstage()
            try:
                await asyncio.to_thread(lambda: _save(self._checkpoint.whole_names(tensors), self._staging))
                self._staged = tensors, await asyncio.to_thread(self._checksum, tensors)
            except BaseException:
                self._unstage()
                raise
        return self._staged[1]

    async def overwrite(self, process: EngineProcess, tensors: Tensors) -> None:
        try:
            expected = await self.stage(tensors)
            stale = await _overwrite_from(process, self._staging)
        finally:
            self._unstage()
        await process.forget_cache()
        if stale:
            raise BadVersion(f"vLLM did not load all of its parameter {min(stale)}")
        if self._checksum_at_start is not None:
            found = (await process.on_workers("liveloop_checksum"))[0]
            if found != expected and not await asyncio.to_thread(lambda: self._are_numbers_transformed):
                raise BadVersion("its tensors did not load into vLLM as they were given")

    def close(self) -> None:
        self._temporary.cleanup()

    def _unstage(self) -> None:
        self._staged = None
        self._staging.unlink(missing_ok=True)

    @cached_property
    def _are_numbers_transformed(self) -> bool:
        """Some architectures and kernels change numbers as they load. They do so to the base model too."""
        base = full.base_tensors(self._checkpoint, self._checkpoint.dtype)
        if differs := self._checksum(base) != self._checksum_at_start:
            logger.warning("vLLM transforms this model's weights, so swaps are checked without a checksum")
        return differs

    def _checksum(self, tensors: Tensors) -> int:
        dtype = getattr(torch, self._checkpoint.dtype)
        return checksum((tensor.to(dtype) for tensor in tensors.values()), dtype)


async def _overwrite_from(process: EngineProcess, path: Path) -> list[str]:
    try:
        by_worker = await process.on_workers("liveloop_overwrite", str(path))
    except Unavailable:
        raise
    except Exception as error:
        process.stop()  # a reload that breaks off leaves layers with no memory behind them
        raise BadVersion(f"vLLM cannot load its tensors: {str(error)[:300]}") from None
    return [name for names in by_worker for name in names]


def _save(tensors: Tensors, path: Path) -> None:
    safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
