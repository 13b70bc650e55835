"""Placements: a tensor is sharded (S), replicated (R) or partial (P) along each mesh axis."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from backendmap.core.discovery import import_required
from backendmap.layout.errors import LayoutError, short_repr

REPLICATED = "R"
PARTIAL = "P"
MAX_TEXT = 1000

_ENTRY = re.compile(
    r"""(?: s(?:hard)? (?: \[(?P<square>-?\d{1,3})\] | \((?:dim=)?(?P<round>-?\d{1,3})\) )
          | (?P<replicated>r) (?:eplicate(?:\(\))?)?
          | p (?:artial)? (?:\((?:sum)?\))?
        ) ,?""",
    re.VERBOSE | re.ASCII,
)
_TORCH = "torch.distributed.tensor"


@dataclass(frozen=True, init=False)
class Placement:
    """How a tensor is distributed along each axis of a mesh: sharded, replicated or partial.

    Args:
        entries: for each mesh axis, the tensor dimension that it shards; "R" if the ranks along it
            hold replicas; or "P" if they hold partial sums.

    Attributes:
        entries: a tensor dimension, "R" or "P", for each mesh axis.

    Raises:
        LayoutError: an entry is not an integer, "R" or "P".
    """

    entries: tuple[int | str, ...]

    def __init__(self, entries: Iterable[int | str] = ()) -> None:
        found = tuple(entries) if isinstance(entries, Iterable) else (None,)
        if not all(type(entry) is int or entry in (REPLICATED, PARTIAL) for entry in found):
            raise LayoutError(
                f'Expected entries that are dimensions, "R" or "P", found {short_repr(entries)}. '
                "For text, use Placement.from_text()."
            )
        vars(self)["entries"] = found

    @staticmethod
    def from_text(text: str) -> Placement:
        """Parse a placement such as "S[0], R".

        Args:
            text: S[dim], R or P for each mesh axis. Commas, spaces and case do not matter, and
                torch's spellings, such as "S(0)" and "Shard(dim=0)", are accepted.

        Returns:
            The placement.

        Raises:
            LayoutError: the text is malformed, or longer than 1,000 characters.
        """
        if not isinstance(text, str) or len(text) > MAX_TEXT:
            raise LayoutError(
                f"Expected a placement as text of at most {MAX_TEXT} characters, "
                f"found {short_repr(text)}."
            )
        return _parse(text)

    @staticmethod
    def from_torch(placements: Iterable[Any]) -> Placement:
        """Convert from torch's placements.

        Args:
            placements: a ``Shard``, ``Replicate`` or ``Partial`` for each mesh axis.

        Returns:
            The equivalent placement.

        Raises:
            LayoutError: one is of another class, even a subclass, or is a ``Partial`` whose
                reduction is not a sum.
        """
        entries = []
        for placement in placements if isinstance(placements, Iterable) else [placements]:
            if (entry := from_torch_placement(placement)) is None:
                raise LayoutError(
                    "Expected torch's Shard, Replicate or Partial(sum), "
                    f"found {short_repr(placement)}. Redistribute the tensor to one of those first."
                )
            entries.append(entry)
        return Placement(entries)

    def to_torch(self) -> tuple[Any, ...]:
        """Convert to torch's placements.

        Returns:
            A ``Shard``, ``Replicate`` or ``Partial`` for each mesh axis.

        Raises:
            BackendNotInstalledError: torch is not installed.
        """
        shard, replicate, partial = (
            import_required(f"{_TORCH}.{name}") for name in ("Shard", "Replicate", "Partial")
        )
        return tuple(
            replicate() if entry == REPLICATED else partial() if entry == PARTIAL else shard(entry)
            for entry in self
        )

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[int | str]:
        return iter(self.entries)

    def __getitem__(self, axis: int) -> int | str:
        return self.entries[axis]

    def __str__(self) -> str:
        return ", ".join(entry if isinstance(entry, str) else f"S[{entry}]" for entry in self)

    def __repr__(self) -> str:
        return f"Placement.from_text({str(self)!r})"


def from_torch_placement(placement: Any) -> int | str | None:
    """Return the entry for one of torch's placements, or None if it has no equivalent here."""
    # By exact class: the subclasses, such as a masked partial, mean something else.
    cls = type(placement)
    name = cls.__name__ if cls.__module__.startswith("torch.") else None
    if name == "Shard":
        return int(placement.dim)
    if name == "Replicate":
        return REPLICATED
    return PARTIAL if name == "Partial" and placement.reduce_op == "sum" else None


def as_placement(given: object) -> Placement:
    """Return the placement that a Placement, text, or a list of torch's placements stands for."""
    if isinstance(given, Placement):
        return given
    if isinstance(given, str):
        return Placement.from_text(given)
    if isinstance(given, list | tuple):
        if all(isinstance(entry, int | str) for entry in given):
            texts = (entry if isinstance(entry, str) else f"S[{entry}]" for entry in given)
            return Placement.from_text(",".join(texts))
        return Placement.from_torch(given)
    raise LayoutError(f'Expected a placement such as "S[0], R", found {short_repr(given)}.')


def placement_of_grad(placement: Placement) -> Placement:
    """Return the placement of a tensor's gradient: that of a partial sum is replicated."""
    return Placement(REPLICATED if entry == PARTIAL else entry for entry in placement)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Placement:
    # A space may separate two entries, but it does not join two digits.
    rest = re.sub(r"(?<=\d)\s+(?=\d)", "_", text.lstrip("\ufeff").lower())
    rest = "".join(rest.split())
    if rest[:1] + rest[-1:] in ("()", "[]"):
        rest = rest[1:-1]
    entries: list[int | str] = []
    while rest:
        found = _ENTRY.match(rest)
        if found is None:
            raise LayoutError(
                f"Cannot read the placement {short_repr(text)} at {short_repr(rest)}. "
                'Write S[dim], R or P for each axis of the mesh, as in "S[0], R".'
            )
        dim = found["square"] or found["round"]
        entries.append(int(dim) if dim else REPLICATED if found["replicated"] else PARTIAL)
        rest = rest[found.end() :]
    return Placement(entries)
