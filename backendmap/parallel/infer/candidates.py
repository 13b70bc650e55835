"""The attributes, arguments and buffers that may depend on a block's number of heads.

No gradient shows these, so each is a candidate for the search to try.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from backendmap._compat import bytecode
from backendmap.core import fqn
from backendmap.model.traversal import join_name
from backendmap.parallel.infer.dataflow import BlockDataflow
from backendmap.parallel.infer.head_detection import Heads
from backendmap.parallel.infer.tracer import Trace
from backendmap.parallel.tensor import attr_patch
from backendmap.parallel.tensor.head_partition import HeadPartition, match_segments
from backendmap.parallel.tensor.model_info import tensor_attributes

# Names say only which guess comes first. That matters where a run shows no difference, such as
# for a count that only the path with a cache reads.
_COUNT = re.compile(
    r"^(?!.*(dim|size|width|idx|index|mask))(.*_)?(n|num|kv)?(heads?|groups|rep|repeats?)(_|$)",
    re.I,
)
_RATIO = re.compile(r"groups|rep|per_", re.I)
_KV = re.compile(r"kv|key|k_head|v_head", re.I)


class Candidate(NamedTuple):
    """The values to try for one entry of a ``BlockSpec``. None leaves the entry out.

    Attributes:
        options: the values, with the most conservative first.
        aggressive: the value if every size that equals one of the block's sizes is that size.
    """

    field: str
    key: str
    options: list[Any]
    aggressive: Any


def find_candidates(trace: Trace, dataflow: BlockDataflow, heads: Heads) -> list[Candidate]:
    """Return a candidate for each attribute, argument and buffer that may follow the heads."""
    members, known = _block_modules(trace, dataflow, heads), _known_sizes(heads)
    return [
        *_attribute_candidates(members, dataflow, heads, known),
        *_argument_candidates(trace, dataflow, heads, known),
        *_buffer_candidates(members, known),
    ]


def _known_sizes(heads: Heads) -> dict[int, Any]:
    """Return how each count and width that head detection found is sharded."""
    dims = [*heads.columns.values(), *(found for _, found in heads.parameters.values())]
    known: dict[int, Any] = {sum(size for size, _ in found): list(found) for found in dims}
    known |= {size: [(size, by)] for found in dims for size, by in found if by != "shared"}
    known |= {heads.kv_heads: "kv_heads", heads.heads: "heads"}
    return {
        size: shard_by
        for size, shard_by in known.items()
        if size > 1 and shard_by != [(size, "shared")]
    }


def _block_modules(trace: Trace, dataflow: BlockDataflow, heads: Heads) -> dict[str, nn.Module]:
    """Return the owner's modules by relative name, without other blocks and gathered norms."""
    own = [*dataflow.columns, dataflow.row]
    inside = {n: m for n, m in trace.model_info.modules.items() if fqn.is_within(n, dataflow.owner)}
    foreign = [
        name
        for name in inside
        if any(fqn.is_within(n, name) for n in inside if trace.model_info.is_a(n, "linear"))
        and not any(fqn.is_within(layer, name) for layer in own)
    ]
    return {
        "" if name == dataflow.owner else fqn.relative_name(name, dataflow.owner): module
        for name, module in inside.items()
        if not any(fqn.is_within(name, other) for other in (*foreign, *heads.norms))
    }


def _names_read(module: nn.Module) -> set[str]:
    codes = bytecode.forward_code_objects(type(module), parents=True)
    return {name for _, code in codes for name in code.co_names}


def _attribute_candidates(
    members: dict[str, nn.Module], dataflow: BlockDataflow, heads: Heads, known: dict[int, Any]
) -> Iterator[Candidate]:
    head_partition = HeadPartition(heads.heads, heads.kv_heads, 1)
    layers = {fqn.relative_name(name, dataflow.owner) for name in (*dataflow.columns, dataflow.row)}
    read = set().union(*(_names_read(m) for name, m in members.items() if name not in layers))
    fused = [segments for segments in heads.columns.values() if len(segments) > 1]
    counts = (heads.heads, heads.kv_heads, heads.heads // heads.kv_heads)
    for prefix, module in members.items():
        for path in _attribute_paths(module, read):
            value = attr_patch.get_attr(module, path)
            exact = known.get(value) if type(value) is int else None
            if isinstance(exact, list) and len(exact) == 1:
                exact = exact[0][1]
            exact = exact or next(
                filter(None, (match_segments(value, found) for found in fused)), None
            )
            options: list[Any] = [
                s
                for s in _scalings(path, head_partition)
                if attr_patch.is_scalable(value, s, head_partition)
            ]
            options += [exact] * (exact is not None and exact not in options)
            if options and value in counts and _COUNT.search(path.rpartition(".")[2]):
                yield Candidate("sizes", join_name(prefix, path), [*options, None], options[0])
            elif options:
                yield Candidate("sizes", join_name(prefix, path), [None, *options], exact)


def _attribute_paths(module: nn.Module, read: set[str]) -> Iterator[str]:
    """Yield the attributes that some code reads, and what this module may read of its config."""
    yield from (name for name in vars(module) if name in read or _COUNT.search(name))
    own = sorted(_names_read(module))
    for name, value in vars(module).items():
        if (
            name in own
            and hasattr(value, "__dict__")
            and not isinstance(value, torch.Tensor | type)
        ):
            yield from (f"{name}.{entry}" for entry in own)


def _scalings(path: str, head_partition: HeadPartition) -> list[str]:
    """Return the ways in which an attribute may follow the heads, the likeliest first."""
    if head_partition.kv_heads in (1, head_partition.heads):
        return ["heads"]
    name = path.rpartition(".")[2]
    if _RATIO.search(name):
        return ["heads_per_kv_head", "kv_heads", "heads"]
    if _KV.search(name):
        return ["kv_heads", "heads", "heads_per_kv_head"]
    return ["heads", "kv_heads", "heads_per_kv_head"]


def _matching_dims(shape: torch.Size, known: dict[int, Any]) -> list[tuple[int, Any]]:
    return [(dim, known[size]) for dim, size in enumerate(shape) if size in known]


def _argument_candidates(
    trace: Trace, dataflow: BlockDataflow, heads: Heads, known: dict[int, Any]
) -> Iterator[Candidate]:
    call = trace.linears[dataflow.row][0].enclosing_call(dataflow.owner)
    for name, shape in call.arguments.items():
        options: list[Any] = [(0, "shared") if name in dataflow.arguments else None]
        if shape is not None and name not in dataflow.feeding:
            # First, because with a batch of one it would pass for a dimension of heads.
            if len(shape) > 1 and shape[0] % heads.heads == 0:
                options.append((0, "batch_and_heads"))
            options += _matching_dims(shape, known)
        if options != [None]:
            yield Candidate("arguments", name, options, options[0])


def _buffer_candidates(members: dict[str, nn.Module], known: dict[int, Any]) -> Iterator[Candidate]:
    for prefix, module in members.items():
        for name, buffer in (*module.named_buffers(recurse=False), *tensor_attributes(module)):
            if dims := _matching_dims(buffer.shape, known):
                yield Candidate("tensors", join_name(prefix, name), [None, *dims], dims[0])
