"""Checking real tensors against types: on this rank, or between the ranks."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, wraps
from typing import Any, TypeVar, cast, overload

import torch

from backendmap._compat.pytree import tree_leaves
from backendmap.distributed import state
from backendmap.distributed.consensus import collective_check
from backendmap.layout.chunking import normalize_placement
from backendmap.layout.dtensor import DTensorType, dtype_name
from backendmap.layout.errors import error_context
from backendmap.layout.mesh import Mesh
from backendmap.layout.scope import as_mesh
from backendmap.layout.shape_check import TypedValue, check_types
from backendmap.layout.sharding_spec import ShardingSpec, replicated_spec
from backendmap.layout.symbolic import ShapeEnv
from backendmap.spmd import config, consistency, global_mode, signatures, spec
from backendmap.spmd.signatures import RESULT, Pattern

Function = TypeVar("Function", bound=Callable[..., Any])
Subject = tuple[str, Pattern, Any]
"""What a message calls a value, its pattern, and the value."""

ANY = DTensorType()


def typed_value(
    where: str, expected: DTensorType, value: Any, *, is_full: bool = False
) -> TypedValue:
    """Pair a tensor with its type. One with no layout is a local shard, unless ``is_full``."""
    tensor = spec.check_tensor(value, where)
    with error_context(where):
        sharding = spec.get_spec(tensor)
        if sharding is None and is_full and expected.device_mesh is not None:
            sharding = replicated_spec(tuple(tensor.shape), as_mesh(expected.device_mesh))
    shape = tuple(tensor.shape) if sharding is None else sharding.shape
    return TypedValue(where, expected, dtype_name(tensor.dtype), shape, sharding)


def raise_on_all_ranks(meshes: Iterable[Mesh], action: str) -> AbstractContextManager[Any]:
    """Collective. Make an error of the body on one rank of the meshes an error on all of them."""
    here = [mesh for mesh in meshes if state.rank() in mesh and mesh.size > 1]
    hint = "Pass the same kinds of tensor, with the same layouts, on every rank."
    return collective_check(map(consistency.mesh_group, here), action, hint)


class TypeChecker:
    """The checks of one call, which share their symbols."""

    def __init__(self, name: str, *, collective: bool) -> None:
        self.name, self.collective, self.symbols = name, collective, ShapeEnv()

    def check(self, subjects: list[Subject], *, untyped: bool = False) -> list[TypedValue]:
        """Check and return the typed tensors; with ``untyped``, return the others too."""
        tensors, typed_values = [], []
        is_full = global_mode.in_global_view()

        def visit(where: str, expected: DTensorType | None, value: Any) -> Any:
            if expected is not None or untyped:
                typed_values.append(typed_value(where, expected or ANY, value, is_full=is_full))
                tensors.append(value)
            return value

        guard = (
            raise_on_all_ranks(_meshes(subjects), self.name) if self.collective else nullcontext()
        )
        with guard as check:
            for where, pattern, value in subjects:
                if pattern is not None or untyped:
                    signatures.walk(where, pattern, value, visit)
            check_types(typed_values, self.symbols, state.rank())
            if check is not None:
                check.must_match = [(typed.where, typed.mesh is None) for typed in typed_values]
        if self.collective:
            typed_values = list(map(_compare_ranks, typed_values, tensors))
            check_types(typed_values, self.symbols, state.rank())
        return typed_values


def _meshes(subjects: list[Subject]) -> list[Mesh]:
    """Return the meshes of a call. Those of its types are known even where a value is wrong."""
    types = (t for _, pattern, _ in subjects for t in signatures.types_in(pattern))
    found = [as_mesh(t.device_mesh) for t in types if t.device_mesh is not None]
    if not found:
        leaves = tree_leaves([value for _, _, value in subjects])
        tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
        found = [mesh for mesh in map(spec.get_mesh, tensors) if mesh is not None]
    return found


def _compare_ranks(typed: TypedValue, tensor: torch.Tensor) -> TypedValue:
    """Collective. Compare the ranks, and return the value with the layout that they have."""
    mesh, known = typed.mesh, typed.sharding
    if mesh is None or state.rank() not in mesh:
        return typed
    if known is not None:
        consistency.check_shards(typed.where, tensor, known)
        return typed
    if not typed.expected.placement:
        return typed
    placement = normalize_placement(typed.expected.placement, mesh, len(typed.shape))
    shape = consistency.infer_global_shape(typed.where, tensor, mesh, placement, None)
    return replace(typed, shape=shape, sharding=ShardingSpec(shape, mesh, placement))


@overload
def checked(function: Function, /) -> Function: ...
@overload
def checked(
    *, enabled: bool = True, collective: bool = False
) -> Callable[[Function], Function]: ...
def checked(function: Any = None, /, *, enabled: bool = True, collective: bool = False) -> Any:
    """Check a function's arguments and result against the DTensor types that annotate them.

    A symbol has one value throughout a call. A tensor that has no layout is taken as this rank's
    shard, and in the global view as the full tensor.

    Args:
        function: the function to decorate, with a ``DTensorType`` among its annotations.
        enabled: if false, or if BACKENDMAP_CHECK is "off", the function itself is returned.
        collective: also compare the ranks, as ``check_across_ranks`` does, and raise on all of
            them. BACKENDMAP_CHECK=collective does that for every function.

    Returns:
        The checked function; without ``function``, a decorator.

    Raises:
        TypeError: ``function`` is not a function, or, on its first call, has no DTensor type.
        LayoutError: on a call, if a tensor does not have its type.

    Examples:
        ```python
        import torch
        import backendmap as bm
        from backendmap.layout import DTensorType, LayoutError


        @bm.checked
        def project(x: DTensorType(("b", "d")), w: DTensorType(("d", "h"))):
            return x @ w


        assert project(torch.ones(2, 3), torch.ones(3, 5)).shape == (2, 5)
        try:
            project(torch.ones(2, 3), torch.ones(4, 5))
        except LayoutError as error:
            print(error)  # d is 3 in x, and 4 in w
        ```
    """

    def decorate(function: Function, depth: int = 1) -> Function:
        if not inspect.isfunction(function):
            raise TypeError(
                f"checked decorates a function, found {function!r}. Put it directly above a def."
            )
        signatures.remember_locals(function, sys._getframe(depth))
        level = config.check_level()
        if not enabled or level == config.OFF:
            return function
        return _add_checks(function, collective or level == config.COLLECTIVE)

    return decorate if function is None else decorate(function, 2)


def _add_checks(function: Function, collective: bool) -> Function:
    name, signature = function.__name__, inspect.signature(function)

    # On the first call, when the names in postponed annotations exist.
    @cache
    def patterns() -> dict[str, Pattern]:
        found = signatures.patterns_of(function, signature)
        if all(pattern is None for pattern in found.values()):
            raise TypeError(
                f"{name} has no DTensor type to check. Annotate it with backendmap.layout.DTensor"
                "(shape, dtype, device_mesh, placement), or remove the decorator."
            )
        return found

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        checker = TypeChecker(name, collective=collective)
        given = signature.bind(*args, **kwargs).arguments.items()
        checker.check([(f"{name}: argument {key}", patterns()[key], value) for key, value in given])
        result = function(*args, **kwargs)
        if patterns()[RESULT] is not None:
            checker.check([(f"{name}: result", patterns()[RESULT], result)])
        return result

    return cast(Function, wrapper)


def check_across_ranks(tensor: torch.Tensor, expected: DTensorType | None = None) -> None:
    """Collective over the mesh. Check that the ranks hold shards or replicas of one tensor.

    They must agree on its dtype, shape and placement, and replicas must be equal bit for bit.
    If neither the tensor nor ``expected`` has a layout, it must be the same on all ranks.

    Args:
        tensor: this rank's local tensor, or torch's DTensor.
        expected: the type that it must have, if any.

    Raises:
        LayoutError: on every rank, if they disagree or the tensor does not have the type.
    """
    if not (expected is None or isinstance(expected, DTensorType)):
        raise TypeError(f"Expected a backendmap.layout.DTensor type, found {expected!r}.")
    expected = expected or ANY
    if not isinstance(tensor, torch.Tensor) or spec.get_mesh(tensor) is None:
        mesh = as_mesh(expected.device_mesh or Mesh([state.world_size()]))
        placement = expected.placement or replicated_spec((), mesh).placement
        expected = DTensorType(expected.shape, expected.dtype, mesh, placement, ndim=expected.ndim)
    TypeChecker("check_across_ranks", collective=True).check([("The tensor", expected, tensor)])
