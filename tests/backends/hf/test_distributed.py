"""Replicas, DDP, FSDP2 and DTensor, on real processes."""

from functools import cache

import pytest
import torch
import transformers
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from transformers.distributed import DistributedConfig

import backendmap as bm
from tests.support import contract, models
from tests.support.oracle import assert_descends_alike, assert_same_state
from tests.support.ranks import on_ranks


@cache
def mesh(*shape):
    names = ("dp", "tp")[: len(shape)]
    return init_device_mesh(
        bm.device().type, shape or (bm.world_size(),), mesh_dim_names=names or None
    )


def replicas(model):
    return bm.convert(model, to="hf")


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def fsdp(model, over=None):
    for layer in model.layers:
        fully_shard(layer, mesh=over or mesh())
    return fully_shard(model, mesh=over or mesh())


@on_ranks("hf", 2, 3)
@pytest.mark.parametrize("check", contract.CHECKS)
@pytest.mark.parametrize("store", [replicas, ddp, fsdp])
def test_data_parallel(store, check):
    check(store(models.net()), models.net())


@on_ranks("hf", 4)
@pytest.mark.parametrize("check", contract.CHECKS)
def test_hybrid_sharding(check):
    check(fsdp(models.net(), mesh(2, 2)), models.net())


@on_ranks("hf", 3)
def test_an_error_on_one_rank_raises_on_all():
    contract.a_fault_on_one_rank_raises_on_all(fsdp(models.net()), models.net())


def mlp():
    torch.manual_seed(0)
    layers = nn.Embedding(13, 7), nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 13)
    return nn.Sequential(*layers).to(bm.device(), torch.float64)


@on_ranks("hf", 4)
@pytest.mark.parametrize("sharded", [False, True])
def test_tensor_parallel_with_data_parallel(sharded):
    grid, plain = mesh(2, 2), mlp()
    model = parallelize_module(mlp(), grid["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    if sharded:
        fully_shard(model, mesh=grid["dp"])
    assert bm.describe(model[1]).out_features == 12
    # FSDP2 shards the rows that tensor parallelism left to each rank.
    starts, size = ([0, 6, 3, 9], 3) if sharded else ([0, 6, 0, 6], 6)
    rows = [(box.rank, box.index[0]) for box in bm.layout_of(model[1])]
    assert rows == [(rank, slice(start, start + size)) for rank, start in enumerate(starts)]
    assert_descends_alike(
        model, plain, clip=(0.01, 2), share=lambda rows: rows.chunk(2)[grid["dp"].get_local_rank()]
    )
    back = bm.convert(model, to="hf")
    assert_close(back(models.batch(0)), plain(models.batch(0)))


@on_ranks("hf", 4)
@pytest.mark.parametrize("shape", [(7, 5), (1, 2)])
def test_any_placement_reads_and_writes(shape):
    choices = [Replicate(), Shard(0), Shard(1)]
    whole = torch.arange(float(shape[0] * shape[1]), device=bm.device()).view(shape)
    for placements in [[a, b] for a in choices for b in choices]:
        layer = nn.Linear(shape[1], shape[0], bias=False)
        layer.weight = nn.Parameter(distribute_tensor(whole.clone(), mesh(2, 2), placements))
        assert bm.kind_of(layer.weight) == "parameter"
        assert_close(bm.read(layer, "weight"), whole)
        bm.write(layer, "weight", -whole)
        assert_close(layer.weight.full_tensor(), -whole)


@on_ranks("hf", 2)
def test_a_partial_sum_is_not_read_as_a_value():
    layer = nn.Linear(2, 2)
    layer.bias = nn.Parameter(DTensor.from_local(torch.ones(2), mesh(), [Partial()]))
    with pytest.raises(ValueError, match="Redistribute it"):
        bm.read(layer, "bias")


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_transformers_under_fsdp(name):
    model = fully_shard(models.transformer(name), mesh=mesh())
    assert_descends_alike(model, models.transformer(name), models.transformer_loss)


@on_ranks("hf", 2)
def test_init_again_is_harmless_but_cannot_change_anything():
    bm.init("hf")
    assert (bm.rank(), bm.world_size()) == (torch.distributed.get_rank(), 2)
    assert bm.average(bm.rank()).item() == 0.5
    with pytest.raises(RuntimeError, match="cannot become"):
        bm.init("hf", tp_size=2)


@on_ranks("hf", 2)
def test_a_model_that_cannot_be_made_native_is_refused():
    with pytest.raises(NotImplementedError, match="into a fresh model"):
        bm.convert(replicate(mlp()), to="hf")


@on_ranks("hf", 2)
def test_transformers_own_tensor_parallelism_gives_its_full_state(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2}
    torch.manual_seed(0)
    plain = transformers.LlamaModel(
        transformers.LlamaConfig(vocab_size=13, num_hidden_layers=1, **sizes)
    )
    plain.save_pretrained(tmp_path)
    bm.average(0).item()  # Rank 0 has saved.
    config = DistributedConfig(tp_size=2)
    model = transformers.LlamaModel.from_pretrained(tmp_path, distributed_config=config)
    assert isinstance(model.layers[0].mlp.up_proj.weight, DTensor)
    assert_same_state(model, plain)
    with pytest.raises(NotImplementedError, match="transformers' tensor parallelism"):
        bm.convert(model, to="hf")


@on_ranks("hf", 2)
def test_a_sharded_tensor_is_not_taken_for_a_full_one():
    from torch.distributed._shard import shard_parameter
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    layer = nn.Linear(3, 8, device=bm.device())
    indices = [None] * 2 if layer.weight.is_cpu else [0, 1 % torch.accelerator.device_count()]
    homes = [f"rank:{r}/{torch.device(bm.device().type, indices[r])}" for r in (0, 1)]
    shard_parameter(layer, "weight", ChunkShardingSpec(0, homes))
    with pytest.raises(NotImplementedError, match="ShardedTensor"):
        bm.layout_of(layer)
