"""Checks of what single layers compute, and of how they train."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

import backendmap as bm
from backendmap.model import traversal
from backendmap.testing import reference
from backendmap.testing.asserts import is_close, require, require_close
from backendmap.testing.capabilities import check
from backendmap.testing.samples import Sample, iter_built, iter_samples

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance


def _call_layer(suite: Conformance, sample: Sample, x: torch.Tensor) -> Any:
    """Call the sample's layer, and add its bias if it returns an (output, bias) pair."""
    if sample.native is not None:
        return sample.layer(x)
    output = suite.call(sample.layer, x)
    if isinstance(output, tuple) and len(output) == 2:
        return output[0] if output[1] is None else output[0] + output[1]
    return output


def _output_feature_index(sample: Sample, output: object, width: int) -> Any:
    """Return an index of the output features that a layer gave: all, or this rank's shard."""
    is_sharded = isinstance(output, torch.Tensor) and output.shape[-1] != width
    if sample.native is not None or sample.kind != "linear" or not is_sharded:
        return slice(None)
    boxes = bm.layout_of(sample.layer).of_rank(bm.rank())
    return [row for box in boxes for row in range(width)[box.index[0]]]


@check("forward")
def the_output_is_torchs_on_what_read_gives(suite: Conformance) -> None:
    for sample in iter_samples(suite):
        description = bm.describe(sample.layer)
        x, previous = reference.sample_input(description, 2, 3), None
        tolerance = reference.tolerance(suite, description)
        # The first pass also fills any cache, which the later writes must invalidate.
        for name in (None, *description.shapes):
            if name is not None:
                reference.randomize_weights(sample, name)
            with torch.no_grad():
                found = _call_layer(suite, sample, x)
            weights = reference.read_all(sample)
            expected_full = reference.reference_output(sample, weights, x)
            features = _output_feature_index(sample, found, expected_full.shape[-1])
            cause = "the output is not torch's on the weights that read() gives."
            if previous is not None and is_close(found, previous, tolerance):
                cause = (
                    f"a write is lost: read() shows it, but the forward pass uses the old {name}. "
                    "Refresh any copy in Storage.written."
                )
            elif (
                description.kind == "linear" and description.in_features == description.out_features
            ):
                transposed = reference.reference_output(
                    sample, weights | {"weight": weights["weight"].T}, x
                )
                if is_close(found, transposed[..., features], tolerance):
                    cause = "read() gives the weight transposed. A linear's is (out, in)."
            require_close(
                found, expected_full[..., features], tolerance, f"{sample.label}: {cause}"
            )
            message = (
                f"{sample.label}: the output is {found.dtype}, and torch's {expected_full.dtype}."
            )
            require(found.dtype == expected_full.dtype, message)
            previous = found


@check("forward")
def the_input_gets_torchs_gradient(suite: Conformance) -> None:
    for sample in (sample for sample in iter_built(suite) if sample.kind != "embedding"):
        description = bm.describe(sample.layer)
        reference.randomize_weights(sample, *description.shapes)
        x = reference.sample_input(description, 5)
        tolerance = reference.tolerance(suite, description)
        ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
        found = sample.layer(ours)
        expected = reference.reference_output(sample, reference.read_all(sample), theirs)
        message = f"{sample.label}: with one batch dimension, the output is not torch's."
        require_close(found, expected, tolerance, message)
        grad_output = torch.randn(expected.shape).to(expected)
        expected.backward(grad_output)
        found.backward(grad_output)
        assert theirs.grad is not None
        message = f"{sample.label}: the gradient of the input is not torch's."
        require_close(ours.grad, theirs.grad, tolerance, message)


def _require_same_step(suite: Conformance, sample: Sample) -> None:
    """Require that one SGD step of the layer equals that of torch's layer in one process."""
    description = bm.describe(sample.layer)
    assert sample.native is not None
    native = reference.copy_weights(sample.layer, sample.native)
    if description.dtype != torch.float32 or not any(p.requires_grad for p in native.parameters()):
        return
    x = reference.sample_input(description, 2 * bm.world_size(), 3)
    grad_output = torch.randn(native(x).shape).to(bm.device())
    optimizer = bm.optimizer(sample.layer, torch.optim.SGD, lr=1.0)
    (sample.layer(suite.share(x)) * suite.share(grad_output)).mean(0).sum().backward()
    optimizer.step()
    # One rank's batch at a time, because scale_grad_by_freq counts within a call.
    local_batches = x.chunk(len(x) // len(suite.share(x)))
    (torch.cat([native(rows) for rows in local_batches]) * grad_output).mean(0).sum().backward()
    torch.optim.SGD(native.parameters(), lr=1.0).step()
    for name, found in reference.read_all(sample).items():
        message = (
            f"{sample.label}: after a step, its {name} is not one process's. Its gradient must be "
            "torch's for the mean of the ranks' losses, not for their sum."
        )
        require_close(found, native.get_parameter(name), suite.tolerance, message)


@check("training")
def each_implementation_takes_torchs_step(suite: Conformance) -> None:
    for sample in iter_built(suite):
        _require_same_step(suite, sample)


@check("frozen")
def each_implementation_keeps_a_weight_frozen_and_trains_its_bias(suite: Conformance) -> None:
    for sample in iter_built(suite, frozen=True):
        if "weight" in bm.describe(sample.layer).shapes:
            is_trainable = traversal.get_ref(sample.layer, "weight").raw.requires_grad
            require(not is_trainable, f"{sample.label}: its weight was frozen, and now is not.")
            if "training" not in suite.lacks:
                _require_same_step(suite, sample)
