"""Float8 folders give weight times scale, and other quantised ones are refused by name."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from backendmap import checkpoint, convert
from backendmap.checkpoint import CheckpointError, reading
from backendmap.integrations.transformers import from_pretrained
from backendmap.layout.boxes import Box
from backendmap.parallel import parallelize
from tests.checkpoint.test_formats import cli
from tests.support import folders, models, saved
from tests.support.folders import EXACT
from tests.support.oracle import assert_same_state
from tests.support.ranks import on_cpu_ranks

FP8 = torch.float8_e4m3fn
Auto = transformers.AutoModelForCausalLM
UP = "model.layers.0.mlp.up_proj"


def store(folder, name="llama", **sizes):
    """Save a model whose weights blocks of 4 by 8 divide, as transformers needs."""
    sizes |= {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 19}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **sizes, **heads, pad_token_id=0)
    Auto.from_config(config).save_pretrained(folder)


def plain_copy(folder, values, dtype=torch.float32):
    """The model that transformers loads if the same values are stored unquantised."""
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    cls = type(Auto.from_config(config))
    return cls.from_pretrained(None, config=config, state_dict=values, dtype=dtype)


def assert_all_give(folder, expected):
    checkpoint.load(folder, model := folders.blank(expected))
    assert_same_state(model, expected, **EXACT)
    assert_same_state(model := from_pretrained(folder, dtype=expected.dtype), expected, **EXACT)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(
    ("name", "block", "scale_dtype", "dtype"),
    [
        ("llama", (4, 8), torch.float32, torch.float32),
        ("llama", (1, 8), torch.uint8, torch.float32),
        ("llama", (4, 8), torch.float8_e8m0fnu, torch.bfloat16),
        ("llama", None, torch.bfloat16, torch.float32),
        ("mixtral", (4, 8), torch.float32, torch.bfloat16),
    ],
)
def test_float8_gives_the_weights_of_transformers(tmp_path, name, block, scale_dtype, dtype):
    store(tmp_path, name)

    def chosen(key, weight):
        return folders.is_in_a_layer(key, weight) and "o_proj" not in key

    values = folders.to_float8(
        tmp_path, block, scale_dtype, chosen, modules_to_not_convert=["o_proj"]
    )
    assert_all_give(tmp_path, expected := plain_copy(tmp_path, values, dtype))
    # In 5.16, transformers' own dequantisation raises on these models.
    if not transformers.__version__.startswith("5.16."):
        settings = transformers.FineGrainedFP8Config(dequantize=True)
        theirs = Auto.from_pretrained(tmp_path, dtype=dtype, quantization_config=settings)
        assert_same_state(theirs, expected, **EXACT)


@pytest.mark.parametrize(
    ("name", "fused"), [("llama", False), ("mixtral", False), ("mixtral", True)]
)
def test_the_last_block_may_be_short(tmp_path, name, fused):
    """24 columns in blocks of 16 are not two blocks of 12."""
    models.transformer(name).save_pretrained(
        folder := tmp_path / "a", save_original_format=not fused
    )
    values = folders.to_float8(folder, (7, 16), chosen=lambda k, w: "layers" in k and w.dim() > 1)
    assert_close(dict(checkpoint.read(folder)), values, **EXACT)
    assert_all_give(folder, expected := plain_copy(folder, values))
    assert "times their scales" in cli("convert", folder, tmp_path / "b", "--to", "hf")
    assert "quantization_config" not in (tmp_path / "b/config.json").read_text()
    assert_same_state(Auto.from_pretrained(tmp_path / "b"), expected, **EXACT)


@on_cpu_ranks("hf", 3)
@pytest.mark.parametrize(
    ("name", "layout"),
    [("llama", {"tp": 3}), ("mixtral", {"dp": 3}), ("mixtral", {"dp": 3, "ep": 3})],
)
def test_shards_that_cut_through_blocks_get_their_scales(tmp_path, name, layout):
    source = models.transformer(name)
    saved.on_first_rank(lambda: source.save_pretrained(tmp_path))
    saved.on_first_rank(
        lambda: torch.save(folders.to_float8(tmp_path, (7, 16)), tmp_path / "values")
    )
    expected = plain_copy(tmp_path, torch.load(tmp_path / "values"))
    assert_same_state(from_pretrained(tmp_path, **layout), expected, **EXACT)
    checkpoint.load(tmp_path, model := parallelize(source, **layout))
    assert_same_state(model, expected, **EXACT)


@pytest.mark.thorough
@on_cpu_ranks("bmt", 2)
def test_float8_loads_onto_bmtrain(tmp_path):
    saved.on_first_rank(lambda: models.transformer("llama").save_pretrained(tmp_path))
    saved.on_first_rank(
        lambda: torch.save(folders.to_float8(tmp_path, (7, 16)), tmp_path / "values")
    )
    expected = plain_copy(tmp_path, torch.load(tmp_path / "values"))
    assert_same_state(from_pretrained(tmp_path, "bmt"), expected, **EXACT)
    checkpoint.load(tmp_path, model := convert(models.transformer("llama"), to="bmt"))
    assert_same_state(model, expected, **EXACT)


def test_a_box_of_a_large_weight_is_read_from_its_own_rows(tmp_path):
    save_file({"weight": torch.empty(2100, 1030)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    values = folders.to_float8(tmp_path, (128, 128), chosen=lambda *_: True)["weight"]
    (tmp_path / "config.json").unlink()
    stored = reading.open_checkpoint(tmp_path).weights["weight"]
    box = Box((700, 0), (1100, 1030))
    assert_close(stored.read(box), values[700:1800], **EXACT)
    assert sum(stop - start for _, start, stop in stored.spans(box)) == 1100 * 1030 + 10 * 9 * 4


@pytest.mark.parametrize("scale", ["scale", "qscale_weight", "weight_scale"])
def test_scales_have_other_names_and_those_of_activations_are_dropped(tmp_path, scale):
    store(tmp_path)
    values = folders.to_float8(tmp_path, (4, 8), activation_scheme="static")
    folders.edit_weights(
        tmp_path,
        lambda stored: (
            {key.replace("weight_scale_inv", scale): t for key, t in stored.items()}
            | {f"{UP}.activation_scale": torch.tensor(3.0)}
        ),
    )
    assert_close(dict(checkpoint.read(tmp_path)), values, **EXACT)


def test_without_a_config_a_weight_that_lacks_the_scales_of_the_others_is_refused(tmp_path):
    codes = {f"{number}.weight": torch.ones(2, 2).to(FP8) for number in (0, 1)}
    save_file(codes | {"0.weight_scale_inv": torch.ones(1, 1)}, file := tmp_path / "a.safetensors")
    with pytest.raises(CheckpointError, match=r"lacks the scales of '1\.weight'"):
        checkpoint.load(file, nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in codes)))


def test_weights_that_were_only_cast_to_float8_are_cast_back(tmp_path):
    store(tmp_path)
    folders.edit_weights(tmp_path, lambda stored: {key: t.to(FP8) for key, t in stored.items()})
    assert_all_give(tmp_path, Auto.from_pretrained(tmp_path, dtype=torch.float32))


def assert_all_refuse(folder, model, message, *, but_from_pretrained=False):
    before = saved.snapshot(model)
    for strict in (True, False):
        with pytest.raises(CheckpointError, match=message):
            checkpoint.load(folder, model, strict=strict)
    saved.assert_unchanged(before, model)
    with pytest.raises(CheckpointError, match=message):
        dict(checkpoint.read(folder))
    if not but_from_pretrained:
        with pytest.raises((CheckpointError, NotImplementedError), match=message):
            from_pretrained(folder)
    assert message in cli("convert", folder, folder / "out", fails=True)
    assert not (folder / "out").exists()


SCALES = f"{UP}.weight_scale_inv"
DAMAGE = {
    "lacks the scales": lambda stored: {key: t for key, t in stored.items() if key != SCALES},
    "one number for each block": lambda stored: stored | {SCALES: torch.ones(5, 2)},
    "fp4": lambda stored: stored | {f"{UP}.weight": torch.ones(24, 8, dtype=torch.int8)},
}


@pytest.mark.parametrize("message", DAMAGE)
def test_float8_that_cannot_be_dequantised_is_refused(tmp_path, message):
    store(tmp_path)
    model = Auto.from_pretrained(tmp_path)
    folders.to_float8(tmp_path, (4, 8))
    folders.edit_weights(tmp_path, DAMAGE[message])
    assert_all_refuse(tmp_path, model, message)


# By method: the key and dtype of the codes, the key of the scales, and whether the keys tell it.
KINDS = {
    "gptq": ("qweight", torch.int32, "scales", True),
    "awq": ("qweight", torch.int32, "scales", True),
    "compressed-tensors": ("weight_packed", torch.int32, "weight_scale", True),
    "mxfp4": ("down_proj_blocks", torch.uint8, "down_proj_scales", True),
    "quanto": ("weight._data", torch.int8, "weight._scale", True),
    "torchao": ("_weight_qdata", torch.int8, "_weight_scale", True),
    "fbgemm_fp8": ("weight", FP8, "weight_scale", False),
    "eetq": ("weight", torch.int8, "weight_scales", False),
}


@pytest.mark.parametrize("method", KINDS)
def test_another_method_is_refused_by_its_name(tmp_path, method):
    store(tmp_path)
    model = Auto.from_pretrained(tmp_path)
    codes, dtype, scales, is_told = KINDS[method]

    def change(stored):
        weight = stored.pop(f"{UP}.weight")
        return stored | {f"{UP}.{codes}": weight.to(dtype), f"{UP}.{scales}": torch.ones(24, 1)}

    folders.edit_weights(tmp_path, change)
    assert_all_refuse(tmp_path, model, method if is_told else "a method that no config names")
    folders.edit_json(tmp_path / "config.json", quantization_config={"quant_method": method})
    is_loaded = method == "torchao"  # tests/entry_points/torchao loads a real one.
    assert_all_refuse(tmp_path, model, f"quantised with {method}", but_from_pretrained=is_loaded)
    assert json.loads(cli("inspect", tmp_path / "model.safetensors", "--json"))["elements"]


@pytest.mark.thorough
@pytest.mark.parametrize("bits", [4, 8])
def test_a_folder_that_bitsandbytes_has_written_is_refused(tmp_path, bits):
    store(tmp_path / "a")
    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    quantised = Auto.from_pretrained(tmp_path / "a", quantization_config=settings, device_map="cpu")
    quantised.save_pretrained(tmp_path / "b")
    with pytest.raises(CheckpointError, match="quantised with bitsandbytes"):
        checkpoint.load(tmp_path / "b", Auto.from_pretrained(tmp_path / "a"), strict=False)


@pytest.mark.parametrize(
    ("method", "dtype", "scales"),
    [("fp8", FP8, "weight_scale_inv"), ("gptq", torch.int32, "scales")],
)
def test_a_model_that_holds_codes_and_scales_gets_them_as_stored(tmp_path, method, dtype, scales):
    stored = {"weight": torch.arange(8).view(2, 4).to(dtype), scales: torch.rand(1, 1)}
    save_file(stored, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": method}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = nn.Module()
    for name, tensor in stored.items():
        model.register_buffer(name, torch.zeros_like(tensor))
    checkpoint.load(tmp_path, model)
    assert_close(model.state_dict(), stored, **EXACT)


def test_nothing_is_quantised_to_float8_on_the_way(tmp_path):
    store(tmp_path)
    with pytest.raises(NotImplementedError, match="quantised with fp8"):
        from_pretrained(tmp_path, quantization_config=transformers.FineGrainedFP8Config())
    values = folders.to_float8(tmp_path, (4, 8))
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    model = from_pretrained(tmp_path, quantization_config=settings)
    model.save_pretrained(tmp_path / "again")
    assert_same_state(Auto.from_pretrained(tmp_path / "again"), plain_copy(tmp_path, values))


def test_four_bit_floats_are_read_as_safetensors_reads_them(tmp_path):
    packed = torch.arange(6, dtype=torch.uint8).view(2, 3)
    save_file({"weight": packed.view(torch.float4_e2m1fn_x2)}, file := tmp_path / "a.safetensors")
    cli("convert", file, tmp_path / "b")
    for found in (load_file(file), checkpoint.read(file), checkpoint.read(tmp_path / "b")):
        assert found["weight"].dtype == torch.float4_e2m1fn_x2
        assert torch.equal(found["weight"].view(torch.uint8), packed)
    with pytest.raises(TypeError, match="float4_e2m1fn_x2"):
        checkpoint.load(file, nn.Linear(6, 2, bias=False))


@pytest.mark.parametrize(("code", "shape"), [("F6_E2M3", [4]), ("F6_E3M2", [4]), ("F4", [2, 3])])
def test_a_dtype_that_torch_lacks_is_refused_by_name(tmp_path, code, shape):
    header = json.dumps({"a": {"dtype": code, "shape": shape, "data_offsets": [0, 3]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + b"abc"
    )
    with pytest.raises(CheckpointError, match=f"in the dtype '{code}'") as raised:
        checkpoint.read(tmp_path)
    assert "corrupt" not in str(raised.value)
