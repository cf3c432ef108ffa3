"""Models that FSDP2 shards over the ranks, a block at a time."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from liveloop_core.errors import ConfigError
from liveloop_policies.placement import Placement, blocks_of
from liveloop_policies.weights import Tensors, copy_into
from liveloop_trainer.distributed.launch import local_rank
from liveloop_trainer.distributed.link import Link
from liveloop_trainer.learner.shards import share_of


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """It shares the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Sharded(Placement):
    """What is added to a model later, such as an adapter, is whole on every rank."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._used: set[FSDPModule] = set()  # models, since they were last settled
        self._gathered: dict[torch.nn.Module, list[torch.nn.Parameter]] = {}  # by block or model

    def place(self, model: Any, device: torch.device) -> Any:
        device = self._own(device)
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        precision = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        whole = _unshardable(model)
        for parameter in whole:
            parameter.data = parameter.to(device)
        for module in (*_untied_blocks(model), model):
            own = ((name, p) for name, p in module.named_parameters() if not isinstance(p, DTensor))
            trained = [name for name, p in own if p.requires_grad and p not in whole]
            unit: Any = fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=whole)
            unit.set_custom_all_gather(_Voted(self._link, dist.all_gather_single))
            unit.set_custom_reduce_scatter(_Voted(self._link, dist.reduce_scatter_single))
            unit.set_reduce_scatter_unused_params(True, recurse=False)  # an expert may idle on one rank
            unit.register_forward_pre_hook(partial(self._note_gathered, trained))
        model.register_forward_pre_hook(lambda root, _: self._used.add(root), prepend=True)
        return model

    def write(self, live: Tensors, source: Callable[[], Tensors]) -> None:
        link = self._link
        tensors = {} if link.rank else source()

        def rows(name: str, rank: int) -> torch.Tensor:
            is_sharded = isinstance(live[name], DTensor)
            return share_of(tensors[name], rank, link.ranks) if is_sharded else tensors[name]

        for name, target in live.items():
            link.agree(target.numel())
            copy_into({name: local_part(target)}, {name: link.scatter(partial(rows, name))})

    def read(self, live: Tensors) -> Tensors:
        link = self._link
        tensors = {}
        for name, tensor in live.items():
            parts: Sequence[torch.Tensor] = [local_part(tensor).cpu()]
            if isinstance(tensor, DTensor):
                link.agree(tensor.numel())
                parts = link.gather(parts[0])
            if not link.rank:
                tensors[name] = torch.cat(list(parts)) if len(parts) > 1 else parts[0]
        return tensors

    def settle(self) -> None:
        """Shard all again, after a pass that had no backward pass or that broke off."""
        while self._used:
            self._used.pop().reset_iter_state()
        for parameters in self._gathered.values():
            for parameter in parameters:
                parameter.grad = None

    def _note_gathered(self, trained: list[str], unit: torch.nn.Module, _: Any) -> None:
        """FSDP's gathered parameters live on, and would keep the gradient of a pass that broke off."""
        if unit not in self._gathered:
            self._gathered[unit] = list(map(unit.get_parameter, trained))

    def _own(self, device: torch.device) -> torch.device:
        if not hasattr(FSDPModule, "reset_iter_state"):
            raise ConfigError(
                f"torch {torch.__version__} is too old for several ranks: install 2.13 or later"
            )
        if device.type == "cpu":
            return device
        if device.type != "cuda" or device.index is not None:
            raise ConfigError(f'several ranks cannot train on {device}: set device to "cuda" or "cpu"')
        if not self._link.card:
            raise ConfigError(f"the local rank {local_rank()} has no GPU: lower --nproc-per-node")
        return self._link.card


class _Voted:
    """A collective as FSDP calls it."""

    def __init__(self, link: Link, collective: Callable[..., Any]) -> None:
        self._link = link
        self._collective = collective

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any = None,
        async_op: bool = False,
    ) -> Any:
        """`op` would average gradients. They are summed, since the loss gives each answer its weight."""
        self._link.agree(output_tensor.numel())
        return self._collective(output_tensor, input_tensor, group=group, async_op=async_op)


def _untied_blocks(model: Any) -> list[torch.nn.Module]:
    """A parameter that two modules share has to be gathered with the model as a whole."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return [block for block in blocks_of(model) if all(uses[each] == 1 for each in block.parameters())]


def _unshardable(model: Any) -> set[torch.nn.Parameter]:
    """FSDP takes no scalars, and trains one dtype. Models keep a few small tensors in float32."""
    sizes: Counter[torch.dtype] = Counter()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not parameter.ndim:
            raise ConfigError(f"several ranks cannot train {name}, which is a scalar: use LoRA")
        sizes[parameter.dtype] += parameter.numel()
    ((usual, _),) = sizes.most_common(1)
    return {each for each in model.parameters() if not each.ndim or each.dtype != usual}
