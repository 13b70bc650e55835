import copy
import warnings

import bitsandbytes as bnb
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import parallelize
from tests.support import contract, mixtures, models
from tests.support.processes import python_without
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::backendmap.LossyWriteWarning")
each_width = pytest.mark.parametrize("implementation", ["4bit", "8bit"])


def build(*sizes, **options):
    return bm.BackendMapping("bitsandbytes").build("linear", *sizes, **options)


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_a_packed_column_has_its_logical_shape():
    layer = bnb.nn.Linear4bit(64, 32, quant_type="nf4")
    whole = layer.weight.detach().clone()
    assert bm.describe(layer).quantization is None
    assert layer.to("cpu").weight.shape == (1024, 1)
    facts = bm.describe(layer)
    assert (facts.in_features, facts.out_features, facts.dtype) == (64, 32, torch.float32)
    assert (facts.backend, facts.quantization) == ("bitsandbytes", "nf4")
    assert 0 < error(bm.read(layer), whole) < 0.15


@each_width
def test_a_write_says_that_it_is_lossy_before_it_changes_anything(implementation):
    layer = build(64, 32, implementation=implementation)
    before, value = bm.read(layer), torch.randn(32, 64)
    with warnings.catch_warnings():
        warnings.simplefilter("error", bm.LossyWriteWarning)
        bm.write(layer, "bias", torch.ones(32))
        with pytest.raises(bm.LossyWriteWarning, match=r"weight is quantised to (nf4|int8).*lossy"):
            bm.write(layer, "weight", value)
    with pytest.raises(ValueError, match="not finite"):
        bm.write(layer, "weight", value.index_fill(0, torch.tensor(3), torch.nan))
    assert_close(bm.read(layer), before, rtol=0, atol=0)
    for scale in (1, 1e6, 1e-9):
        bm.write(layer, "weight", value * scale)
        assert (
            0 < error(bm.read(layer), value * scale) < {"4bit": 0.12, "8bit": 0.01}[implementation]
        )
    bm.write(layer, "weight", torch.zeros(32, 64))
    assert not bm.read(layer).any()


@each_width
def test_bitsandbytes_saves_and_copies_what_was_written(implementation):
    layer, x = build(64, 32, implementation=implementation), torch.randn(2, 64)
    layer(x)
    before = copy.deepcopy(layer.state_dict())
    bm.write(layer, "weight", torch.randn(32, 64))
    changed = [name for name, value in layer.state_dict().items() if not value.equal(before[name])]
    assert (
        changed == {"4bit": ["weight", "weight.absmax"], "8bit": ["weight", "SCB"]}[implementation]
    )
    assert_close(bm.convert(copy.deepcopy(layer), to="hf")(x), layer(x))


@pytest.mark.parametrize("nested", [True, False])
def test_a_weight_that_eval_mode_repacked_reads_and_writes(nested):
    layer = bnb.nn.LinearNF4(128, 64, compress_statistics=nested).to("cpu")
    before = bm.read(layer)
    # What the layer does by itself on a CPU with AVX512-BF16.
    layer.weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(
        layer.weight.data, layer.weight.quant_state
    )
    assert bm.read(layer).dtype == torch.float32
    assert_close(bm.read(layer), before, rtol=2**-8, atol=0)  # Its scales are now in bfloat16.
    bm.write(layer, "weight", 2 * before)
    x = torch.randn(2, 128)
    assert_close(layer(x), functional.linear(x, bm.read(layer), layer.bias))
    assert error(bm.read(layer), 2 * before) < 0.01


def test_a_float_weight_of_an_8_bit_layer_is_exact_and_reaches_its_cache():
    layer, x = (
        bnb.nn.Linear8bitLt(64, 32, bias=False).eval().requires_grad_(False),
        torch.randn(2, 64),
    )
    layer(x)
    bm.write(layer, "weight", value := torch.randn(32, 64))
    assert_close(bm.read(layer), value, rtol=0, atol=0)
    assert error(layer(x), x @ value.T) < 0.03


def test_options_reach_the_quantiser_and_bad_ones_are_named():
    options = {"quant_type": "fp4", "blocksize": 128, "compress_statistics": True}
    state = build(64, 32, implementation_config=options).weight.quant_state
    assert (state.quant_type, state.blocksize, state.nested) == ("fp4", 128, True)
    with pytest.raises(ValueError, match=r"quant_type: .*'nf4' or 'fp4', found 'int4'"):
        build(64, 32, implementation_config={"quant_type": "int4"})
    with pytest.raises(ValueError, match="cannot quantise float64"):
        build(64, 32, dtype=torch.float64)


