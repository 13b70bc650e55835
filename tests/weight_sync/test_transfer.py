"""`transfer` leaves the target as the plain model, between any two layouts."""

import copy
import re
import warnings
from itertools import product

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from tests.support import adapted, models
from tests.support.habits import assert_steps_alike, llama
from tests.support.mixtures import mixture
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_cpu_ranks, on_ranks
from tests.support.transfers import assert_is, laid_out, other

EXACT = {"rtol": 0, "atol": 0}


def pairs(layouts, *quick):
    """All pairs of layouts; all but these are `thorough`."""
    cases = [
        pytest.param(*pair, marks=[] if pair in quick else [pytest.mark.thorough])
        for pair in product(layouts, repeat=2)
    ]
    return pytest.mark.parametrize(("old", "new"), cases)


def assert_transfers(plain, old, new, **options):
    source, target = laid_out(copy.deepcopy(plain), old), laid_out(other(plain), new)
    with torch.no_grad():
        target(models.batch(0)[:2, :4])  # A backend may keep what it has gathered.
    bm.transfer(source, target, **options)
    assert_is(target, plain, **EXACT)
    assert_same_state(source, plain, **EXACT)


@on_ranks("hf", 3)
@pairs(["plain", "dp3", "tp3", "cp3", "pp3"], ("dp3", "tp3"), ("pp3", "dp3"), ("tp3", "pp3"))
def test_a_tied_llama_arrives_in_small_buckets(old, new):
    plain = models.transformer("llama")
    plain.config.num_hidden_layers = 3
    torch.manual_seed(0)
    assert_transfers(type(plain)(plain.config).to(bm.device()).double(), old, new, bucket_size=2000)


@on_ranks("hf", 4)
@pairs(
    ["dp4-ep2", "tp4-ep4", "dp2-tp2", "pp2-dp2-ep2", "dp4-dp_replicate2"],
    ("dp4-ep2", "tp4-ep4"),
)
def test_experts_arrive(old, new):
    assert_transfers(mixture(), old, new)


@on_ranks("bmt", 3)
@pairs(["plain", "bmt"], ("bmt", "plain"), ("plain", "bmt"))
def test_bmtrain_gives_and_takes(old, new):
    assert_transfers(models.net(), old, new, bucket_size="1 KB")


@on_ranks("bmt", 4, tp_size=2)
@pairs(["bmt", "dp2-tp2"], ("bmt", "dp2-tp2"))
def test_bmtrain_goes_to_its_tensor_parallelism(old, new):
    assert_transfers(llama(), old, new)


@on_ranks("hf", 3)
def test_each_step_arrives_in_the_targets_dtype_and_training_goes_on():
    plain = llama()
    source = laid_out(copy.deepcopy(plain), "dp3")
    narrow, wide = laid_out(other(plain).bfloat16(), "tp3"), other(plain).float()
    for _ in range(2):
        assert_steps_alike(source, plain, steps=1)
        bm.transfer(source, narrow)
        bm.transfer(narrow, wide)
        expected = {name: value.bfloat16() for name, value in plain.state_dict().items()}
        assert_close(bm.full_state_dict(narrow), expected, check_device=False, **EXACT)
        assert_close(dict(wide.state_dict()), expected, check_dtype=False, **EXACT)


@on_ranks("hf", 3)
@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.thorough)])
@pairs(["dp3", "tp3"], ("dp3", "tp3"))
def test_a_lora_is_merged_on_the_way_and_stays_in_the_source(name, old, new):
    plain = models.transformer(name).double()
    source = adapted.stirred(adapted.add_lora(laid_out(copy.deepcopy(plain), old), "all-linear"))
    target, before = laid_out(other(plain), new), bm.full_state_dict(source)
    with pytest.raises(KeyError, match=r"only in the source.*lora_A.*merge_adapters=True"):
        bm.transfer(source, target)
    with adapters.disable_adapter(source):
        bm.transfer(source, target, merge_adapters=True)
    assert_is(target, plain, **EXACT)
    bm.transfer(source, target, merge_adapters=True, bucket_size=3000)
    adapted.follow(source, plain)
    ids = models.batch(0)
    assert_close(target(ids).logits, plain(ids).logits)
    assert_close(bm.full_state_dict(source), before, **EXACT)


