"""Copies of a module of fused experts with some of their features, which really compute.

A large module is represented by its first few features. So it costs little at any size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, combinations, islice, product
from math import prod
from typing import Any, TypeVar

import torch
from torch import nn

from backendmap._compat import bytecode
from backendmap._compat.nn import clear_forward_hooks
from backendmap._compat.pytree import tree_map_only
from backendmap.core import fqn
from backendmap.model.traversal import join_name
from backendmap.parallel import clone
from backendmap.parallel.expert.block import FeatureLayout
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.tensor import attr_patch

T = TypeVar("T")

# With more elements in its weights, a module is represented by `_FEW` features.
_SMALL, _FEW = 1 << 20, 8
_MAX_LAYOUTS = 256
# A gate, an up projection and one more may share a dimension.
_MAX_FUSED = 3


@dataclass(frozen=True)
class Example:
    """The arguments of one call of the module, and its mode."""

    values: dict[str, Any]
    training: bool

    def copy_values(self) -> dict[str, Any]:
        return tree_map_only(torch.Tensor, torch.clone, self.values)


class FusedExperts:
    """One module of a proxy model that may be fused experts. Names are relative to it."""

    def __init__(
        self, module: nn.Module, count: int, weights: Sequence[str], examples: list[Example]
    ) -> None:
        self.module, self.count = copy_module(module), count
        self.weights, self.examples = weights, examples
        # They run outside the block, on its full input and output.
        clear_forward_hooks(self.module)
        holders = {fqn.parent_name(name) for name in weights}
        tensors = chain(module.named_parameters(), module.named_buffers())
        self.shapes = {name: tensor.shape for name, tensor in tensors}
        self._others = [
            name
            for name, shape in self.shapes.items()
            if name not in weights and fqn.parent_name(name) in holders and shape
        ]
        self.is_small = sum(prod(self.shapes[name]) for name in weights) <= _SMALL
        self._noises: dict[str, torch.Tensor] = {}

    def numbers(self) -> dict[str, int]:
        """Return the integer attributes, also of a config, that the module's own code names."""
        holders = {"", *(fqn.parent_name(name) for name in self.weights)}
        modules = {name: m for name, m in self.module.named_modules() if name in holders}
        codes = (bytecode.forward_code_objects(type(m), parents=True) for m in modules.values())
        read = sorted({name for found in codes for _, code in found for name in code.co_names})
        paths = (
            join_name(prefix, path)
            for prefix, module in modules.items()
            for own in read
            if own in vars(module)
            for path in (own, *(f"{own}.{name}" for name in read))
        )
        values = {path: attr_patch.get_attr(self.module, path) for path in paths}
        return {path: value for path, value in values.items() if type(value) is int and value > 0}

    def layouts(self) -> Iterator[FeatureLayout]:
        """Yield the ways in which the weights may hold the features, the likeliest first."""
        return islice(self._all_layouts(), _MAX_LAYOUTS)

    def _all_layouts(self) -> Iterator[FeatureLayout]:
        shapes, numbers = [self.shapes[name] for name in self.weights], self.numbers()
        given = self.examples[0].values.values()
        hidden = next((x.shape[-1] for x in given if getattr(x, "ndim", 0) > 1), 0)
        options = islice(product(*((0,) if len(s) == 2 else (1, 2) for s in shapes)), 64)

        def count_others(dims: Sequence[int]) -> int:
            return sum(s[-2 if d == 2 else -1] != hidden for s, d in zip(shapes, dims, strict=True))

        for dims in sorted(options, key=count_others):
            repeats = [self.count if dim == 0 else 1 for dim in dims]
            sizes = [s[dim] // n for s, dim, n in zip(shapes, dims, repeats, strict=True)]
            features = min(sizes)
            if features < 2 or any(n % features or n > _MAX_FUSED * features for n in sizes):
                continue
            biases = [name for name in self._others if self.shapes[name][-1] in sizes]
            scalable = [path for path, value in numbers.items() if value in sizes]
            orders = (False, True) if max(sizes) > features else (False,)
            for paths, chosen, is_interleaved in product(
                _subsets(scalable), _subsets(biases)[::-1], orders
            ):
                found = [*zip(self.weights, dims, sizes, repeats, strict=True)]
                found += [(n, len(self.shapes[n]) - 1, self.shapes[n][-1], 1) for n in chosen]
                tensors = {
                    name: (dim, each * (1 if is_interleaved else size // features))
                    for name, dim, size, each in found
                }
                yield FeatureLayout(features, tensors, paths)

    def width(self, layout: FeatureLayout) -> int:
        """Return how many features stand for all."""
        return layout.features if self.is_small else min(layout.features, _FEW)

    def build(
        self, layout: FeatureLayout, part: range, factors: Mapping[str, float] | None = None
    ) -> nn.Module:
        """Return a copy with these of the `width` features, and with some tensors multiplied."""
        narrow = FeatureLayout(self.width(layout), layout.tensors)

        def select(name: str) -> torch.Tensor:
            full = self._noise(name, layout)
            dim, partition = narrow.partition(name, full.shape, [part])
            return partition.select(full, dim, 0).contiguous()

        module = self._resize(layout, len(part), select)
        for name, factor in (factors or {}).items():
            set_tensor(module, name, module.get_parameter(name).detach() * factor)
        return module

    def build_on_meta(self, layout: FeatureLayout, features: int) -> nn.Module:
        """Return a copy with so many of the true number of features, and no values for them."""
        return self._resize(
            layout,
            features,
            lambda name: torch.empty(self._shape(name, layout, features), device="meta"),
        )

    def _resize(
        self, layout: FeatureLayout, features: int, make: Callable[[str], torch.Tensor]
    ) -> nn.Module:
        module = copy_module(self.module)
        for name in layout.tensors:
            set_tensor(module, name, make(name))
        layout.scale_sizes(module, features)
        return module

    def _shape(self, name: str, layout: FeatureLayout, features: int) -> list[int]:
        shape, dim = list(self.shapes[name]), layout.tensors[name][0]
        shape[dim] = shape[dim] // layout.features * features
        return shape

    def _noise(self, name: str, layout: FeatureLayout) -> torch.Tensor:
        shape = self._shape(name, layout, self.width(layout))
        if name not in self._noises or len(self._noises[name]) < prod(shape):
            spread = 2 * max(self.shapes[name][-2:]) ** -0.5
            self._noises[name] = fake_weights.noise([prod(shape)], name).mul_(spread)
        return self._noises[name][: prod(shape)].view(shape)


def _subsets(items: Sequence[T]) -> list[tuple[T, ...]]:
    return [found for size in range(len(items[:5]) + 1) for found in combinations(items[:5], size)]


def copy_module(module: nn.Module) -> nn.Module:
    """Return a copy of a proxy's module that shares only its parameters."""
    return clone.reclone(module, lambda x: x if isinstance(x, nn.Parameter) else x.clone())


def set_tensor(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Replace a parameter or a buffer."""
    holder, (leaf,) = attr_patch.locate_attr(module, name)
    setattr(holder, leaf, nn.Parameter(tensor) if leaf in holder._parameters else tensor)


@contextmanager
def computing(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Let a copy really compute, with the same random numbers each time and no dropout."""
    for each in module.modules():
        vars(each)["training"] = training
    torch.default_generator.manual_seed(0)
    with torch.no_grad(), fake_weights.FakeWeightMode(fake_weights.FakeWeights()):
        yield


def is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two results differ by rounding alone."""
    if found.shape != expected.shape or not expected.is_floating_point():
        return found.shape == expected.shape and torch.equal(found, expected)
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return torch.allclose(found, expected, rtol=0, atol=2e-5 * largest)
