"""A model that is quantised on the CPU, and then moved."""

import copy

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from tests.support.ranks import on_ranks

# The ranks of any backend serve, as these layers have no collectives.
on_accelerators = on_ranks("hf", 2, devices=["sim", "gpu"])


def held_tensors(layer):
    """All that bitsandbytes keeps beside a weight."""
    state = getattr(layer.weight, "quant_state", None)
    holders = (layer.weight, getattr(layer, "state", None), state, getattr(state, "state2", None))
    values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return [value for value in values if isinstance(value, torch.Tensor)]


def assert_has_moved(model, weight):
    assert {tensor.device for tensor in held_tensors(model[0])} == {bm.device()}
    assert_close(bm.read(model, "0.weight").cpu(), weight)
    x = torch.randn(3, 128)
    found, expected = model(x.to(bm.device())).cpu(), x @ weight.T + model[0].bias.cpu()
    assert (found - expected).norm() < 0.02 * expected.norm()  # 8 bits quantise the input too.


@on_accelerators
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    ("implementation", "config"), [("8bit", {}), ("4bit", {"compress_statistics": True})]
)
def test_the_scales_follow_the_model(implementation, config, has_run):
    options = {"implementation": implementation, "implementation_config": config}
    layer = bm.BackendMapping("bitsandbytes").build("linear", 128, 64, device="cpu", **options)
    model = nn.Sequential(layer)
    if has_run:
        model(torch.randn(1, 128))
    weight = bm.read(layer)
    assert weight.is_cpu
    assert_has_moved(model.to(bm.device()), weight)
    assert all(tensor.is_cpu for tensor in held_tensors(model.cpu()[0]))


@on_accelerators
@pytest.mark.parametrize("made", ["by convert", "elsewhere", "repacked"])
def test_convert_moves_the_scales(made):
    torch.manual_seed(0)
    if made == "by convert":
        model = nn.Sequential(nn.Linear(128, 64))
        options = {"implementation": "8bit"}
        reference = bm.BackendMapping("bitsandbytes").build("linear", 128, 64, **options)
        with pytest.warns(bm.LossyWriteWarning):
            bm.write(reference.cpu(), "weight", model[0].weight)
    else:
        eight = bnb.nn.Linear8bitLt(128, 64, has_fp16_weights=False)
        layer = (
            eight if made == "elsewhere" else bnb.nn.LinearNF4(128, 64, compress_statistics=False)
        ).to("cpu")
        if made == "repacked":  # What the layer does by itself on a CPU with AVX512-BF16.
            pack = bnb.functional._convert_weight_packed_for_cpu
            layer.weight.data, _ = pack(layer.weight.data, layer.weight.quant_state)
        model, reference, options = nn.Sequential(layer), copy.deepcopy(layer), {}
    weight = bm.read(reference)
    assert_has_moved(bm.convert(model, to="bitsandbytes", **options), weight)


@on_accelerators
def test_a_layer_whose_scales_were_left_behind_is_read():
    model = nn.Sequential(bnb.nn.Linear8bitLt(128, 64, has_fp16_weights=False)).to("cpu")
    weight = bm.read(model, "0.weight")
    assert_close(bm.read(model.to(bm.device()), "0.weight").cpu(), weight)
