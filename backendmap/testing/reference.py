"""Reference results: what native torch computes from the weights that ``read`` gives."""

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
    """Collective: return the full value of each of the layer's weights, by name."""
    return {name: bm.read(sample.layer, name) for name in bm.describe(sample.layer).shapes}


def random_weight(sample: Sample, name: str) -> torch.Tensor:
    """Collective: return random values with the global shape and the dtype of a weight."""
    current = bm.read(sample.layer, name)
    return torch.randn(current.shape).to(current)


def randomize_weights(sample: Sample, *names: str) -> None:
    """Collective: write random values to the named weights."""
    with lossy_writes():
        for name in names:
            bm.write(sample.layer, name, random_weight(sample, name))


def is_quantized(model: nn.Module, name: str) -> bool:
    return traversal.get_ref(model, name).piece()._codec is not None


def allowed_error(suite: Conformance, model: nn.Module, name: str) -> float:
    """Return the relative error that a weight may have: 0 unless it is quantised."""
    return suite.quantization_error if is_quantized(model, name) else 0.0


def copy_weights(model: nn.Module, native: nn.Module) -> nn.Module:
    """Collective: copy the values of ``model`` to ``native``, and freeze the quantised ones."""
    for name, tensor in native.state_dict(keep_vars=True).items():
        tensor.data.copy_(bm.read(model, name))
        tensor.requires_grad_(tensor.requires_grad and not is_quantized(model, name))
    return native


def sample_input(description: bm.Description, *batch: int) -> torch.Tensor:
    """Return a random input for the described layer, with the batch dimensions ``batch``."""
    if description.kind == "embedding":
        assert description.num_embeddings is not None
        # Each row of the batch has every id twice.
        rows = [torch.randperm(2 * description.num_embeddings) // 2 for _ in range(batch[0])]
        return torch.stack(rows).view(batch[0], *[2] * len(batch[1:]), -1).to(bm.device())
    features = (
        (description.in_features,) if description.kind == "linear" else description.normalized_shape
    )
    return torch.randn(*batch, *features).to(bm.device(), description.dtype)  # type: ignore[misc]


def reference_output(sample: Sample, weights: Weights, x: torch.Tensor) -> torch.Tensor:
    """Return the output of torch's version of the layer, with these weights."""
    if sample.native is not None:
        return torch.func.functional_call(sample.native, weights, x)
    description = bm.describe(sample.layer)
    weight, bias = weights["weight"] * description.scale, weights.get("bias")
    if description.kind == "linear":
        return functional.linear(x, weight, bias)
    if description.kind == "embedding":
        return functional.embedding(x, weight)
    if description.kind == "rms_norm":
        return functional.rms_norm(x, weight.shape, weight, description.eps)
    return functional.layer_norm(x, weight.shape, weight, bias, description.eps or 1e-5)


def tolerance(suite: Conformance, description: bm.Description) -> float:
    """Return the suite's tolerance, widened for a layer of low precision."""
    return max(suite.tolerance, 4 * torch.finfo(description.dtype or torch.float32).eps)
