"""TRL's trainers for a parallelized model. Each is imported on first use.

See docs/reference/trl.md.
"""

from typing import TYPE_CHECKING

from backendmap.integrations import _export_lazily

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]

if TYPE_CHECKING:
    from backendmap.integrations.trl.dpo import DPOTrainer
    from backendmap.integrations.trl.grpo import GRPOTrainer
    from backendmap.integrations.trl.sft import SFTTrainer
else:
    __getattr__, __dir__ = _export_lazily(
        __name__, {"DPOTrainer": "dpo", "GRPOTrainer": "grpo", "SFTTrainer": "sft"}
    )
