"""Where a model keeps the values that outlive a run, and which of them are a KV cache."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import nn

from backendmap.model.integration import is_library_model
from backendmap.model.traversal import join_name
from backendmap.parallel.context.op_rules import op_name
from backendmap.parallel.infer.op_log import Event, Op, OpLog, View, is_dense
from backendmap.parallel.infer.propagation import ATTENTION, MOVES, Labels

_MODULE_TABLES = frozenset(vars(nn.Module())) - {"_buffers"}
_ATOMS = {bool, int, float, str, type(None)}
_COPIES = {*MOVES, "clone", "_to_copy", "copy", "index_put", "index_copy", "roll"}
# The positions of the queries, and of the keys or values, among an operation's inputs.
_ATTENTION_INPUTS = {ATTENTION: (0, [1, 2]), "bmm": (0, [1]), "baddbmm": (1, [2])}


class KeptValues:
    """The kept tensors that can be reached from a model's attributes, inputs and output.

    Attributes:
        views: for each such storage, its tensors with a description of their place.
        in_library_cache: the storages in a cache object of a library's model, which may hold any
            state of a rank's own heads.
    """

    def __init__(self, log: OpLog, model: nn.Module, inputs: object, output: object) -> None:
        self.views: dict[int, dict[View, str]] = {}
        self.in_library_cache: set[int] = set()
        self._log, self._seen = log, set[int]()
        self._is_library = any(map(is_library_model, model.modules()))
        self._visit(output, "the model's output")
        self._visit(inputs, "the model's inputs")
        for path, module in model.named_modules():
            for name, value in (*module._buffers.items(), *vars(module).items()):
                if name not in _MODULE_TABLES:
                    self._visit(value, join_name(path, name))
        self._seen.clear()

    def _visit(self, value: Any, place: str, *, in_cache: bool = False) -> None:
        if type(value) in _ATOMS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        children: Iterable[Any] = ()
        if isinstance(value, torch.Tensor):
            if is_dense(value) and (view := self._log.view(value)).storage in self._log.kept:
                self.views.setdefault(view.storage, {}).setdefault(view, place)
                self.in_library_cache.update([view.storage] * in_cache)
        elif isinstance(value, dict):
            children = dict.values(value)
        elif isinstance(value, list | tuple | deque):
            children = value
        elif not (callable(value) or isinstance(value, ModuleType)):
            children = getattr(value, "__dict__", {}).values()
            in_cache |= self._is_library and "cache" in type(value).__name__.lower()
        for child in children:
            self._visit(child, place, in_cache=in_cache)


def label_all_but_keys_and_values(ops: Sequence[Op], views: Iterable[View]) -> Labels:
    """Label with 1 what these operations write, unless it leads to attention's keys or values.

    A copy of those counts as they do.
    """
    labels, one, zero = Labels(views), torch.ones(()), torch.zeros(())
    written = [view for op in ops for view in op.outputs]
    for view in written:
        labels.write(view, one)
    features, leading = {view.storage for view in written}, set[int]()
    named = [(op_name(op.func), op) for op in ops if not isinstance(op.func, Event)]
    for name, op in reversed(named):
        found = op.inputs if any(view.storage in leading for view in op.outputs) else []
        if name in _ATTENTION_INPUTS:
            query, others = _ATTENTION_INPUTS[name]
            if op.inputs[query].storage in features:
                found = [op.inputs[position] for position in others]
        for view in found:
            leading.add(view.storage)
            labels.write(view, zero)
    for name, op in named:
        sources = op.inputs[name == "copy" :]
        if name in _COPIES and not any(labels.read(view).any() for view in sources):
            labels.write(op.outputs[0], zero)
    return labels
