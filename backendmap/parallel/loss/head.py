"""A language model's head that returns `LazyLogits`, and finding it. Nothing here communicates."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from backendmap._compat.autograd import in_custom_function
from backendmap._compat.compile import dynamo_disable
from backendmap.distributed import autograd
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.model import adapter_state, module_state, signature, traversal
from backendmap.model.shard_info import unmarked
from backendmap.model.storage import ParamRef
from backendmap.model.wrap_policy import find_repeated_layers
from backendmap.parallel.context.lengths import global_shape
from backendmap.parallel.context.tensor import get_seq_dim, replicate, to_local
from backendmap.parallel.loss import rules as rules  # It fills in the logits' table of rules.
from backendmap.parallel.loss.logits import LazyLogits, ModelCalls
from backendmap.parallel.loss.operands import LogitOperands
from backendmap.parallel.tensor.styles import GatheredColwiseParallel, ShardedLayer
from backendmap.parallel.vocab_statistics import VocabRange, product_dtype


class LazyHead(GatheredColwiseParallel):
    """The style "head" under ``loss_parallel``."""

    calls: ModelCalls

    def forward(self, x: Tensor) -> Tensor:
        if not self._is_lazy(x):
            return super().forward(x)
        x = self.copy_to_region(x)
        factors, bias = [(x, self.weight)], self.bias
        state = adapter_state.get_adapter_state(self.layer)
        for adapter in state.active_on_output() if state else ():
            products, added = adapter.terms(self.layer, x, self._feature_shard(), self.weight)
            factors += products
            if added is not None:
                bias = added if bias is None else bias + added
        return self._defer(factors, bias)

    @dynamo_disable
    def defer_linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        """Run a replicated linear whose output is added to the head's, such as LoRA's second."""
        if not self._is_lazy(x):
            return type(layer).forward(layer, x)
        shard = partial(
            autograd.scatter_to_tp_region, partition=self._partition, dim=0, group=self.group
        )
        bias = None if layer.bias is None else shard(layer.bias)
        return self._defer([(self.copy_to_region(x), shard(layer.weight))], bias)

    def _defer(self, factors: list[tuple[Tensor, Tensor]], bias: Tensor | None) -> Tensor:
        vocab = VocabRange(self.local_range.start, self._partition.size, self.group)
        return _make_logits(factors, bias, vocab, self._partition, self.calls)

    def _is_lazy(self, x: Tensor) -> bool:
        return self.calls.is_lazy and _is_deferred(x, self.group.size)

    def _can_be_traced(self) -> bool:
        return not self.calls.is_lazy and super()._can_be_traced()


@dataclass(eq=False)
class _UnshardedHead:
    """The ``forward`` of a head that each rank has in full, which still saves by its chunks."""

    layer: nn.Linear
    calls: ModelCalls

    @dynamo_disable
    def __call__(self, input: Tensor) -> Tensor:
        if not _is_deferred(input, 1):
            return nn.Linear.forward(self.layer, input)
        weight, bias = self.layer.weight, self.layer.bias
        vocab = VocabRange(0, len(weight), None)
        return _make_logits([(input, weight)], bias, vocab, None, self.calls)


def _is_deferred(x: Tensor, ranks: int) -> bool:
    """Whether to return lazy logits. The answer is the same on all ranks of a replica."""
    seq_dim = get_seq_dim(x)
    *tokens, features = global_shape(to_local(x), seq_dim)
    if in_custom_function() or not prod(tokens) or (seq_dim and seq_dim.dim == len(tokens)):
        return False
    # Decoding reads all its logits, and a few are smaller than the weight that lazy ones keep.
    return torch.is_grad_enabled() or (prod(tokens) * ranks > features and tokens[1:] != [1])


def _make_logits(
    factors: list[tuple[Tensor, Tensor]],
    bias: Tensor | None,
    vocab: VocabRange,
    partition: Any,
    calls: ModelCalls,
) -> LazyLogits:
    x = factors[0][0]
    seq_dim, dtype = get_seq_dim(x), product_dtype(x)
    shape = global_shape(to_local(x), seq_dim)[:-1]
    tokens = torch.arange(prod(shape), device=x.device).view(shape)

    def localize(weight: Tensor) -> Tensor:
        # A view, which stays plain when the parameter is marked as a shard again.
        with unmarked([weight]):
            view = weight[:]
        return replicate(view, seq_dim.layout.cp_state) if seq_dim else view

    if seq_dim:
        seq_dim.layout.cp_state.mark_combined()
    inputs = tuple(to_local(each) for each, _ in factors)
    weights = tuple(localize(each) for _, each in factors)
    bias = bias if bias is None else localize(bias)
    operands = LogitOperands(inputs, weights, bias, vocab, partition, tokens, seq_dim, dtype)
    logits = LazyLogits.of(operands, calls, tokens, len(shape), dtype)
    if calls.made is None:
        logits.copy_operands()
    return logits


def find_heads(model: nn.Module) -> list[tuple[str, Any]]:
    """Return the largest layers of the style "head"; or else a linear as large as an embedding.

    A wrong guess costs no correctness, since lazy logits can stand for any linear's output.
    """
    # A backend frees the weights of these as soon as they have run.
    repeated = {
        m for parent, key in find_repeated_layers(model) for m in parent._modules[key].modules()
    }
    modules = [(name, m) for name, m in traversal.named_modules(model) if m not in repeated]
    styles = {name: vars(module).get("forward") for name, module in modules}
    sizes = {n: s._partition.size for n, s in styles.items() if type(s) is GatheredColwiseParallel}
    if sizes:
        return [(name, m) for name, m in modules if sizes.get(name) == max(sizes.values())]
    tables = (ParamRef(n, m, "weight") for n, m in modules if isinstance(m, nn.Embedding))
    rows = {table.piece().shape[0] for table in tables}
    declared = (get := signature.get_method(model, "get_output_embeddings")) and get()
    linears: list[tuple[str, Any]] = [
        (name, module)
        for name, module in modules
        if type(module).forward is nn.Linear.forward
        and styles[name] is None
        and (module is declared or module.out_features in rows - {module.in_features})
    ]
    return sorted(linears, key=lambda pair: pair[1].out_features)[-1:]


def apply_loss_parallel(model: nn.Module, dims: ParallelDims) -> None:
    """Make the model's head return lazy logits. Call it after tensor parallelism is applied."""
    if heads := find_heads(model):
        _patch_heads(model, heads, dims, is_requested=True)
    else:
        warnings.warn(
            f"loss_parallel=True has no effect on {type(model).__name__}: none of its linears has "
            'an output for each row of an embedding. Give its head the style "head" in the plan.',
            stacklevel=4,
        )


