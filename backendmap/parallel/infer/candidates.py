"""What in a block may depend on its number of heads, though no gradient shows it."""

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
    """The values to try for one entry of a row's style. None leaves it out.

    Attributes:
        options: with first the one that assumes least.
        bold: the value if every size that equals one of the block's is that size.
    """

    field: str
    key: str
    options: list[Any]
    bold: Any


def find_candidates(trace: Trace, flow: BlockDataflow, heads: Heads) -> list[Candidate]:
    members, known = _members(trace, flow, heads), _known_sizes(heads)
    return [
        *_attributes(members, flow, heads, known),
        *_arguments(trace, flow, heads, known),
        *_buffers(members, known),
    ]


def _known_sizes(heads: Heads) -> dict[int, Any]:
    """Return the shares of each count and width that the probing has met."""
    axes = [*heads.columns.values(), *(found for _, found in heads.parameters.values())]
    known: dict[int, Any] = {sum(size for size, _ in found): list(found) for found in axes}
    known |= {size: [(size, by)] for found in axes for size, by in found if by != "shared"}
    known |= {heads.kv_heads: "kv_heads", heads.heads: "heads"}
    return {
        size: shares for size, shares in known.items() if size > 1 and shares != [(size, "shared")]
    }


def _members(trace: Trace, flow: BlockDataflow, heads: Heads) -> dict[str, nn.Module]:
    """Return the owner's modules by relative name, but for other blocks and what runs whole."""
    own = [*flow.columns, flow.row]
    inside = {n: m for n, m in trace.inventory.modules.items() if fqn.is_within(n, flow.owner)}
    foreign = [
        name
        for name in inside
        if any(fqn.is_within(n, name) for n in inside if trace.inventory.is_a(n, "linear"))
        and not any(fqn.is_within(layer, name) for layer in own)
    ]
    return {
        "" if name == flow.owner else fqn.relative_name(name, flow.owner): module
        for name, module in inside.items()
        if not any(fqn.is_within(name, other) for other in (*foreign, *heads.norms))
    }


def _names_read(module: nn.Module) -> set[str]:
    codes = bytecode.forward_code_objects(type(module), parents=True)
    return {name for _, code in codes for name in code.co_names}


def _attributes(
    members: dict[str, nn.Module], flow: BlockDataflow, heads: Heads, known: dict[int, Any]
) -> Iterator[Candidate]:
    deal = HeadPartition(heads.heads, heads.kv_heads, 1)
    layers = {fqn.relative_name(name, flow.owner) for name in (*flow.columns, flow.row)}
    read = set().union(*(_names_read(m) for name, m in members.items() if name not in layers))
    fused = [segments for segments in heads.columns.values() if len(segments) > 1]
    counts = (heads.heads, heads.kv_heads, heads.heads // heads.kv_heads)
    for prefix, module in members.items():
        for path in _paths(module, read):
            value = attr_patch.get_attr(module, path)
            exact = known.get(value) if type(value) is int else None
            if isinstance(exact, list) and len(exact) == 1:
                exact = exact[0][1]
            exact = exact or next(
                filter(None, (match_segments(value, found) for found in fused)), None
            )
            options: list[Any] = [
                s for s in _scalings(path, deal) if attr_patch.is_scalable(value, s, deal)
            ]
            options += [exact] * (exact is not None and exact not in options)
            if options and value in counts and _COUNT.search(path.rpartition(".")[2]):
                yield Candidate("sizes", join_name(prefix, path), [*options, None], options[0])
            elif options:
                yield Candidate("sizes", join_name(prefix, path), [None, *options], exact)


def _paths(module: nn.Module, read: set[str]) -> Iterator[str]:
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


def _scalings(path: str, deal: HeadPartition) -> list[str]:
    """Return the ways in which an attribute may follow the heads, the likeliest first."""
    if deal.kv_heads in (1, deal.heads):
        return ["heads"]
    name = path.rpartition(".")[2]
    if _RATIO.search(name):
        return ["heads_per_kv_head", "kv_heads", "heads"]
    if _KV.search(name):
        return ["kv_heads", "heads", "heads_per_kv_head"]
    return ["heads", "kv_heads", "heads_per_kv_head"]


def _dims(shape: torch.Size, known: dict[int, Any]) -> list[tuple[int, Any]]:
    return [(dim, known[size]) for dim, size in enumerate(shape) if size in known]


def _arguments(
    trace: Trace, flow: BlockDataflow, heads: Heads, known: dict[int, Any]
) -> Iterator[Candidate]:
    call = trace.linears[flow.row][0].call_of(flow.owner)
    for name, shape in call.arguments.items():
        options: list[Any] = [(0, "shared") if name in flow.arguments else None]
        if shape is not None and name not in flow.feeding:
            # First, because with a batch of one it would pass for a dimension of heads.
            if len(shape) > 1 and shape[0] % heads.heads == 0:
                options.append((0, "batch_and_heads"))
            options += _dims(shape, known)
        if options != [None]:
            yield Candidate("arguments", name, options, options[0])


def _buffers(members: dict[str, nn.Module], known: dict[int, Any]) -> Iterator[Candidate]:
    for prefix, module in members.items():
        for name, buffer in (*module.named_buffers(recurse=False), *tensor_attributes(module)):
            if dims := _dims(buffer.shape, known):
                yield Candidate("tensors", join_name(prefix, name), [None, *dims], dims[0])
