"""Finding what a block's code must be told, so that it computes some heads as it does all."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import combinations, islice, product
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from backendmap.layers.tree import join
from backendmap.parallel import patterns
from backendmap.parallel.patterns import PlanError
from backendmap.parallel.tensor import sizes
from backendmap.parallel.tensor.dealing import Deal, Segments, dealt_as
from backendmap.parallel.tensor.scheme import Block, Scheme, too_few
from backendmap.parallel.tensor.styles import Row
from backendmap.parallel.tracing import dataflow, replay
from backendmap.parallel.tracing.dataflow import Flow
from backendmap.parallel.tracing.probing import Heads, Probe
from backendmap.parallel.tracing.trace import Trace
from backendmap.plugin import forward_code

_MAX_TRIALS = 150
_MAX_CHANGES = 4

# Names say only which guess comes first. That matters where a run shows no difference, such as
# for a count that only the path with a cache reads.
_COUNT = re.compile(r"^(?!.*(dim|size|width|idx|index|mask)).*(head|groups|n_rep|repeat)", re.I)
_RATIO = re.compile(r"groups|rep|per_", re.I)
_KV = re.compile(r"kv|key|k_head|v_head", re.I)


class Choice(NamedTuple):
    """The values to try for one entry of a row's style. None leaves it out."""

    field: str
    key: str
    options: list[Any]


def block_of(trace: Trace, flow: Flow, ranks: int | None) -> Block:
    """Return a block that is proven for ``ranks``, or for a few numbers of them; or raise."""
    faults: list[PlanError] = []
    for heads in Probe(trace, flow).readings():
        if ranks is not None and heads.heads < ranks:
            faults.append(PlanError(flow.row, too_few(heads.heads, ranks)))
            break
        finest = [heads.heads] * (heads.heads <= 256)
        # Some code, such as a squeeze(), fails only with one head on a rank.
        wishes = [[ranks]] if ranks else [[2, 3, *finest], [2]]
        for counts in wishes:
            try:
                return _search(trace, flow, heads, sorted({n for n in counts if n <= heads.heads}))
            except PlanError as fault:
                faults.append(fault)
    raise faults[0]


def _search(trace: Trace, flow: Flow, heads: Heads, counts: list[int]) -> Block:
    width = trace.inventory.layers[flow.row].shape[1]
    fixed = _findings(flow, heads, width)
    choices = [*_attributes(trace, flow, heads), *_values(trace, flow, heads)]
    choices.append(Choice("", "", [itemgetter(0), itemgetter(-1)]))
    first_fault, fallback = None, None
    for changes, picks in islice(_candidates(choices), _MAX_TRIALS):
        if fallback is not None and changes > 2:
            break
        fields: dict[str, Any] = {**fixed, "tensors": dict(fixed["tensors"])}
        for (field, key, _), pick in zip(choices[:-1], picks, strict=False):
            if pick is not None:
                fields.setdefault(field, {})[key] = pick
        block = Block(flow.row, width, Row(style="row", **fields))
        # Correcting reshapes costs time on every call, so it is the last resort.
        learn = picks[-1] if fallback is None else None
        try:
            for count in counts:
                replay.prove(trace, Scheme([block]), count, until=block, learn=learn)
            dataflow.check(trace, block)
        except PlanError as fault:
            first_fault = first_fault or fault
            continue
        if not block.spec.reshapes:
            return block
        fallback = block
    if fallback is None:
        assert first_fault is not None
        raise first_fault
    return fallback


def _candidates(choices: list[Choice]) -> Iterator[tuple[int, list[Any]]]:
    """Yield a pick for each choice: first the first ones, then with more and more changes."""
    # Buffers with a dimension of heads tend to come together, so all at once count as one change.
    with_buffers = [
        choice._replace(options=[*choice.options[1:], None])
        if choice.field == "tensors"
        else choice
        for choice in choices
    ]
    several = sum(choice.field == "tensors" for choice in choices) > 1
    for changes in range(_MAX_CHANGES + 1):
        yield from ((changes, picks) for picks in _changed(choices, changes))
        if several and changes:
            yield from ((changes, picks) for picks in _changed(with_buffers, changes - 1))


def _changed(choices: list[Choice], count: int) -> Iterator[list[Any]]:
    for changed in combinations(range(len(choices)), count):
        for others in product(*(choices[index].options[1:] for index in changed)):
            picks = dict(zip(changed, others, strict=True))
            yield [picks.get(index, choice.options[0]) for index, choice in enumerate(choices)]


def _shares(segments: Segments) -> Any:
    return segments[0][1] if len(segments) == 1 else list(segments)


