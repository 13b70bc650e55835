"""Tiny models of transformers' architectures, from the configs beside this file."""

import json
import re
from pathlib import Path

import torch

import backendmap as bm
from tests.support.models import on_device

FOLDER = Path(__file__).parent
ZOO, OTHERS = (
    {entry["model_type"]: entry for entry in json.loads((FOLDER / name).read_text())}
    for name in ("zoo.json", "others.json")
)


def build(entry, **overrides):
    """The model, with no parameter left at zero or one."""
    import transformers

    config = transformers.AutoConfig.for_model(
        entry["model_type"], **{**entry["config"], **overrides}
    )
    torch.manual_seed(0)
    model = getattr(transformers, entry["auto_class"]).from_config(config).float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.to(bm.device())


def inputs_for(entry):
    generator = torch.Generator().manual_seed(1)
    if "Image" in entry["auto_class"]:
        inputs = {"pixel_values": torch.randn(2, 3, 32, 32, generator=generator)}
    else:
        inputs = {"input_ids": torch.randint(5, 200, (2, 13), generator=generator)}
    if "Seq2Seq" in entry["auto_class"]:
        inputs["decoder_input_ids"] = torch.randint(5, 200, (2, 7), generator=generator)
    return on_device(inputs)


def block_linears(model):
    """The sizes of the linears' weights in the numbered layers, by name."""
    return {
        name: layer.weight.numel()
        for name, layer in bm.find(model, "linear")
        if re.search(r"\.\d+\.", name)
    }
