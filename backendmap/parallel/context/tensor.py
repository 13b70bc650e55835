"""The tensor subclass that holds only this rank's tokens of a sequence."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.nn import functional

from backendmap._compat.autograd import in_backward, in_custom_function
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.dispatch import no_torch_function_subclass, redispatch_function, view_base
from backendmap._compat.pytree import tree_map_only
from backendmap.distributed import autograd
from backendmap.model.shard_info import Marked
from backendmap.parallel.context import (
    convolution,
    fast_path,
    gradients,
    graph,
    lengths,
    losses,
    operands,
    products,
    seq_collectives,
)
from backendmap.parallel.context.attention import scores, sdpa
from backendmap.parallel.context.local_sum import LOCAL_SUM_ERROR, LocalSum, mark_local_sum
from backendmap.parallel.context.propagation import MixesError, SeqPropagationMode
from backendmap.parallel.context.seq_dim import SeqDim, get_tag, read_seq_dim, set_seq_dim
from backendmap.parallel.context.state import TOKENWISE_HINT, ContextParallelError, CPState
from backendmap.parallel.sequence.tensor import TokenShardedTensor


def _tp_collective(value: torch.Tensor, *maps: Any) -> torch.Tensor:
    """Keep the tag across a tensor-parallel collective, which acts only along the features."""
    seq_dim, result = read_seq_dim(value), autograd.linear_map(value, *maps)
    return result if seq_dim is None or get_tag(result) else set_seq_dim(result, seq_dim)


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor | None:
    """Bypass torch's check of the classes, which takes a maximum over all tokens."""
    seq_dim = read_seq_dim(tensor)
    if seq_dim is None or num_classes < 0:
        return None
    return set_seq_dim(functional.one_hot(tensor, num_classes), seq_dim)


def _deepcopy(tensor: torch.Tensor, memo: Any) -> torch.Tensor | None:
    seq_dim = read_seq_dim(tensor)
    return seq_dim and set_seq_dim(tensor.detach().clone(), seq_dim)


# Each takes local tensors, tags its result, and returns None to leave the call to torch.
_OVERRIDES: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.scaled_dot_product_attention: sdpa.context_parallel_sdpa,
    sdpa.attention: partial(sdpa.context_parallel_sdpa, enable_gqa=True),
    functional.conv1d: convolution.conv1d,
    **losses.OVERRIDES,
    **products.OVERRIDES,
    functional.one_hot: _one_hot,
    torch.Tensor.__deepcopy__: _deepcopy,
    autograd.linear_map: _tp_collective,
}
_ATTENTIONS = functional.scaled_dot_product_attention, sdpa.attention
# The calls inside these must reach __torch_function__ again.
_COMPOSITES = {
    functional.multi_head_attention_forward,
    functional.triplet_margin_with_distance_loss,
    getattr(functional, "linear_cross_entropy", None),  # From torch 2.13.
}
_BACKWARDS = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_GET_GRAD = torch.Tensor.grad.__get__  # type: ignore[union-attr]
_METADATA_QUERIES = frozenset(("__get__", "dim", "stride", "is_contiguous"))
# No gradient flows between the operands of these.
_UNMIXED = frozenset(
    ("to", "type_as", "view_as", "reshape_as", "expand_as", "broadcast_tensors", "__set__")
)
_NESTED = frozenset((tuple, list, dict, slice, torch.Size))
_RUN_ON_LOCAL = frozenset(("__repr__", "__format__", "__reduce_ex__"))
_EXPORTS = frozenset(("tolist", "numpy", "__array__", "__dlpack__", "data_ptr"))


