"""A state as one file per rank, which any number of ranks can read.

A shard is safetensors. It has its rank's rows of each tensor, and each scalar whole. Its metadata holds the
`format`, and as `rows` a JSON object with each whole tensor's length.
"""

import json
from collections.abc import Sequence

import safetensors.torch
import torch

from liveloop_core.errors import BadVersion
from liveloop_core.formats import FORMAT, require_known
from liveloop_core.versions.store import Store
from liveloop_policies.weights import Tensors, require_finite
from liveloop_proto.v1.tensor_pb2 import Blob


def span(rows: int, rank: int, ranks: int) -> slice:
    """As FSDP divides a tensor: the last ranks may have fewer rows, or none."""
    each = -(-rows // ranks)
    return slice(min(rows, rank * each), min(rows, (rank + 1) * each))


def share_of(tensor: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    return tensor[span(len(tensor), rank, ranks)] if tensor.ndim else tensor


def write_shard(store: Store, folder: str, tensors: Tensors, rows: dict[str, int]) -> Blob:
    metadata = {"format": str(FORMAT), "rows": json.dumps(rows)}
    return store.put(folder, safetensors.torch.save(tensors, metadata), ".safetensors")


def read_shards(store: Store, shards: Sequence[Blob], rank: int = 0, ranks: int = 1) -> Tensors:
    """One rank's share. The files are read one at a time, and only those that hold some of it."""
    first = rank * len(shards) // ranks
    tensors, rows = _read(store, shards[first])
    state = {name: tensor for name, tensor in tensors.items() if name not in rows}
    wanted = {name: span(count, rank, ranks) for name, count in rows.items()}
    for name, own in wanted.items():
        state[name] = tensors[name].new_empty(own.stop - own.start, *tensors[name].shape[1:])
    for writer in sorted(range(len(shards)), key=lambda writer: writer != first):
        for name, own in wanted.items():
            held = span(rows[name], writer, len(shards))
            start = max(own.start, held.start)
            stop = min(own.stop, held.stop)
            if start < stop:
                tensors = tensors or _read(store, shards[writer])[0]
                if name not in tensors or len(tensors[name]) != held.stop - held.start:
                    raise BadVersion(f"{shards[writer].path} is not shard {writer} of {len(shards)}")
                found = tensors[name][start - held.start : stop - held.start]
                state[name][start - own.start : stop - own.start] = found
        tensors = {}
    return state


def _read(store: Store, blob: Blob) -> tuple[Tensors, dict[str, int]]:
    data = store.get(blob)
    try:
        # The library reads metadata only from a local file.
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        require_known(blob.path, int(metadata["format"]))
        tensors = safetensors.torch.load(data)
        rows = json.loads(metadata["rows"])
    except (ValueError, KeyError, safetensors.SafetensorError) as error:
        raise BadVersion(f"{blob.path} is not a shard: {error!r:.200}") from None
    require_finite(tensors)
    return tensors, rows
