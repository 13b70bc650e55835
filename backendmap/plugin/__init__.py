"""What a backend with more than names is made of. See docs/backends.md. This imports torch."""

from backendmap.layers.piece import Piece
from backendmap.layers.storage import Storage
from backendmap.plugin.runtime import Runtime
from backendmap.runtime.group import Group

__all__ = ["Group", "Piece", "Runtime", "Storage"]
