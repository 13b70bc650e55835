"""Lightning's Trainer and Fabric, which are imported on first use. See docs/lightning.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backendmap.integrations.lightning.strategy import BackendMapStrategy

__all__ = ["BackendMapStrategy"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from backendmap.integrations.lightning.strategy import BackendMapStrategy

    return BackendMapStrategy
