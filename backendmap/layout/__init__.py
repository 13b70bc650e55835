"""Meshes, placements and shards, as pure geometry that needs no torch and never communicates.

What acts on real tensors, such as ``redistribute`` and ``checked``, is in ``backendmap`` itself.
"""

from backendmap.layout.boxes import ShardMetadata
from backendmap.layout.chunking import shards_of
from backendmap.layout.dtensor import DTensor, DTensorType
from backendmap.layout.errors import LayoutError
from backendmap.layout.layout import Layout
from backendmap.layout.mesh import Mesh, device_mesh
from backendmap.layout.placement import Placement
from backendmap.layout.planner import Copy, plan_copies
from backendmap.layout.scope import mesh_scope
from backendmap.layout.validation import validate_shards

__all__ = [
    "Copy",
    "DTensor",
    "DTensorType",
    "Layout",
    "LayoutError",
    "Mesh",
    "Placement",
    "ShardMetadata",
    "device_mesh",
    "mesh_scope",
    "plan_copies",
    "shards_of",
    "validate_shards",
]
