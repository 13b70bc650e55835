"""How pickles/ was written. It ran once, with the release and its template plugin installed."""

import pickle
from importlib import import_module
from pathlib import Path

import torch
import values
from torch import nn

import backendmap as bm
from backendmap import adapters

FOLDER = Path(__file__).with_name("pickles")
PACKAGES = ["", ".adapters", ".checkpoint", ".layout", ".parallel", ".plugin", ".registry"]
IDS = torch.tensor([[1, 0, 4], [6, 2, 2]])


def randomized(model):
    torch.manual_seed(0)
    state = {key: torch.randn_like(value) / 2 for key, value in bm.full_state_dict(model).items()}
    bm.load_full_state_dict(model, state)
    return model


def stir_adapters(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 2
    return model


def adapted():
    layers = [nn.Embedding(7, 3), nn.Linear(3, 5, bias=False), nn.Tanh(), nn.Linear(5, 2)]
    model = randomized(nn.Sequential(*layers).double())
    before = bm.full_state_dict(model)
    adapters.add_lora(model, ["0", "1"], r=2, alpha=3, dropout=0.25)
    stir_adapters(adapters.add_bitfit(model)).eval()(IDS)
    torch.save({"model": model, "before": before}, FOLDER / "adapted.pt")


def adapted_llama():
    import transformers

    sizes = {"hidden_size": 4, "intermediate_size": 3, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=7, num_hidden_layers=1, **sizes)
    model = adapters.add_lora(transformers.LlamaForCausalLM(config), ["lm_head"], r=2, alpha=3)
    torch.save(stir_adapters(model), FOLDER / "adapted_llama.pt")


def from_bmt():
    import bmtrain
    from model_center import layer

    double = {"dtype": torch.float64}
    stack = [layer.Linear(3, 3, length_scale=True, bias=True, **double) for _ in range(2)]
    models = {
        "from_bmt": nn.Sequential(
            layer.Embedding(7, 3, length_scale=True, **double), bmtrain.TransformerBlockList(stack)
        ),
        "from_model_center": nn.Sequential(
            layer.Embedding(7, 3, **double), layer.FeedForward(3, 5, activate_fn="relu", **double)
        ),
    }
    for name, model in models.items():
        model = bm.convert(randomized(model), to="hf")
        if bm.rank() == 0:
            torch.save(model, FOLDER / f"{name}.pt")


def on_template():
    model = randomized(nn.Sequential(nn.Linear(3, 5)).double())
    model[0].note = "the user's own"
    torch.save(bm.convert(model, to="template"), FOLDER / "on_template.pt")


def public_names():
    modules = [import_module(f"backendmap{package}") for package in [*PACKAGES, ".testing"]]
    return {(m.__name__, name): getattr(m, name) for m in modules for name in m.__all__}


if __name__ == "__main__":
    for make in (values.without_torch, values.with_torch, public_names):
        (FOLDER / f"{make.__name__}.pkl").write_bytes(pickle.dumps(make()))
    made = values.with_torch()
    torch.save({name: made[name] for name in ("Description", "Piece")}, FOLDER / "weights_only.pt")
    adapted()
    adapted_llama()
    bm.launch(from_bmt, 2, "bmt", "cpu")
    bm.launch(on_template, 1, "template", "cpu")
