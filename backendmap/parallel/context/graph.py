"""Following a sharded sequence through autograd's graph, where ``__torch_function__`` cannot.

That is in an ``autograd.Function``, in a "tokenwise" module, and in code outside Python. Each node
that gives a sharded tensor is marked, so an edge from it to an unmarked one leads to a replicated
tensor. Call this module only with the ``__torch_function__`` of ``SeqShardedTensor`` disabled.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import product
from typing import Any

import torch

from backendmap._compat.autograd import sequence_nr
from backendmap._compat.dispatch import no_torch_function_subclass, view_base
from backendmap._compat.graph import (
    CustomNode,
    checkpoint_frame,
    current_node,
    num_outputs,
    output_shape,
)
from backendmap.distributed.process_group import Group
from backendmap.parallel.context import gradients, seq_collectives
from backendmap.parallel.context.local_sum import LOCAL_SUM_ERROR, LocalSum
from backendmap.parallel.context.seq_dim import SeqDim, get_tag, read_seq_dim, set_seq_dim
from backendmap.parallel.context.state import GATHER_HINT, ContextParallelError, CPState

# In a node's metadata: None if all its inputs' gradients are complete, or else its ``_Function``.
_MARK = "backendmap.cp"
_in_hook = ContextVar("in_hook", default=False)

Wrap = Callable[[torch.Tensor], torch.Tensor]
Gradients = Sequence[Any]

_OFFLOAD_ERROR = (
    "its sharded inputs came back from saved-tensor hooks as tensors that count as replicated. "
    "Have the hooks copy them with torch's own operations, as save_on_cpu does."
)


def as_plain(tensor: Any) -> Any:
    """Return an alias of class ``torch.Tensor``, with the same storage and graph."""
    if tensor is None or type(tensor) is torch.Tensor:
        return tensor
    return torch.Tensor.as_subclass(tensor, torch.Tensor)


def tag_gradient(gradient: torch.Tensor, seq_dim: SeqDim) -> torch.Tensor:
    """Return the gradient of a sharded tensor as another object, which is tagged alike."""
    if gradient.is_contiguous() and gradient.nbytes == gradient.untyped_storage().nbytes():
        return set_seq_dim(torch.Tensor.as_subclass(gradient, torch.Tensor), seq_dim)
    return set_seq_dim(gradient.clone(memory_format=torch.contiguous_format), seq_dim)


@contextmanager
def running_hook() -> Iterator[None]:
    """Mark the body of a ``with`` statement as a hook on the gradient of a sharded tensor."""
    token = _in_hook.set(True)
    try:
        yield
    finally:
        _in_hook.reset(token)


def is_in_hook() -> bool:
    return _in_hook.get()


def sums_locally() -> bool:
    """Whether a sum over the tokens in this backward pass is taken for a weight's gradient."""
    function = _current_function()
    return not is_in_hook() and (function is None or function.sums_locally)


def mark_nested_backward() -> None:
    """Record that the running node gets its gradients from autograd, as a checkpoint does."""
    if function := _current_function():
        function.is_nested = True


def mark_opaque() -> None:
    """Record that the running node computes on this rank's tokens in a way that is not followed."""
    if function := _current_function():
        function.is_opaque = True


def _current_function() -> _Function | None:
    node = current_node()
    return None if node is None else node.metadata.get(_MARK)


def _nodes(tensor: torch.Tensor) -> Iterator[tuple[torch.Tensor, Any]]:
    """Yield a tensor's node, after that of its base, to which an in-place operation leads."""
    for each in (view_base(tensor), tensor) if tensor.requires_grad else ():
        try:
            node = None if each is None else each.grad_fn
        except RuntimeError:  # A view that was made and changed with autograd off.
            continue
        if each is not None and node is not None:
            yield each, node


def mark_result(tensor: torch.Tensor) -> None:
    """Mark the node of a sharded result whose replicated operands ``copy_to_cp_region`` took."""
    for _, node in _nodes(tensor):
        node.metadata.setdefault(_MARK)


def mark_node(tensor: torch.Tensor) -> None:
    """Mark the node of a tensor whose gradient is complete from there on, but not its base's."""
    if gradients.needs_grad(tensor) and not tensor.is_leaf:
        tensor.grad_fn.metadata.setdefault(_MARK)  # type: ignore[union-attr]


def mark_operand(tensor: torch.Tensor, wrap: Wrap) -> None:
    """Mark the node of a sharded tensor, and hook it if it is an ``autograd.Function``."""
    for each, node in _nodes(tensor):
        if node.metadata.get(_MARK, True) is None:
            continue
        # CopySlices stands for a Function that writes to a view.
        is_opaque = isinstance(node, CustomNode) or type(node).__name__ == "CopySlices"
        function = node.metadata.get(_MARK, is_opaque)
        if function and (seq_dim := read_seq_dim(each)):
            if function is True:
                function = _Function(node, seq_dim.layout.cp_state.group, wrap)
            function.outputs[each.output_nr] = seq_dim
        node.metadata.setdefault(_MARK, function if isinstance(function, _Function) else None)


