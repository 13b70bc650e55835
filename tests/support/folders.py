"""Folders of transformers, edited as published ones are."""

import json

import torch
from safetensors.torch import load_file, save_file

EXACT = {"rtol": 0, "atol": 0}


def edit_weights(folder, change):
    file = folder / "model.safetensors"
    stored = change({key: value.clone() for key, value in load_file(file).items()})
    save_file({key: value.contiguous() for key, value in stored.items()}, file, {"format": "pt"})


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def is_in_a_layer(key, weight):
    return weight.dim() > 1 and key.endswith(
        ("_proj.weight", "w1.weight", "w2.weight", "w3.weight")
    )


def to_float8(folder, block, scale_dtype=torch.float32, chosen=is_in_a_layer, **settings):
    """Replace weights with random codes and scales. Return the folder's values, by arithmetic."""
    values = {}
    generator = torch.Generator().manual_seed(0)

    def change(stored):
        values.update(stored)
        for key, weight in values.items():
            if not chosen(key, weight):
                continue
            *experts, rows, columns = weight.shape
            high, wide = block or (rows, columns)
            grid = (*experts, -(-rows // high), -(-columns // wide))
            exponents = torch.randint(-9, -3, grid, generator=generator)
            scales = exponents.exp2()
            if scale_dtype == torch.float32:
                scales *= 1 + torch.rand(grid, generator=generator)
            stored[key] = torch.randn(weight.shape, generator=generator).to(torch.float8_e4m3fn)
            kept = (exponents + 127 if scale_dtype == torch.uint8 else scales).to(scale_dtype)
            stored[f"{key}_scale_inv"] = kept if block or experts else kept.reshape(())
            spread = scales.repeat_interleave(high, -2).repeat_interleave(wide, -1)
            values[key] = stored[key].float() * spread[..., :rows, :columns]
        return stored

    edit_weights(folder, change)
    settings = {"quant_method": "fp8", "weight_block_size": block, **settings}
    edit_json(folder / "config.json", quantization_config=settings)
    return values


def blank(model):
    """A model like this one, whose weights are on the meta device."""
    with torch.device("meta"):
        return type(model)(model.config).to(model.dtype).eval()
