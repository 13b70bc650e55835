"""Sharing out heads or tokens as evenly as can be, which ``torch.chunk`` does not."""

from __future__ import annotations


def balanced_split(span: range, parts: int) -> list[range]:
    """Cut a range into parts that differ by at most one, the longer first."""
    each, more = divmod(len(span), parts)
    starts = [span.start + each * part + min(part, more) for part in range(parts + 1)]
    return list(map(range, starts, starts[1:]))