def _is_sharded(node: Any, index: int) -> bool:
    if hasattr(node, "variable"):
        return get_tag(node.variable) is not None and read_seq_dim(node.variable) is not None
    function = node.metadata.get(_MARK, False)
    return function is None or (function is not False and index in function.outputs)


class _Function:
    """The hooks on the node of an ``autograd.Function`` that has a sharded output.

    Attributes:
        outputs: the sequence dimension of each sharded output, by its index.
        sums_locally: whether the backward pass leaves partial gradients for the replicated inputs.
        is_nested: whether the backward pass has called autograd on sharded tensors.
        is_opaque: whether it may have summed over its tokens without making a ``LocalSum``.
    """

    def __init__(self, node: Any, group: Group, wrap: Wrap) -> None:
        self.outputs: dict[int, SeqDim] = {}
        self.sums_locally = self.is_nested = False
        self.is_opaque = not isinstance(node, CustomNode)
        self._group, self._wrap, self._name = group, wrap, node.name().removesuffix("Backward")
        self._replicated: dict[int, Any] = {}
        self._partial: set[int] = set()
        if isinstance(node, CustomNode):
            node.apply = partial(self._apply, weakref.ref(node))  # type: ignore[method-assign]
        node.register_prehook(self._before)
        node.register_hook(self._after)
        if run := getattr(node, "run_function", None):
            # A reentrant checkpoint's inputs lose their class in saved-tensor hooks.
            node.run_function = partial(_call_wrapped, run, wrap)

    def _before(self, grad_outputs: Gradients) -> Gradients:
        with no_torch_function_subclass():
            self._replicated = {
                at: node
                for at, (node, index) in enumerate(current_node().next_functions)
                if node is not None and not _is_sharded(node, index)
            }
            given = {at for at, gradient in enumerate(grad_outputs) if gradient is not None}
            self.sums_locally = bool(self._replicated) and given <= self.outputs.keys()
            self.is_nested = False
            found = list(grad_outputs)
            for at in sorted(given & self.outputs.keys()):
                owned = gradients.move_to_owner(found[at], self.outputs[at])
                found[at] = self._wrap(tag_gradient(owned, self.outputs[at]))
            return tuple(found)

    def _apply(self, reference: Callable[[], Any], *grad_outputs: Any) -> Any:
        """Run ``backward``, and read its results before autograd checks and casts them."""
        node = reference()
        result = type(node).apply(node, *grad_outputs)
        found = list(result) if isinstance(result, tuple) else [result]
        needed = (at for at, is_needed in enumerate(node.needs_input_grad) if is_needed)
        edges = ((at, edge) for at, edge in enumerate(node.next_functions) if edge[0] is not None)
        self._partial = set()
        with no_torch_function_subclass():
            for position, (at, edge) in zip(needed, edges, strict=False):
                gradient = found[position] if position < len(found) else None
                if isinstance(gradient, LocalSum):
                    self._partial.add(at)
                elif at not in self._replicated and isinstance(gradient, torch.Tensor):
                    found[position] = self._localize(gradient, output_shape(*edge))
        return tuple(found)

    def _localize(self, gradient: torch.Tensor, shape: list[int]) -> torch.Tensor:
        """Return a sharded input's gradient for the tokens that this rank owns."""
        if seq_dim := read_seq_dim(gradient):
            return gradient if self.is_nested else gradients.keep_owned(gradient, seq_dim)
        for output, dim in product(self.outputs.values(), range(len(shape))):
            seq_dim, layout = output._replace(dim=dim), output.layout
            size = shape[dim] // layout.local_length * layout.global_length
            if shape != list(gradient.shape) == seq_collectives.replace_sizes(shape, {dim: size}):
                local = seq_collectives.split_sequence(gradient, seq_dim)
                return gradients.keep_owned(local, seq_dim)
        return gradient

    def _after(self, grad_inputs: Gradients, _: Gradients) -> Gradients:
        if "Checkpoint" in self._name and not self.is_nested:
            self._refuse(_OFFLOAD_ERROR)
        with no_torch_function_subclass():
            return tuple(
                None if gradient is None else self._complete(gradient, at)
                for at, gradient in enumerate(grad_inputs)
            )

    def _complete(self, gradient: torch.Tensor, at: int) -> torch.Tensor:
        replicated = self._replicated.get(at)
        if replicated is None and at in self._partial:
            self._refuse(LOCAL_SUM_ERROR)
        if replicated is None or self.is_nested:
            return as_plain(gradient)
        if self.sums_locally:
            if torch.is_grad_enabled():
                self._refuse("it has no second derivative. Write it with torch's own operations.")
            gradient = as_plain(gradient)
            if at in self._partial or self.is_opaque or gradient.is_sparse or gradient.is_complex():
                return gradients.sum_over_ranks(gradient, replicated, self._group)
            # A constant, as for an auxiliary loss, or else the sum of a kernel outside Python.
            return gradients.sum_if_partial(gradient, self._group)
        node = current_node()
        passed = (at for at in range(num_outputs(node)) if at not in self.outputs)
        if not any(output_shape(node, at) == list(gradient.shape) for at in passed):
            self._refuse(f"it returns both sharded and replicated tensors. {GATHER_HINT}")
        return as_plain(gradient)

    def _refuse(self, cause: str) -> None:
        raise ContextParallelError(f"Context parallelism cannot run {self._name}: {cause}")


