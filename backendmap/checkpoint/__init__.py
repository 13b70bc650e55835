"""Checkpoints that load on any backend and number of ranks. See docs/reference/checkpoints.md."""

from backendmap.checkpoint.loading import load
from backendmap.checkpoint.reading import read
from backendmap.checkpoint.retention import latest
from backendmap.checkpoint.saving import save
from backendmap.core.errors import CheckpointError

__all__ = ["CheckpointError", "latest", "load", "read", "save"]
