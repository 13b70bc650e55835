"""TRL's trainers for a parallelized model. Each is imported on first use. See docs/trl.md."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backendmap.integrations.trl.dpo import DPOTrainer
    from backendmap.integrations.trl.grpo import GRPOTrainer
    from backendmap.integrations.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{name.removesuffix('Trainer').lower()}"), name)