@on_ranks("hf", 3)
def test_buffers_are_those_of_rank_0():
    build = lambda: nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)).to(bm.device())  # noqa: E731
    source, target = laid_out(build(), "dp3"), build()
    source[1].running_mean.fill_(bm.rank() + 1)
    bm.transfer(source, target)
    assert target[1].running_mean.tolist() == [1] * 4


@on_ranks("hf", 3)
def test_a_fault_on_one_rank_raises_on_all_and_changes_nothing():
    plain = models.net()
    source, target = laid_out(copy.deepcopy(plain), "dp3"), other(plain)
    before = copy.deepcopy(target)
    if bm.rank() == 1:
        target.temperature = before.temperature = nn.Parameter(torch.ones(2, device=bm.device()))
    with pytest.raises(ValueError, match=r"temperature has the shape \(1,\) in the source"):
        bm.transfer(source, target)
    with pytest.raises(ValueError, match="differ in transfer"):
        bm.transfer(source, other(plain).to([torch.float32, torch.float64][bm.rank() == 2]))
    assert_same_state(target, before, **EXACT)

    with torch.no_grad():
        plain.layers[0].up.weight += bm.rank()
    with pytest.raises(ValueError, match="not sharded must have the same weights"):
        bm.transfer(plain, source)


@on_cpu_ranks("hf", 3)
def test_a_model_on_some_of_the_ranks_raises_on_all():
    source = nn.Linear(2, 3)
    shards = distribute_tensor(source.weight.data, DeviceMesh("cpu", [0, 1]), [Shard(0)])
    source.weight = nn.Parameter(shards)
    with pytest.raises(ValueError, match="weight lives on a mesh without rank 2"):
        bm.transfer(source, nn.Linear(2, 3))


@on_ranks("hf", 4)
def test_fsdp_keeps_no_copy_of_the_old_weights():
    plain, mesh = llama(), bm.torch_mesh(bm.layout.device_mesh([4]))
    target = other(plain)
    layers = [fully_shard(x, mesh=mesh, reshard_after_forward=2) for x in target.model.layers]
    fully_shard(target, mesh=mesh)(models.batch(0))
    bm.transfer(plain, target)
    assert_is(target, plain, **EXACT)
    layers[0].reshard()
    layers[0].unshard(async_op=True)
    bm.transfer(other(plain), target)
    assert_is(target, other(plain), **EXACT)


@on_ranks("hf", 4, devices=["gpu"])
def test_a_source_may_be_on_several_devices():
    source, target = llama(), laid_out(other(llama()), "dp4")
    source.model.norm.cpu()
    bm.transfer(source, target)
    assert_is(target, llama(), **EXACT)


def test_a_buffer_that_is_not_persistent_stays_and_is_named_if_it_differs():
    source, target = llama(), llama()
    target.model.rotary_emb.inv_freq.zero_()  # As to_empty() may leave it.
    with pytest.warns(UserWarning, match=r"rotary_emb\.inv_freq differs"):
        bm.transfer(source, target)
    assert not target.model.rotary_emb.inv_freq.any()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bm.transfer(source, llama().bfloat16())


def test_autocast_computes_with_the_new_weights():
    source, target, x = nn.Linear(2, 3), nn.Linear(2, 3), torch.ones(2)
    with torch.autocast("cpu"):
        target(x)
        bm.transfer(source, target)
        assert target(x).equal(source(x))


def test_parameters_in_the_same_memory_count_as_tied():
    tied, assigned, untied = other(models.net()), models.net(), models.net()
    assigned.load_state_dict(models.net().state_dict(), assign=True)
    assert assigned.head.weight is not assigned.embed.weight
    untied.head.weight = nn.Parameter(untied.head.weight + 1)
    with pytest.raises(ValueError, match="are tied in the target"):
        bm.transfer(untied, assigned)
    bm.transfer(assigned, tied)
    assert_is(tied, models.net(), **EXACT)


