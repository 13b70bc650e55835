"""The short path that a block's layers take without autograd, against the unsharded model."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import backendmap as bm
from backendmap.parallel import parallelize
from backendmap.parallel.tensor.tp_region import TPRegion
from tests.support import adapted
from tests.support.pairs import of_all
from tests.support.ranks import on_ranks


def mlps(dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Linear(4, 7), nn.GELU(), nn.Dropout(dropout), nn.Linear(7, 4)
    plain = nn.Sequential(*layers).to(bm.device()).eval()
    x = torch.randn(3, 4).to(bm.device())
    return parallelize(copy.deepcopy(plain), tp=2, example_inputs={"input": x}), plain, x


@on_ranks("hf", 2)
@torch.no_grad()
def test_inference_opens_no_region_and_follows_later_changes_to_the_layers():
    model, plain, x = mlps()
    with patch.object(TPRegion, "open", side_effect=AssertionError):
        found = model(x)
    assert type(found) is torch.Tensor
    assert_close(found, plain(x))
    assert_close(model[3](input=plain[:3](x)), plain(x))
    assert_close(model[3](plain[:3](x)), plain(x))
    for each in (model, plain):
        torch.manual_seed(1)
        adapted.stirred(adapted.add_lora(each, ["0", "3"]))
    assert not torch.allclose(found, plain(x))
    assert_close(model(x), plain(x))


@on_ranks("hf", 2)
@torch.no_grad()
def test_dropout_without_autograd_still_differs_between_the_ranks():
    model, _, x = mlps(0.5)
    model[2].train()
    kept = []
    with pytest.warns(UserWarning, match="inside a tensor-parallel block"):
        model[2].register_forward_hook(lambda _, __, y: kept.append(y.flatten()[:60] == 0))
    model(x.repeat(10, 1))
    assert not torch.equal(*of_all(kept[0].float()))
    assert_close(*of_all(torch.rand(3, device=bm.device())), rtol=0, atol=0)


@on_ranks("hf", 2, devices=("sim",))
def test_the_sum_in_place_leaves_what_a_selective_checkpoint_has_kept():
    model, plain, x = mlps()
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def gradient(frozen):
        def run(y):
            with torch.no_grad():
                factor = frozen(x)
            return y * factor

        y = x.clone().requires_grad_()
        checkpoint(run, y, use_reentrant=False, context_fn=contexts).sum().backward()
        return y.grad

    assert_close(gradient(model), gradient(plain))
