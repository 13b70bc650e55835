"""What plain torch makes of the weights that ``read`` gives for a sample."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn import functional

import backendmap as bm
from backendmap.model import traversal
from backendmap.testing.asserts import lossy_writes
from backendmap.testing.samples import Sample

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance

Weights = dict[str, torch.Tensor]


def read_all(sample: Sample) -> Weights:
    return {name: bm.read(sample.layer, name) for name in bm.describe(sample.layer).shapes}


def random_weight(sample: Sample, name: str) -> torch.Tensor:
    now = bm.read(sample.layer, name)
    return torch.randn(now.shape).to(now)


def randomize_weights(sample: Sample, *names: str) -> None:
    with lossy_writes():
        for name in names:
            bm.write(sample.layer, name, random_weight(sample, name))


def is_quantized(model: nn.Module, name: str) -> bool:
    return traversal.get_ref(model, name).piece()._codec is not None


def allowed_error(suite: Conformance, model: nn.Module, name: str) -> float:
    return suite.quantization_error if is_quantized(model, name) else 0.0


def copy_weights(model: nn.Module, plain: nn.Module) -> nn.Module:
    """Give ``plain`` the values of ``model``, and freeze what is quantised there."""
    for name, tensor in plain.state_dict(keep_vars=True).items():
        tensor.data.copy_(bm.read(model, name))
        tensor.requires_grad_(tensor.requires_grad and not is_quantized(model, name))
    return plain


def sample_input(facts: bm.Description, *batch: int) -> torch.Tensor:
    if facts.kind == "embedding":
        assert facts.num_embeddings is not None
        # Each row of the batch has every id twice.
        rows = [torch.randperm(2 * facts.num_embeddings) // 2 for _ in range(batch[0])]
        return torch.stack(rows).view(batch[0], *[2] * len(batch[1:]), -1).to(bm.device())
    features = (facts.in_features,) if facts.kind == "linear" else facts.normalized_shape
    return torch.randn(*batch, *features).to(bm.device(), facts.dtype)  # type: ignore[misc]


def reference_output(sample: Sample, weights: Weights, x: torch.Tensor) -> torch.Tensor:
    if sample.plain is not None:
        return torch.func.functional_call(sample.plain, weights, x)
    facts = bm.describe(sample.layer)
    weight, bias = weights["weight"] * facts.scale, weights.get("bias")
    if facts.kind == "linear":
        return functional.linear(x, weight, bias)
    if facts.kind == "embedding":
        return functional.embedding(x, weight)
    if facts.kind == "rms_norm":
        return functional.rms_norm(x, weight.shape, weight, facts.eps)
    return functional.layer_norm(x, weight.shape, weight, bias, facts.eps or 1e-5)


def tolerance(suite: Conformance, facts: bm.Description) -> float:
    return max(suite.tolerance, 4 * torch.finfo(facts.dtype or torch.float32).eps)
