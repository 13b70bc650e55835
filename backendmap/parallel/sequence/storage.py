"""The memory behind a sharded activation and its views: a matrix with one row for each token."""

from __future__ import annotations

from functools import lru_cache
from math import prod

import torch

from backendmap.distributed import collectives
from backendmap.distributed.process_group import Group, flatten
from backendmap.parallel.balanced_split import balanced_split
from backendmap.parallel.sequence.state import SPState


@lru_cache(maxsize=256)
def _token_ranges(tokens: int, ranks: int) -> list[range]:
    """Return the tokens that each rank holds."""
    return balanced_split(range(tokens), ranks)


def own_tokens(tokens: int, group: Group) -> slice:
    """Return the tokens that this rank holds."""
    own = _token_ranges(tokens, group.size)[group.rank]
    return slice(own.start, own.stop)


def element_counts(tokens: int, width: int, group: Group) -> list[int]:
    """Return how many elements of the matrix each rank holds."""
    return [len(each) * width for each in _token_ranges(tokens, group.size)]


class TokenStorage:
    """This rank's rows of a matrix, until an operation needs all of them.

    Attributes:
        local: the rows, flattened; None once they have been gathered into ``memory``.
        memory: a tensor on the storage that the views share, which is empty until then.
        casts: None, unless the activation has entered a region. There operations see all rows,
            cast to these dtypes in turn, but only ``local`` is kept.
        is_shared: whether a region has ``local`` too, so that it must be copied before a write.
    """

    def __init__(
        self,
        state: SPState,
        local: torch.Tensor,
        tokens: int,
        casts: tuple[torch.dtype, ...] | None = None,
    ) -> None:
        self.state, self.tokens, self.casts = state, tokens, casts
        own = own_tokens(tokens, state.group)
        self.rows = own.stop - own.start
        self.width = local.numel() // self.rows
        self.local: torch.Tensor | None = local
        self.memory = local.new_empty(0, dtype=casts[-1] if casts else local.dtype)
        self.is_shared = False

    @property
    def is_sharded(self) -> bool:
        """Whether operations may run on this rank's rows alone."""
        return self.local is not None and self.casts is None

    def enter(self, *casts: torch.dtype) -> TokenStorage:
        """Return the storage of the same activation inside a region."""
        assert self.local is not None
        self.is_shared = True
        return TokenStorage(self.state, self.local, self.tokens, (*(self.casts or ()), *casts))

    def prepare_write(self) -> None:
        if self.is_shared and self.local is not None:
            self.local, self.is_shared = self.local.clone(), False

    def all_gather(self) -> torch.Tensor:
        """Collective: return all rows, flattened. A block's columns share one all-gather."""
        self.state.check_exchange()
        return self._all_gather()

    def _all_gather(self) -> torch.Tensor:
        local, state = self.local, self.state
        assert local is not None
        counts = element_counts(self.tokens, self.width, state.group)
        if self.casts is None:
            return collectives.all_gather_flat(local, counts, state.group)
        if state.gathered is None or state.gathered[0] is not local:
            state.gathered = None  # Or both would exist at once.
            state.gathered = local, collectives.all_gather_flat(local, counts, state.group)
        full = state.gathered[1]
        for dtype in self.casts:
            full = full.to(dtype)
        return full

    def materialize(self, cause: str) -> None:
        """Collective the first time: fill the views' storage, after which they are ordinary."""
        if self.local is not None:
            self.state.check_gather(cause, self.tokens * self.width)
            full, memory = self._all_gather(), self.memory.untyped_storage()
            memory.resize_(full.nbytes)
            full.new_empty(0).set_(memory).copy_(full)
            self.local = None

    def count_token_dims(self, shape: torch.Size, strides: tuple[int, ...], offset: int) -> int:
        """Return how many leading dimensions of a view run through the rows; 0 if none do."""
        return _count_token_dims(self.tokens, self.width, shape, strides, offset)

    def local_view(self, view: torch.Tensor, dims: int) -> torch.Tensor:
        """Return this rank's part of a view. The last of its ``dims`` token dimensions has all."""
        assert self.local is not None
        shape = *[1] * (dims - 1), self.rows, *view.shape[dims:]
        strides = *[self.local.numel()] * (dims - 1), self.width, *view.stride()[dims:]
        return self.local.as_strided(
            shape, strides, self.local.storage_offset() + view.storage_offset()
        )


def from_rows(state: SPState, rows: torch.Tensor, tokens: int) -> TokenStorage:
    """Return a storage that has ``rows`` as this rank's part, without a copy if they are dense."""
    return TokenStorage(state, flatten(rows), tokens)


@lru_cache(maxsize=1024)
def _count_token_dims(
    tokens: int, width: int, shape: torch.Size, strides: tuple[int, ...], offset: int
) -> int:
    dims = next((n for n in range(1, len(shape) + 1) if prod(shape[:n]) == tokens), 0)
    is_in_order = all(
        shape[dim] == 1 or strides[dim] == width * prod(shape[dim + 1 : dims])
        for dim in range(dims)
    )
    last = offset + sum((shape[dim] - 1) * strides[dim] for dim in range(dims, len(shape)))
    return dims if is_in_order and last < width and 0 not in shape else 0
