"""Hugging Face Accelerate, which is imported on first use. See docs/trainers.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backendmap.integrations.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from backendmap.integrations.accelerate.accelerator import Accelerator

    return Accelerator
