"""Matrix products of this rank's tokens with all tokens, as in hand-written attention.

One operand is gathered, so a rank holds the rows of its own queries. All tensors are local.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backendmap.parallel.context import operands, seq_collectives
from backendmap.parallel.context.attention.sdpa import check_recomputable
from backendmap.parallel.context.seq_dim import read_seq_dim, set_seq_dim


def _multiply(
    product: Callable[..., Tensor], factors: Sequence[Tensor], dims: Sequence[int | None]
) -> Tensor | None:
    """Collective: keep the first factor whose tokens are in the result, and gather the other.

    Args:
        dims: where each factor's sequence is in the result; None if it is summed over.
    """
    if dims[0] == dims[1]:
        return None
    check_recomputable()
    kept = 1 if dims[0] is None else 0
    seq_dim, other = read_seq_dim(factors[kept]), read_seq_dim(factors[1 - kept])
    if seq_dim is None or other is None or (dim := dims[kept]) is None:
        return None
    full = seq_collectives.all_gather_tokens(factors[1 - kept], other)
    result = product(full, factors[1]) if kept else product(factors[0], full)
    return set_seq_dim(result, seq_dim._replace(dim=dim % result.dim()))


def _matmul_dims(left: Tensor, right: Tensor) -> Sequence[int | None]:
    first, second = read_seq_dim(left), read_seq_dim(right)
    if first is None or second is None or min(left.dim(), right.dim()) < 2:
        return None, None
    row, column = first.dim - left.dim(), second.dim - right.dim()
    return None if row == -1 else row, None if column == -2 else column


def matmul(*factors: Tensor, **options: Any) -> Tensor | None:
    """Collective if the factors are sharded along different dimensions; else return None."""
    if options or len(factors) != 2:
        return None
    return _multiply(torch.matmul, factors, _matmul_dims(*factors))


def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, **options: Any) -> Tensor | None:
    """As ``matmul``, for scores that start from a bias."""
    dims, seq_dim = _matmul_dims(batch1, batch2), read_seq_dim(batch1)
    if dims != (-2, -1) or seq_dim is None or "out" in options or read_seq_dim(input):
        return None
    bias = operands.split_if_full(input, batch1, seq_dim)
    return _multiply(lambda *pair: torch.baddbmm(bias, *pair, **options), (batch1, batch2), dims)


def einsum(equation: str, *factors: Tensor) -> Tensor | None:
    """As ``matmul``, for an equation with two factors that names its result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or len(factors) != 2:
        return None
    dims: list[int | None] = []
    for letters, factor in zip(inputs.split(","), factors, strict=True):
        seq_dim, spelled = read_seq_dim(factor), letters.replace("...", "")
        spelled = letters.replace("...", "." * (factor.dim() - len(spelled)))
        letter = spelled[seq_dim.dim] if seq_dim else "."
        if letter == "." or spelled.count(letter) > 1:
            return None
        before, _, after = output.partition("...")
        if letter in after:
            dims.append(after.index(letter) - len(after))
        else:
            dims.append(before.index(letter) if letter in before else None)
    return _multiply(lambda *pair: torch.einsum(equation, *pair), factors, dims)


MATMULS = (
    torch.matmul,
    torch.bmm,
    torch.mm,
    Tensor.matmul,
    Tensor.__matmul__,
    Tensor.bmm,
    Tensor.mm,
)
OVERRIDES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys(MATMULS, matmul),
    **dict.fromkeys((torch.baddbmm, Tensor.baddbmm), baddbmm),
    torch.einsum: einsum,
}
