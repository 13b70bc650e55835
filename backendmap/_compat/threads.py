"""The order in which Python ends its threads."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from functools import cache


@cache
def call_before_executors_stop(function: Callable[[], None]) -> None:
    """Call a function at exit while thread pools still take work, which is before ``atexit``."""
    # These run in reverse order, and that module registers the one that stops all pools.
    importlib.import_module("concurrent.futures.thread")
    vars(threading)["_register_atexit"](function)
