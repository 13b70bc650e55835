"""Hugging Face Accelerate, which is imported on first use. See docs/reference/trainers.md."""

from typing import TYPE_CHECKING

from backendmap.integrations import _export_lazily

__all__ = ["Accelerator"]

if TYPE_CHECKING:
    from backendmap.integrations.accelerate.accelerator import Accelerator
else:
    __getattr__, __dir__ = _export_lazily(__name__, {"Accelerator": "accelerator"})
