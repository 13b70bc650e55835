"""LoRA, DoRA and BitFit on any backend, before or after any sharding.

See docs/reference/adapters.md.
"""

from backendmap.adapters.inject import add_bitfit, add_lora
from backendmap.adapters.save_and_load import load, save
from backendmap.adapters.switching import disable_adapter, set_adapter
from backendmap.adapters.unload import merge, remove

__all__ = [
    "add_bitfit",
    "add_lora",
    "disable_adapter",
    "load",
    "merge",
    "remove",
    "save",
    "set_adapter",
]
