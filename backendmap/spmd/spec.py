"""The two kinds of tensor with a layout: torch's DTensor, and a local one that is marked."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from backendmap._compat.dispatch import no_torch_function
from backendmap._compat.dtensor import dtensor_spec, is_dtensor, local_tensor
from backendmap.layout.dtensor import DTensorType
from backendmap.layout.errors import LayoutError
from backendmap.layout.mesh import Mesh
from backendmap.layout.placement import PARTIAL, Placement, from_torch_placement
from backendmap.layout.scope import as_mesh
from backendmap.layout.sharding_spec import ShardingSpec

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor as TorchDTensor

# Not an attribute of the tensor, which torch.save would write into the user's file.
_marks: Any = WeakIdKeyDictionary()


def set_spec(tensor: torch.Tensor, sharding: ShardingSpec) -> torch.Tensor:
    """Record the layout of a local tensor that nobody else has yet."""
    with no_torch_function():
        _marks[tensor] = sharding, tensor.shape
    return tensor


def get_spec(tensor: torch.Tensor) -> ShardingSpec | None:
    """Return the layout that a tensor carries; None for an ordinary one."""
    if is_dtensor(tensor):
        spec = dtensor_spec(tensor)
        return ShardingSpec(tuple(spec.shape), as_mesh(spec.mesh), _placement(spec.placements))
    sharding, shape = _marks.get(tensor, (None, None))
    with no_torch_function():
        if sharding is not None and tensor.shape != shape:
            raise LayoutError(
                f"This shard of {sharding} was reshaped in place, from {tuple(shape)} to "
                f"{tuple(tensor.shape)}. Annotate a view of it with its new layout."
            )
    return sharding


def get_mesh(tensor: torch.Tensor) -> Mesh | None:
    """Return the mesh of a tensor that has a layout, however odd. Never raises."""
    if is_dtensor(tensor):
        return as_mesh(tensor.device_mesh)
    return _marks[tensor][0].mesh if tensor in _marks else None


@lru_cache(maxsize=1024)
def _placement(placements: tuple[Any, ...]) -> Placement:
    return Placement.from_torch(placements)


def normalize_placements(tensor: TorchDTensor) -> TorchDTensor:
    """Collective if needed. Have torch replicate what is not S, R or P, such as a partial mean."""
    odd = (None, PARTIAL) if tensor.dtype == torch.bool else (None,)
    if not any(from_torch_placement(placement) in odd for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if from_torch_placement(p) in odd else p for p in tensor.placements]
    return tensor.redistribute(placements=placements)


def to_local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's values, once any collective of torch's that computes them has ended."""
    local: Any = local_tensor(tensor) if is_dtensor(tensor) else tensor
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


def check_tensor(value: object, where: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"{where}: expected a tensor, found {type(value).__name__}. "
            "Wrap it in torch.as_tensor()."
        )
    return value


def type_of(tensor: torch.Tensor) -> DTensorType | None:
    """Return the global shape, dtype, mesh and placement of a tensor.

    Args:
        tensor: torch's DTensor, or a local tensor.

    Returns:
        Its type; None if it has no layout, as an ordinary tensor has none.

    Raises:
        LayoutError: a placement is not S, R or P, or a local tensor was reshaped in place.
    """
    sharding = get_spec(check_tensor(tensor, "type_of"))
    if sharding is None:
        return None
    return DTensorType(sharding.shape, tensor.dtype, sharding.mesh, sharding.placement)
