"""Fake weights that take almost no memory, and the modes in which a proxy model runs."""

from __future__ import annotations

import random
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from backendmap._compat.dispatch import (
    TorchDispatchMode,
    call_composite_kernel,
    has_composite_kernel,
    has_storage,
    is_pointwise,
)
from backendmap._compat.pytree import tree_map_only
from backendmap.parallel.infer.result_memory import ResultMemory

# Up to this many elements, operations on a fake weight are really computed.
_MAX_COMPUTED_ELEMENTS = 1 << 22
_BERNOULLI = torch.ops.aten.bernoulli_.float
_SEQUENCES = {torch.ops.aten.arange, torch.ops.aten.linspace, torch.ops.aten.logspace}


def noise(shape: Sequence[int], seed: str) -> torch.Tensor:
    """Return values between -1 and 1 that depend on the arguments alone."""
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    return torch.empty(tuple(shape), dtype=torch.float32).uniform_(-1, 1, generator=generator)


class FakeWeights:
    """Makes tensors whose rows overlap in memory, and knows them and their views by address."""

    def __init__(self) -> None:
        self._bases: dict[int, torch.Tensor] = {}

    def make(self, shape: Sequence[int], seed: str) -> torch.Tensor:
        """Return a tensor of noise that stores only ``sum(shape)`` elements."""
        base = noise([sum(shape)], seed) * max(shape[-1], 1) ** -0.5
        self._bases[storage_address(base)] = base
        return base.as_strided(tuple(shape), [1] * len(shape))

    def __contains__(self, address: int) -> bool:
        return address in self._bases

    def __len__(self) -> int:
        return len(self._bases)


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if has_storage(tensor) else 0


def tensor_arguments(values: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among a call's arguments, also those in lists."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += [each for each in value if isinstance(each, torch.Tensor)]
    return tensors


@cache
def is_random(func: Any) -> bool:
    """Whether an operation draws random numbers. The CPU's attention kernel has no dropout."""
    return torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__


@cache
def _takes_constants(func: Any) -> bool:
    return is_pointwise(func) or func.overloadpacket in _SEQUENCES


def python_constants(func: Any, args: Sequence[Any], result: Any) -> tuple[Any, ...] | None:
    """Return an operation with the Python numbers that it computes with, if it has any."""
    if not _takes_constants(func):
        return None
    numbers = [repr(arg) for arg in args if isinstance(arg, int | float)]
    is_index = func.overloadpacket not in _SEQUENCES and getattr(result, "dtype", 0) == torch.long
    return (func.overloadpacket.__name__, *numbers) if numbers and not is_index else None


class FakeWeightMode(TorchDispatchMode):
    """Returns noise for any product with a large fake weight, and makes dropout keep everything.

    Args:
        on_op: called after each operation with it, its positional and keyword arguments, the
            tensors among those, and its result.
        memory: what provides the memory of large results, in place of torch.
    """

    def __init__(
        self,
        fake_weights: FakeWeights,
        on_op: Callable[..., None] | None = None,
        memory: ResultMemory | None = None,
    ) -> None:
        super().__init__()
        self._fake_weights, self._on_op = fake_weights, on_op
        self._memory = memory

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or the first operation would import torch's compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and has_composite_kernel(func):
            with self:
                return call_composite_kernel(func, args, kwargs)
        tensors = tensor_arguments((*args, *kwargs.values()))
        result = self._compute(func, args, kwargs, tensors)
        if self._on_op is not None:
            self._on_op(func, args, kwargs, tensors, result)
        return result

    def _compute(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        if func is _BERNOULLI:
            return args[0].fill_(1)
        fakes = self._fake_weights
        sizes = [t.numel() for t in tensors if storage_address(t) in fakes] if fakes else []
        if not sizes:
            memory = self._memory
            return memory.run(func, *args, **kwargs) if memory else func(*args, **kwargs)
        if func.is_view or max(sizes) <= _MAX_COMPUTED_ELEMENTS:
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                pass  # The operation may have refused the strides alone.
        args, kwargs = tree_map_only(torch.Tensor, _to_meta, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        return tree_map_only(torch.Tensor, self._make_fake_result, func(*args, **kwargs))

    def _make_fake_result(self, like: torch.Tensor) -> torch.Tensor:
        if like.numel() > _MAX_COMPUTED_ELEMENTS and like.dtype == torch.float32:
            return self._fake_weights.make(like.shape, "")
        return noise(like.shape, "").to(like.dtype)


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


@contextmanager
def deterministic_cpu() -> Iterator[None]:
    """Run on the CPU with fixed seeds, and leave the caller's RNG states as they were."""
    numpy = sys.modules.get("numpy.random")
    generators = [(random.getstate(), random.setstate, random.seed)]
    generators += [(numpy.get_state(), numpy.set_state, numpy.seed)] if numpy else []
    elsewhere = torch.get_default_device().type != "cpu"
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu") if elsewhere else nullcontext(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        for _, _, seed in generators:
            seed(0)
        try:
            yield
        finally:
            for state, restore, _ in generators:
                restore(state)
