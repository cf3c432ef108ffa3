"""Adam in float32, with a state that is plain named tensors, so that it is stored as safetensors."""

import zlib
from typing import Protocol

import torch

from liveloop_policies.weights import Tensors
from liveloop_trainer.learner.compact_state import as_matrix, pack_remainders, second_moments, unpack_master

_SQUARES_DECAY = 0.99
WEIGHT = "weight/"  # in a checkpoint, beside the optimiser's state


class AnyOptimizer(Protocol):
    """What an update needs of an Optimizer, in whichever processes that runs."""

    def state(self) -> Tensors: ...

    def checkpoint(self) -> Tensors: ...

    def resume(self, checkpoint: Tensors) -> None: ...

    def accumulate(self, loss: torch.Tensor) -> None: ...

    def reset_momentum(self) -> None: ...

    def discard(self) -> None: ...

    def step(self, rate: float, max_grad_norm: float) -> float: ...

    def take_back(self, share: float) -> None: ...

    def is_finite(self) -> bool: ...


class Optimizer:
    """A half-precision parameter follows a float32 master, since most steps are too small to change it."""

    _rank = 0

    def __init__(
        self,
        parameters: dict[str, torch.nn.Parameter],
        state: Tensors,
        momentum: float = 0.0,
        is_compact: bool = False,
    ) -> None:
        """`is_compact` is for a whole model: see `compact_state`. A state of either kind can be loaded."""
        self._parameters = parameters
        self._momentum = momentum
        self._is_compact = is_compact
        self.load(state)

    def load(self, state: Tensors) -> None:
        """An empty state starts afresh."""
        self._masters: Tensors = {}
        self._followers: Tensors = {}
        self._stepped: list[torch.Tensor] = []  # the masters that the last step had a gradient for
        for name, parameter in self._parameters.items():
            parameter.grad = None
            self._masters[name] = parameter
            if parameter.dtype != torch.float32:
                start = state.get(f"{name}:master", parameter.detach())
                self._masters[name] = start.to(parameter.device, torch.float32, copy=True)
                self._followers[name] = parameter
        self._adam = torch.optim.Adam(
            self._masters.values(), betas=(self._momentum, _SQUARES_DECAY), fused=True
        )
        for name, master in self._masters.items():
            if f"{name}:step" in state:
                self._adam.state[master] = {
                    "step": state[f"{name}:step"].to(master.device, copy=True),
                    "exp_avg": state.get(f"{name}:exp_avg", torch.zeros_like(master)).to(
                        master.device, copy=True
                    ),
                    "exp_avg_sq": state[f"{name}:exp_avg_sq"].to(master.device, copy=True),
                }
        self._expand(state)
        self._settled: Tensors | None = None  # what a compact optimiser was loaded from, until it moves
        if self._is_compact:
            self._settled = {key: state[key] for key in state if key.rpartition(":")[0] in self._parameters}

    def state(self, with_momentum: bool = False) -> Tensors:
        """A copy. Momentum ends with its update: traffic lags the weights, and more lag overshoots."""
        if self._is_compact and not with_momentum:
            if self._settled is None:
                self._settled = self._compact()
                self._expand(self._settled)  # it goes on from what is stored, just as a restart would
            held = self._settled
        else:
            held = self._whole_state(self._masters, with_momentum)
        return {name: tensor.to("cpu", copy=True) for name, tensor in held.items()}

    def checkpoint(self) -> Tensors:
        """A copy of the state in mid-update, with those weights that do not follow from a master."""
        weights = {
            WEIGHT + name: weight.detach().to("cpu", copy=True)
            for name, weight in self._parameters.items()
            if name not in self._followers
        }
        return weights | self.state(with_momentum=True)

    @torch.no_grad()
    def resume(self, checkpoint: Tensors) -> None:
        self.load(checkpoint)
        self._settled = None
        for name, weight in self._parameters.items():
            if name in self._followers:
                weight.copy_(self._masters[name])
            elif WEIGHT + name in checkpoint:  # not if the network has gained it since that was stored
                weight.copy_(checkpoint[WEIGHT + name])

    def accumulate(self, loss: torch.Tensor) -> None:
        """Add one micro-batch's gradient, in float32."""
        loss.backward()
        self._pass_to_masters()

    def reset_momentum(self) -> None:
        for moments in self._adam.state.values():
            moments["exp_avg"].zero_()

    def discard(self) -> None:
        """Forget the gradient, and what a backward pass that failed has left."""
        for tensor in (*self._masters.values(), *self._followers.values()):
            tensor.grad = None

    @torch.no_grad()
    def step(self, rate: float, max_grad_norm: float) -> float:
        """Returns the gradient's norm before clipping."""
        self._stepped = [master for master in self._masters.values() if master.grad is not None]
        norm = self._norm([master.grad for master in self._masters.values() if master.grad is not None])
        torch.nn.utils.clip_grads_with_norm_(self._masters.values(), max_grad_norm, norm)
        self._adam.param_groups[0]["lr"] = rate
        # Adam asks for the current card's stream, and would so open a CUDA context on the server's card.
        with torch.cuda.device_of(next(iter(self._masters.values()))):
            self._adam.step()
        self._adam.zero_grad()
        self._follow()
        return norm.item()

    @torch.no_grad()
    def take_back(self, share: float) -> None:
        """Undo part of a step with no momentum, which is worked out again to spare a copy."""
        group = self._adam.param_groups[0]
        for master in self._stepped:
            moments = self._adam.state[master]
            spread = (moments["exp_avg_sq"] / (1 - _SQUARES_DECAY ** moments["step"])).sqrt() + group["eps"]
            master.addcdiv_(moments["exp_avg"], spread, value=share * group["lr"])
        self._follow()

    @torch.no_grad()
    def is_finite(self) -> bool:
        return bool(self._norm(list(self._masters.values())).isfinite())

    def _whole_state(self, masters: Tensors, with_momentum: bool = False) -> Tensors:
        parts = ["step", "exp_avg_sq"]
        if with_momentum and self._momentum > 0:
            parts.append("exp_avg")
        held = {f"{name}:master": masters[name] for name in self._followers if name in masters}
        for name, master in masters.items():
            moments = self._adam.state.get(master)
            if moments:
                held |= {f"{name}:{part}": moments[part] for part in parts}
        return held

    @torch.no_grad()
    def _compact(self) -> Tensors:
        """Vectors are too small to matter, and stay whole."""
        vectors = {name: master for name, master in self._masters.items() if master.ndim < 2}
        held = self._whole_state(vectors)
        columns = {}
        for name, master in self._masters.items():
            moments = self._adam.state.get(master)
            if name in vectors or not moments:
                continue
            squares = as_matrix(moments["exp_avg_sq"])
            held[f"{name}:steps"] = moments["step"]
            held[f"{name}:row_means"] = squares.mean(-1)
            columns[f"{name}:column_sums"] = squares.flatten(0, -2).sum(0)
            if name in self._followers:
                seed = zlib.crc32(f"{name} {int(moments['step'])} {self._rank}".encode())
                held[f"{name}:remainders"] = pack_remainders(master, self._followers[name], seed)
        held |= {key: self._own_rows(sums) for key, sums in self._sums(columns).items()}
        return {key: tensor.to("cpu", copy=True) for key, tensor in held.items()}

    @torch.no_grad()
    def _expand(self, state: Tensors) -> None:
        """Take up the compact part of a state, if it has one."""
        masters = {name: master for name, master in self._masters.items() if f"{name}:steps" in state}
        columns = {}
        for name, master in masters.items():
            columns[name] = master.new_zeros(as_matrix(master).shape[-1])
            self._own_rows(columns[name]).copy_(state[f"{name}:column_sums"])
        columns = self._sums(columns)  # each rank has its share among zeros
        for name, master in masters.items():
            moments = self._adam.state[master]
            if not moments:
                moments |= {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.empty_like(master)}
            moments["step"] = state[f"{name}:steps"].to(master.device, copy=True)
            squares = second_moments(state[f"{name}:row_means"].to(master.device), columns[name])
            moments["exp_avg_sq"].copy_(squares.view(master.shape))
            if name in self._followers and f"{name}:remainders" in state:
                remainders = state[f"{name}:remainders"].to(master.device)
                master.copy_(unpack_master(remainders, self._followers[name]))

    def _sums(self, tensors: Tensors) -> Tensors:
        """Over the ranks, of which this is the only one."""
        return tensors

    def _own_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def _pass_to_masters(self) -> None:
        for name, follower in self._followers.items():
            if follower.grad is not None:
                master = self._masters[name]
                master.grad = (
                    follower.grad.float() if master.grad is None else master.grad.add_(follower.grad)
                )
                follower.grad = None

    def _norm(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.get_total_norm(tensors)

    def _follow(self) -> None:
        self._settled = None
        for name, follower in self._followers.items():
            follower.copy_(self._masters[name])
