"""Moving the shards of each matrix to the rank that owns it, and back, a few matrices at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeVar

import torch

from backendmap.distributed import state
from backendmap.distributed.device_mesh import get_group
from backendmap.layout.boxes import Box
from backendmap.model.piece import Piece

ItemT = TypeVar("ItemT")

# The weights that an owner holds in full at once, unless one is larger. It holds their gradients
# too, so a rank sends and receives up to twice as much in one all-to-all.
BUCKET_BYTES = 64 << 20


class Transfer(NamedTuple):
    """One box of a weight or of its gradient, going between two ranks."""

    matrix: int
    is_grad: bool
    box: Box
    source: int
    target: int

    @property
    def numel(self) -> int:
        return prod(self.box.sizes)


GetView = Callable[[Transfer], torch.Tensor]


class Exchange:
    """This rank's part of some transfers of one dtype, in all-to-alls of bounded size."""

    def __init__(self, transfers: Sequence[Transfer], dtype: torch.dtype) -> None:
        rank, self._dtype = state.rank(), dtype
        self._local = [each for each in transfers if each.source == each.target == rank]
        messages = _first_fit(
            (each for each in transfers if each.source != each.target),
            lambda each: (each.numel * dtype.itemsize, [("from", each.source), each.target]),
            2 * BUCKET_BYTES,
        )
        self._messages = [
            (
                sorted((each for each in message if each.source == rank), key=lambda t: t.target),
                sorted((each for each in message if each.target == rank), key=lambda t: t.source),
            )
            for message in messages
        ]

    def run(self, source: GetView, target: GetView) -> None:
        """Collective: copy each transfer's view on its source to its view on its target."""
        for each in self._local:
            target(each).copy_(source(each))
        for sends, receives in self._messages:
            self._all_to_all(sends, receives, source, target)

    def _all_to_all(
        self, sends: list[Transfer], receives: list[Transfer], source: GetView, target: GetView
    ) -> None:
        group = get_group(tuple(range(state.world_size())), state.device())
        send_counts, recv_counts = [0] * group.size, [0] * group.size
        for each in sends:
            send_counts[each.target] += each.numel
        for each in receives:
            recv_counts[each.source] += each.numel
        sent, received = (
            torch.empty(sum(counts), dtype=self._dtype, device=group.device)
            for counts in (send_counts, recv_counts)
        )
        for each, chunk in zip(sends, _split(sent, sends), strict=True):
            chunk.copy_(source(each))
        group._start_all_to_all(received, sent, recv_counts, send_counts)()
        for each, chunk in zip(receives, _split(received, receives), strict=True):
            target(each).copy_(chunk)


def _split(buffer: torch.Tensor, transfers: Sequence[Transfer]) -> list[torch.Tensor]:
    chunks = buffer.split([each.numel for each in transfers])
    return [chunk.view(each.box.sizes) for chunk, each in zip(chunks, transfers, strict=True)]


@dataclass(frozen=True)
class Round:
    """The matrices that this rank updates while the other ranks update theirs."""

    owned: list[int]
    gather: Exchange
    scatter: Exchange


def balance(
    costs: Mapping[int, int],
    loads: list[int],
    candidates: Callable[[int], Sequence[int] | None] = lambda _: None,
) -> dict[int, int]:
    """Give each matrix, costliest first, to the rank with the least load, and add to that load.

    Args:
        candidates: returns the ranks that may own a matrix; None if all may.
    """
    owners = {}
    for matrix in sorted(costs, key=lambda matrix: -costs[matrix]):
        owners[matrix] = owner = min(candidates(matrix) or range(len(loads)), key=loads.__getitem__)
        loads[owner] += costs[matrix]
    return owners


def plan_rounds(pieces: Mapping[int, Piece], owners: Mapping[int, int]) -> list[Round]:
    """Plan one update of each matrix by its owner. Does not communicate."""
    rounds = []
    for dtype in dict.fromkeys(piece.dtype for piece in pieces.values()):
        loads = {
            matrix: (prod(piece.shape) * dtype.itemsize, [owners[matrix]])
            for matrix, piece in pieces.items()
            if piece.dtype == dtype
        }
        # A round lasts as long as its largest matrix, so those of one size go together.
        ordered = [matrix for matrix, _ in sorted(loads.items(), key=lambda item: -item[1][0])]
        for matrices in _first_fit(ordered, loads.__getitem__, BUCKET_BYTES):
            gathers, scatters = [], []
            for matrix in matrices:
                owner = owners[matrix]
                for box, holders in _get_holders(pieces[matrix]).items():
                    nearest = min((abs(rank - owner), rank) for rank in holders)[1]
                    gathers += [Transfer(matrix, g, box, nearest, owner) for g in (False, True)]
                    scatters += [Transfer(matrix, False, box, owner, rank) for rank in holders]
            owned = [matrix for matrix in matrices if owners[matrix] == state.rank()]
            rounds.append(Round(owned, Exchange(gathers, dtype), Exchange(scatters, dtype)))
    return rounds


def local_views(piece: Piece) -> dict[Box, torch.Tensor]:
    """Return a view of each box that this rank holds."""
    shards = (*piece.parts, *piece._copies)
    return {Box(box.shard_offsets, box.shard_sizes): view for box, view in shards if view.numel()}


def _get_holders(piece: Piece) -> dict[Box, list[int]]:
    """Return the ranks that hold each box."""
    holders: dict[Box, list[int]] = {}
    if piece.boxes is None:
        holders[Box.full(piece.shape)] = list(range(state.world_size()))
    for rank, boxes in sorted(piece.boxes().items()) if piece.boxes else ():
        for box in (box for box in boxes if all(box.shard_sizes)):
            holders.setdefault(Box(box.shard_offsets, box.shard_sizes), []).append(rank)
    if local_views(piece).keys() != {box for box in holders if state.rank() in holders[box]}:
        raise NotImplementedError(
            f"The backend does not say which ranks hold which shards of a weight of shape "
            f"{piece.shape}. Its Piece needs boxes= that agree with its parts. Until then, use an "
            "optimizer such as AdamW."
        )
    return holders


def _first_fit(
    items: Iterable[ItemT], load_of: Callable[[ItemT], tuple[int, Sequence[Hashable]]], limit: int
) -> list[list[ItemT]]:
    """Pack items so that no key's load in one batch is over ``limit``, unless by a single item.

    ``load_of`` gives an item's size, and the keys that bear it.
    """
    batches: list[tuple[list[ItemT], Counter[Hashable]]] = []
    for item in items:
        size, keys = load_of(item)
        room = max(limit - size, 0)
        batch = next((b for b in batches if all(b[1][key] <= room for key in keys)), None)
        if batch is None:
            batches.append(batch := ([], Counter()))
        batch[0].append(item)
        batch[1].update(dict.fromkeys(keys, size))
    return [batch for batch, _ in batches]
