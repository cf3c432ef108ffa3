"""A user's module, from its file to an actor that is known to keep the contract."""

import inspect
from pathlib import Path

import torch
from torch import nn

from liveloop_core.config import ControlConfig
from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.user_code import describe_failure, load_function
from liveloop_policies.control.first_weights import MAX_BYTES, load_first_weights
from liveloop_policies.control.own.actor import OwnActor
from liveloop_policies.control.own.outputs import BrokenContract
from liveloop_policies.control.own.trial import try_out
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.weights import require_finite

MAX_STATE = 65_536


def load_own_actor(spaces: Spaces, config: ControlConfig) -> OwnActor:
    """With the config's weights. Raises ConfigError."""
    name = Path(config.network).name
    try:
        module = _make(config.network, spaces)
        _require_storable(module)
        actor = OwnActor(module, spaces, config)
        if config.weights:
            load_first_weights(module, Path(config.weights))
        try_out(actor, spaces)
    except BrokenContract as error:
        raise ConfigError(f"network: {name} {error}") from None
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:  # it is a program, and can fail in any way
        raise ConfigError(f"network: {name} fails: {describe_failure(error)}") from None
    return actor


def _make(call: str, spaces: Spaces) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # a file that seeds or draws must not change version 0
        make = load_function(call)
    offered = {"observation_space": spaces.observation.space, "action_space": spaces.action.space}
    signature = inspect.signature(make)
    arguments = {name: space for name, space in offered.items() if name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise BrokenContract(f"is given only observation_space and action_space, and is {error}") from None
    module = make(**arguments)
    if not isinstance(module, nn.Module):
        raise BrokenContract(f"must be a torch.nn.Module, not a {type(module).__name__}")
    return module


def _require_storable(module: nn.Module) -> None:
    state_size = getattr(module, "state_size", 0)
    if not (isinstance(state_size, int) and 0 <= state_size <= MAX_STATE):
        raise BrokenContract(f"must have a state_size from 0 to {MAX_STATE}, not {state_size!r:.80}")
    if not any(weight.requires_grad for weight in module.parameters()):
        raise BrokenContract("has no parameter that can be trained")
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
            raise BrokenContract(f"must make its {name} a tensor of a known shape, in __init__")
        if tensor.device.type != "cpu":
            raise BrokenContract(f"puts {name} on {tensor.device}: leave that to the config's device")
        if isinstance(tensor, nn.Parameter) and tensor.dtype != torch.float32:
            raise BrokenContract(f"must have float32 parameters, and {name} is {tensor.dtype}")
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > MAX_BYTES:
        raise BrokenContract(f"has more than {MAX_BYTES >> 30} GiB of tensors")
    try:
        require_finite(module.state_dict())
    except BadVersion as error:
        raise BrokenContract(f"cannot be stored: {error}. Give such a buffer persistent=False") from None
