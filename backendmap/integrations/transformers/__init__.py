"""Hugging Face transformers. Importing this package imports neither it nor torch."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Trainer", "TrainerMixin", "from_pretrained"]

_HOMES = {"Trainer": "trainer", "TrainerMixin": "trainer", "from_pretrained": "pretrained"}

if TYPE_CHECKING:
    from backendmap.integrations.transformers.pretrained import from_pretrained
    from backendmap.integrations.transformers.trainer import Trainer, TrainerMixin
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
