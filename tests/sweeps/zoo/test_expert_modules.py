"""Each class of fused experts in the installed transformers, also of models outside the zoo."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from backendmap.parallel import verify
from backendmap.parallel.resolve import find_experts, resolve_plan

WIDTH, FEATURES, EXPERTS = 16, 40, 5
MARKED = re.compile(r"^@use_experts_implementation.*\nclass (\w+)|^class (DbrxExperts)", re.M)
CLASSES = {
    "".join(name): f"transformers.models.{file.parent.name}.{file.stem}"
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in MARKED.findall(file.read_text())
}


class AnyConfig:
    """Gives each setting a value by its name, which is enough for a module of experts."""

    _experts_implementation = "eager"
    ffn_act_fn = property(lambda self: {"name": "silu"})

    def __getattr__(self, name):
        values = {
            "^_": AttributeError,
            "act": "silu",
            "eps": 1e-6,
            "limits": None,
            "limit|alpha|beta|softcap": 1.5,
            "intermediate|ffn": FEATURES,
            "experts": EXPERTS,
            "hidden|latent|d_model": WIDTH,
        }
        value = next((v for key, v in values.items() if re.search(key, name)), AttributeError)
        if value is AttributeError:
            raise AttributeError(name)
        return value


class Layer(nn.Module):
    def __init__(self, cls):
        super().__init__()
        index = {"layer_idx": 0} if "layer_idx" in inspect.signature(cls).parameters else {}
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), cls(AnyConfig(), **index)
        for parameter in self.experts.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        weights, indices = self.router(x).softmax(-1).topk(2)
        return self.experts(
            x[None] if "Dbrx" in type(self.experts).__name__ else x, indices, weights
        )


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_of_experts_is_sharded_and_can_be_placed(name):
    torch.manual_seed(0)
    inputs = {"x": torch.randn(9, WIDTH)}
    try:
        model = Layer(getattr(importlib.import_module(CLASSES[name]), name))
        model(**inputs)
    except (AttributeError, TypeError) as error:
        pytest.skip(f"It needs a config of its own: {error}")
    report = verify(model, inputs, tp=3)
    assert report.ok, report
    assert report.sharded_share > 0.9
    # Neither needs a scaled copy of the weights.
    (block,) = resolve_plan(model, None, inputs, 2).bound_plan.expert_blocks
    assert block.combine in ("sum", "experts")
    (layer,) = find_experts(model, inputs)
    assert (layer.count, layer.call.form) == (EXPERTS, "routed")
