"""Private names of torch's DTensor. Importing this does not import DTensor, which is slow."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from backendmap._compat.features import DTENSOR, GLOBAL_VIEW, require

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    """Whether the object is torch's DTensor."""
    # Cached by class, because each step checks every weight and gradient.
    return _is_dtensor_class(type(tensor))  # type: ignore[arg-type]


@cache
def _is_dtensor_class(cls: type) -> bool:
    is_subclass = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", 0) in cls.__mro__
    if is_subclass:
        require(DTENSOR)
    return is_subclass


def local_tensor(tensor: Any) -> torch.Tensor:
    """Return a DTensor's local tensor, outside autograd."""
    return tensor._local_tensor


def dtensor_spec(tensor: Any) -> Any:
    """Return a DTensor's mesh, placements and shape, without calling ``__torch_function__``."""
    return tensor._spec


def make_dtensor_spec(
    mesh: Any, placements: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Any:
    require(DTENSOR)
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), strides, dtype))


def is_sharding(placement: Any) -> bool:
    """Whether a placement shards a dimension, as ``Shard`` and the strided one do."""
    return hasattr(placement, "_split_tensor")


def split_tensor(placement: Any, tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Return the ``count`` shards that a placement makes of a tensor, without padding."""
    return placement._split_tensor(tensor, count, with_padding=False)[0]


def sort_decomposition_strategies(key: Callable[[Any], Any]) -> Callable[[], None]:
    """Patch DTensor to sort the placements that it tries for a decomposed operator.

    Returns:
        A function that removes the patch.
    """
    require(GLOBAL_VIEW)
    from torch.distributed.tensor._decompositions import DecompShardingStrategy

    strategy: Any = DecompShardingStrategy
    original = vars(strategy)["_get_candidate_placements"]
    unsorted = strategy._get_candidate_placements
    strategy._get_candidate_placements = staticmethod(lambda op: sorted(unsorted(op), key=key))
    return lambda: setattr(strategy, "_get_candidate_placements", original)