def _call_wrapped(function: Callable[..., Any], wrap: Wrap, *args: Any) -> Any:
    """Call an activation checkpoint's function, with its inputs' class restored."""
    return function(*(wrap(arg) if isinstance(arg, torch.Tensor) else arg for arg in args))


def guard_checkpoint(cp_state: CPState, wrap: Wrap) -> None:
    """Have the non-reentrant checkpoint around this operation repeat it on sharded tensors."""
    cp_state.num_operations += 1
    frame = checkpoint_frame()
    if frame is None or hasattr(frame.recompute_fn, _MARK):
        return
    function, saved = frame.recompute_fn, frame.weak_holders
    saved_before = len(saved)

    def recompute(*args: Any) -> None:
        count = cp_state.num_operations
        try:
            _call_wrapped(function, wrap, *args)
        finally:  # torch ends a recomputation with an exception, after the last saved tensor.
            if len(saved) > saved_before and cp_state.num_operations == count:
                raise ContextParallelError(
                    f"Context parallelism cannot run an activation checkpoint: {_OFFLOAD_ERROR}"
                )

    setattr(recompute, _MARK, True)
    frame.recompute_fn = recompute


def _walk(roots: Iterable[Any], first: int, follow: Callable[[Any, int], bool]) -> Iterator[Any]:
    """Yield the nodes from number ``first`` on, along the edges that ``follow`` accepts."""
    pending = [node for node in roots if node is not None]
    seen = set()
    while pending:
        node = pending.pop()
        if node not in seen and not hasattr(node, "variable") and sequence_nr(node) >= first:
            seen.add(node)
            pending += (edge[0] for edge in node.next_functions if edge[0] and follow(*edge))
            yield node


def hook_tokenwise(name: str, outputs: Iterable[torch.Tensor], first: int, group: Group) -> None:
    """Complete the gradients of the weights that a "tokenwise" module used from node ``first``."""

    def is_inside(node: Any, _: int) -> bool:
        return _MARK not in node.metadata and gradients.weight_node(node) is None

    def complete(edges: dict[int, Any], grad_inputs: Gradients, _: Gradients) -> Gradients:
        # The ranks may have used different experts, so a collective could wait for ever.
        sources = (source for at, source in edges.items() if grad_inputs[at] is not None)
        if any(torch.is_grad_enabled() or not gradients.is_averaged_later(s) for s in sources):
            raise ContextParallelError(
                f'{name} is "tokenwise", so only its inputs and its parameters\' .grad get a '
                "first derivative. Use backward(), and pass it other tensors as arguments."
            )
        return tuple(
            gradient * group.size if at in edges and gradient is not None else gradient
            for at, gradient in enumerate(grad_inputs)
        )

    roots = (node for output in outputs for _, node in _nodes(output) if _MARK not in node.metadata)
    nodes = list(_walk(roots, first, is_inside))
    for node in nodes:
        if "Checkpoint" in node.name():
            raise ContextParallelError(
                f'{name} is "tokenwise", and a reentrant activation checkpoint inside it hides its '
                "weights. Pass it use_reentrant=False."
            )
        node.metadata[_MARK] = None
    for node in nodes:
        edges = {
            at: source
            for at, (source, index) in enumerate(node.next_functions)
            if source is not None and not _is_sharded(source, index)
        }
        if edges:
            node.register_hook(partial(complete, edges))


def has_escaped(roots: Iterable[Any], first: int) -> bool:
    """Whether replicated tensors, given by their nodes, come from a shard with no collective."""
    builtin = (node for node in roots if not isinstance(node, CustomNode))
    return any(
        source is not None and _is_sharded(source, index)
        for node in _walk(builtin, first, lambda node, _: not isinstance(node, CustomNode))
        for source, index in node.next_functions
    )