@each_width
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_converted_transformer_computes_with_what_read_gives(name, implementation):
    model = bm.convert(models.transformer(name), "bitsandbytes", implementation=implementation)
    assert type(model.get_output_embeddings()) is nn.Linear  # It is tied.
    plain = models.transformer(name)
    plain.load_state_dict(bm.full_state_dict(model))
    found, expected = (m(models.batch(0), labels=models.batch(0)).logits for m in (model, plain))
    assert error(found, expected) < {"4bit": 1e-5, "8bit": 0.03}[implementation]


@pytest.mark.parametrize("setting", ["load_in_4bit", "load_in_8bit"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_transformers_quantised_comes_back_native(tmp_path, setting, dtype):
    plain = models.transformer("llama").to(dtype)
    plain.save_pretrained(tmp_path)
    quantization = transformers.BitsAndBytesConfig(**{setting: True})
    model = type(plain).from_pretrained(
        tmp_path, quantization_config=quantization, device_map="cpu"
    )
    assert bm.detect(model) == "bitsandbytes"
    state = bm.full_state_dict(model)
    assert list(state) == list(plain.state_dict())
    assert max(error(state[name], value) for name, value in plain.state_dict().items()) < 0.2
    plain.load_state_dict(state)
    back = bm.convert(model, to="hf")
    assert [type(m) for m in back.modules()] == [type(m) for m in plain.modules()]
    assert_close(back.state_dict(), plain.state_dict())
    assert back(models.batch(0)).logits.dtype == dtype


@each_width
def test_a_model_that_was_cast_comes_back_in_its_new_dtype(implementation):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False))
    tiny = model[1].weight.data.mul_(1e-8).clone()
    bm.convert(model, "bitsandbytes", implementation=implementation).bfloat16()
    assert {p.dtype for p in bm.convert(model, "hf").parameters()} == {torch.bfloat16}
    assert error(model[1].weight, tiny) < 0.2


@pytest.mark.parametrize("cls", [bnb.nn.Embedding4bit, bnb.nn.Embedding8bit])
def test_a_quantised_embedding_reads_and_writes_but_does_not_convert(cls):
    layer = cls(5, 64).to("cpu")
    bm.write(layer, "weight", value := torch.randn(5, 64))
    assert error(bm.read(layer), value) < 0.2
    assert_close(layer(torch.arange(5)), bm.read(layer))
    with pytest.raises(NotImplementedError, match="cannot stand in for"):
        bm.convert(layer, to="hf")


def test_a_kind_without_builders_goes_through_the_registry_too():
    mapping = bm.BackendMapping("bitsandbytes")
    assert mapping.build("layer_norm", 4, eps=0.5, implementation="default").eps == 0.5
    with pytest.raises(ValueError, match="Unknown key 'eps'"):
        mapping.build("layer_norm", 4, implementation_config={"eps": 0.5})


@on_ranks("bitsandbytes", 2)
def test_ranks_that_quantised_different_weights_cannot_train():
    torch.manual_seed(bm.rank())
    with pytest.raises(ValueError, match="quantise the same values"):
        bm.optimizer(build(64, 32), torch.optim.SGD, lr=0.1)


def test_without_the_plugin_a_packed_weight_is_refused(tmp_path):
    code = """
        import bitsandbytes as bnb, backendmap as bm
        eight = bnb.nn.Linear8bitLt(64, 32, has_fp16_weights=False)
        for layer in (bnb.nn.Linear4bit(64, 32), eight):
            try:
                bm.describe(layer.to("cpu"))
            except NotImplementedError as error:
                print(error)
    """
    message = python_without(["backendmap_bitsandbytes"], tmp_path, code)
    assert message.count("Install the plugin backendmap-bitsandbytes") == 2


@on_ranks("bitsandbytes", 2)
def test_tensor_parallelism_is_refused():
    contract.parallelize_refuses_the_backend_but_not_a_plain_model("bitsandbytes")


@on_ranks("bitsandbytes", 2)
def test_expert_parallelism_is_refused_for_quantised_experts():
    model = mixtures.toy("list").float()
    for expert in model.last.experts:
        expert[0] = build(mixtures.WIDTH, 7, implementation="8bit")
    with pytest.raises(
        NotImplementedError, match=r"ep=2, since last.experts.0.0.weight is quantised"
    ):
        parallelize(model, dp=2, ep=2, example_inputs=mixtures.toy_inputs())
