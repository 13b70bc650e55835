"""A model that transformers has quantised with torchao trains a LoRA as a plain one does."""

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.integrations.transformers import from_pretrained
from backendmap.parallel import parallelize
from tests.entry_points.torchao.layers import WEIGHT_ONLY, for_tests, quantized
from tests.support import models
from tests.support.habits import assert_steps_alike
from tests.support.ranks import on_cpu_ranks, on_ranks
from tests.support.saved import on_first_rank

pytestmark = pytest.mark.filterwarnings("ignore::backendmap.LossyWriteWarning")
Auto = transformers.AutoModelForCausalLM
TARGETS = ["q_proj", "down_proj"]


def load(folder, config, **options):
    """Return the quantised model, and a plain one with the values that torchao dequantises."""
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "vocab_size": 53}
    torch.manual_seed(0)
    plain = Auto.from_config(
        transformers.Qwen2Config(num_attention_heads=2, num_key_value_heads=1, **sizes)
    )
    on_first_rank(lambda: plain.save_pretrained(folder))
    config = transformers.TorchAoConfig(for_tests(WEIGHT_ONLY[config]))
    model = Auto.from_pretrained(folder, quantization_config=config, **options).train()
    plain.load_state_dict({name: value.dequantize() for name, value in model.state_dict().items()})
    return model, plain.to(bm.device())


def add_lora(model, whose):
    torch.manual_seed(0)
    if whose == "ours":
        return adapters.add_lora(model, TARGETS, r=2, also_train=["norm"])
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=TARGETS))


@on_ranks("hf", 3)
@pytest.mark.parametrize(
    ("config", "whose", "order"),
    [
        ("int8", "ours", "after"),
        pytest.param("float8", "ours", "before", marks=pytest.mark.thorough),
        pytest.param("int8", "peft", "before", marks=pytest.mark.thorough),
        pytest.param("float8", "peft", "after", marks=pytest.mark.thorough),
    ],
)
def test_a_lora_trains_under_dp_and_is_saved_and_merged(tmp_path, config, whose, order):
    model, plain = load(tmp_path / "base", config)
    if order == "before":
        model = parallelize(add_lora(model.to(bm.device()), whose), dp=3)
    else:
        model = add_lora(parallelize(model, dp=3), whose)
    assert bm.detect(model) == "torchao"
    plain = add_lora(plain, whose)
    assert_steps_alike(model, plain, steps=2)
    ids = models.batch(0)
    checkpoint.save(tmp_path / "run", model)
    checkpoint.load(tmp_path / "run", model)
    assert_close(model(ids).logits, plain(ids).logits)
    if whose == "ours":
        adapters.save(model, tmp_path / "lora")
        other = adapters.load(load(tmp_path / "other", config)[1], tmp_path / "lora")
        assert_close(other(ids).logits, plain(ids).logits)
        name = "model.layers.1.mlp.down_proj"
        expected = quantized(adapters.merge(plain).get_submodule(name), WEIGHT_ONLY[config])
        merged = bm.convert(adapters.merge(model), to="hf").get_submodule(name)
        assert_close(merged.weight, expected.weight.dequantize())


@pytest.mark.thorough
@on_ranks("hf", 3)
@pytest.mark.parametrize("config", ["int8", "float8"])
def test_from_pretrained_quantises_as_transformers_does(tmp_path, config):
    # CUDA rounds some weights the other way than the CPU does.
    device_map = bm.device() if bm.device().type == "cuda" else None
    theirs, plain = load(tmp_path / "base", config, device_map=device_map)
    wanted = {"quantization_config": theirs.config.quantization_config}
    model = add_lora(from_pretrained(tmp_path / "base", **wanted).train(), "ours")
    assert (bm.detect(model), bm.parallel_dims(model).size("dp")) == ("torchao", 3)
    on_first_rank(lambda: theirs.save_pretrained(tmp_path / "quantised"))
    stored = from_pretrained(tmp_path / "quantised")
    assert bm.detect(stored) == "torchao"
    assert_close(stored(models.batch(0)).logits, plain(models.batch(0)).logits)
    assert_steps_alike(model, add_lora(plain, "ours"), steps=2)
    with pytest.raises(NotImplementedError, match="torchao has quantised cannot take tp=3"):
        from_pretrained(tmp_path / "base", tp=3, **wanted)


@pytest.mark.thorough
@on_ranks("hf", 3)
@pytest.mark.parametrize("config", ["int8", "float8"])
def test_in_mixed_precision_a_lora_gets_the_gradients_of_autocast(tmp_path, config):
    model, plain = load(tmp_path, config)
    model = parallelize(model, dp=3, precision="bf16-mixed")
    model, plain, ids = add_lora(model, "ours"), add_lora(plain, "ours"), models.batch(0)
    model(models.mine(ids), labels=models.mine(ids)).loss.backward()
    with torch.autocast(bm.device().type, torch.bfloat16):
        expected = plain(ids, labels=ids).loss
    expected.backward()
    ours, theirs = (each.model.layers[0].self_attn.q_proj.lora_B.grad for each in (model, plain))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()  # bfloat16 rounds by 0.4% each time.


@on_cpu_ranks("hf", 3)
def test_other_axes_different_weights_and_dtensors_are_refused(tmp_path):
    for axis in ("tp", "cp", "pp"):
        with pytest.raises(NotImplementedError, match=rf"{axis}(=3, since| cannot) .*quantised"):
            parallelize(load(tmp_path / axis, "int8")[0], **{axis: 3})
    torch.manual_seed(bm.rank())
    layer = quantized(nn.Linear(8, 8), WEIGHT_ONLY["float8"])
    with pytest.raises(ValueError, match="differ in parallelize"):
        parallelize(nn.Sequential(layer), dp=3)
    mesh = init_device_mesh("cpu", (3,))
    layer.weight = nn.Parameter(DTensor.from_local(layer.weight, mesh), requires_grad=False)
    with pytest.raises(NotImplementedError, match="a DTensor of torchao's Float8Tensor"):
        bm.read(layer)


@on_ranks("hf", 2, devices=["sim", "gpu"])
@pytest.mark.thorough
@pytest.mark.parametrize("made", ["by convert", "before convert", "before parallelize"])
def test_the_scales_move_to_the_device(made):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 6))
    model = model if made == "by convert" else quantized(model)
    model = bm.convert(model, to="torchao") if "convert" in made else parallelize(model, dp=2)
    assert {model[0].weight.qdata.device, model[0].weight.scale.device} == {bm.device()}
    with pytest.warns(bm.LossyWriteWarning):
        bm.write(model, "0.weight", torch.ones(6, 8))
    assert_close(model(torch.ones(8).to(bm.device())), 8 + model[0].bias, rtol=0.01, atol=0)


@pytest.mark.thorough
def test_a_dequantised_model_is_exported_as_a_plain_one(tmp_path):
    model, plain = load(tmp_path / "base", "int8")
    bm.convert(model, to="hf").save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "plain/config.json").read_text()
    assert_close(Auto.from_pretrained(tmp_path / "plain").state_dict(), plain.state_dict())
