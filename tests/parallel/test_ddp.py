"""DistributedDataParallel beside tensor parallelism."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import parallelize
from tests.support import handwritten, models
from tests.support.models import batch, net_loss
from tests.support.oracle import assert_same_gradients, assert_same_state
from tests.support.pairs import pair
from tests.support.ranks import on_ranks

WRAPS = {
    "model": DDP,
    "no_init_sync": lambda model: DDP(model, init_sync=False),
    "delayed": lambda model: DDP(
        model,
        delay_all_reduce_named_params=[p for p in model.named_parameters() if "norm" not in p[0]],
        param_to_hook_all_reduce=model.norm.weight,
    ),
    "inside_another": lambda model: DDP(nn.Sequential(nn.Identity(), model)),
    "one_block": lambda model: DDP(model.layers[0]),
    "compiled": lambda model: DDP(torch.compile(model, backend="eager")),
    "deep_copy": lambda model: DDP(copy.deepcopy(model.head)),
}
REFUSAL = r"cannot wrap a sharded model.*shards of \S+.*pass dp="


@on_ranks("hf", 2)
@pytest.mark.parametrize("wrap", WRAPS)
def test_ddp_is_refused_and_the_model_goes_on_working(wrap):
    model, plain = pair(handwritten.model("flat"))
    with pytest.raises(ValueError, match=REFUSAL):
        WRAPS[wrap](model)
    assert_same_state(model, plain)
    assert_close(model(batch(0)), plain(batch(0)))


@on_ranks("hf", 2)
def test_replicate_is_refused_at_its_first_call():
    model, plain = pair(handwritten.model("flat"))
    with pytest.raises(ValueError, match=REFUSAL):
        replicate(model)(batch(0))
    assert_same_state(model, plain)


def prepare_with_accelerate(backend, tp):
    model, plain = pair(handwritten.model("flat"), tp)
    converted = [] if tp > 1 else [bm.convert(copy.deepcopy(plain), to=backend)]
    for each in (model, *converted):
        # A model on BMTrain would refuse the move to Accelerate's "cpu:0" first.
        with pytest.raises(ValueError, match=REFUSAL):
            Accelerator(cpu=True, device_placement=backend == "hf").prepare(each)
        assert_same_state(each, plain)


@pytest.mark.parametrize(("backend", "tp"), [("hf", 2), ("bmt", 2), ("bmt", 1)])
def test_accelerate_is_refused(backend, tp):
    # On ranks of its own, because Accelerate keeps process-wide state.
    bm.launch(prepare_with_accelerate, 2, backend, "cpu", args=(backend, tp))


@on_ranks("hf", 4)
def test_ddp_is_refused_beside_data_parallelism_too():
    model, plain = pair(handwritten.model("flat"), tp=2)
    with pytest.raises(ValueError, match=REFUSAL):
        DDP(model)
    assert_same_state(model, plain)


@on_ranks("hf", 4)
def test_ddp_may_span_ranks_that_hold_the_same_shards():
    plain = models.transformer("gpt2")
    model = parallelize(copy.deepcopy(plain), tp=2, cp=2)
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    wrapped = DDP(model, process_group=group)
    for each in (wrapped, plain):
        models.transformer_loss(each, batch(0)).backward()
    assert_same_gradients(model, plain)


@on_ranks("hf", 2)
def test_ddp_may_be_told_to_ignore_the_shards():
    model, plain = pair(handwritten.model("flat"))
    model._ddp_params_and_buffers_to_ignore = [
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.shape != plain.get_parameter(name).shape
    ]
    for each in (DDP(model), plain):
        net_loss(each, batch(0)).backward()
    assert_same_gradients(model, plain)


@on_ranks("hf", 2)
def test_ddp_takes_other_models_and_one_that_is_converted_back():
    model, plain = pair(handwritten.model("flat"))
    expected = net_loss(plain, batch(0))
    assert_close(net_loss(DDP(copy.deepcopy(plain)), batch(0)), expected)
    assert_close(net_loss(DDP(bm.convert(model, to="hf")), batch(0)), expected)


def count_the_hooks():
    hooks = nn.modules.module._global_module_registration_hooks
    assert not hooks
    converted, dropped = (pair(handwritten.model("flat"))[0] for _ in range(2))
    assert len(hooks) == 1
    del dropped
    gc.collect()
    assert len(hooks) == 1
    bm.convert(converted, to="hf")
    assert not hooks


def test_the_process_wide_hook_ends_with_the_last_tensor_parallel_model():
    # On ranks of its own, where no model of another test is alive.
    bm.launch(count_the_hooks, 2, device="cpu")
