"""`parallel_dims`: the sizes of a model's parallelism, and which batch a rank loads."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import backendmap as bm
from backendmap.parallel import CPInput, CPOutput, ParallelPlan, ParamId, parallelize
from tests.support.ranks import on_ranks

AXES = ("pp", "dp", "cp", "tp", "ep")
PLAN = ParallelPlan(
    cp_plan={"0": {ParamId(index=0): CPInput(1)}, "2": CPOutput(1)},
    tp_plan={"0": "column", "2": "row"},
)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(bm.device())


def coordinates(model):
    dims = bm.parallel_dims(model)
    return {axis: (dims.rank(axis), dims.size(axis)) for axis in AXES if dims.size(axis) > 1}


def test_a_process_that_is_alone_has_one_rank_along_each_axis():
    dims = bm.parallel_dims(mlp())
    assert [(dims.rank(axis), dims.size(axis)) for axis in AXES] == [(0, 1)] * 5
    dims.group("dp").all_reduce(value := torch.tensor(3.0))
    assert value == 3
    with pytest.raises(ValueError, match=r"Unknown axis 'data'.*dp"):
        dims.size("data")
    with pytest.raises(RuntimeError, match="Use the collectives of group"):
        dims.process_group("dp")


@pytest.mark.parametrize(
    ("sizes", "error", "cause"),
    [
        ({"TP": 2}, ValueError, "Unknown axis 'TP'"),
        ({"tp": 0}, ValueError, "1 or more"),
        ({"dp": 2, "ep": 4}, ValueError, "ep that divides"),
    ],
)
def test_no_size_is_dropped_in_silence(sizes, error, cause):
    with pytest.raises(error, match=cause):
        bm.ParallelDims("hf", sizes, 0, torch.device("cpu"))


def test_expert_parallel_groups_are_neighbours_across_the_other_axes():
    dims = bm.ParallelDims("hf", {"dp": 3, "tp": 2, "ep": 3}, 4, torch.device("cpu"))
    assert (dims.size(), dims.rank(), dims.ranks("tp")) == (6, 4, (4, 5))
    assert (dims.size("ep"), dims.rank("ep"), dims.ranks("ep")) == (3, 1, (3, 4, 5))
    assert repr(dims) == "ParallelDims(dp=3, tp=2, ep=3)"
    with pytest.raises(ValueError, match='"ep" on its own'):
        dims.size("dp", "ep")


@on_ranks("hf", 4)
@pytest.mark.parametrize(("outer", "inner"), [("dp", "tp"), ("dp", "cp"), ("cp", "tp")])
def test_the_inner_axis_joins_neighbouring_ranks(outer, inner):
    model, rank = parallelize(mlp(), plan=PLAN, **{outer: 2, inner: 2}), bm.rank()
    assert (
        coordinates(model) == coordinates(model[0]) == {outer: (rank // 2, 2), inner: (rank % 2, 2)}
    )
    dims = bm.parallel_dims(nn.Sequential(model))
    assert (dims.rank(inner, outer), dims.size(), dims.rank(inner, of=3)) == (rank, 4, 1)
    first = rank - rank % 2
    for axis, ranks in {inner: (first, first + 1), outer: (rank % 2, rank % 2 + 2)}.items():
        assert dims.ranks(axis) == ranks
        dims.group(axis).all_reduce(total := torch.tensor([rank], device=bm.device()))
        assert total == sum(ranks)
    for axes in [*([axis] for axis in AXES), ["dp", "cp"], ["dp", "tp"], []]:
        group, ranks = dims.process_group(*axes), dims.ranks(*axes)
        assert torch.distributed.get_process_group_ranks(group) == list(ranks)
        torch.distributed.broadcast(sent := torch.tensor(rank, device=bm.device()), ranks[0], group)
        assert sent == ranks[0]
    assert coordinates(bm.convert(model, to="hf")) == {"dp": (rank, 4)}


@on_ranks("hf", 4)
def test_two_models_of_one_process_may_differ():
    one, other = parallelize(mlp(), tp=4, plan=PLAN), parallelize(mlp(), dp=4)
    assert (coordinates(one), coordinates(other)) == (
        {"tp": (bm.rank(), 4)},
        {"dp": (bm.rank(), 4)},
    )
    with pytest.raises(ValueError, match="Ask about each part"):
        bm.parallel_dims(nn.ModuleList([one, other]))


@on_ranks("hf", 4)
def test_torchs_own_sharding_is_read_from_the_meshes():
    rank, plan = bm.rank(), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    mesh = init_device_mesh(bm.device().type, (2, 2), mesh_dim_names=("outer", "inner"))
    for model in (mlp(), nn.parallel.DistributedDataParallel(mlp()), fully_shard(mlp(), mesh=mesh)):
        assert coordinates(model) == {"dp": (rank, 4)}
    model = parallelize_module(mlp(), mesh["inner"], plan)
    assert coordinates(model) == {"dp": (rank // 2, 2), "tp": (rank % 2, 2)}
    assert coordinates(fully_shard(model, mesh=mesh["outer"])) == coordinates(model)
    assert bm.parallel_dims(model).size("tp") == 2
    with pytest.raises(NotImplementedError, match="not neighbours"):
        bm.parallel_dims(parallelize_module(mlp(), mesh["outer"], plan))
