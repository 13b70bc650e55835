"""The hooks that carry out one entry of a ``cp_plan`` on one module."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import in_backward, next_sequence_nr
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.core.fqn import PlanError
from backendmap.model import containers, signature
from backendmap.parallel.context import graph
from backendmap.parallel.context.attention.sdpa import check_recomputable
from backendmap.parallel.context.lengths import global_shape
from backendmap.parallel.context.plan import (
    CPInput,
    CPOutput,
    Gathers,
    ParamId,
    Splits,
    splits_output,
)
from backendmap.parallel.context.seq_dim import SeqDim, set_seq_dim
from backendmap.parallel.context.seq_layout import FEWEST_PER_RANK, Segment, SeqLayout
from backendmap.parallel.context.state import CPState
from backendmap.parallel.context.tensor import (
    full_tensor,
    get_seq_dim,
    replicate,
    shard_tensor,
    to_local,
    wrap_sharded,
)


def locate_argument(name: str, module: nn.Module, key: ParamId) -> tuple[str | None, int | None]:
    """Return the keyword and the position under which an argument may come."""
    positional = signature.positional_names(module)
    named = [parameter.name for parameter in signature.forward_parameters(module)]
    kinds = {p.kind for p in inspect.signature(type(module).forward).parameters.values()}
    takes = f"forward() takes {', '.join(named) or 'no argument by name'}"
    if key.name in named:
        index = positional.index(key.name) if key.name in positional else None
        if key.index not in (None, index):
            raise PlanError(name, f"{key} names two arguments: {takes}. Leave out the index.")
        return key.name, index
    if key.name is None and key.index is not None and key.index < len(positional):
        return positional[key.index], key.index
    by_name = key.name is None or inspect.Parameter.VAR_KEYWORD in kinds
    by_index = key.index is None or (
        inspect.Parameter.VAR_POSITIONAL in kinds and key.index >= len(positional)
    )
    if not (by_name and by_index):
        raise PlanError(name, f"the cp_plan splits {key}, but {takes}. Correct the plan.")
    return key.name, key.index


@dataclass(eq=False)
class _EntryHook:
    name: str
    cp_state: CPState

    def _normalize_dim(self, what: str, value: Any, dim: int, expected_dims: int | None) -> int:
        if not isinstance(value, torch.Tensor):
            raise PlanError(
                self.name,
                f"the cp_plan expects {what} to be a tensor, found {type(value).__name__}. "
                "Pass a tensor, or correct the plan.",
            )
        dims = value.dim()
        if expected_dims not in (None, dims) or not -dims <= dim < dims:
            wanted = (
                f"a dimension {dim}" if expected_dims is None else f"{expected_dims} dimensions"
            )
            raise PlanError(
                self.name,
                f"the cp_plan expects {what} to have {wanted}, found the shape "
                f"{tuple(value.shape)}. Correct the plan or the input.",
            )
        return dim % dims

    def _check_dim(self, what: str, seq_dim: SeqDim, dim: int) -> None:
        if seq_dim.dim != dim:
            raise PlanError(
                self.name,
                f"the cp_plan names dimension {dim} of {what}, which is sharded along "
                f"{seq_dim.dim}. Correct the plan.",
            )

    def _get_outputs(self, output: Any) -> dict[Any, Any]:
        items = containers.get_items(output)
        return {0: output} if items is None else items

    def _replace_outputs(self, output: Any, items: dict[Any, Any]) -> Any:
        return (
            items.get(0, output)
            if containers.get_items(output) is None
            else containers.replace_items(output, items)
        )


class SplitHook(_EntryHook):
    """Shards the inputs or outputs of a module that its ``CPInput`` entries name."""

    def __init__(self, name: str, cp_state: CPState, module: nn.Module, splits: Splits) -> None:
        super().__init__(name, cp_state)
        self._outputs = {key: spec for key, spec in splits.items() if splits_output(spec)}
        self._inputs = [
            (*locate_argument(name, module, key), spec)
            for key, spec in splits.items()
            if key not in self._outputs
        ]
        # The second is for activation checkpointing, which repeats the last call that autograd saw.
        self._is_active = self._was_active = False

    @dynamo_disable
    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self.cp_state.call
        if call is None and in_backward():
            self._is_active = self._was_active
        else:
            self._is_active = call is not None and call.shards_inputs
            if torch.is_grad_enabled() or (call is not None and call.grad_enabled):
                self._was_active = self._is_active
        if not self._is_active:
            return None
        args, kwargs = list(args), dict(kwargs)
        for keyword, index, spec in self._inputs:
            what = keyword or f"argument {index}"
            if keyword in kwargs:
                kwargs[keyword] = self._split(what, kwargs[keyword], spec)
            elif index is not None and index < len(args):
                args[index] = self._split(what, args[index], spec)
        return tuple(args), kwargs

    @dynamo_disable
    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self._is_active or not self._outputs:
            return None
        items = self._get_outputs(output)
        for key, spec in self._outputs.items():
            item_key: Any = key.name
            if item_key not in items and key.index is not None and key.index < len(items):
                item_key = list(items)[key.index]
            if item_key not in items:
                raise PlanError(
                    self.name,
                    f"the cp_plan splits the output {key}, but the outputs are "
                    f"{', '.join(map(str, items))}. Correct the plan.",
                )
            items[item_key] = self._split(f"output {item_key}", items[item_key], spec)
        return self._replace_outputs(output, items)

    def _split(self, what: str, value: Any, spec: CPInput | list[CPInput | None] | None) -> Any:
        if value is None or spec is None:
            return value
        if isinstance(value, tuple | list) or isinstance(spec, list):
            values = value if isinstance(value, tuple | list) else [value]
            specs = spec if isinstance(spec, list) else [spec] * len(values)
            if len(specs) != len(values):
                raise PlanError(
                    self.name,
                    f"the cp_plan lists {len(specs)} tensors for {what}, which has {len(values)}. "
                    "List one CPInput, or None, for each.",
                )
            pairs = enumerate(zip(values, specs, strict=True))
            return self._replace_outputs(
                value, {index: self._split(f"{what}[{index}]", *pair) for index, pair in pairs}
            )
        if spec.optional and spec.expected_dims not in (None, getattr(value, "ndim", None)):
            return value
        dim = self._normalize_dim(what, value, spec.split_dim, spec.expected_dims)
        if seq_dim := get_seq_dim(value):
            self._check_dim(what, seq_dim, dim)
            return wrap_sharded(value)
        length = value.shape[dim]
        is_sharded = length >= FEWEST_PER_RANK * self.cp_state.group.size and bool(value.numel())
        layout = SeqLayout((Segment(length, is_sharded),), self.cp_state)
        if self.cp_state.call is not None:
            self.cp_state.call.layouts.add(layout)
            self.cp_state.has_split |= is_sharded
        if not is_sharded:
            return value
        return shard_tensor(value, SeqDim(dim, layout))


@dataclass(eq=False)
class GatherHook(_EntryHook):
    """Gathers the outputs of a module that its ``CPOutput`` entries name."""

    gathers: Gathers

    @dynamo_disable
    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        items = self._get_outputs(output)
        if len(items) < len(self.gathers):
            raise PlanError(
                self.name,
                f"the cp_plan gathers {len(self.gathers)} outputs, and there are {len(items)}. "
                "Correct the plan.",
            )
        for (key, value), spec in zip(list(items.items()), self.gathers, strict=False):
            if spec is not None and value is not None:
                items[key] = self._gather(f"output {key}", value, spec)
        return self._replace_outputs(output, items)

    def _gather(self, what: str, value: Any, spec: CPOutput) -> torch.Tensor:
        call = self.cp_state.call
        dim = self._normalize_dim(what, value, spec.gather_dim, spec.expected_dims)
        if seq_dim := get_seq_dim(value):
            self._check_dim(what, seq_dim, dim)
        elif call is not None and call.shards_inputs:
            lengths = {layout.global_length for layout in call.layouts}
            if value.shape[dim] not in lengths and all(
                layout.is_sharded for layout in call.layouts
            ):
                raise PlanError(
                    self.name,
                    f"the cp_plan gathers {what}, which does not come from anything that it "
                    "splits. Split an input. If the values pass through a kernel outside torch, "
                    'give its module the entry "tokenwise".',
                )
        return full_tensor(value)


class GatheredHook(_EntryHook):
    """Runs a "gathered" module on the full sequence, and shards its first output as its input."""

    _input: tuple[list[int], SeqDim] | None = None

    @dynamo_disable
    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        found, self._input = _first_sharded((args, kwargs)), None
        if found is None:
            return None
        check_recomputable()
        with no_torch_function_subclass():
            self._input = global_shape(*found)[: found[1].dim + 1], found[1]
        return containers.map_tensors(full_tensor, (args, kwargs))

    @dynamo_disable
    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._input is None:
            return None
        shape, seq_dim = self._input
        key, value = next(iter(self._get_outputs(output).items()))
        if not isinstance(value, torch.Tensor) or list(value.shape[: len(shape)]) != shape:
            raise PlanError(
                self.name,
                f'it is "gathered", but its first output does not begin with the sizes {shape} of '
                "its input. Give that entry to a module around it.",
            )
        return self._replace_outputs(output, {key: shard_tensor(value, seq_dim)})


def _first_sharded(values: Any) -> tuple[torch.Tensor, SeqDim] | None:
    tensors = signature.tensors_in(values)
    return next(((t, seq_dim) for t in tensors if (seq_dim := get_seq_dim(t))), None)


class TokenwiseHook(_EntryHook):
    """Runs a "tokenwise" module on local tensors, unchecked, and tags its outputs as its input."""

    _input: tuple[torch.Size, SeqDim] | None = None
    _first_node = 0

    @dynamo_disable
    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        found = _first_sharded((args, kwargs))
        self._input = None if found is None else (to_local(found[0]).shape, found[1])
        if found is None:
            return None
        # A checkpoint of this module alone has no other operation on a sharded tensor.
        graph.guard_checkpoint(self.cp_state, wrap_sharded)
        if module.training:
            self.cp_state.rng_tracker.open(self, found[0].device)
        with no_torch_function_subclass():
            inputs = containers.map_tensors(self._untag_input, (args, kwargs))
        self._first_node = next_sequence_nr()
        return inputs

    def _untag_input(self, tensor: torch.Tensor) -> torch.Tensor:
        local = replicate(to_local(tensor), self.cp_state)
        graph.mark_node(local)
        return local

    @dynamo_disable
    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        self.cp_state.rng_tracker.close(self)
        if self._input is None:
            return None
        with no_torch_function_subclass():
            output = containers.map_tensors(self._tag_output, output)
            tensors = signature.tensors_in(output)
            graph.hook_tokenwise(self.name, tensors, self._first_node, self.cp_state.group)
        return output

    def _tag_output(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self._input is not None
        shape, seq_dim = self._input
        if not get_seq_dim(tensor):
            for dim in range(tensor.dim()):
                # The tokens may have been flattened with the batch, or unflattened from it.
                if prod(tensor.shape[: dim + 1]) == prod(shape[: seq_dim.dim + 1]):
                    return wrap_sharded(set_seq_dim(tensor.clone(), seq_dim._replace(dim=dim)))
            raise PlanError(
                self.name,
                f'it is "tokenwise", but gives the shape {tuple(tensor.shape)} for an input of '
                f"{tuple(shape)}, which is not a value for each token. Remove that entry, and "
                "have the cp_plan gather the sequence before it.",
            )
        return wrap_sharded(tensor)
