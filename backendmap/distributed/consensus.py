"""Cross-rank checks, which turn an error on one rank into an error on all before any acts."""

from __future__ import annotations

import ctypes
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch

from backendmap.core.errors import CheckpointError
from backendmap.distributed.process_group import Group, as_bytes
from backendmap.distributed.state import rank
from backendmap.layout.errors import LayoutError

_MESSAGE_BYTES = 2000
_NO_RANK = 1 << 40
_SAMPLES = 64
_RELAYED_ERRORS = (
    *(CheckpointError, KeyError, LayoutError, NotImplementedError, TypeError, ValueError),
    *(FileExistsError, FileNotFoundError, NotADirectoryError, OSError, PermissionError),
)


@dataclass
class CollectiveCall:
    """The call that a rank is about to make. All ranks must agree on both fields.

    Only ``action`` appears in error messages.
    """

    action: str
    must_match: object = None


@contextmanager
def collective_check(groups: Iterable[Group], action: str, hint: str) -> Iterator[CollectiveCall]:
    """Collective: run the body's checks, and raise on every rank if they fail or differ on any.

    The body may set ``must_match`` on the yielded call. ``hint`` ends the error if that differs.
    """
    call = CollectiveCall(action)
    local_error = None
    try:
        yield call
    except Exception as error:
        local_error = error
    active = [group for group in dict.fromkeys(groups) if group.size > 1]
    compare_calls(active, call, hint, local_error)


def compare_calls(
    groups: list[Group],
    call: CollectiveCall,
    hint: str,
    local_error: Exception | None = None,
    *,
    order_hint: str = "Every rank must make the same calls in the same order.",
    detail: int = 0,
) -> bool:
    """Collective: raise any rank's error, or a ValueError if the ranks make different calls.

    That ends in ``order_hint`` if the actions differ, and else in ``hint``. Returns whether the
    ranks also have the same ``detail``.
    """
    local_hash = hash_repr(call)
    message = [local_hash, -local_hash, local_error is not None, detail, -detail]
    highest, lowest, failed, highest_detail, lowest_detail = all_reduce_max(groups, message)
    if failed:
        _raise_on_all(groups, local_error)
    if highest == -lowest:
        return highest_detail == -lowest_detail
    (one, one_action), (other, other_action) = sorted(
        _broadcast_from_lowest(groups, local_hash == side, call.action)
        for side in (highest, -lowest)
    )
    if one_action != other_action:
        raise ValueError(
            f"Rank {one} called {one_action} while rank {other} called {other_action}. {order_hint}"
        )
    raise ValueError(f"Ranks {one} and {other} differ in {call.action}. {hint}")


def hash_repr(value: object) -> int:
    """Return a hash of a value's ``repr``, which is the same in every process and fits an int64."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "big")


def _raise_on_all(groups: list[Group], local_error: Exception | None) -> NoReturn:
    """Collective: raise this rank's error, or else that of the lowest rank which has one."""
    has_key = isinstance(local_error, KeyError) and local_error.args
    text = str(local_error.args[0]) if local_error is not None and has_key else local_error
    cls = NotImplementedError if isinstance(local_error, NotImplementedError) else type(local_error)
    source, report = _broadcast_from_lowest(
        groups, local_error is not None, f"{cls.__name__}: {text}"
    )
    if local_error is not None:
        raise local_error
    name, _, message = report.partition(": ")
    relayed = next((cls for cls in _RELAYED_ERRORS if cls.__name__ == name), RuntimeError)
    raise relayed(f"On rank {source}: {message}")


def compare_and_max(group: Group, value: int, others: torch.Tensor) -> tuple[bool, torch.Tensor]:
    """Collective: in one all-reduce, compare ``value`` and take the maximum of ``others``.

    Args:
        group: the ranks that take part.
        value: an integer that should be the same on all of them, such as a checksum.
        others: a 1-D tensor of the same length on all ranks, in a signed dtype that holds
            ``value`` exactly.

    Returns:
        Whether all ranks gave the same value, and the element-wise maximum, on the CPU.
    """
    both = torch.cat([others, others.new_tensor([value, -value])]).to(group.device)
    group.all_reduce(both, "max")
    both = both.cpu()
    return bool(both[-2] == -both[-1]), both[:-2]


def all_equal(groups: Iterable[Group], value: int) -> bool:
    """Collective: return whether all ranks of the groups gave the same value."""
    highest, lowest = all_reduce_max(list(groups), [value, -value])
    return highest == -lowest


def tensor_checksum(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return a tensor's shape, its dtype and the CRC-32 of its contents."""
    data = as_bytes(tensor).cpu()
    # torch has no buffer protocol, and numpy is not a dependency.
    memory = (ctypes.c_char * data.numel()).from_address(data.data_ptr())
    return tuple(tensor.shape), tensor.dtype, zlib.crc32(memory)


def sample_checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Return a checksum of a few elements of each tensor that has values."""
    flat = (tensor.detach().flatten() for tensor in tensors if not tensor.is_meta)
    samples = [as_bytes(each[:: len(each) // _SAMPLES + 1]) for each in flat if len(each)]
    return hash_repr(samples and tensor_checksum(torch.cat(samples)))


def all_reduce_max(groups: list[Group], values: list[int]) -> list[int]:
    """Collective: return the largest value that any rank of the groups has at each position."""
    for group in (group for group in groups if group.size > 1):
        values = group._max_of_integers(values)
    return values


def _broadcast_from_lowest(groups: list[Group], is_candidate: bool, text: str) -> tuple[int, str]:
    """Collective: return the lowest rank on which ``is_candidate`` holds, and its ``text``."""
    source = -all_reduce_max(groups, [-rank() if is_candidate else -_NO_RANK])[0]
    data = text.encode(errors="replace")[:_MESSAGE_BYTES] if rank() == source else b""
    shared = all_reduce_max(groups, list(data.ljust(_MESSAGE_BYTES, b"\0")))
    return source, bytes(shared).rstrip(b"\0").decode(errors="replace")
