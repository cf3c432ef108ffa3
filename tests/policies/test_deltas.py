from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from liveloop_core.errors import BadVersion
from liveloop_core.versions.store import Store
from liveloop_policies import deltas
from liveloop_policies.weights import (
    MAX_DELTAS,
    ComponentWeights,
    base_as_parent,
    read_weights,
    write_component,
)
from liveloop_proto.v1.version_pb2 import Manifest


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.uint8]),
    st.sampled_from([(), (1,), (7, 3), (70_000,)]),
    st.sampled_from([0, 1e-5, 0.02, 1]),
    st.integers(0, 2**31),
)
def test_any_bits_come_back_exactly(dtype, shape, share, seed):
    """Random bytes hold every awkward case: NaNs, negative zero, steps that overflow."""
    generator = torch.Generator().manual_seed(seed)

    def random_bits():
        size = (torch.Size(shape).numel() * dtype.itemsize,)
        return torch.randint(256, size, dtype=torch.uint8, generator=generator).view(dtype).reshape(shape)

    old = random_bits()
    new = old.clone()
    chosen = torch.rand(shape, generator=generator) < share
    new[chosen] = random_bits()[chosen]
    frames = deltas.difference({"w": old}, {"w": new})
    assert bool(frames) == (raw(old) != raw(new))
    deltas.apply({"w": old}, frames)
    assert raw(old) == raw(new)


class Chain:
    def __init__(self, store, length):
        self.store, self.base = (
            store,
            torch.randn(5000, generator=torch.Generator().manual_seed(0)).bfloat16(),
        )
        self.manifests, self.truth = {}, {}
        parent = base_as_parent({"w": self.base}, "bfloat16")
        for version in range(1, length + 1):
            self.truth[version] = tensor = parent.tensors["w"].clone()
            tensor[version::97] *= 1.01
            stored = write_component(store, "a", version, ComponentWeights({"w": tensor}), parent)
            self.manifests[version] = Manifest(version=version, components={"m": stored})
            parent = ComponentWeights({"w": tensor}, None, stored)

    def read(self, version, known=None):
        return read_weights(self.store, self.manifests[version], lambda *_: {"w": self.base.clone()}, known)

    def component(self, version):
        return self.manifests[version].components["m"]


def test_every_version_is_rebuilt_from_any_other_and_snapshots_bound_the_chain(store):
    chain = Chain(store, 2 * MAX_DELTAS + 3)
    assert [v for v in chain.manifests if not chain.component(v).full.deltas] == [
        MAX_DELTAS + 1,
        2 * MAX_DELTAS + 2,
    ]
    for known in (None, chain.read(3), chain.read(MAX_DELTAS + 4)):
        for version, tensor in chain.truth.items():
            assert raw(chain.read(version, known).components["m"].tensors["w"]) == raw(tensor)


def test_a_replica_that_holds_the_parent_reads_one_delta(store):
    chain = Chain(store, 3)
    parent = chain.read(2)
    for blob in chain.component(2).full.deltas:
        store.delete(blob.path)
    assert torch.equal(chain.read(3, parent).components["m"].tensors["w"], chain.truth[3])
    assert torch.equal(parent.components["m"].tensors["w"], chain.truth[2])
    with pytest.raises(BadVersion, match="missing"):
        chain.read(3)


def test_a_delta_on_other_weights_is_refused(store):
    chain = Chain(store, 1)
    chain.base[0] += 1
    with pytest.raises(BadVersion, match="checksum"):
        chain.read(1)
    chain.base = chain.base[:100]
    with pytest.raises(BadVersion, match="does not fit"):
        chain.read(1)


def golden_tensors(version):
    weight = torch.arange(400.0).bfloat16()
    weight[3], weight[399] = -version, version / 8
    return {"w": weight.reshape(20, 20), "b": torch.tensor([0.5 * version])}


def test_a_stored_snapshot_and_its_deltas_still_open():
    """The files were written in format 1, and must never be written again."""
    folder = Path(__file__).with_name("golden")
    manifest = Manifest.FromString((folder / "manifest.pb").read_bytes())
    tensors = read_weights(Store(str(folder)), manifest).components["m"].tensors
    assert len(manifest.components["m"].full.deltas) == 2
    torch.testing.assert_close(tensors, golden_tensors(3), rtol=0, atol=0)
