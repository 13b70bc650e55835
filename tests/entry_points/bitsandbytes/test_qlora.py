"""A LoRA on a quantised base trains on several ranks as in one process."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.integrations.transformers import from_pretrained
from backendmap.parallel import parallelize
from tests.support import models
from tests.support.habits import assert_steps_alike, on_layouts
from tests.support.ranks import on_ranks
from tests.support.saved import on_first_rank

pytestmark = pytest.mark.filterwarnings("ignore::backendmap.LossyWriteWarning")
Auto = transformers.AutoModelForCausalLM
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
DOUBLE_QUANT = FOUR_BITS | {"bnb_4bit_use_double_quant": True}


def store(folder):
    """Qwen2's projections have biases."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    model = Auto.from_config(transformers.Qwen2Config(vocab_size=53, **sizes, **heads))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    on_first_rank(lambda: model.save_pretrained(folder))


def quantized(folder, load=None, bits=FOUR_BITS, **options):
    config = transformers.BitsAndBytesConfig(**bits)
    options = options if load else {"device_map": {"": bm.device()}}
    return (load or Auto.from_pretrained)(folder, quantization_config=config, **options).train()


def add_lora(model, whose, bias="all"):
    torch.manual_seed(0)
    if whose == "ours":
        return adapters.add_lora(model, ["q_proj", "down_proj"], r=2, also_train=["norm"])
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], bias=bias)
    return peft.get_peft_model(model, config)


def assert_trains_alike(folder, layout, whose, order, bits=FOUR_BITS):
    store(folder)
    plain = add_lora(quantized(folder, bits=bits), whose)
    if order == "before":
        model = parallelize(add_lora(quantized(folder, bits=bits), whose), **layout)
    else:
        model = add_lora(quantized(folder, from_pretrained, bits, **layout), whose)
    before = bm.full_state_dict(plain)
    with torch.no_grad():
        model.eval()(models.batch(0))
    # `assert_same_state` compares state dicts, in which bitsandbytes packs its weights.
    plain.state_dict = lambda: bm.full_state_dict(plain)
    assert_steps_alike(model.train(), plain, steps=3)
    after = bm.full_state_dict(model)
    assert all(after[name].ne(before[name]).any() for name in after if "lora_" in name)
    return model, plain


@on_layouts("dp", backends=("hf",))
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("whose", ["ours", "peft"])
def test_a_lora_on_four_bits_trains_as_in_one_process(tmp_path, layout, whose, order):
    model, plain = assert_trains_alike(tmp_path / "base", layout, whose, order)
    assert bm.detect(model) == "bitsandbytes"
    ids = models.batch(0)
    assert_close(copy.deepcopy(model)(ids).logits, plain(ids).logits)
    checkpoint.save(tmp_path / "run", model)
    checkpoint.load(tmp_path / "run", model)
    assert_close(model(ids).logits, plain(ids).logits)


@pytest.mark.thorough
@on_layouts({"dp": 3}, backends=("hf",))
@pytest.mark.parametrize("whose", ["ours", "peft"])
@pytest.mark.parametrize("bits", [DOUBLE_QUANT, {"load_in_8bit": True}], ids=["double", "8bit"])
def test_it_trains_alike_on_other_formats(tmp_path, layout, whose, bits):
    assert_trains_alike(tmp_path, layout, whose, "after", bits)


@pytest.mark.thorough
@on_layouts("dp", backends=("hf",))
@pytest.mark.parametrize("whose", ["ours", "peft"])
def test_in_mixed_precision_the_gradients_are_those_under_autocast(tmp_path, layout, whose):
    store(tmp_path)
    bits = FOUR_BITS | {"bnb_4bit_compute_dtype": torch.bfloat16}
    model = quantized(tmp_path, from_pretrained, bits, precision="bf16-mixed")
    model, plain = (add_lora(m, whose, "none") for m in (model, quantized(tmp_path, bits=bits)))
    ids = models.batch(0)
    model.gradient_checkpointing_enable()
    model(models.mine(ids), labels=models.mine(ids)).loss.backward()
    with torch.autocast(bm.device().type, torch.bfloat16):
        loss = plain(ids, labels=ids).loss
    loss.backward()
    found, expected = (
        torch.cat([p.grad.flatten() for name, p in each.named_parameters() if "lora_" in name])
        for each in (model, plain)
    )
    # A few roundings to bfloat16, of 0.4% each.
    assert (found - expected).norm() < 0.02 * expected.norm()