def _patch_heads(
    model: nn.Module, heads: list[tuple[str, Any]], dims: ParallelDims, *, is_requested: bool
) -> None:
    first = heads[0][1]
    style = vars(first).get("forward")
    size = first.out_features if style is None else style._partition.size
    calls = ModelCalls(dims, size, is_requested)
    for name, layer in heads:
        if (style := vars(layer).get("forward")) is None:
            module_state.patch_attr(layer, "forward", _UnshardedHead(layer, calls))
        else:
            partition, transposed = style._partition, style._transposed
            LazyHead._apply(ShardedLayer(name, layer, partition, dims, transposed))
            layer.forward.calls = calls
    module_state.track(
        model,
        model.register_forward_pre_hook(calls.before),
        model.register_forward_hook(calls.after, prepend=True, always_call=True),
    )


def _get_calls(model: nn.Module) -> ModelCalls | None:
    forwards = (vars(module).get("forward") for _, module in traversal.named_modules(model))
    return next((f.calls for f in forwards if isinstance(f, LazyHead | _UnshardedHead)), None)


def has_loss_parallel(model: nn.Module) -> bool:
    """Whether ``loss_parallel=True`` has found a head in the model."""
    calls = _get_calls(model)
    return calls is not None and calls.is_requested


@contextmanager
def loss_parallel(model: nn.Module, head: Any) -> Iterator[None]:
    """Make the logits of a head that ``tp`` shards lazy for a while, if they are not for good."""
    dims = module_state.get_dims(model)
    if dims is not None and type(vars(head).get("forward")) is GatheredColwiseParallel:
        heads = [pair for pair in find_heads(model) if pair[1] is head]
        if heads:
            _patch_heads(model, heads, dims, is_requested=False)
    style = vars(head).get("forward")
    if not isinstance(style, LazyHead):
        yield
        return
    earlier, style.calls.is_in_trainer = style.calls.is_in_trainer, True
    try:
        yield
    finally:
        style.calls.is_in_trainer = earlier
