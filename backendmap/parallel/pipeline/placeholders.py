"""Placeholders: tensors with the shape of another stage's weight or activation, and no values.

The containers' code may compute with them. Whatever that gives is a placeholder too, and none may
reach a layer or an output. Their elements are NaN, in case one gets past these checks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

from backendmap._compat.autograd import preserving_version
from backendmap._compat.dispatch import has_storage, no_torch_function, remove_mode, without_mode
from backendmap.model import containers
from backendmap.model.shard_ops import iter_tensors
from backendmap.parallel.context.operands import is_inplace
from backendmap.parallel.pipeline import shards

EXAMPLE_HINT = (
    "Call parallelize() with example_inputs, attributes and a config that take this path through "
    "the model."
)

_VALUE_READ_NAMES = """
    __array__ __bool__ __complex__ __contains__ __dlpack__ __float__ __index__ __int__ allclose
    argwhere backward bincount equal is_nonzero item masked_select nonzero numpy tolist unique
    unique_consecutive
"""
_VALUE_READS = frozenset(_VALUE_READ_NAMES.split())
# The containers often ask for these, which a placeholder has too.
_METADATA = frozenset(("dim", "is_floating_point", "numel", "size"))
_METADATA_PROPERTIES = [
    getattr(torch.Tensor, name) for name in ("shape", "device", "dtype", "ndim")
]
# These take only the shape, the dtype or the device of their second operand.
_LIKE_SECOND = frozenset(("expand_as", "reshape_as", "to", "type_as", "view_as"))


class PipelineError(NotImplementedError):
    """A model, or a call of it, cannot be split into these stages."""


def takes_only_metadata(name: str) -> bool:
    """Whether an operation makes a new tensor that does not depend on its operand's values."""
    return name.startswith("new_") or name.endswith("_like")


class PlaceholderMode(TorchFunctionMode):
    """Follows placeholders, by their storages, through the code that runs under it."""

    def __init__(self) -> None:
        super().__init__()
        self._origins: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()

    def make(
        self, origin: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Return a placeholder that stores one element. ``origin`` says what it stands for."""
        with no_torch_function():
            value = torch.nan if dtype.is_floating_point else 0
            tensor = torch.full((), value, dtype=dtype, device=device).expand(tuple(shape)).data
            self._origins[tensor.untyped_storage()] = origin
        return tensor

    def origin(self, tensor: torch.Tensor) -> str | None:
        """Return what a placeholder comes from; None for a tensor that has values."""
        with no_torch_function():
            return self._get_origin(tensor)

    def _get_origin(self, tensor: torch.Tensor) -> str | None:
        return self._origins.get(tensor.untyped_storage()) if has_storage(tensor) else None

    def check_has_values(self, tensor: torch.Tensor, user: str) -> None:
        """Raise if a tensor is a placeholder."""
        if (origin := self.origin(tensor)) is not None:
            raise PipelineError(
                f"{user} needs {origin}, which is on another pipeline stage. {EXAMPLE_HINT}"
            )

    @contextmanager
    def enabled(self, is_on: bool = True) -> Iterator[None]:
        """Have the mode on, or off, for the body of a ``with`` statement."""
        with without_mode(self):
            if is_on:
                self.__enter__()
            try:
                yield
            finally:
                remove_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _METADATA or (name == "__get__" and func.__self__ in _METADATA_PROPERTIES):
            return func(*args, **kwargs)
        given = args[:1] if name in _LIKE_SECOND else (*args, *kwargs.values())
        operands = list(iter_tensors(given))
        with no_torch_function():
            origins = list(map(self._get_origin, operands))
        if not any(origins) or takes_only_metadata(name):
            return func(*args, **kwargs)
        origin = next(filter(None, origins))
        found = [operand for operand, each in zip(operands, origins, strict=True) if each]
        is_masked = name == "__getitem__" and any(t.dtype == torch.bool for t in found)
        if name in _VALUE_READS or (is_masked and operands[0].dtype != torch.bool):
            self.check_has_values(found[0], f"{name}, in the code between the layers,")
        target = operands[0] if is_inplace(name) or kwargs.get("inplace") else kwargs.get("out")
        if isinstance(target, torch.Tensor) and self.origin(target) and 0 in target.stride():
            target.data = target.data.clone(memory_format=torch.contiguous_format)
        # For real, which gives the true dtypes and draws the random numbers that other stages do.
        with torch.no_grad():
            result = func(*args, **kwargs)
        if isinstance(target, torch.Tensor):
            self._origins[target.untyped_storage()] = origin
            return result

        def mark(tensor: torch.Tensor) -> torch.Tensor:
            if any(tensor is operand for operand in operands):
                return tensor
            if type(tensor) is not torch.Tensor or not has_storage(tensor):
                return self.make(origin, shards.full_shape(tensor), tensor.dtype, tensor.device)
            storage = tensor.untyped_storage()
            if not any(has_storage(t) and t.untyped_storage() is storage for t in operands):
                self._origins[storage] = origin
                if not (tensor.is_floating_point() or tensor.is_complex()):
                    tensor.zero_()  # It may serve as an index.
            return tensor.data if storage in self._origins else tensor

        return result if type(result) is torch.Size else containers.map_tensors(mark, result)


def fill(placeholder: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Make a placeholder itself an alias of ``value``, since the model's variables refer to it."""
    placeholder.requires_grad_(False).data = value.detach()
    if not value.requires_grad:
        return placeholder
    # An activation checkpoint that has just begun has saved it.
    with torch.enable_grad(), preserving_version(placeholder):
        return _Fill.apply(placeholder, value)


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(placeholder)
        ctx.set_materialize_grads(False)
        return placeholder

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, torch.Tensor | None]:
        return None, gradient
