"""LoRA and BitFit on any backend, before or after any sharding. See docs/adapters.md."""

from backendmap.adapters.adding import add_bitfit, add_lora
from backendmap.adapters.ending import merge, remove
from backendmap.adapters.storing import load, save

__all__ = ["add_bitfit", "add_lora", "load", "merge", "remove", "save"]
