"""Propagating labels through logged operations.

Each element of a tensor has a label, a number from 0. An element of a result gets the largest label
of the elements that it may depend on, whatever their values. Without a rule, that is all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any

import torch

from backendmap._compat.dispatch import op_schema
from backendmap.parallel.context import op_rules
from backendmap.parallel.infer.op_log import INDEXING, TENSOR, Index, Op, View

# An operation's arguments by name, with labels in place of each tensor.
Arguments = dict[str, Any]
# Labels that broadcast to the result.
Parts = Iterator[torch.Tensor]

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# These only move elements, so they move the labels too. It is 0 that they pad with.
MOVES = {
    *("cat", "stack", "repeat", "constant_pad_nd", "slice_scatter", "select_scatter"),
    *("reflection_pad1d", "replication_pad1d", "pixel_shuffle", "pixel_unshuffle", "im2col"),
}


class Labels:
    """The labels of the storages that ``views`` are of. A tensor's views share its labels."""

    def __init__(self, views: Iterable[View]) -> None:
        # A storage has a label for each element of its smallest type, as complex numbers need.
        self._itemsizes: dict[int, int] = {}
        self._bytes: dict[int, int] = {}
        self._labels: dict[int, torch.Tensor] = {}
        for storage, shape, stride, offset, itemsize in views:
            last = offset + sum(max(n - 1, 0) * s for n, s in zip(shape, stride, strict=True))
            self._bytes[storage] = max(self._bytes.get(storage, 0), (last + 1) * itemsize)
            self._itemsizes[storage] = min(self._itemsizes.get(storage, itemsize), itemsize)

    def _window(self, view: View) -> torch.Tensor:
        each = view.itemsize // self._itemsizes[view.storage]
        stride = [step * each for step in view.stride]
        labels = self._labels[view.storage]
        return labels.as_strided((*view.shape, each), (*stride, 1), view.offset * each)

    def read(self, view: View) -> torch.Tensor:
        if view.storage not in self._labels or not view.shape.numel():
            return _zeros(()).expand(view.shape)
        window = self._window(view)
        return window.squeeze(-1) if window.shape[-1] == 1 else window.amax(-1)

    def write(self, view: View, labels: torch.Tensor) -> None:
        if not view.shape.numel():
            return
        if view.storage not in self._labels:
            length = self._bytes[view.storage] // self._itemsizes[view.storage]
            self._labels[view.storage] = _zeros((length,))
        # Of an expanded dimension, one element is stored.
        sizes = (n if step else min(n, 1) for n, step in zip(view.shape, view.stride, strict=True))
        stored = view._replace(shape=torch.Size(sizes))
        self._window(stored).copy_(_fit(labels, stored.shape).unsqueeze(-1))

    def free(self, storage: int) -> None:
        self._labels.pop(storage, None)

    def has_any(self, storage: int) -> bool:
        return storage in self._labels and bool(self._labels[storage].any())

    def propagate(self, op: Op) -> torch.Tensor:
        """Label the outputs of an ATen operation. Return the labels, also if those are empty."""
        parts = _apply_rule(op, list(map(self.read, op.inputs)), op.outputs[0].shape)
        labels = reduce(torch.maximum, (part for part in parts if part.numel()), _zeros(()))
        for view in op.outputs:
            self.write(view, labels)
        return labels


def _zeros(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.float32)


def _largest(labels: torch.Tensor, dims: Iterable[int]) -> torch.Tensor:
    dims = list(dims)
    return labels.amax(dims, keepdim=True) if dims else labels


