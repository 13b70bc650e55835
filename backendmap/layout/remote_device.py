"""Remote devices, in torch.distributed's notation: "rank:0/cuda:0", "worker1/cpu", "cuda:0"."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from backendmap.layout.errors import LayoutError, short_repr

# torch's device types, and those that its best-known extensions register.
_TYPES = (
    "cpu|cuda|fpga|hip|hpu|ideep|ipu|lazy|maia|meta|mkldnn|mps|mtia|opencl|opengl|privateuseone|"
    "ve|vulkan|xla|xpu|mlu|musa|npu"
)
_DEVICE = re.compile(rf"({_TYPES})(?: *: *([0-9]{{1,9}}))?", re.IGNORECASE | re.ASCII)
_RANK = re.compile(r"rank *: *([0-9]{1,18})", re.IGNORECASE)
_WORKER = re.compile(r"[^\s:/]{1,128}")


class RemoteDevice(NamedTuple):
    """A rank, a named worker or this process (None), and its device if one was given."""

    host: int | str | None
    device: str | None

    def __str__(self) -> str:
        host = f"rank:{self.host}" if isinstance(self.host, int) else self.host
        return "/".join(filter(None, (host, self.device)))


@lru_cache(maxsize=1 << 16)
def parse_remote_device(text: str) -> RemoteDevice:
    """Parse a shard's placement, ignoring spaces and the case of keywords, or raise."""
    first, slash, second = (part.strip() for part in text.lstrip("\ufeff").partition("/"))
    if not slash and (device := _parse_device(first)):
        return RemoteDevice(None, device)
    device = _parse_device(second)
    if device or not slash:
        if rank := _RANK.fullmatch(first):
            return RemoteDevice(int(rank[1]), device)
        if _WORKER.fullmatch(first) and first.isprintable():
            return RemoteDevice(first, device)
    raise LayoutError(
        'Expected a shard\'s placement such as "rank:0/cuda:0", "worker1/cpu" or "cuda:0", '
        f"found {short_repr(text)}."
    )


def _parse_device(text: str) -> str | None:
    found = _DEVICE.fullmatch(text)
    if found is None:
        return None
    return found[1].lower() + ("" if found[2] is None else f":{int(found[2])}")
