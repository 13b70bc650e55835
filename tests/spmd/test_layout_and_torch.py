"""The geometry, held against torch's own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed._shard.metadata import ShardMetadata as TorchShard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard

import backendmap as bm
from backendmap.layout import (
    DTensor,
    LayoutError,
    Mesh,
    Placement,
    ShardMetadata,
    device_mesh,
    shards_of,
    validate_shards,
)
from tests.support.placements import all_placements, whole, world_mesh
from tests.support.ranks import on_ranks


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 13), min_size=1, max_size=3),
    st.lists(st.integers(1, 5), min_size=1, max_size=3),
    st.data(),
)
def test_shards_agree_with_torch(shape, axes, data):
    entry = st.sampled_from([Replicate(), Partial(), *map(Shard, range(len(shape)))])
    placements = [data.draw(entry) for _ in axes]
    shards = shards_of(shape, device_mesh(axes), Placement.from_torch(placements))
    coordinates = torch.ones(axes).nonzero().tolist()
    assert [(shard.shard_sizes, shard.shard_offsets) for shard in shards] == [
        _compute_local_shape_and_global_offset(shape, axes, coordinate, placements)
        for coordinate in coordinates
    ]
    validate_shards(shards, shape, replicas=True)


@on_ranks("hf", 3, 4)
def test_a_real_dtensor_holds_its_shard():
    mesh, value = world_mesh(), whole((5, 1))
    for text in (text for text in all_placements(mesh, 2) if "P" not in text):
        placements = Placement.from_text(text).to_torch()
        held = distribute_tensor(value, bm.torch_mesh(mesh), placements).to_local()
        assert torch.equal(held, value[shards_of((5, 1), mesh, text)[bm.rank()].index])


@pytest.mark.parametrize(
    "placement", ["rank:0/cuda:0", "rank:1", "cuda:0", "worker1/cuda:1", "worker1", None]
)
def test_a_shard_converts_both_ways(placement):
    ours, theirs = ShardMetadata([0, 2], [3, 4], placement), TorchShard([0, 2], [3, 4], placement)
    assert ours.to_torch() == theirs
    assert ShardMetadata.from_torch(theirs) == ours


def test_torchs_own_values_are_accepted():
    validate_shards([TorchShard([0], [2]), TorchShard([2], [3])], torch.Size([5]))
    assert ShardMetadata([], [], torch.device("cuda", 1)).placement == "cuda:1"
    assert DTensor(torch.Size([2]), torch.bfloat16, placement=[Shard(0)]) == DTensor(
        [2], "bf16", placement="S[0]"
    )


def test_a_placement_converts_both_ways():
    theirs = (Shard(1), Replicate(), Partial())
    assert Placement.from_text("S[1], R, P").to_torch() == theirs
    for text in (str(theirs), " ".join(map(str, theirs))):
        assert Placement.from_text(text) == Placement.from_torch(theirs)
    for other in (Partial("max"), _StridedShard(0, split_factor=2)):
        with pytest.raises(LayoutError, match="Expected torch's Shard"):
            Placement.from_torch([other])


@on_ranks("hf", 4)
def test_a_mesh_and_its_submeshes_convert_both_ways():
    theirs = init_device_mesh(bm.device().type, (2, 2), mesh_dim_names=("dp", "tp"))
    assert Mesh.from_torch(theirs) == world_mesh()
    assert bm.torch_mesh(world_mesh()) == theirs
    for name in ("dp", "tp"):
        line = world_mesh().submesh(name, bm.rank())
        assert Mesh.from_torch(theirs[name]) == line
        assert bm.torch_mesh(line) == theirs[name]
    unnamed = device_mesh((2, 2)).submesh(0, bm.rank())
    assert bm.torch_mesh(unnamed).mesh.tolist() == list(unnamed.device_ids)


@on_ranks("hf", 3)
def test_a_mesh_that_torch_would_get_wrong_is_refused():
    with pytest.raises(LayoutError, match="ascend"):
        bm.torch_mesh(device_mesh((3,), [2, 0, 1]))
    with pytest.raises(ValueError, match=r"differ in torch_mesh.*submesh"):
        bm.torch_mesh(device_mesh((1,), [bm.rank()], ["own"]))
    with pytest.raises(LayoutError, match="has rank 3, but the world has 3 ranks"):
        bm.torch_mesh(device_mesh((4,)))