def _fit(labels: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Reduce labels until they broadcast to ``shape``."""
    while labels.dim() > len(shape):
        labels = labels.amax(-1)
    dims = range(-labels.dim(), 0)
    return _largest(labels, (dim for dim in dims if labels.shape[dim] not in (1, shape[dim])))


def _fill(operands: Iterator[torch.Tensor], value: Any) -> Any:
    if isinstance(value, tuple):
        return [_fill(operands, each) for each in value]
    return next(operands) if value is TENSOR else value


def _bind(op: Op, operands: list[torch.Tensor]) -> Arguments:
    fill = partial(_fill, iter(operands))
    parameters = op_schema(op.func).arguments
    arguments = {p.name: p.default_value for p in parameters if p.has_default_value()}
    arguments |= {p.name: fill(value) for p, value in zip(parameters, op.args, strict=False)}
    arguments |= {name: fill(value) for name, value in op.kwargs}
    return {p.name: arguments.get(p.name) for p in parameters if not p.is_out}


def _apply_rule(op: Op, operands: list[torch.Tensor], shape: torch.Size) -> Parts:
    arguments = _bind(op, operands)
    name = op_rules.op_name(op.func) if op.func.namespace == "aten" else ""
    if name in MOVES:
        padding = {"value": 0} if "value" in arguments else {}
        moved = (arguments | padding).values()
        return iter([getattr(torch.ops.aten, name)(*moved)])
    if name in INDEXING and operands[0].numel():
        indices = {id(x): index for x, index in zip(operands, op.indices, strict=True) if index}
        return _index(arguments, indices)
    if name in _RULES and all(operand.numel() for operand in operands):
        return _RULES[name](arguments)
    return _by_dims(op_rules.get_rule(op.func), arguments, shape)


def _by_dims(rule: op_rules.Rule | None, arguments: Arguments, shape: torch.Size) -> Parts:
    """Follow a rule that says where each dimension of the operands goes."""
    dim_maps = {id(labels): dim_map for labels, dim_map in rule(arguments)} if rule else {}
    for labels in op_rules.tensor_operands(arguments):
        if labels.numel():
            dim_map = dim_maps.get(id(labels), [None] * labels.dim())
            labels = _largest(labels, (dim for dim, to in enumerate(dim_map) if to is None))
            sizes = dict(zip(dim_map, labels.shape, strict=True))
            yield _fit(labels.reshape([sizes.get(dim, 1) for dim in range(len(shape))]), shape)


def _index(arguments: Arguments, indices: dict[int, Index]) -> Parts:
    """Reading or writing by index. An index that is no constant may pick any of its dimension."""
    target = arguments["self"]
    given = arguments.get("indices") or [
        *[None] * (arguments["dim"] % max(target.dim(), 1)),
        arguments["index"],
    ]
    written = next((arguments[k] for k in ("values", "source", "value") if k in arguments), None)
    written = written if written is None or isinstance(written, torch.Tensor) else _zeros(())
    key: list[Any] = []
    anywhere: list[int] = []
    dim = 0
    for labels in given:
        index = None if labels is None else indices[id(labels)]
        is_mask = index is not None and index.values.dtype in (torch.bool, torch.uint8)
        dims = range(dim, dim + (labels.dim() if is_mask else 1))
        dim = dims.stop
        key.append(slice(None) if index is None else index.values)
        if is_mask and len(given) == 1 and written is not None and not written.dim():
            # It is masked_fill.
            yield from (target, written, labels[(..., *[None] * (target.dim() - dim))])
            return
        if index is not None and not index.is_constant:
            anywhere += dims
            yield labels.amax() if labels.numel() else labels
    if written is None:
        picked = _largest(target, anywhere).expand(target.shape)[tuple(key)]
        # An index that picks nothing in this run may pick anything in another.
        yield target.amax() if anywhere and not picked.numel() else picked
        return
    places = torch.arange(target.numel()).view(target.shape)[tuple(key)]
    if written.numel() == places.numel():
        written = written.reshape(places.shape)
    values = _fit(written, places.shape).expand(places.shape).flatten()
    added = _zeros((target.numel(),)).scatter_reduce(0, places.flatten(), values, "amax")
    yield from (target, _largest(added.view(target.shape), anywhere))


def _attention(arguments: Arguments) -> Parts:
    query = arguments["query"]
    yield _largest(query, [-1])
    for labels in (_largest(arguments["key"], [-2, -1]), _largest(arguments["value"], [-2])):
        yield labels.repeat_interleave(query.shape[-3] // labels.shape[-3], -3)
    if (mask := arguments["attn_mask"]) is not None:
        yield _largest(mask, [-1])


def _by_group(labels: torch.Tensor, groups: int, channels: int) -> torch.Tensor:
    """Mix each group of an input's channels, over all positions, into its share of ``channels``."""
    mixed = (
        labels.reshape(len(labels), groups, -1).amax(-1).repeat_interleave(channels // groups, 1)
    )
    return mixed[(..., *[None] * (labels.dim() - 2))]


def _channel_weights(arguments: Arguments, names: Iterable[str]) -> Parts:
    for labels in (arguments[name] for name in names if arguments[name] is not None):
        yield labels.reshape(len(labels), -1).amax(1)[
            (..., *[None] * (arguments["input"].dim() - 2))
        ]


def _convolution(arguments: Arguments) -> Parts:
    labels, weight, groups = arguments["input"], arguments["weight"], arguments["groups"]
    channels = weight.shape[1] * groups if arguments["transposed"] else len(weight)
    yield _by_group(labels, groups, channels)
    if arguments["transposed"]:
        yield _by_group(weight[None], groups, channels)[..., 0]
    yield from _channel_weights(arguments, ["bias", "weight"][: 2 - arguments["transposed"]])


def _group_norm(arguments: Arguments) -> Parts:
    yield _by_group(arguments["input"], arguments["group"], arguments["C"])
    yield from _channel_weights(arguments, ["weight", "bias"])


def _batch_norm(arguments: Arguments) -> Parts:
    yield _largest(labels := arguments["input"], [0, *range(2, labels.dim())])
    yield from _channel_weights(arguments, ["weight", "bias", "running_mean", "running_var"])


def _along_last(count: int, arguments: Arguments) -> Parts:
    return (_largest(x, range(-count, 0)) for x in op_rules.tensor_operands(arguments))


_RULES: dict[str, Callable[[Arguments], Parts]] = {
    ATTENTION: _attention,
    "convolution": _convolution,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "copy": lambda arguments: iter([arguments["src"]]),
    "glu": lambda arguments: iter(arguments["self"].chunk(2, arguments["dim"])),
    **dict.fromkeys(
        [
            "avg_pool2d",
            "max_pool2d_with_indices",
            "_adaptive_avg_pool2d",
            "linalg_solve_triangular",
        ],
        partial(_along_last, 2),
    ),
}
