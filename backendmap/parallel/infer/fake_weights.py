"""Fake weights that take almost no memory, and the modes in which a proxy model runs."""

from __future__ import annotations

import random
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from backendmap._compat.dispatch import TorchDispatchMode, has_storage
from backendmap._compat.pytree import tree_map_only

# Up to this many elements, operations on a fake weight are really computed.
_MAX_COMPUTED_ELEMENTS = 1 << 22
_BERNOULLI = torch.ops.aten.bernoulli_.float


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


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if has_storage(tensor) else 0


class FakeWeightMode(TorchDispatchMode):
    """Returns noise for any product with a large fake weight, and makes dropout keep everything.

    Args:
        on_use: called with each tensor that an operation reads.
        on_dropout: called with the shape of each dropout mask.
    """

    def __init__(
        self,
        fake_weights: FakeWeights,
        on_use: Callable[[torch.Tensor], None] | None = None,
        on_dropout: Callable[[torch.Size], None] | None = None,
    ) -> None:
        super().__init__()
        self._fake_weights, self._on_use, self._on_dropout = fake_weights, on_use, on_dropout

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or the first operation would import torch's compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _BERNOULLI:
            if self._on_dropout is not None:
                self._on_dropout(args[0].shape)
            return args[0].fill_(1)
        tensors = []
        for arg in args:
            if isinstance(arg, torch.Tensor):
                tensors.append(arg)
            elif isinstance(arg, (list, tuple)):
                tensors += [value for value in arg if isinstance(value, torch.Tensor)]
        if self._on_use is not None and not func.__name__.startswith("new_"):
            for tensor in tensors:
                self._on_use(tensor)
        sizes = [
            tensor.numel() for tensor in tensors if storage_address(tensor) in self._fake_weights
        ]
        if not sizes:
            return func(*args, **kwargs)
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
