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


def _output(suite: Conformance, sample: Sample, x: torch.Tensor) -> Any:
    if sample.plain is not None:
        return sample.layer(x)
    output = suite.call(sample.layer, x)
    if isinstance(output, tuple) and len(output) == 2:
        return output[0] if output[1] is None else output[0] + output[1]
    return output


def _features(sample: Sample, output: object, width: int) -> Any:
    """Return which output features a layer gave: all, or those of this rank's rows."""
    partial = isinstance(output, torch.Tensor) and output.shape[-1] != width
    if sample.plain is not None or sample.kind != "linear" or not partial:
        return slice(None)
    boxes = bm.layout_of(sample.layer).of_rank(bm.rank())
    return [row for box in boxes for row in range(width)[box.index[0]]]


@check("forward")
def the_output_is_torchs_on_what_read_gives(suite: Conformance) -> None:
    for sample in iter_samples(suite):
        facts = bm.describe(sample.layer)
        x, earlier, tolerance = (
            reference.sample_input(facts, 2, 3),
            None,
            reference.tolerance(suite, facts),
        )
        # The first pass also fills whatever cache the writes after it must outdate.
        for name in (None, *facts.shapes):
            if name is not None:
                reference.randomize_weights(sample, name)
            with torch.no_grad():
                found = _output(suite, sample, x)
            weights = reference.read_all(sample)
            whole = reference.reference_output(sample, weights, x)
            features = _features(sample, found, whole.shape[-1])
            cause = "the output is not torch's on the weights that read() gives."
            if earlier is not None and is_close(found, earlier, tolerance):
                cause = (
                    f"a write is lost: read() shows it, but the forward pass uses the old {name}. "
                    "Renew any copy in Storage.written."
                )
            elif facts.kind == "linear" and facts.in_features == facts.out_features:
                turned = reference.reference_output(
                    sample, weights | {"weight": weights["weight"].T}, x
                )
                if is_close(found, turned[..., features], tolerance):
                    cause = "read() gives the weight transposed. A linear's is (out, in)."
            require_close(found, whole[..., features], tolerance, f"{sample.label}: {cause}")
            fault = f"{sample.label}: the output is {found.dtype}, and torch's {whole.dtype}."
            require(found.dtype == whole.dtype, fault)
            earlier = found


@check("forward")
def the_input_gets_torchs_gradient(suite: Conformance) -> None:
    for sample in (sample for sample in iter_built(suite) if sample.kind != "embedding"):
        facts = bm.describe(sample.layer)
        reference.randomize_weights(sample, *facts.shapes)
        x, tolerance = reference.sample_input(facts, 5), reference.tolerance(suite, facts)
        ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
        found, expected = (
            sample.layer(ours),
            reference.reference_output(sample, reference.read_all(sample), theirs),
        )
        fault = f"{sample.label}: with one batch dimension, the output is not torch's."
        require_close(found, expected, tolerance, fault)
        seed = torch.randn(expected.shape).to(expected)
        expected.backward(seed)
        found.backward(seed)
        assert theirs.grad is not None
        fault = f"{sample.label}: the gradient of the input is not torch's."
        require_close(ours.grad, theirs.grad, tolerance, fault)


def _steps_alike(suite: Conformance, sample: Sample) -> None:
    facts = bm.describe(sample.layer)
    assert sample.plain is not None
    plain = reference.copy_weights(sample.layer, sample.plain)
    if facts.dtype != torch.float32 or not any(p.requires_grad for p in plain.parameters()):
        return
    x = reference.sample_input(facts, 2 * bm.world_size(), 3)
    seed = torch.randn(plain(x).shape).to(bm.device())
    optimizer = bm.optimizer(sample.layer, torch.optim.SGD, lr=1.0)
    (sample.layer(suite.share(x)) * suite.share(seed)).mean(0).sum().backward()
    optimizer.step()
    # One share at a time, because scale_grad_by_freq counts within a call.
    shares = x.chunk(len(x) // len(suite.share(x)))
    (torch.cat([plain(rows) for rows in shares]) * seed).mean(0).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    for name, found in reference.read_all(sample).items():
        fault = (
            f"{sample.label}: after a step, its {name} is not one process's. Its gradient must be "
            "torch's for the mean of the ranks' losses, not for their sum."
        )
        require_close(found, plain.get_parameter(name), suite.tolerance, fault)


@check("training")
def each_implementation_takes_torchs_step(suite: Conformance) -> None:
    for sample in iter_built(suite):
        _steps_alike(suite, sample)


@check("frozen")
def each_implementation_keeps_a_weight_frozen_and_trains_its_bias(suite: Conformance) -> None:
    for sample in iter_built(suite, frozen=True):
        if "weight" in bm.describe(sample.layer).shapes:
            thawed = traversal.get_ref(sample.layer, "weight").raw.requires_grad
            require(not thawed, f"{sample.label}: its weight was frozen, and now is not.")
            if "training" not in suite.lacks:
                _steps_alike(suite, sample)
