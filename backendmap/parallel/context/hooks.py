"""The hooks that carry out one entry of a ``cp_plan`` on one module."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import nn

from backendmap._compat.autograd import in_backward
from backendmap._compat.compile import dynamo_disable
from backendmap.core.fqn import PlanError
from backendmap.model import signature
from backendmap.parallel import containers
from backendmap.parallel.context import seq_collectives, seq_dim
from backendmap.parallel.context.plan import (
    CPInput,
    CPOutput,
    Gathers,
    ParamId,
    Splits,
    splits_output,
)
from backendmap.parallel.context.seq_dim import SeqDim
from backendmap.parallel.context.seq_layout import FEWEST_PER_RANK, Segment, SeqLayout
from backendmap.parallel.context.state import CPState
from backendmap.parallel.context.tensor import full_tensor, get_seq_dim, to_local, wrap_sharded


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
class _Entry:
    name: str
    cp_state: CPState

    def _dim(self, what: str, value: Any, dim: int, expected_dims: int | None) -> int:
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

    def _check_dim(self, what: str, axis: SeqDim, dim: int) -> None:
        if axis.dim != dim:
            raise PlanError(
                self.name,
                f"the cp_plan names dimension {dim} of {what}, which is split along {axis.dim}. "
                "Correct the plan.",
            )

    def _parts(self, output: Any) -> dict[Any, Any]:
        parts = containers.get_items(output)
        return {0: output} if parts is None else parts

    def _with(self, output: Any, parts: dict[Any, Any]) -> Any:
        return (
            parts.get(0, output)
            if containers.get_items(output) is None
            else containers.replace_items(output, parts)
        )


class SplitHook(_Entry):
    def __init__(self, name: str, cp_state: CPState, module: nn.Module, splits: Splits) -> None:
        super().__init__(name, cp_state)
        self._outputs = {key: spec for key, spec in splits.items() if splits_output(spec)}
        self._inputs = [
            (*locate_argument(name, module, key), spec)
            for key, spec in splits.items()
            if key not in self._outputs
        ]
        # The second is for a checkpoint, which repeats the last call that autograd saw.
        self._is_on = self._was_on = False

    @dynamo_disable
    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self.cp_state.call
        if call is None and in_backward():
            self._is_on = self._was_on
        else:
            self._is_on = call is not None and call.splits
            if torch.is_grad_enabled() or (call is not None and call.records):
                self._was_on = self._is_on
        if not self._is_on:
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
        if not self._is_on or not self._outputs:
            return None
        parts = self._parts(output)
        for key, spec in self._outputs.items():
            at: Any = key.name
            if at not in parts and key.index is not None and key.index < len(parts):
                at = list(parts)[key.index]
            if at not in parts:
                raise PlanError(
                    self.name,
                    f"the cp_plan splits the output {key}, but the outputs are "
                    f"{', '.join(map(str, parts))}. Correct the plan.",
                )
            parts[at] = self._split(f"output {at}", parts[at], spec)
        return self._with(output, parts)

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
            return self._with(
                value, {at: self._split(f"{what}[{at}]", *pair) for at, pair in pairs}
            )
        if spec.optional and spec.expected_dims not in (None, getattr(value, "ndim", None)):
            return value
        dim = self._dim(what, value, spec.split_dim, spec.expected_dims)
        if axis := get_seq_dim(value):
            self._check_dim(what, axis, dim)
            return wrap_sharded(value)
        length = value.shape[dim]
        is_long = length >= FEWEST_PER_RANK * self.cp_state.group.size and bool(value.numel())
        tokens = SeqLayout((Segment(length, is_long),), self.cp_state)
        if self.cp_state.call is not None:
            self.cp_state.call.seen.add(tokens)
            self.cp_state.has_split |= is_long
        return (
            wrap_sharded(seq_collectives.split_sequence(value, SeqDim(dim, tokens)))
            if is_long
            else value
        )


@dataclass(eq=False)
class GatherHook(_Entry):
    gathers: Gathers

    @dynamo_disable
    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        parts = self._parts(output)
        if len(parts) < len(self.gathers):
            raise PlanError(
                self.name,
                f"the cp_plan gathers {len(self.gathers)} outputs, and there are {len(parts)}. "
                "Correct the plan.",
            )
        for (at, value), spec in zip(list(parts.items()), self.gathers, strict=False):
            if spec is not None and value is not None:
                parts[at] = self._gathered(f"output {at}", value, spec)
        return self._with(output, parts)

    def _gathered(self, what: str, value: Any, spec: CPOutput) -> torch.Tensor:
        call = self.cp_state.call
        dim = self._dim(what, value, spec.gather_dim, spec.expected_dims)
        if axis := get_seq_dim(value):
            self._check_dim(what, axis, dim)
        elif call is not None and call.splits:
            lengths = {tokens.total for tokens in call.seen}
            if value.shape[dim] not in lengths and all(tokens.is_split for tokens in call.seen):
                raise PlanError(
                    self.name,
                    f"the cp_plan gathers {what}, which does not come from anything that it "
                    "splits. Split an input. If the values pass through a kernel outside torch, "
                    'give its module the entry "tokenwise".',
                )
        return full_tensor(value)


class TokenwiseHook(_Entry):
    """A module that is vouched for runs on plain tensors. Its outputs have its input's tokens."""

    _given: tuple[torch.Size, SeqDim] | None = None

    @dynamo_disable
    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = signature.tensors_in((args, kwargs))
        found = next(((t, axis) for t in tensors if (axis := get_seq_dim(t))), None)
        self._given = None if found is None else (found[0].shape, found[1])
        if found is None:
            return None
        if module.training:
            self.cp_state.fork.open(self, found[0].device)
        return containers.map_tensors(to_local, (args, kwargs))

    @dynamo_disable
    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        self.cp_state.fork.close(self)
        return None if self._given is None else containers.map_tensors(self._tagged, output)

    def _tagged(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self._given is not None
        shape, axis = self._given
        if not get_seq_dim(tensor):
            for dim in range(tensor.dim()):
                # The tokens may have been merged with the batch, or parted from it.
                if prod(tensor.shape[: dim + 1]) == prod(shape[: axis.dim + 1]):
                    return wrap_sharded(seq_dim.set_seq_dim(tensor.clone(), axis._replace(dim=dim)))
            raise PlanError(
                self.name,
                f'it is "tokenwise", but gives the shape {tuple(tensor.shape)} for an input of '
                f"{tuple(shape)}, which is not a value for each token. Remove that entry, and "
                "have the cp_plan gather the sequence before it.",
            )
        return wrap_sharded(tensor)
