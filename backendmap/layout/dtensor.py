"""The type of a distributed tensor: its global shape, dtype, mesh and placement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn, Optional

from backendmap.core import dtypes
from backendmap.core.imports import isinstance_by_name
from backendmap.core.messages import suggest
from backendmap.layout.boxes import as_sizes
from backendmap.layout.chunking import check_placement, get_dim_map, shards_of
from backendmap.layout.errors import LayoutError, short_repr
from backendmap.layout.layout import Layout
from backendmap.layout.mesh import Mesh
from backendmap.layout.placement import Placement, as_placement
from backendmap.layout.scope import as_mesh, normalize_reference
from backendmap.layout.symbolic import evaluate, format_size, parse_size, symbols_in


@dataclass(frozen=True, init=False)
class DTensor:
    """The type of a distributed tensor, for annotations. Also named ``DTensorType``.

    This is not torch's tensor subclass. A field that is left out matches anything.

    Args:
        shape: the global shape, as a list or tuple. A size is an integer, or text such as "batch"
            or "2 * n". A lone string in place of the shape is the dtype.
        dtype: a ``torch.dtype``, or its name.
        device_mesh: a ``Mesh``, torch's ``DeviceMesh``, or a reference such as "mesh[0]" to a mesh
            in a ``mesh_scope``. A reference is looked up each time that the type is used.
        placement: a ``Placement``, text such as "S[0], R", or a list of torch's placements.
        ndim: the number of dimensions, for a type without a shape; -1 matches any.

    Attributes:
        shape: the global shape, as integers and symbolic sizes, or None.
        dtype: the dtype's name in torch, such as "float32", or None.
        device_mesh: a ``Mesh``, a reference such as "mesh[0]", or None.
        placement: a ``Placement``, which is empty if none was given.
        ndim: the number of dimensions, or -1 if it is unknown.

    Raises:
        LayoutError: an argument is malformed, or the shape, ``ndim``, mesh and placement disagree.
    """

    shape: tuple[int | str, ...] | None
    dtype: str | None
    device_mesh: Mesh | str | None
    placement: Placement
    ndim: int

    def __init__(
        self,
        shape: Sequence[int | str] | None = None,
        dtype: Any = None,
        device_mesh: Any = None,
        placement: Any = "",
        *,
        ndim: int = -1,
    ) -> None:
        if isinstance(shape, str) and dtype is None:
            shape, dtype = None, shape
        if not (shape is None or isinstance(shape, list | tuple)):
            raise LayoutError(
                'Expected the shape as a list or tuple, such as ("n", 4), '
                f"found {short_repr(shape)}."
            )
        if type(ndim) is not int or ndim < -1:
            raise LayoutError(
                f"Expected ndim as a number of dimensions or -1, found {short_repr(ndim)}."
            )
        if shape is not None and ndim not in (-1, len(shape)):
            raise LayoutError(
                f"The shape {short_repr(shape)} has {len(shape)} dimensions, but ndim is {ndim}. "
                "Leave out ndim."
            )
        if device_mesh is not None:
            device_mesh = (normalize_reference if isinstance(device_mesh, str) else as_mesh)(
                device_mesh
            )
        vars(self).update(
            shape=None if shape is None else tuple(map(_normalize_size, shape)),
            dtype=None if dtype is None else dtype_name(dtype),
            device_mesh=device_mesh,
            placement=as_placement(placement),
            ndim=ndim if shape is None else len(shape),
        )
        if self.placement:
            mesh = device_mesh if isinstance(device_mesh, Mesh) else None
            check_placement(self.placement, mesh, None if self.ndim < 0 else self.ndim)

    def get_symbolic_vars(self) -> set[str]:
        """Return the symbols in the shape, including those within arithmetic.

        Returns:
            The symbols' names: ``{"batch", "n"}`` for the shape ``("batch", "2 * n")``.
        """
        sizes = (parse_size(size) for size in self.shape or () if isinstance(size, str))
        return {symbol for size in sizes for symbol in symbols_in(size)}

    def layout(self) -> Layout:
        """Return the shard of each rank, for a tensor of this type.

        Returns:
            A ``Layout`` with one shard for each rank of the mesh.

        Raises:
            LayoutError: the shape is missing or symbolic, the mesh is missing or in no open scope,
                or the placement does not fit the mesh.
        """
        if self.shape is None or self.get_symbolic_vars() or self.device_mesh is None:
            raise LayoutError(
                f"Expected a shape in numbers and a device_mesh to lay out, found {self}."
            )
        shape, mesh = as_sizes(self.shape, "the shape"), as_mesh(self.device_mesh)
        partial = get_dim_map(self.placement, mesh, self.ndim).partial
        return Layout(shape, shards_of(shape, mesh, self.placement), pending_sum=bool(partial))

    def __or__(self, other: None) -> Any:
        """Allow ``DTensor(...) | None`` as an annotation."""
        return Optional[Annotated[Any, self]] if other is None else NotImplemented  # noqa: UP045

    __ror__ = __or__

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        # Python 3.10 lets only a callable stand in Optional[...] and the like.
        raise TypeError("This DTensor is a type. To make a tensor of it, use backendmap.const().")

    def __repr__(self) -> str:
        ndim = f", ndim={self.ndim}" if self.shape is None and self.ndim >= 0 else ""
        fields = self.shape, self.dtype, self.device_mesh, str(self.placement)
        return f"DTensor({', '.join(map(repr, fields))}{ndim})"


def dtype_name(dtype: object) -> str:
    """Return torch's name for a dtype or its text, or raise a LayoutError."""
    name = dtypes.canonical_dtype_name(dtype)
    if name in dtypes.NAMES or isinstance_by_name(dtype, "torch.dtype"):
        return name
    raise LayoutError(
        f'Expected a dtype such as "float32", found {short_repr(dtype)}.'
        f'{suggest(name, dtypes.NAMES)} A shape is a list, even with one size: ("n",).'
    )


def _normalize_size(given: Any) -> int | str:
    if isinstance(given, str):
        size = parse_size(given)
        try:
            number = evaluate(size, {})
        except ArithmeticError:
            raise LayoutError(f"The size {short_repr(given)} is not an integer.") from None
        if number is None:
            return format_size(size)
        given = number
    if given is None or (isinstance(given, int) and given < 0):
        raise LayoutError(
            f"Expected a size that is not negative, found {given}. For any size, use a name: 'n'."
        )
    return as_sizes([given], "the shape")[0]


DTensorType = DTensor
