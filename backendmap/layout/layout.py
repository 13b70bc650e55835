"""Layout: all the shards of one tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from backendmap.layout import visualize
from backendmap.layout.boxes import ShardMetadata, as_shards, as_sizes
from backendmap.layout.validation import nonempty_shards
from backendmap.layout.visualize import LayoutTable, build_table


@dataclass(frozen=True, init=False)
class Layout:
    """A tensor's global shape and its shards. Iterates over the shards, and prints as a table.

    ``print`` gives uncoloured text; ``show``, ``rich.print`` and a notebook give colours. A gap or
    an overlap is noted under the table, not refused.

    Args:
        shape: the global shape.
        shards: the shards of all ranks, as our ``ShardMetadata`` or torch's.
        pending_sum: whether ranks with the same box hold partial sums, rather than replicas.

    Attributes:
        shape: the global shape.
        shards: the shards of all ranks. A rank may have several.
        pending_sum: whether ranks with the same box hold partial sums, rather than replicas.

    Raises:
        LayoutError: an argument is malformed, or a shard is out of bounds or has the wrong number
            of dimensions.
    """

    shape: tuple[int, ...]
    shards: tuple[ShardMetadata, ...]
    pending_sum: bool

    def __init__(
        self, shape: Sequence[int], shards: Iterable[ShardMetadata], *, pending_sum: bool = False
    ) -> None:
        boxes = tuple(as_shards(shards))
        vars(self).update(shape=as_sizes(shape, "the shape"), shards=boxes, pending_sum=pending_sum)
        nonempty_shards(boxes, self.shape)

    def of_rank(self, rank: int) -> list[ShardMetadata]:
        """Return the shards of one rank.

        Args:
            rank: a global rank.

        Returns:
            The rank's shards, in the order in which it stores them; empty if it has none.
        """
        return [shard for shard in self.shards if shard.rank == rank]

    def show(self) -> None:
        """Print the layout as a table of ranks, in colour in a terminal or a notebook."""
        visualize.show(self._build_table())

    def __len__(self) -> int:
        return len(self.shards)

    def __iter__(self) -> Iterator[ShardMetadata]:
        return iter(self.shards)

    def __getitem__(self, position: int) -> ShardMetadata:
        return self.shards[position]

    def __str__(self) -> str:
        return visualize.as_text(self._build_table())

    def __rich__(self) -> Any:
        return visualize.as_rich(self._build_table())

    def _repr_html_(self) -> str:
        return visualize.as_html(self._build_table())

    def _build_table(self) -> LayoutTable:
        return build_table(self.shape, self.shards, self.pending_sum)
