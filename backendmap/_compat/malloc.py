"""The C library's allocator."""

from __future__ import annotations

import ctypes
import sys


def trim_heap() -> None:
    """Give freed host memory back to the system. glibc keeps that of tensors below 32 MiB."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
