"""Hugging Face transformers. Importing this package imports neither it nor torch."""

from typing import TYPE_CHECKING

from backendmap.integrations import _export_lazily

__all__ = ["Trainer", "TrainerMixin", "from_pretrained"]

if TYPE_CHECKING:
    from backendmap.integrations.transformers.pretrained import from_pretrained
    from backendmap.integrations.transformers.trainer import Trainer, TrainerMixin
else:
    __getattr__, __dir__ = _export_lazily(
        __name__, {"Trainer": "trainer", "TrainerMixin": "trainer", "from_pretrained": "pretrained"}
    )
