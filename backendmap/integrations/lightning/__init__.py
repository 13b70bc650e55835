"""Lightning's Trainer and Fabric, which are imported on first use.

See docs/reference/lightning.md.
"""

from typing import TYPE_CHECKING

from backendmap.integrations import _export_lazily

__all__ = ["BackendMapStrategy"]

if TYPE_CHECKING:
    from backendmap.integrations.lightning.strategy import BackendMapStrategy
else:
    __getattr__, __dir__ = _export_lazily(__name__, {"BackendMapStrategy": "strategy"})
