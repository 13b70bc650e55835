"""Whether a stage's weights can get their gradients after its inputs, as in zero-bubble schedules.

torch runs once more, for each weight, the node where that weight meets the inputs' path. That is
right only if it has one such node, and only worthwhile if the node does nothing else.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from backendmap._compat.autograd import get_grad_hooks
from backendmap._compat.graph import CustomNode


def can_split_backward(root: Any, entry: Any) -> bool:
    """Whether torch's two passes give what one does, given the stage's last and first node."""
    if root is None or entry is None:
        return False
    consumers: dict[Any, list[Any]] = defaultdict(list)
    pending = [root]
    while pending:
        node = pending.pop()
        for source in (source for source, _ in node.next_functions if source is not None):
            pending += [] if source in consumers or source is entry else [source]
            consumers[source].append(node)
    on_path, pending = set(), [entry]
    while pending:
        if (node := pending.pop()) not in on_path:
            on_path.add(node)
            pending += consumers.get(node, ())
    for node in consumers.keys() - on_path:
        # A Function may communicate, or be a reentrant checkpoint.
        if len(consumers[node]) > 1 or any(isinstance(n, CustomNode) for n in consumers[node]):
            return False
        if hasattr(node, "variable") and any(get_grad_hooks(node.variable)):
            return False
    # A reentrant checkpoint hides its weights.
    return root in on_path and not any(hasattr(node, "run_function") for node in on_path)
