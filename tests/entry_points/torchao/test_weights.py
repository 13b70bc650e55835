"""Weights that torchao has quantised, in one process. The oracle is torchao itself."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.quantization.quantize_.workflows import to_nf4

import backendmap as bm
from backendmap import adapters, checkpoint
from tests.entry_points.torchao.layers import WEIGHT_ONLY, quantized
from tests.support.processes import python, python_without

pytestmark = pytest.mark.filterwarnings("ignore::backendmap.LossyWriteWarning")
DYNAMIC = ao.Int8DynamicActivationInt8WeightConfig()
CONFIGS = WEIGHT_ONLY | {
    "dynamic": DYNAMIC,
    "reduced": ao.Int8DynamicActivationInt8WeightConfig(reduce_range=True),
    "static": ao.Int8StaticActivationInt8WeightConfig(
        act_quant_scale=torch.full((1, 1), 0.03), granularity=ao.PerTensor()
    ),
}


def linear(seed=0, **options):
    torch.manual_seed(seed)
    return nn.Linear(8, 6, **options)


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.LayerNorm(12), nn.Linear(12, 4, bias=False))


def holding(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def assert_same_weight(found, expected):
    (names, settings), other = found.__tensor_flatten__(), expected.__tensor_flatten__()
    assert (type(found), names, settings) == (type(expected), *other)
    for name in names:
        assert torch.equal(*(getattr(each, name).float() for each in (found, expected))), name


@pytest.mark.parametrize(
    ("config", "label"), [("int8", "int8"), ("float8", "float8_e4m3fn"), ("dynamic", "int8")]
)
def test_a_quantised_model_is_recognised(config, label):
    model = quantized(net(), CONFIGS[config])
    info = bm.describe(model[0])
    assert (bm.detect(model), bm.detect(model[1])) == ("torchao", "hf")
    assert (info.kind, info.quantization, info.shapes["weight"]) == ("linear", label, (12, 8))
    state = bm.full_state_dict(model)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert torch.equal(state["0.weight"], model[0].weight.dequantize())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("config", CONFIGS)
def test_a_write_gives_what_the_config_would(config, dtype):
    layer, other = (linear(seed, dtype=dtype, bias=False) for seed in (0, 1))
    weight = quantized(layer, CONFIGS[config]).weight
    with pytest.warns(bm.LossyWriteWarning):
        bm.write(layer, "weight", other.weight)
    assert layer.weight is weight
    assert_same_weight(weight, quantized(other, CONFIGS[config]).weight)


@pytest.mark.parametrize(
    "quantize",
    [
        lambda w: ao.Int8Tensor.from_hp(w, ao.PerRow(), ao.MappingType.ASYMMETRIC),
        lambda w: ao.Float8Tensor.from_hp(w, granularity=ao.PerBlock((2, 4))),
        lambda w: ao.Float8Tensor.from_hp(w.T.contiguous(), granularity=ao.PerRow()).t(),
    ],
    ids=["asymmetric", "blocks", "transposed"],
)
def test_a_write_keeps_what_no_config_gives(quantize):
    torch.manual_seed(0)
    layer, values = holding(quantize(torch.rand(6, 8))), torch.rand(6, 8)
    bm.write(layer, "weight", values)
    assert torch.equal(bm.read(layer), quantize(values).dequantize())


def test_the_factor_of_smoothquant_is_part_of_the_weight():
    values, factor = linear().weight.detach(), torch.linspace(0.5, 2, 8)
    layer = holding(ao.Int8Tensor.from_hp(values, ao.PerRow(), act_pre_scale=factor))
    assert_close(bm.read(layer), layer(torch.eye(8)).T)
    bm.write(layer, "weight", values)
    assert_close(layer(torch.eye(8)).T, values, rtol=0, atol=0.01)


def test_a_stack_of_experts_is_read_and_written():
    experts, values = nn.Module(), torch.randn(3, 6, 8)
    experts.up = nn.Parameter(torch.ones(3, 6, 8))
    config = ao.Float8WeightOnlyConfig(set_inductor_config=False)
    ao.quantize_(experts, ao.FqnToConfig({"up": config}), filter_fn=None)
    bm.write(experts, "up", values)
    assert torch.equal(bm.read(experts, "up"), ao.Float8Tensor.from_hp(values).dequantize())
    assert repr(bm.convert(experts, to="hf")) == "Module()"


@pytest.mark.parametrize("implementation", ["int8", "float8"])
def test_a_row_of_zeros_stays_zeros(implementation):
    layer = linear()
    layer.weight.data[1] = 0
    assert not bm.read(bm.convert(layer, "torchao", implementation=implementation))[1].any()
    bm.write(layer, "weight", torch.zeros(6, 8))
    assert torch.equal(layer(torch.ones(8)), layer.bias)


@pytest.mark.parametrize("config", ["int8", "int8-tensor", "float8", "float8-tensor"])
def test_convert_quantises_as_the_config_does(config):
    name, _, granularity = config.partition("-")
    options = {"granularity": granularity or "row"}
    model = bm.convert(net(), "torchao", implementation=name, implementation_config=options)
    assert_same_weight(model[0].weight, quantized(net(), CONFIGS[config])[0].weight)


@pytest.mark.parametrize("way", ["quantize_", "convert"])
def test_converted_back_a_model_has_nothing_of_torchao(way):
    model, x = net(), torch.randn(3, 8)
    model[0].note = "mine"
    model = quantized(model) if way == "quantize_" else bm.convert(model, to="torchao")
    output = model(x)
    bm.convert(model, to="hf")
    assert_close(model(x), output)
    assert (repr(model), model[0].note) == (repr(net()), "mine")
    assert b"torchao" not in pickle.dumps(model)
    assert b"backendmap" not in pickle.dumps(model)


def test_a_model_that_was_cast_converts_back_in_its_new_dtype():
    model = bm.convert(quantized(net()).bfloat16(), to="hf")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_another_implementation_is_not_ignored():
    with pytest.raises(ValueError, match="0 is on 'torchao' already"):
        bm.convert(quantized(net()), to="torchao", implementation="float8")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("config", ["int8-group", "float8", "dynamic"])
def test_a_run_resumes_on_the_same_quantised_weights(tmp_path, config, dtype):
    model, resumed = (quantized(linear(dtype=dtype), CONFIGS[config]) for _ in range(2))
    checkpoint.save(tmp_path / "run", model)
    checkpoint.load(tmp_path / "run", resumed)
    assert_same_weight(resumed.weight, model.weight)


@pytest.mark.parametrize("trains", ["a LoRA", "the rest"])
def test_a_gradient_that_a_quantised_input_would_drop_is_refused(trains):
    model, x = quantized(net(), DYNAMIC), torch.randn(3, 8)
    output = model(x)
    if trains == "a LoRA":
        adapters.add_lora(model, ["0", "2"], r=2)
    else:
        bm.optimizer(model, torch.optim.SGD, lr=0.1)
    assert torch.equal(copy.deepcopy(model)(x), output)
    with pytest.raises(NotImplementedError, match=r"the input of 2\.weight.*weight-only"):
        model(x).sum().backward()
    bm.convert(model, to="hf")(x).sum().backward()


def test_a_lora_trains_on_the_last_layer_that_quantises_its_input():
    model = adapters.add_lora(quantized(net(), DYNAMIC), ["2"], r=2)
    model(torch.randn(3, 8)).sum().backward()
    assert model[2].lora_B.grad.any()


OTHERS = {
    "IntxUnpackedToInt8Tensor": lambda w: ao.IntxUnpackedToInt8Tensor.from_hp(
        w, (1, 32), torch.int4
    ),
    "MXTensor": lambda w: MXTensor.to_mx(w, torch.float8_e4m3fn),
    "NF4Tensor": to_nf4,
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_tensor_of_torchao_is_refused_by_name(tmp_path, name):
    model = nn.Sequential(holding(OTHERS[name](torch.randn(128, 128))))
    for use in (
        bm.full_state_dict,
        lambda model: bm.write(model, "0.weight", torch.ones(128, 128)),
        lambda model: bm.convert(model, to="hf"),
        lambda model: checkpoint.save(tmp_path / "run", model),
        adapters.add_lora,
    ):
        with pytest.raises(NotImplementedError, match=f"Linear.weight is torchao's {name}"):
            use(model)


@pytest.mark.thorough
def test_a_native_model_imports_nothing_of_torchao():
    code = """
        import sys, torch, backendmap as bm
        bm.full_state_dict(bm.convert(torch.nn.Linear(2, 2).bfloat16(), to="hf"))
        print([name for name in sys.modules if "torchao" in name])
        import torchao
        bm.describe(torch.nn.Linear(2, 2).bfloat16())
        print("backendmap_torchao.plugin" in sys.modules)
    """
    assert python(code).splitlines() == ["[]", "False"]


def test_without_the_plugin_a_quantised_weight_is_refused(tmp_path):
    code = """
        import torch, backendmap as bm
        from backendmap import adapters, checkpoint
        from torchao import quantization as ao
        from torchao.quantization.quantize_.workflows import to_nf4
        w = torch.randn(128, 128)
        for weight in (ao.Int8Tensor.from_hp(w, ao.PerRow()), to_nf4(w)):
            layer = torch.nn.Linear(128, 128)
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
            for use in (
                bm.describe,
                bm.read,
                lambda layer: bm.write(layer, "weight", w),
                lambda layer: bm.convert(layer, to="hf"),
                lambda layer: checkpoint.save("run", layer),
                lambda layer: adapters.add_lora(torch.nn.Sequential(layer)),
            ):
                try:
                    use(layer)
                except NotImplementedError as error:
                    print(error)
    """
    message = python_without(["backendmap_torchao"], tmp_path, code)
    assert message.count("Install the plugin backendmap-torchao") == 12