class SeqShardedTensor(torch.Tensor):
    """A local shard of a sequence. Operations that would treat it as the full sequence raise.

    The checks travel with the tensor, so they apply in an activation checkpoint's recomputation
    too, and to nothing else in the process.
    """

    @classmethod
    @dynamo_disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if len(types) > 1 and any(issubclass(each, Marked) for each in types):
            return NotImplemented  # A sharded parameter goes first, and comes back as a plain one.
        if scores.LazyScores in types:
            return NotImplemented
        may_defer = name in scores.PRODUCTS and _is_deferrable(args, kwargs)
        if may_defer and (lazy := scores.defer_product(name, args, kwargs)) is not None:
            return lazy
        if func in _COMPOSITES:
            return redispatch_function(func, types, args, kwargs)
        if func in _BACKWARDS and (in_backward() or not _is_in_call(*args)):
            return _run_backward(func, types, args, kwargs)
        with no_torch_function_subclass():
            try:
                if func in _BACKWARDS:
                    raise ContextParallelError(
                        "a gradient inside the model's call is this rank's alone. Take it after "
                        "the call has returned."
                    )
                if name in _METADATA_QUERIES or func in lengths.SIZE_QUERIES:
                    return _query(func, args, kwargs, sys._getframe(1))
                if name in _EXPORTS:
                    return _export(func, args, kwargs)
                if LocalSum in types:
                    raise ContextParallelError(LOCAL_SUM_ERROR)
                if seq_dim := fast_path.infer_seq_dim(func, args, kwargs, SeqShardedTensor):
                    return _run_fast(func, args, kwargs, seq_dim)
                return _run(func, name, args, losses.add_dropped_arguments(func, kwargs))
            except ContextParallelError as error:
                raise ContextParallelError(_error_message(name, error, args)) from None

    def as_subclass(self, cls: Any) -> Any:
        """Return this rank's tokens. Losses from them train as their mean over the ranks does."""
        local, seq_dim = to_local(self), get_seq_dim(self)
        graph.mark_opaque()
        if seq_dim and gradients.needs_grad(local):
            local = gradients.count_once(local, seq_dim.layout.cp_state.group)
        return local.as_subclass(cls)


class _AlsoTokenSharded(SeqShardedTensor, TokenShardedTensor):
    """A local shard whose tokens sequence parallelism has sharded again."""


_SHARDED_CLASSES = {torch.Tensor: SeqShardedTensor, TokenShardedTensor: _AlsoTokenSharded}


def wrap_sharded(tensor: torch.Tensor) -> torch.Tensor:
    """Make a tensor a ``SeqShardedTensor``, in place, if it holds a sharded sequence."""
    if type(tensor) in _SHARDED_CLASSES and read_seq_dim(tensor):
        tensor.__class__ = _SHARDED_CLASSES[type(tensor)]
    return tensor


def wrap_result(tensor: torch.Tensor) -> torch.Tensor:
    """As ``wrap_sharded``, for a result whose replicated operands went through ``replicate``.

    Call it only with ``__torch_function__`` disabled.
    """
    if isinstance(wrap_sharded(tensor), SeqShardedTensor):
        graph.mark_result(tensor)
    return tensor


def replicate(tensor: torch.Tensor, cp_state: CPState) -> torch.Tensor:
    """Return an operand for use with this rank's tokens; a sharded one as it is."""
    if not gradients.needs_grad(tensor) or read_seq_dim(tensor):
        return tensor
    if cp_state.call is not None and not tensor.is_leaf:
        cp_state.call.replicated_nodes.append(tensor.grad_fn)
    return gradients.copy_to_cp_region(tensor, cp_state.group)


def to_local(value: Any) -> Any:
    """Return a ``SeqShardedTensor`` as a ``torch.Tensor``, with the same storage and graph."""
    if not isinstance(value, SeqShardedTensor):
        return value
    with no_torch_function_subclass():
        graph.mark_operand(value, wrap_sharded)
        return graph.as_plain(value)


def get_seq_dim(tensor: torch.Tensor) -> SeqDim | None:
    """Call ``read_seq_dim`` on a tensor that may be a ``SeqShardedTensor``."""
    with no_torch_function_subclass():
        return read_seq_dim(tensor)


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Collective if the tensor is sharded: return it with the full sequence."""
    tensor = tensor.materialize() if isinstance(tensor, scores.LazyScores) else tensor
    seq_dim = get_seq_dim(tensor)
    if seq_dim is None:
        return tensor
    graph.guard_checkpoint(seq_dim.layout.cp_state, wrap_sharded)
    full = seq_collectives.gather_sequence(to_local(tensor), seq_dim)
    return gradients.count_once(full, seq_dim.layout.cp_state.group) if full.requires_grad else full


def shard_tensor(tensor: torch.Tensor, seq_dim: SeqDim) -> torch.Tensor:
    """Collective in backward: return this rank's tokens of a replicated tensor."""
    with no_torch_function_subclass():
        full = replicate(tensor, seq_dim.layout.cp_state)
        return wrap_result(seq_collectives.split_sequence(full, seq_dim))


def _iter_tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            yield from _iter_tensors(value)


def _map_operands(function: Callable[[Any], Any], values: Any) -> Any:
    """Apply ``function`` to the tensors among arguments, and put full lengths for local ones."""
    kind = type(values)
    if kind is dict:
        return values and dict(
            zip(values, _map_operands(function, [*values.values()]), strict=True)
        )
    if kind is slice:
        return slice(*_map_operands(function, (values.start, values.stop, values.step)))
    found = list(values)
    for at, value in enumerate(found):
        if type(value) in _NESTED:
            found[at] = _map_operands(function, value)
        elif type(value) is lengths.LocalLength:
            found[at] = value.full
        elif isinstance(value, torch.Tensor):
            found[at] = function(value)
    return kind(found)


