"""What a backend with more than names is made of. See docs/backends.md. This imports torch."""

from backendmap.distributed.process_group import Group
from backendmap.model.piece import Piece
from backendmap.model.storage import Storage
from backendmap.plugin.runtime import Runtime

__all__ = ["Group", "Piece", "Runtime", "Storage"]