@on_ranks("hf", 2)
@pytest.mark.parametrize("bits", [FOUR_BITS, {"load_in_8bit": True}], ids=["4bit", "8bit"])
def test_a_quantised_model_is_saved_packed_and_loads_again(tmp_path, bits):
    store(tmp_path)
    model, plain = quantized(tmp_path, from_pretrained, bits), quantized(tmp_path, bits=bits)
    model.save_pretrained(tmp_path / "ours")
    on_first_rank(lambda: plain.save_pretrained(tmp_path / "theirs"))
    ours, theirs = (tmp_path / "ours", tmp_path / "theirs")
    assert_close(*(load_file(each / "model.safetensors") for each in (ours, theirs)))
    assert (ours / "config.json").read_text() == (theirs / "config.json").read_text()
    assert_close(*(m.train()(models.batch(0)).logits for m in (from_pretrained(ours), plain)))
    with pytest.raises(NotImplementedError, match="without state_dict="):
        model.save_pretrained(ours, state_dict=bm.full_state_dict(model))


@on_ranks("hf", 2)
def test_other_axes_and_different_weights_are_refused(tmp_path):
    store(tmp_path)
    with pytest.raises(NotImplementedError, match="cannot take tp=2"):
        quantized(tmp_path, from_pretrained, tp=2)
    with pytest.raises(NotImplementedError, match=r"with cp=2, since .* is quantised"):
        parallelize(quantized(tmp_path), cp=2)
    torch.manual_seed(bm.rank())
    model = bm.convert(torch.nn.Sequential(torch.nn.Linear(8, 8)), to="bitsandbytes")
    with pytest.warns(bm.LossyWriteWarning):
        bm.write(model, "0.weight", torch.randn(8, 8))
    with pytest.raises(ValueError, match="differ in parallelize"):
        parallelize(model, dp=2)


@on_ranks("hf", 2)
@pytest.mark.parametrize("whose", ["ours", "peft"])
def test_a_transfer_merges_into_the_dequantised_weights_and_quantises_for_a_target(whose, tmp_path):
    store(tmp_path)
    source = add_lora(quantized(tmp_path), whose, bias="none")
    for name, parameter in source.named_parameters():
        if "lora_B" in name:
            torch.nn.init.constant_(parameter, 0.1)
    target = parallelize(Auto.from_pretrained(tmp_path).to(bm.device()), tp=2)
    bm.transfer(source, target, merge_adapters=True)
    ids = models.batch(0)
    assert_close(target(ids).logits, source(ids).logits)

    packed, expected = quantized(tmp_path), quantized(tmp_path)
    bm.load_full_state_dict(expected, bm.full_state_dict(target))
    with pytest.warns(bm.LossyWriteWarning):
        bm.transfer(target, packed)
    assert packed(ids).logits.equal(expected(ids).logits)


@pytest.mark.parametrize(
    "bits", [FOUR_BITS, pytest.param({"load_in_8bit": True}, marks=pytest.mark.thorough)]
)
def test_a_dequantised_model_is_exported_as_a_plain_one(tmp_path, bits):
    store(tmp_path / "base")
    model = quantized(tmp_path / "base", bits=bits)
    values = bm.full_state_dict(model)
    bm.convert(model, to="hf").float().save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "plain/config.json").read_text()
    assert_close(Auto.from_pretrained(tmp_path / "plain").state_dict(), values)
