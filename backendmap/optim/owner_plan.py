"""Which rank owns each matrix, and which matrices are updated together. Nothing communicates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

# The weights that an owner holds in full at once, unless one is larger. It holds their gradients
# too, so a rank sends and receives up to twice as much in one all-to-all.
BUCKET_BYTES = 64 << 20


def balance(
    costs: Mapping[int, int], loads: list[int], candidates: Callable[[int], Sequence[int] | None]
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


def plan_rounds(sizes: Mapping[int, int], owners: Mapping[int, int]) -> list[list[int]]:
    """Split the matrices, of these sizes in bytes, into rounds of one bucket for each owner."""
    rounds: list[tuple[list[int], Counter[int]]] = []
    # A round lasts as long as its largest matrix, so those of one size go together.
    for matrix in sorted(sizes, key=lambda matrix: -sizes[matrix]):
        owner, room = owners[matrix], max(BUCKET_BYTES - sizes[matrix], 0)
        chosen = next((each for each in rounds if each[1][owner] <= room), None)
        if chosen is None:
            rounds.append(chosen := ([], Counter()))
        chosen[0].append(matrix)
        chosen[1][owner] += sizes[matrix]
    return [matrices for matrices, _ in rounds]
