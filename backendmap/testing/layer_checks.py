"""Checks of single layers. Plain torch, on what ``read`` gives, is the oracle."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional

import backendmap as bm
from backendmap.layers import tree
from backendmap.layers.description import is_transposed
from backendmap.layout import LayoutError, validate_shards
from backendmap.testing.abilities import check
from backendmap.testing.comparing import (
    Violation,
    is_close,
    is_near,
    lossy_writes,
    require,
    require_close,
)
from backendmap.testing.samples import Sample, built, samples

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance

Weights = dict[str, torch.Tensor]

_FACTS = (
    *("kind", "shapes", "dtype", "bias"),
    *("in_features", "out_features", "num_embeddings", "embedding_dim", "normalized_shape"),
)


def _read(sample: Sample) -> Weights:
    return {name: bm.read(sample.layer, name) for name in bm.describe(sample.layer).shapes}


def _drawn(sample: Sample) -> Weights:
    return {name: torch.randn(w.shape).to(w) for name, w in _read(sample).items()}


def _write(sample: Sample, weights: Weights) -> None:
    with lossy_writes():
        for name, value in weights.items():
            bm.write(sample.layer, name, value)


def _error(suite: Conformance, sample: Sample, name: str) -> float:
    return suite.quantization_error if tree.slot_at(sample.layer, name).piece()._codec else 0.0


@check("build")
def a_built_layer_is_torchs(suite: Conformance) -> None:
    for sample in built(suite):
        assert sample.plain is not None
        found, expected = bm.describe(sample.layer), bm.describe(sample.plain)
        for fact in (*_FACTS, *(["eps"] if expected.eps else [])):
            ours, theirs = getattr(found, fact), getattr(expected, fact)
            require(
                ours == theirs, f"{sample.label}: describe() gives {fact}={ours}, not {theirs}."
            )
        for name, value in _read(sample).items():
            require(value.isfinite().all(), f"{sample.label}: its {name} is not initialised.")
            require(
                not sample.seeded
                or is_near(value, getattr(sample.plain, name), _error(suite, sample, name)),
                f"{sample.label}: read() does not give the {name} that from_plain was given.",
            )


@check("read_write")
def read_gives_what_was_written(suite: Conformance) -> None:
    for sample in samples(suite):
        before, facts = _read(sample), bm.describe(sample.layer)
        for name, value in _drawn(sample).items():
            where, error = f"{sample.label}, {name}", _error(suite, sample, name)
            require(value.shape == facts.shapes[name], f"{where}: read() and describe() differ.")
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                bm.write(sample.layer, name, value)
            lossy = any(warning.category is bm.LossyWriteWarning for warning in said)
            require(lossy == bool(error), f"{where}: write() is wrong about being lossy.")
            found = bm.read(sample.layer, name)
            require(
                not is_close(found, before[name]),
                f"{where}: the write is lost, and read() gives the old values. A Piece needs "
                "views of the layer's own memory, not copies.",
            )
            if not is_near(found, value, error):
                cause = " If it is quantised, use Piece.quantized." if not error else ""
                require_close(found, value, 0, f"{where}: read() differs from the write.{cause}")
            kept = found.clone()
            found.zero_()
            require(is_close(bm.read(sample.layer, name), kept), f"{where}: read() gave no copy.")


@check("read_write")
def the_state_is_that_of_the_plain_layer(suite: Conformance) -> None:
    for sample in samples(suite):
        state = bm.full_state_dict(sample.layer)
        names = sorted(bm.describe(sample.layer).shapes)
        require(
            sorted(state) == names,
            f"{sample.label}: full_state_dict() has {sorted(state)}, but torch's layer {names}.",
        )


def _input(facts: bm.Description) -> torch.Tensor:
    if facts.kind == "embedding":
        assert facts.num_embeddings is not None
        return torch.randperm(2 * facts.num_embeddings).view(2, -1).to(bm.device()) // 2
    features = (facts.in_features,) if facts.kind == "linear" else facts.normalized_shape
    return torch.randn(2, 3, *features).to(bm.device(), facts.dtype)  # type: ignore[misc]


def _plain_output(facts: bm.Description, weights: Weights, x: torch.Tensor) -> torch.Tensor:
    weight, bias = weights["weight"] * facts.scale, weights.get("bias")
    if facts.kind == "linear":
        return functional.linear(x, weight, bias)
    if facts.kind == "embedding":
        return functional.embedding(x, weight)
    if facts.kind == "rms_norm":
        return functional.rms_norm(x, weight.shape, weight, facts.eps)
    return functional.layer_norm(x, weight.shape, weight, bias, facts.eps or 1e-5)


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


def _tolerance(suite: Conformance, facts: bm.Description) -> float:
    assert facts.dtype is not None
    return max(suite.tolerance, 4 * torch.finfo(facts.dtype).eps)


@check("forward")
def the_output_is_torchs_on_what_read_gives(suite: Conformance) -> None:
    for sample in samples(suite):
        facts = bm.describe(sample.layer)
        x, earlier = _input(facts), None
        # The first pass also fills whatever cache the writes after it must outdate.
        for name in (None, *facts.shapes):
            if name is not None:
                _write(sample, {name: _drawn(sample)[name]})
            with torch.no_grad():
                found = _output(suite, sample, x)
            weights = _read(sample)
            whole = _plain_output(facts, weights, x)
            features, tolerance = (
                _features(sample, found, whole.shape[-1]),
                _tolerance(suite, facts),
            )
            cause = "the output is not torch's on the weights that read() gives."
            if earlier is not None and is_close(found, earlier, tolerance):
                cause = (
                    f"a write is lost: read() shows it, but the forward pass uses the old {name}. "
                    "Renew any copy in Storage.written."
                )
            elif facts.kind == "linear" and facts.in_features == facts.out_features:
                turned = _plain_output(facts, weights | {"weight": weights["weight"].T}, x)
                if is_close(found, turned[..., features], tolerance):
                    cause = "read() gives the weight transposed. A linear's is (out, in)."
            require_close(found, whole[..., features], tolerance, f"{sample.label}: {cause}")
            earlier = found


@check("forward")
def the_input_gets_torchs_gradient(suite: Conformance) -> None:
    for sample in built(suite):
        facts = bm.describe(sample.layer)
        if sample.kind == "embedding":
            continue
        _write(sample, _drawn(sample))
        x = _input(facts)
        ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
        expected = _plain_output(facts, _read(sample), theirs)
        seed = torch.randn(expected.shape).to(expected)
        expected.backward(seed)
        sample.layer(ours).backward(seed)
        assert theirs.grad is not None
        fault = f"{sample.label}: the gradient of the input is not torch's."
        require_close(ours.grad, theirs.grad, _tolerance(suite, facts), fault)


@check("shards")
def the_shards_tile_each_tensor(suite: Conformance) -> None:
    for sample in samples(suite):
        for name in bm.describe(sample.layer).shapes:
            where = f"{sample.label}, {name}"
            layout = bm.layout_of(sample.layer, name)
            try:
                validate_shards(layout, layout.shape, replicas=True)
            except LayoutError as error:
                raise Violation(f"{where}: the shards do not tile it. {error}") from None
            slot = tree.slot_at(sample.layer, name)
            piece = slot.piece()
            if piece._codec is not None:
                continue
            held, stated = (torch.zeros(piece.shape, dtype=torch.int32) for _ in range(2))
            for box, view in piece.parts:
                require(
                    view.shape == box.shard_sizes, f"{where}: {box} has a view of {view.shape}."
                )
                held[box.index] += 1
            for box in layout.of_rank(bm.rank()):
                (stated.T if is_transposed(slot) else stated)[box.index] += 1
            require(
                held.equal(stated),
                f"{where}: this rank's Piece.parts are not the boxes that Piece.boxes gives it.",
            )
            for group in piece.axes:
                held = held.to(group.device)
                group.all_reduce(held)
            require(
                (held == 1).all(),
                f"{where}: along Piece.axes, an element is held {held.min()} to {held.max()} "
                "times, and must be exactly once.",
            )
            try:
                bm.check_across_ranks(torch.tensor(list(repr(layout).encode())))
            except ValueError:
                raise Violation(f"{where}: the ranks disagree on its layout.") from None


@check("shards")
def one_rank_alone_can_describe_a_layer(suite: Conformance) -> None:
    for sample in samples(suite):
        if bm.rank() == 0:
            for name in bm.describe(sample.layer).shapes:
                bm.layout_of(sample.layer, name)
        # A collective above would meet this one, and fail or wait until the timeout.
        total = bm.average(float(bm.rank() + 1)) * 2 / (bm.world_size() + 1)
        require(abs(total - 1) < 1e-5, f"{sample.label}: describing it communicates.")
