"""The interfaces and tools for a backend that does more than name its classes.

See docs/reference/plugins.md. Importing this imports torch. The built-in backends use this, the
other public names and ``_compat``; pyproject.toml lists the few private modules that they need too.
"""

from backendmap.core.imports import get_if_imported, isinstance_by_name
from backendmap.distributed.consensus import compare_and_max
from backendmap.distributed.process_group import Group, broadcast_
from backendmap.distributed.state import rendezvous
from backendmap.layout.boxes import flat_range_boxes
from backendmap.model.module_state import track, undo
from backendmap.model.piece import Piece
from backendmap.model.storage import ParamRef, Storage
from backendmap.model.traversal import named_wrapper_chains, parameter_refs, tensor_refs
from backendmap.model.wrap_policy import find_repeated_layers
from backendmap.optim.grad_sync import GradReducer
from backendmap.plugin.runtime import Runtime

__all__ = [
    "GradReducer",
    "Group",
    "ParamRef",
    "Piece",
    "Runtime",
    "Storage",
    "broadcast_",
    "compare_and_max",
    "find_repeated_layers",
    "flat_range_boxes",
    "get_if_imported",
    "isinstance_by_name",
    "named_wrapper_chains",
    "parameter_refs",
    "rendezvous",
    "tensor_refs",
    "track",
    "undo",
]