def test_a_sparse_source_gives_its_values():
    source, target = nn.Module(), nn.Module()
    source.links, target.links = nn.Buffer(torch.eye(3).to_sparse()), nn.Buffer(torch.ones(3, 3))
    bm.transfer(source, target)
    assert target.links.equal(torch.eye(3))


class Counted(nn.Linear):
    counts = None

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, state):
        self.counts = state


def test_extra_state_is_copied_and_a_model_from_inference_mode_is_written():
    source = Counted(2, 3)
    source.counts = [1]
    with torch.inference_mode():
        target = Counted(2, 3)
    bm.transfer(source, nn.DataParallel(target))
    assert target.counts == [1]
    assert target.counts is not source.counts
    assert target.weight.equal(source.weight)


def test_without_strict_only_common_names_are_copied():
    source, target = nn.Linear(2, 3), nn.Linear(2, 3, bias=False)
    with pytest.raises(KeyError, match=r"only in the source: .*bias.*strict=False"):
        bm.transfer(source, target)
    bm.transfer(source, target, strict=False)
    assert target.weight.equal(source.weight)
    with pytest.raises(KeyError, match="Build both models alike"):
        bm.transfer(source, nn.Sequential(target), strict=False)


def test_a_tie_goes_to_two_weights_but_two_weights_go_to_no_tie():
    tied, untied = models.net(), other(models.net())
    untied.head.weight = nn.Parameter(untied.head.weight + 1)
    with pytest.raises(ValueError, match=r"embed\.weight and head\.weight are tied in the target"):
        bm.transfer(untied, tied)
    bm.transfer(tied, untied)
    assert_is(untied, tied, **EXACT)

    source = adapted.stirred(adapted.add_lora(models.net(), "head"))
    with pytest.raises(ValueError, match="once its adapters are merged"):
        bm.transfer(source, tied, merge_adapters=True)
    bm.transfer(source, untied, merge_adapters=True)
    assert_close(untied(models.batch(0)), source(models.batch(0)))


def test_adapters_go_to_the_same_adapters_and_a_shared_base_is_left_alone():
    source = adapted.stirred(adapted.add_lora(nn.Linear(2, 3)))
    base, scaled = nn.Linear(2, 3), adapters.add_lora(nn.Linear(2, 3), "linear", adapted.R, 99)
    with pytest.raises(ValueError, match=r"scale 1\.5 in the source, and the scale 49\.5"):
        bm.transfer(source, scaled)
    base.weight = source.weight
    with pytest.raises(ValueError, match="shares its memory with the source"):
        bm.transfer(source, base, merge_adapters=True)
    bm.transfer(source, adapted.add_lora(base))
    assert_close(base(torch.ones(2)), source(torch.ones(2)), **EXACT)


def test_new_biases_are_merged_into_a_target_that_has_them():
    source = adapted.stirred(adapters.add_bitfit(nn.Linear(2, 3, bias=False), "linear"))
    bm.transfer(source, target := nn.Linear(2, 3), merge_adapters=True)
    assert_close(target(torch.ones(2)), source(torch.ones(2)))
    with adapters.disable_adapter(source), pytest.raises(KeyError, match="only in the target"):
        bm.transfer(source, target, merge_adapters=True)


@pytest.mark.parametrize(
    ("target", "options", "error", "text"),
    [
        (nn.Linear(2, 3, device="meta"), {}, ValueError, "meta device"),
        (nn.Linear(2, 3), {"bucket_size": "big"}, ValueError, "bucket_size"),
        (nn.Linear(2, 3), {"merge_adapters": "no"}, TypeError, "True or False"),
        (None, {}, TypeError, "Expected a torch.nn.Module"),
    ],
)
def test_bad_arguments_are_named(target, options, error, text):
    with pytest.raises(error, match=re.escape(text)):
        bm.transfer(nn.Linear(2, 3), target, **options)
