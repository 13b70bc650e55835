"""Computing the fused experts that this rank holds. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from backendmap.core import fqn
from backendmap.model import module_state, signature
from backendmap.model.integration import get_integrations
from backendmap.model.sharded_param import local_shards
from backendmap.parallel.expert.layer import ExpertCall, ExpertLayer
from backendmap.parallel.tensor.attr_patch import locate_attr


def run_sorted(
    module: nn.Module, layer: ExpertLayer, rows: torch.Tensor, counts: Sequence[int]
) -> torch.Tensor:
    """Return the output of each row's expert, without routing weights, as [P, width].

    Call it from the module's replaced ``forward``. Each weight is read once, as an attribute, so
    it may be a gathered copy or have an adapter's delta in it. The result depends on ``rows`` and
    on every weight, also with no row or no expert, so each gets a gradient. Only a module's own
    code waits for the device, where the integration has no kernel for it.

    Args:
        layer: fused experts with a ``call``. Its ``tensors`` hold only this rank's experts.
        rows: [P, H], sorted by expert.
        counts: the number of rows for each of this rank's experts.
    """
    call = layer.call
    assert call is not None
    sizes = dict.fromkeys(call.counts, len(counts))
    with (
        local_weights(module, (*layer.tensors, *layer.shared)) as weights,
        replace_attrs(module, sizes),
    ):
        if not len(rows):
            linked = sum(each.flatten()[:0].sum() for each in (rows, *weights))
            return (rows.new_zeros(0, call.width) + linked).to(rows.dtype)
        for integration in get_integrations() if call.has_kernel else ():
            if (output := integration.run_sorted_experts(module, rows, counts)) is not None:
                return output
        return _FORMS[call.form](module, call, rows, list(counts))


def negative_index_error(layer: ExpertLayer) -> ValueError:
    """Indexing would count such an index from the end, and a loop over the experts skip it."""
    return ValueError(
        f"The experts of {fqn.display_name(layer.name)} are on several ranks, and take no negative "
        "index. To drop one of a token's choices, give it any expert and a routing weight of 0."
    )


def run_routed(
    module: nn.Module,
    layer: ExpertLayer,
    experts: range,
    tokens: torch.Tensor,
    indices: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """Return what this rank's ``experts`` add to a "routed" call. It waits for the device once."""
    rows, chosen = tokens.flatten(0, -2), indices.flatten() - experts.start
    chosen = chosen.masked_fill((chosen < 0) | (chosen >= len(experts)), len(experts))
    counts = chosen.new_zeros(len(experts) + 1).index_add(0, chosen, torch.ones_like(chosen))
    *sizes, negatives = torch.cat([counts[:-1], (indices < 0).sum()[None]]).tolist()
    if negatives:
        raise negative_index_error(layer)
    order = chosen.argsort(stable=True)[: sum(sizes)]
    sources = order // indices.shape[-1]
    output = run_sorted(module, layer, rows[sources], sizes) * weights.flatten()[order, None]
    total = output.new_zeros(len(rows), output.shape[1]).index_add(0, sources, output)
    return total.to(tokens.dtype).unflatten(0, tokens.shape[:-1])


@contextmanager
def local_weights(
    module: nn.Module,
    names: Sequence[str],
    convert: Callable[[str, torch.Tensor], torch.Tensor] | None = None,
) -> Iterator[list[torch.Tensor]]:
    """Read these tensors once, and make them plain local ones for the module's own code.

    Args:
        convert: returns what the code is to see in place of a named tensor.
    """
    located = [locate_attr(module, name) for name in names]
    with ExitStack() as stack:
        for holder in dict.fromkeys(holder for holder, _ in located):
            stack.enter_context(local_shards(holder))
        # BMTrain gathers on each access, and a loop over experts would not do so equally often.
        weights = [getattr(holder, leaf) for holder, (leaf,) in located]
        weights = list(map(convert, names, weights)) if convert else weights
        stack.enter_context(replace_attrs(module, dict(zip(names, weights, strict=True))))
        yield weights


@contextmanager
def replace_attrs(module: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """Set attributes for a while, by their dotted paths from the module."""
    with ExitStack() as stack:
        for path, value in values.items():
            holder, (leaf,) = locate_attr(module, path)
            stack.enter_context(module_state.replaced_attrs(holder, {leaf: value}))
        yield


def expert_of_rows(counts: Sequence[int], device: torch.device) -> torch.Tensor:
    """Return the index of each sorted row's expert, without waiting for the device."""
    repeats = torch.tensor(counts, device="cpu").to(device, non_blocking=True)
    return torch.repeat_interleave(repeats, output_size=sum(counts))


def _call(module: nn.Module, call: ExpertCall, *values: Any) -> torch.Tensor:
    named = dict(zip(call.arguments, values, strict=True))
    for name, ndim in zip(call.arguments, call.ndims, strict=False):
        named[name] = named[name][(None,) * (ndim - named[name].dim())]
    # By position, since the kernels that transformers chooses from have names of their own.
    ordered = (named[name] for name in signature.positional_names(module)[: len(named)])
    return type(module).forward(module, *ordered).reshape(-1, call.width)


def _call_routed(
    module: nn.Module, call: ExpertCall, rows: torch.Tensor, counts: list[int]
) -> torch.Tensor:
    indices = expert_of_rows(counts, rows.device).unsqueeze(1)
    return _call(module, call, rows.clone(), indices, rows.new_ones(indices.shape))


def _call_batched(
    module: nn.Module, call: ExpertCall, rows: torch.Tensor, counts: list[int]
) -> torch.Tensor:
    most = max(counts)
    if is_uneven := min(counts) < most:
        parts = (functional.pad(part, (0, 0, 0, most - len(part))) for part in rows.split(counts))
        rows = torch.cat(list(parts))
    output = _call(module, call, rows if call.ndims == (2,) else rows.unflatten(0, (-1, most)))
    if not is_uneven:
        return output
    return torch.cat([part[:n] for part, n in zip(output.split(most), counts, strict=True)])


_FORMS: dict[str, Callable[..., torch.Tensor]] = {
    "routed": _call_routed,
    "grouped": _call,
    "batched": _call_batched,
}
