"""Hooks that tell a recorder what a sharded model would do at some of its modules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import in_backward
from backendmap.model import containers, signature
from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.context.hooks import locate_argument
from backendmap.parallel.context.plan import GATHERED, splits_output
from backendmap.parallel.expert import local, routes
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.planner.recorder import Recorder, get_label, set_label
from backendmap.parallel.planner.sharding import Dispatched, Label, Role
from backendmap.parallel.planner.weights import ShardedModel


def mark_modules(
    recorder: Recorder,
    modules: Mapping[str, nn.Module],
    sharded: ShardedModel,
    cp_entries: Sequence[tuple[str, Any]],
    rows: int,
) -> None:
    """Hook the modules of a clone, which will run on ``rows`` rows."""
    for name in sharded.whole:
        _wrap(modules[name], partial(_run_whole, recorder))
    for name in sharded.expert_blocks:
        _wrap(modules[name], partial(_run_expert_block, recorder))
    for name, layer in sharded.experts:
        for member in layer.members:
            _wrap(modules[name].get_submodule(member), partial(_run_member, recorder, layer))
        if not layer.members:
            vars(modules[name])["forward"] = partial(
                _run_fused, recorder, modules[name], layer, rows
            )
    for name, elements in sharded.traffic.items():
        hook = partial(_log_traffic, recorder, *elements)
        modules[name].register_forward_hook(hook, with_kwargs=True)
    for name, entry in cp_entries:
        _follow_cp_entry(name, modules[name], entry)


def _wrap(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    vars(module)["forward"] = partial(wrapper, module.forward)


def _relabel(value: Any, **changes: Any) -> Any:
    for tensor in signature.tensors_in(value):
        if get_label(tensor).has_rows:
            set_label(tensor, get_label(tensor)._replace(**changes))  # type: ignore[arg-type]
    return value


def _run_whole(recorder: Recorder, forward: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    with recorder.scope(lambda label: label._replace(role=Role.WHOLE)):
        return forward(*_relabel(args, role=Role.WHOLE), **kw)


def _run_expert_block(
    recorder: Recorder, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with recorder.scope(lambda label: label._replace(is_sp=False)):
        return _relabel(forward(*args, **kwargs), is_sp=True)


def _log_traffic(
    recorder: Recorder, forward: int, backward: int, _: object, args: Any, kwargs: Any, output: Any
) -> None:
    x, y = (signature.tensors_in(each)[0] for each in ((args, kwargs), output))
    tokens, label = y.shape[:-1].numel(), Label(has_rows=True, is_cp=get_label(y).is_cp)
    sent = recorder.section.amounts["tp"]
    sent[label._replace(role=get_label(y).role)] += tokens * forward * y.itemsize
    if torch.is_grad_enabled() and x.requires_grad and not in_backward():
        sent[label] += tokens * backward * x.itemsize
        # Sequence parallelism gathers the input again.
        sent[label._replace(role=Role.SP_BUFFER)] += tokens * backward * x.itemsize // 2


def _log_dispatch(recorder: Recorder, rows: torch.Tensor, choices: int) -> Dispatched:
    """Log the all-to-alls of both passes, there and back, and the gathers of a tp rank's share."""
    tokens = Label(has_rows=True, is_cp=get_label(rows).is_cp)
    share, amounts = Dispatched(tokens, choices), recorder.section.amounts
    passes = 2 - in_backward()
    amounts["ep"][share] += 2 * passes * rows.nbytes
    amounts["tp"][tokens] += passes * rows.nbytes
    amounts["tp"][tokens._replace(role=Role.SP_BUFFER)] -= passes * rows.nbytes
    return share


def _run_member(
    recorder: Recorder, layer: ExpertLayer, forward: Callable[..., Any], /, *args: Any, **kw: Any
) -> Any:
    tokens = signature.tensors_in((args, kw))[0]
    _log_dispatch(recorder, tokens, 1)
    recorder.routed = max(recorder.routed, layer.count * tokens.shape[:-1].numel())
    with recorder.scope(lambda label: label._replace(experts=layer.count)):
        return _relabel(forward(*args, **kw), experts=0)


def _run_fused(
    recorder: Recorder, module: nn.Module, layer: ExpertLayer, rows: int, /, *args: Any, **kw: Any
) -> Any:
    """Run experts as `FusedDispatcher` does, with equally many tokens for each."""
    assert layer.call is not None
    named = signature.bind_arguments(module, args, kw)
    tokens, *routing = (named[name] for name in layer.call.arguments)
    flat = tokens.reshape(-1, tokens.shape[-1])
    weights = routing[1].flatten() if layer.call.form == "routed" else None
    pairs = len(flat if weights is None else weights)
    recorder.routed = max(recorder.routed, pairs)
    unit = 1 if pairs % rows else rows
    counts = [unit * len(each) for each in balanced_split(range(pairs // unit), layer.count)]
    share, nbytes = _log_dispatch(recorder, flat, pairs // max(len(flat), 1)), flat.nbytes
    with recorder.scope(lambda label: label._replace(experts=layer.count)):
        index = torch.empty(pairs, dtype=torch.long).zero_()
        with recorder.holding(share, 2 * nbytes):  # The tokens that arrive, and their results.
            output = local.run_sorted(module, layer, flat.index_select(0, index), counts)
            if weights is None:
                output = routes.sum_rows(output, index, len(flat))
            else:
                weights = weights.index_select(0, index)
                output = routes.sum_weighted_rows(output, weights, index, len(flat))
    if output.requires_grad:  # The gradient, on both sides of its all-to-all.
        output.register_hook(lambda _: recorder.log_moment([(share, 2 * nbytes)]))
    output = output.to(tokens.dtype).view(*tokens.shape[:-1], -1)
    return _relabel(output, experts=0, is_sp=True, is_cp=get_label(flat).is_cp)


def _follow_cp_entry(name: str, module: nn.Module, entry: Any) -> None:
    split, gather = partial(_resharded, is_cp=True), partial(_resharded, is_cp=False)
    if entry == GATHERED:
        module.register_forward_pre_hook(lambda _, *inputs: gather(inputs), with_kwargs=True)
        module.register_forward_hook(lambda _, __, output: split(output))
    elif isinstance(entry, list):
        module.register_forward_hook(lambda _, __, output: gather(output))
    elif isinstance(entry, dict):
        if any(map(splits_output, entry.values())):
            module.register_forward_hook(lambda _, __, output: split(output))
        keys = [locate_argument(name, module, k) for k, v in entry.items() if not splits_output(v)]
        module.register_forward_pre_hook(partial(_split_arguments, keys), with_kwargs=True)


def _split_arguments(
    keys: Sequence[tuple[str | None, int | None]], _: object, args: Any, kwargs: dict[str, Any]
) -> Any:
    args, kwargs = list(args), dict(kwargs)
    for keyword, index in keys:
        if keyword in kwargs:
            kwargs[keyword] = _resharded(kwargs[keyword], is_cp=True)
        elif index is not None and index < len(args):
            args[index] = _resharded(args[index], is_cp=True)
    return tuple(args), kwargs


def _resharded(value: Any, *, is_cp: bool) -> Any:
    """Return a value with a copy of each tensor that is not yet split, or not yet gathered."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        label = get_label(tensor)
        if not label.has_rows or label.is_cp == is_cp:
            return tensor
        return _relabel(tensor.clone(), is_cp=is_cp)

    return containers.map_tensors(copy, value)
