"""What the tests of `transfer` and `iter_state_dict` share."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import backendmap as bm
from backendmap.distributed import state
from tests.support import models
from tests.support.oracle import assert_same_state
from tests.support.planning import parallelize


def laid_out(model, layout, **options):
    """Shard a model as in "dp2-tp2". "plain" leaves it, and "bmt" converts it."""
    if layout in ("plain", "bmt"):
        return model if layout == "plain" else bm.convert(model, to="bmt")
    sizes = {word[:-1]: int(word[-1]) for word in layout.split("-")}
    return parallelize(model, **sizes, **options)


def other(plain):
    """A copy with other values."""
    model = copy.deepcopy(plain)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(-0.5).add_(0.01)
    return model


def assert_is(model, plain, **tolerance):
    """The state shows the owners' values, and the output those of the replicas too."""
    assert_same_state(model, plain, **tolerance)
    ids = models.batch(0)[:2, :4]
    with torch.no_grad():
        found, expected = (getattr(out := each(ids), "logits", out) for each in (model, plain))
    assert_close(found, expected)


def assert_exchanges_with_fsdp(backend):
    """Weights go both ways, and `convert` never has more than one weight in full."""
    plain = models.transformer("llama")
    mesh = bm.torch_mesh(bm.layout.device_mesh([bm.world_size()]))
    runtime, sizes = state.get_runtime(backend), []

    def adopt(model):
        sizes.extend(
            {p.data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}.values()
        )
        return type(runtime).adopt(runtime, model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "adopt", adopt)
        model = bm.convert(fully_shard(copy.deepcopy(plain), mesh=mesh), to=backend)
    assert sum(sizes) == max(p.nbytes for p in plain.parameters())
    assert_is(model, plain, rtol=0, atol=0)

    sharded = fully_shard(other(plain), mesh=mesh)
    bm.transfer(model, sharded)
    assert_is(sharded, plain, rtol=0, atol=0)
    bm.transfer(fully_shard(other(plain), mesh=mesh), model)
    assert_is(model, other(plain), rtol=0, atol=0)