def _as_sharded_gradient(gradient: Any, tensor: Any) -> Any:
    seq_dim = None if gradient is None else read_seq_dim(tensor)
    return gradient if seq_dim is None else wrap_sharded(graph.tag_gradient(gradient, seq_dim))


def _query(func: Any, args: Any, kwargs: dict[str, Any], caller: Any) -> Any:
    if in_custom_function() and args:
        # A Function's kernel may ask nothing else of what the last Function gave.
        graph.mark_operand(args[0], wrap_sharded)
    if func in lengths.SIZE_QUERIES:
        return lengths.query_size(func, args, kwargs, caller)
    result = func(*args, **kwargs)
    if not isinstance(result, torch.Tensor):
        return result
    if func == _GET_GRAD:
        return result if in_backward() else _as_sharded_gradient(result, args[0])
    graph.mark_operand(args[0], wrap_sharded)
    return wrap_result(result)


def _export(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Collective: give a gradient's hook all values. Elsewhere, raise."""
    if not graph.is_in_hook() or func is torch.Tensor.data_ptr:
        raise ContextParallelError(
            f"it takes the values of a sharded sequence out of torch. {TOKENWISE_HINT}"
        )
    return func(full_tensor(args[0]), *args[1:], **kwargs)


def _run_backward(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run autograd so that an activation checkpoint's recomputation is checked too."""
    with no_torch_function_subclass():
        for tensor in _iter_tensors(args[:1]):
            graph.mark_operand(tensor, wrap_sharded)
        for key in kwargs.keys() & {"gradient", "grad_tensors", "grad_outputs"}:
            (kwargs[key],) = _map_operands(graph.as_plain, [kwargs[key]])
    graph.mark_nested_backward()
    result = redispatch_function(func, types, args, kwargs)
    if func is not torch.autograd.grad or in_backward():
        return result
    with no_torch_function_subclass():
        pairs = zip(result, args[1], strict=True)
        return tuple(_as_sharded_gradient(g, x) if torch.is_tensor(x) else g for g, x in pairs)


def _call_hook(hook: Callable[[Any], Any], seq_dim: SeqDim, gradient: Any) -> Any:
    """Call a tensor's hook with a gradient that is sharded as the tensor is."""
    if gradient is None:
        return hook(gradient)
    with no_torch_function_subclass():
        gradient = gradients.move_to_owner(gradient, seq_dim)
        sharded = wrap_sharded(graph.tag_gradient(gradient, seq_dim))
    with graph.running_hook():
        result = hook(sharded)
    with no_torch_function_subclass():
        result = operands.split_if_full(sharded if result is None else result, sharded, seq_dim)
        return gradients.keep_owned(graph.as_plain(result), seq_dim)


def _run_fast(func: Any, args: Any, kwargs: dict[str, Any], seq_dim: SeqDim) -> torch.Tensor:
    """As ``_run``, for a call whose result has this sequence dimension."""
    cp_state, local_args = seq_dim.layout.cp_state, list(args)
    graph.guard_checkpoint(cp_state, wrap_sharded)
    for at, value in enumerate(args):
        if type(value) is SeqShardedTensor:
            graph.mark_operand(value, wrap_sharded)
        elif isinstance(value, torch.Tensor):
            local_args[at] = replicate(value, cp_state)
    result = func(*local_args, **kwargs)
    return result if result is args[0] else wrap_result(set_seq_dim(result, seq_dim))


def _run(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a torch function, and give its results their class and their gradients their scale."""
    if name in _RUN_ON_LOCAL:
        return func(to_local(args[0]), *args[1:], **kwargs)
    states: list[CPState] = []
    has_replicated_grad = False

    def visit(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal has_replicated_grad
        if isinstance(tensor, SeqShardedTensor) and (tag := get_tag(tensor)):
            graph.mark_operand(tensor, wrap_sharded)
            states.append(tag[1].cp_state)
        else:
            has_replicated_grad |= tensor.requires_grad
        return tensor

    args, kwargs = _map_operands(visit, args), _map_operands(visit, kwargs)
    if not states:
        return func(*args, **kwargs)
    cp_state = states[0]
    graph.guard_checkpoint(cp_state, wrap_sharded)
    if func is torch.Tensor.register_hook and (seq_dim := read_seq_dim(args[0])):
        return func(args[0], partial(_call_hook, args[1], seq_dim))
    if operands.writes_to_full(name, args):
        return func(*_map_operands(full_tensor, args), **_map_operands(full_tensor, kwargs))
    if operands.moves_tokens(name, args):
        return _run_gathered(func, name, args, kwargs)
    func, args, kwargs = operands.localize_call(func, name, args, kwargs)
    is_mixed = torch.is_grad_enabled() and name not in _UNMIXED
    if is_mixed and has_replicated_grad:
        written = args[:1] if operands.is_inplace(name) else ()
        rest, kwargs = _map_operands(
            partial(replicate, cp_state=cp_state), (args[len(written) :], kwargs)
        )
        args = *written, *rest
    args, kwargs = operands.shard_operands(name, args, kwargs)
    if func in _OVERRIDES:
        result = _OVERRIDES[func](
            *map(to_local, args), **{k: to_local(v) for k, v in kwargs.items()}
        )
        if result is not None:
            reducer = cp_state.grad_reducer and cp_state.grad_reducer()
            if func in _ATTENTIONS and reducer:
                reducer.hook_output(result, is_attention=True)
            return wrap_result(result)
    has_summed = False
    try:
        if fast_path.makes_views(func, args):
            result = func(*args, **kwargs)
        else:
            with SeqPropagationMode() as mode:
                result = func(*args, **kwargs)
            has_summed = mode.has_summed
    except MixesError:
        if not in_backward() or torch.is_grad_enabled() or "out" in kwargs:
            raise
        return _run_gathered(func, name, args, kwargs)
    target = args[0] if operands.is_inplace(name) else kwargs.get("out")
    if isinstance(target, torch.Tensor):
        for written in _iter_tensors((target, view_base(target))):
            wrap_result(written)
        if has_summed:
            mark_local_sum(target)
        return result

    def finish(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(wrap_result(tensor), SeqShardedTensor):
            return tensor
        if has_summed:
            return tensor.as_subclass(LocalSum)
        if is_mixed and tensor.requires_grad:
            return gradients.count_on_first_rank(tensor, cp_state.group)
        return tensor

    if isinstance(result, torch.Tensor):
        return finish(result)
    if type(result) in (tuple, list):
        return _map_operands(finish, result)
    for tensor in _iter_tensors([result]):
        wrap_result(tensor)
    return result


def _run_gathered(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Collective: run a function on full tensors, and shard what has the first one's shape."""
    shard, seq_dim = operands.first_shard([*_iter_tensors((*args, *kwargs.values()))])
    assert seq_dim is not None

    def split(tensor: torch.Tensor) -> torch.Tensor:
        is_alike = list(tensor.shape) == lengths.global_shape(shard, seq_dim)
        return shard_tensor(tensor, seq_dim) if is_alike else tensor

    full_args = _map_operands(full_tensor, args)
    result = func(*full_args, **_map_operands(full_tensor, kwargs))
    if not operands.is_inplace(name):
        return tree_map_only(torch.Tensor, split, result)
    return wrap_result(shard.copy_(split(full_args[0]))) if args[0] is shard else result


def _is_deferrable(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a product has two sharded factors, in the model's call or its recomputation."""
    factors = [each for each in (*args, *kwargs.values()) if isinstance(each, SeqShardedTensor)]
    return len(factors) == 2 and (
        _is_in_call(factors) or (in_backward() and torch.is_grad_enabled())
    )


def _is_in_call(*values: Any) -> bool:
    with no_torch_function_subclass():
        tagged = filter(None, map(get_tag, _iter_tensors(values)))
        return any(layout.cp_state.call is not None for _, layout in tagged)


def _running_module(frame: FrameType) -> torch.nn.Module | None:
    """Return the module whose ``forward`` a frame runs; an autograd Function's has none."""
    code = frame.f_code
    is_method = code.co_name == "forward" and code.co_argcount
    first = frame.f_locals.get(code.co_varnames[0]) if is_method else None
    return first if isinstance(first, torch.nn.Module) else None


def _error_message(name: str, error: ContextParallelError, args: Any) -> str:
    if not (_is_in_call(*args) or in_backward()):
        return (
            f"{name}() was given a tensor that holds only this rank's tokens, and would treat it "
            "as the full sequence. A model gathers its logits if it gets no labels. To compute on "
            "the local shard, use tensor.as_subclass(torch.Tensor)."
        )
    frame: Any = sys._getframe()
    while frame is not None and (module := _running_module(frame)) is None:
        frame = frame.f_back
    where = f" in {type(module).__name__}.forward" if frame else ""
    return f"Context parallelism cannot run {name}(){where}: {error}"
