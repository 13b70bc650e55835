"""Making a fault on one rank an error on all of them, before any of them acts."""

from __future__ import annotations

import ctypes
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from backendmap.core.errors import CheckpointError
from backendmap.distributed.process_group import Group, as_bytes
from backendmap.distributed.state import rank
from backendmap.layout.errors import LayoutError

_MESSAGE_BYTES = 2000
_NOBODY = 1 << 40
_RELAYED = (
    *(CheckpointError, KeyError, LayoutError, NotImplementedError, TypeError, ValueError),
    *(FileExistsError, FileNotFoundError, NotADirectoryError, OSError, PermissionError),
)


@dataclass
class CollectiveCall:
    """What a rank is about to do. Only ``action`` is shown; ``must_match`` must match as well."""

    action: str
    must_match: object = None


@contextmanager
def collective_check(groups: Iterable[Group], action: str, hint: str) -> Iterator[CollectiveCall]:
    """Collective: run the body's checks; raise on every rank if they fail or differ on any."""
    spans = [group for group in dict.fromkeys(groups) if group.size > 1]
    call = CollectiveCall(action)
    problem = None
    try:
        yield call
    except Exception as error:
        problem = error

    digest = hashlib.blake2b(repr(call).encode(), digest_size=7).digest()
    mine = int.from_bytes(digest, "big")
    highest, lowest, failed = _maximum(spans, [mine, -mine, problem is not None])
    if failed:
        text = str(problem.args[0]) if isinstance(problem, KeyError) and problem.args else problem
        who, told = _first(spans, problem is not None, f"{type(problem).__name__}: {text}")
        if problem is not None:
            raise problem
        name, _, message = told.partition(": ")
        relayed = next((cls for cls in _RELAYED if cls.__name__ == name), RuntimeError)
        raise relayed(f"On rank {who}: {message}")
    if highest != -lowest:
        sides = sorted(_first(spans, mine == side, action) for side in (highest, -lowest))
        (one, one_action), (other, other_action) = sides
        if one_action != other_action:
            raise ValueError(
                f"Rank {one} called {one_action} while rank {other} called {other_action}. "
                "Every rank must make the same calls in the same order."
            )
        raise ValueError(f"Ranks {one} and {other} differ in {action}. {hint}")


def compare_and_max(group: Group, value: int, others: torch.Tensor) -> tuple[bool, torch.Tensor]:
    """Collective: in one all-reduce, compare ``value`` and take the maximum of ``others``.

    Returns:
        Whether all ranks gave the same value, and the element-wise maximum, on the CPU.
    """
    both = torch.cat([others, others.new_tensor([value, -value])]).to(group.device)
    group.all_reduce(both, "max")
    both = both.cpu()
    return bool(both[-2] == -both[-1]), both[:-2]


def all_equal(groups: Iterable[Group], value: int) -> bool:
    """Collective: return whether all ranks of the groups gave the same value."""
    highest, lowest = _maximum(list(groups), [value, -value])
    return highest == -lowest


def tensor_checksum(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return a value that differs, all but surely, between tensors with different contents."""
    data = as_bytes(tensor).cpu()
    # torch has no buffer protocol, and numpy is not a dependency.
    memory = (ctypes.c_char * data.numel()).from_address(data.data_ptr())
    return tuple(tensor.shape), tensor.dtype, zlib.crc32(memory)


def _maximum(groups: list[Group], values: list[int]) -> list[int]:
    for group in groups:
        tensor = torch.tensor(values, dtype=torch.int64, device=group.device)
        group.all_reduce(tensor, "max")
        values = tensor.tolist()
    return values


def _first(groups: list[Group], speaks: bool, text: str) -> tuple[int, str]:
    """Return the lowest rank on which ``speaks`` holds, and its ``text``."""
    who = -_maximum(groups, [-rank() if speaks else -_NOBODY])[0]
    data = text.encode(errors="replace")[:_MESSAGE_BYTES] if rank() == who else b""
    shared = _maximum(groups, list(data.ljust(_MESSAGE_BYTES, b"\0")))
    return who, bytes(shared).rstrip(b"\0").decode(errors="replace")