def _findings(flow: Flow, heads: Heads, width: int) -> dict[str, Any]:
    """Return the entries that the dataflow has settled."""

    def short(name: str) -> str:
        return patterns.relative(name, flow.owner)

    loose = [p for p in flow.parameters if not any(patterns.is_within(p, n) for n in heads.norms)]
    cut = {name: heads.parameters[name] for name in loose if name in heads.parameters}
    return {
        "up": short(flow.row).count(".") + 1,
        "heads": None if heads.heads == width else heads.heads,
        "kv_heads": None if heads.kv_heads in (1, heads.heads) else heads.kv_heads,
        "columns": {short(name): _shares(found) for name, found in heads.columns.items()},
        "inner": [short(name) for name in flow.inner],
        "tensors": {short(name): (dim, _shares(found)) for name, (dim, found) in cut.items()},
        "shared": sorted(short(name) for name in loose if name not in cut),
        "gathered": {short(name): list(found) for name, found in heads.norms.items()},
    }


def _members(trace: Trace, flow: Flow) -> dict[str, nn.Module]:
    """Return the owner's modules by relative name, without the parts that are other blocks."""
    own = [*flow.columns, flow.row]
    inside = {n: m for n, m in trace.inventory.modules.items() if patterns.is_within(n, flow.owner)}
    foreign = [
        name
        for name in inside
        if any(patterns.is_within(n, name) for n in inside if trace.inventory.is_a(n, "linear"))
        and not any(patterns.is_within(layer, name) for layer in own)
    ]
    return {
        "" if name == flow.owner else patterns.relative(name, flow.owner): module
        for name, module in inside.items()
        if not any(patterns.is_within(name, other) for other in foreign)
    }


def _names_read(module: nn.Module) -> set[str]:
    codes = forward_code.of(type(module), parents=True)
    return {name for _, code in codes for name in code.co_names}


def _attributes(trace: Trace, flow: Flow, heads: Heads) -> Iterator[Choice]:
    deal = Deal(heads.heads, heads.kv_heads, 1)
    members = _members(trace, flow)
    layers = {patterns.relative(name, flow.owner) for name in (*flow.columns, flow.row)}
    read = frozenset().union(*(_names_read(m) for n, m in members.items() if n not in layers))
    fused = [segments for segments in heads.columns.values() if len(segments) > 1]
    for prefix, module in members.items():
        paths = [name for name in vars(module) if name in read or _COUNT.search(name)]
        for name in sorted(_names_read(module) & vars(module).keys()):
            value = vars(module)[name]
            if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | type):
                paths += [f"{name}.{entry}" for entry in sorted(_names_read(module))]
        for path in paths:
            value = sizes.value_of(module, path)
            lists = filter(None, (dealt_as(value, segments) for segments in fused))
            options = [o for o in (*_scalings(path, deal), *lists) if sizes.fits(value, o, deal)]
            if options:
                named = _COUNT.search(path.rpartition(".")[2])
                yield Choice(
                    "sizes", join(prefix, path), [*options, None] if named else [None, *options]
                )


def _scalings(path: str, deal: Deal) -> list[str]:
    """Return the ways in which an attribute may follow the heads, the likeliest first."""
    if deal.kv_heads in (1, deal.heads):
        return ["heads"]
    name = path.rpartition(".")[2]
    if _RATIO.search(name):
        return ["heads_per_kv_head", "kv_heads", "heads"]
    if _KV.search(name):
        return ["kv_heads", "heads", "heads_per_kv_head"]
    return ["heads", "kv_heads", "heads_per_kv_head"]


def _values(trace: Trace, flow: Flow, heads: Heads) -> Iterator[Choice]:
    """Yield the arguments and buffers that may have a dimension of heads, or of their features."""
    segments = (segment for found in heads.columns.values() for segment in found)
    known: dict[int, Any] = {size: [(size, by)] for size, by in segments if by != "shared"}
    known |= {heads.kv_heads: "kv_heads", heads.heads: "heads"}
    known.pop(1, None)

    def dims(tensor: torch.Tensor) -> list[tuple[int, Any]]:
        return [(dim, known[size]) for dim, size in enumerate(tensor.shape) if size in known]

    call = next(c for c in reversed(trace.linears[flow.row][0].stack) if c.name == flow.owner)
    for name, value in call.arguments.items():
        options: list[Any] = [(0, "shared") if name in flow.arguments else None]
        if isinstance(value, torch.Tensor) and name not in flow.feeding:
            # First, because with a batch of one it would pass for a dimension of heads.
            if value.dim() > 1 and len(value) % heads.heads == 0:
                options.append((0, "batch_and_heads"))
            options += dims(value)
        if options != [None]:
            yield Choice("arguments", name, options)
    for prefix, module in _members(trace, flow).items():
        for name, buffer in module.named_buffers(recurse=False):
            if dims(buffer):
                yield Choice("tensors", join(prefix, name), [None, *dims(buffer)])
