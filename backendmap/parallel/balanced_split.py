"""Splitting heads or tokens as evenly as possible, which ``torch.chunk`` does not do."""

from __future__ import annotations


def balanced_split(indices: range, parts: int) -> list[range]:
    """Split a range into ``parts`` ranges whose lengths differ by at most one, the longer first."""
    size, remainder = divmod(len(indices), parts)
    starts = [indices.start + size * part + min(part, remainder) for part in range(parts + 1)]
    return list(map(range, starts, starts[1:]))
