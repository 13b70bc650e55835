"""Checks of how single layers are built, read, written and sharded."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import torch

import backendmap as bm
from backendmap._compat.dispatch import TorchDispatchMode
from backendmap.core import dispatch
from backendmap.layout import Layout, LayoutError, validate_shards
from backendmap.model import traversal
from backendmap.model.description import is_transposed
from backendmap.plugin import Runtime
from backendmap.registry.layers import REGISTRIES
from backendmap.testing import reference
from backendmap.testing.asserts import Violation, is_close, is_near, require, require_close
from backendmap.testing.capabilities import check
from backendmap.testing.samples import iter_built, iter_samples

if TYPE_CHECKING:
    from backendmap.testing.suite import Conformance

_FIELDS = (
    *("kind", "shapes", "dtype", "bias"),
    *("in_features", "out_features", "num_embeddings", "embedding_dim", "normalized_shape"),
)


@check("build")
def a_built_layer_is_torchs(suite: Conformance) -> None:
    for sample in iter_built(suite):
        assert sample.native is not None
        found, expected = bm.describe(sample.layer), bm.describe(sample.native)
        for field in (*_FIELDS, *(["eps"] if expected.eps else [])):
            ours, theirs = getattr(found, field), getattr(expected, field)
            require(ours == theirs, f"{sample.label}: its {field} is {ours}, not {theirs}.")
        for name, value in reference.read_all(sample).items():
            require(value.isfinite().all(), f"{sample.label}: its {name} is not initialised.")
            error = reference.allowed_error(suite, sample.layer, name)
            require(
                not sample.builder or is_near(value, getattr(sample.native, name), error),
                f"{sample.label}: read() does not give the {name} that from_plain was given.",
            )


@check("build")
def a_builder_leaves_torchs_layer_its_parameters(suite: Conformance) -> None:
    runtime = dispatch.get_component(suite.backend, "runtime")
    if runtime is None or type(runtime).adopt is not Runtime.adopt:
        return  # Its conversion may not use the builders.
    samples = {(each.kind, each.builder): each for each in iter_built(suite)}
    for (kind, name), sample in samples.items():
        if name is None or sample.native is None:
            continue
        builder: Any = REGISTRIES[kind]._load(name)
        before = dict(sample.native._parameters)
        builder._made_from(sample.native, builder._options(None))
        require(
            all(sample.native._parameters.get(key) is value for key, value in before.items()),
            f"{sample.label}: from_plain replaces a parameter of the layer that it is given, "
            "which unties weights in convert(). Put the new one on a new layer.",
        )


@check("read_write")
def read_gives_what_was_written(suite: Conformance) -> None:
    for sample in iter_samples(suite):
        for name, before in reference.read_all(sample).items():
            where = f"{sample.label}, {name}"
            error = reference.allowed_error(suite, sample.layer, name)
            value = reference.random_weight(sample, name)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                bm.write(sample.layer, name, value)
            lossy = any(warning.category is bm.LossyWriteWarning for warning in caught)
            require(lossy == bool(error), f"{where}: write() is wrong about being lossy.")
            found = bm.read(sample.layer, name)
            require(
                not is_close(found, before),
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
def the_state_is_that_of_the_native_layer(suite: Conformance) -> None:
    for sample in iter_samples(suite):
        found = sorted(bm.full_state_dict(sample.layer))
        names = sorted(bm.describe(sample.layer).shapes)
        require(
            found == names,
            f"{sample.label}: full_state_dict() has {found}, but torch's layer {names}. "
            "Hide the others with Storage.is_logical.",
        )


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(
            "c10d" not in func.namespace,
            f"Describing a layer communicates, with {func}. A Storage must work on one rank alone.",
        )
        return func(*args, **kwargs or {})


@check("shards")
def one_rank_alone_can_describe_a_layer(suite: Conformance) -> None:
    for sample in iter_samples(suite):
        with _NoCollectives():
            bm.describe(sample.layer)
        if bm.rank() == 0:
            with _NoCollectives():
                for name in bm.describe(sample.layer).shapes:
                    bm.layout_of(sample.layer, name)
        # Another library's collective would meet this one, and fail or wait until the timeout.
        total = bm.average(float(bm.rank() + 1)) * 2 / (bm.world_size() + 1)
        require(abs(total - 1) < 1e-5, f"{sample.label}: describing it communicates.")


@check("shards")
def the_shards_tile_each_tensor(suite: Conformance) -> None:
    for sample in iter_samples(suite):
        for name in bm.describe(sample.layer).shapes:
            where, layout = f"{sample.label}, {name}", bm.layout_of(sample.layer, name)
            try:
                bm.check_across_ranks(torch.tensor(list(repr(layout).encode())))
            except ValueError:
                raise Violation(f"{where}: the ranks disagree on its layout.") from None
            try:
                validate_shards(layout, layout.shape, replicas=True)
            except LayoutError as error:
                raise Violation(f"{where}: the shards do not tile it. {error}") from None
            if not reference.is_quantized(sample.layer, name):
                _check_local_shard(where, traversal.get_ref(sample.layer, name), layout)


def _check_local_shard(where: str, ref: Any, layout: Layout) -> None:
    """Collective: require that the local shards match the layout, and hold each element once."""
    piece = ref.piece()
    held, declared = (torch.zeros(piece.shape, dtype=torch.int32) for _ in range(2))
    for box, view in piece.parts:
        require(view.shape == box.shard_sizes, f"{where}: {box} has a view of {view.shape}.")
        held[box.index] += 1
    for box in layout.of_rank(bm.rank()):
        (declared.T if is_transposed(ref) else declared)[box.index] += 1
    message = f"{where}: this rank's Piece.parts are not the boxes that Piece.boxes gives it."
    require(held.equal(declared), message)
    for group in piece.axes:
        held = held.to(group.device)
        group.all_reduce(held)
    require(
        (held == 1).all(),
        f"{where}: along Piece.axes, an element is held {held.min()} to {held.max()} times, and "
        "must be exactly once.",
    )
