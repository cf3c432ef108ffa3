"""Version 0 from the file that the config's `weights` names."""

import hashlib
import re
from pathlib import Path

import torch
from torch import nn

from liveloop_core.errors import BadVersion, ConfigError
from liveloop_policies.weights import Tensors, read_file, require_finite, require_fit, require_unquantised

MAX_BYTES = 1 << 30

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # as DistributedDataParallel and torch.compile name them


def load_first_weights(network: nn.Module, file: Path) -> None:
    try:
        if not file.is_file():
            raise BadVersion("it is not a file" if file.exists() else "it does not exist")
        if file.stat().st_size > MAX_BYTES:
            raise BadVersion(f"it is larger than {MAX_BYTES >> 30} GiB")
        network.load_state_dict(fitted(read_file(file), network))
    except BadVersion as error:
        raise ConfigError(f"weights = {str(file)!r}: {error}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"weights = {str(file)!r}: cannot read it: {error}") from None


def hash_of(network: nn.Module) -> str:
    """Of its tensors, so that a file's name, place and metadata have no part in it."""
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(name.encode() + tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def fitted(tensors: Tensors, network: nn.Module) -> Tensors:
    """All of the network's state, in its types. Raises BadVersion unless these are that, and no more."""
    needed = network.state_dict(keep_vars=True)
    if tensors.keys().isdisjoint(needed):
        tensors = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    # safetensors keeps a tensor that has several names under one of them.
    given = {id(needed[name]): tensor for name, tensor in tensors.items() if name in needed}
    tensors = {name: given[id(own)] for name, own in needed.items() if id(own) in given} | tensors
    require_fit(tensors, needed)
    for name, own in needed.items():
        if own.is_floating_point():
            require_unquantised(name, tensors[name])
    tensors = {name: tensors[name].to(own.dtype, copy=True) for name, own in needed.items()}
    require_finite(tensors)
    return tensors
