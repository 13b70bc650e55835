"""The parallel styles: how one layer is sharded, what it computes, and what that costs.

An instance takes the place of its layer's ``forward``, and computes on local tensors.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from backendmap._compat.compile import dynamo_disable, is_in_compiled_call
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap.distributed import autograd, custom_ops
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.partition import DimPartition
from backendmap.distributed.process_group import Group
from backendmap.model import adapter_state, module_state
from backendmap.model.integration import get_integrations
from backendmap.model.sharded_param import local_shards, plain_parameter_classes
from backendmap.parallel.sequence import regions
from backendmap.parallel.sequence.tensor import is_sharded, with_whole_gradient

if TYPE_CHECKING:
    from backendmap.parallel.tensor.tp_region import TPRegion

StyleT = TypeVar("StyleT", bound="type[ParallelStyle]")

REPLICATED = "replicated"
STYLES: dict[str, type[ParallelStyle]] = {}


@dataclass(frozen=True, eq=False)
class ShardedLayer:
    """One layer whose weight has been sharded.

    Attributes:
        transposed: whether the layer stores its weight as (in, out).
        region: the tensor-parallel block that the layer is in, if any.
        is_chained: whether its input comes from other column layers of that block.
    """

    path: str
    layer: nn.Module
    partition: DimPartition
    dims: ParallelDims
    transposed: bool = False
    region: TPRegion | None = None
    is_chained: bool = False


class ParallelStyle:
    """How tensor parallelism shards one kind of layer. Subclass it, and `register_style` it.

    `parallelize` shards the layer's weight along `shard_dim` as evenly as it can, and its bias too
    if that is dimension 0. It then makes an instance, whose `forward` replaces the layer's.
    Checkpoints, `read`, `write`, clipping and adapters need nothing more. `parallelize` trusts
    `forward`; check it with `verify`. A subclass's ``__init__`` takes no arguments, and may use
    the attributes.

    Attributes:
        kind: the layers that the style suits, "linear" or "embedding".
        shard_dim: the sharded dimension of the logical weight, which is (out, in) for a linear and
            (rows, width) for an embedding.
        layer: the sharded module.
        group: the layer's tensor-parallel group.

    Examples:
        ```python
        import torch
        from backendmap.parallel import ParallelStyle, register_style, verify

        @register_style("embedding_by_width")
        class EmbeddingByWidth(ParallelStyle):
            kind, shard_dim = "embedding", 1

            def forward(self, x):
                return self.gather_from_region(torch.nn.functional.embedding(x, self.weight))

        assert verify(torch.nn.Embedding(10, 6), tp=2, plan={"": "embedding_by_width"}).ok
        ```
    """

    kind: ClassVar[str] = "linear"
    shard_dim: ClassVar[int] = 0
    layer: Any
    group: Group

    _name: ClassVar[str]
    # Whether it needs a row layer after it, because its output stays sharded.
    _is_column: ClassVar[bool] = False
    _takes_sharded_input: ClassVar[bool] = False
    # Whether ``forward`` adds each adapter's local delta, which saves the adapter a collective.
    _shards_adapters: ClassVar[bool] = False
    # Whether ``forward`` takes a shard of sequence parallelism. Else the input is gathered first.
    _takes_token_shards: ClassVar[bool] = False

    @classmethod
    def _apply(cls, sharded: ShardedLayer) -> None:
        """Make an instance the layer's ``forward``. Its ``__init__`` may use the layer."""
        style = cls.__new__(cls)
        style._bind(sharded)
        cls.__init__(style)
        module_state.patch_attr(sharded.layer, "forward", style)

    def _bind(self, sharded: ShardedLayer) -> None:
        self.layer = sharded.layer
        self.group = sharded.dims.group("tp")
        self._path, self._transposed = sharded.path, sharded.transposed
        self._partition, self._region = sharded.partition, sharded.region
        self._is_chained, self._attached = sharded.is_chained, module_state.ensure_state(self.layer)
        self._rank, self._has_cp = self.group.rank, sharded.dims.size("cp") > 1
        custom_ops.register_group(self.group, self._partition)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Collective: compute the layer's output from its local shard. A subclass must define it.

        Args:
            x: the layer's full input, which is the same on every rank of `group`.

        Returns:
            The layer's full output, on every rank.
        """
        raise NotImplementedError

    @classmethod
    def traffic(cls, shape: tuple[int, int]) -> tuple[int, int]:
        """Return the elements that one token sends forward and backward, for the cost estimate.

        Args:
            shape: the global shape of the logical weight.

        Returns:
            Two counts, 0 by default. An all-gather counts its result once, and an all-reduce twice.
        """
        return 0, 0

    @property
    def weight(self) -> torch.Tensor:
        """This rank's shard of the logical weight."""
        return self.layer.weight.T if self._transposed else self.layer.weight

    @property
    def bias(self) -> torch.Tensor | None:
        """The layer's own bias or None: the local shard if `shard_dim` is 0, else the full bias."""
        return adapter_state.base_bias(self.layer)

    @property
    def local_range(self) -> range:
        """The indices along `shard_dim` that this rank holds."""
        (indices,) = self._partition.ranges[self._rank]
        return indices

    def copy_to_region(self, x: torch.Tensor) -> torch.Tensor:
        """Collective in backward: pass a replicated tensor on, and all-reduce its gradient.

        Args:
            x: a tensor that is the same on every rank of `group`.

        Returns:
            The same values, for use with this rank's shard of the weight.
        """
        return autograd.copy_to_tp_region(x, self.group)

    def reduce_from_region(self, x: torch.Tensor) -> torch.Tensor:
        """Collective: all-reduce the ranks' partial sums. The gradient passes through unchanged.

        Args:
            x: this rank's partial sum.

        Returns:
            The sum over `group`, on every rank.
        """
        return autograd.reduce_from_tp_region(x, self.group)

    def gather_from_region(self, x: torch.Tensor) -> torch.Tensor:
        """Collective: all-gather the last dimension, which is sharded as the weight is.

        Args:
            x: a tensor whose last dimension holds this rank's `local_range`.

        Returns:
            The full tensor, on every rank.
        """
        return autograd.gather_from_tp_region(x, self._partition, self.group)

    def scatter_to_region(self, x: torch.Tensor) -> torch.Tensor:
        """Collective in backward: shard the last dimension, and all-gather the gradient.

        Args:
            x: a full tensor that is the same on every rank of `group`.

        Returns:
            This rank's `local_range` of the last dimension.
        """
        return autograd.scatter_to_tp_region(x, self._partition, -1, self.group)

    def _reduce_tokens(self, x: torch.Tensor) -> torch.Tensor:
        if self._attached.sequence is None:
            return self.reduce_from_region(x)
        return regions.reduce_tokens(x, self.layer)

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # The one argument has another name in each class of layer.
        (x,) = (*args, *kwargs.values())
        if is_dynamo_compiling() and self._can_be_traced():
            with no_torch_function_subclass():
                return self._run(x)
        return self._run_untraced(x)

    def _can_be_traced(self) -> bool:
        is_simple = not self._has_cp and (self._region is None or self._region.can_be_traced())
        return is_simple and self._attached.sequence is None and custom_ops.can_trace(self.group)

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        output = self.forward(x)
        # An embedding's adapter is added by its hook.
        if self._shards_adapters or self.kind != "linear":
            return output
        if not adapter_state.adapter_parameter_names(self.layer):
            return output
        call = adapter_state.LayerCall(output, self.bias)
        return adapter_state.add_adapter_deltas(self.layer, x, None, call)

    @dynamo_disable
    def _run_untraced(self, x: torch.Tensor) -> torch.Tensor:
        with local_shards(self.layer):
            if self._takes_token_shards or self._attached.sequence is None:
                return self._run(x)
            output = self._run(regions.full_tensor(x))
        # A style may have collectives of its own, which expect the gradient of all tokens.
        return output if is_sharded(output) else with_whole_gradient(output)


def register_style(name: str) -> Callable[[StyleT], StyleT]:
    """Return a class decorator that makes a `ParallelStyle` usable in a ``tp_plan``.

    Register the style on every rank, before a plan that names it is made or loaded.

    Args:
        name: the style's name in plans: lower-case letters, digits and underscores. It replaces an
            earlier style of that name, but not a built-in one.

    Returns:
        A decorator that registers the class and returns it.

    Raises:
        ValueError: the name is malformed or built in, or the class has an invalid `kind` or
            `shard_dim`.
        TypeError: the class is not a `ParallelStyle` that defines ``forward``, or its
            constructor needs arguments.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9_]+", name):
        raise ValueError(
            f"Expected a style's name in lower-case letters, digits and _, found {name!r:.80}. "
            'Write @register_style("my_style").'
        )

    def register(cls: StyleT) -> StyleT:
        is_style = isinstance(cls, type) and issubclass(cls, ParallelStyle)
        if not is_style or cls.forward is ParallelStyle.forward:
            raise TypeError(f"Expected a ParallelStyle that defines forward(), found {cls!r:.80}.")
        if cls.__module__ != __name__ and _is_built_in(name):
            raise ValueError(f'The style "{name}" is built in. Give yours another name.')
        if cls.kind not in ("linear", "embedding") or cls.shard_dim not in (0, 1):
            raise ValueError(
                f'{cls.__name__}: expected the kind "linear" or "embedding" and the shard_dim 0 or '
                f"1, found {cls.kind!r:.40} and {cls.shard_dim!r:.40}."
            )
        try:
            inspect.signature(cls).bind()
        except TypeError:
            raise TypeError(
                f"{cls.__name__}.__init__ must need no arguments. Use class attributes instead."
            ) from None
        cls._name = name
        STYLES[name] = cls
        return cls

    return register


def _is_built_in(name: str) -> bool:
    if name in STYLES:
        return STYLES[name].__module__ == __name__
    return name == REPLICATED or any(name in each.style_aliases for each in get_integrations())


class _LinearStyle(ParallelStyle):
    _shards_adapters = _takes_token_shards = True

    def _linear(self, x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        """Return this rank's shard or partial sum of the product, with the adapters' deltas."""
        output = functional.linear(x, weight, bias)
        if not adapter_state.adapter_parameter_names(self.layer):
            return output
        call = adapter_state.LayerCall(output, bias, weight)
        return adapter_state.add_adapter_deltas(self.layer, x, self._feature_shard(), call)

    def _feature_shard(self) -> adapter_state.FeatureShard:
        partition, is_row = self._partition, self.shard_dim == 1
        select = partial(partition.select, position=self._rank)
        first = min(indices.start for indices in partition.ranges[self._rank])
        return adapter_state.FeatureShard(self.group, is_row, select, first, partition.size)


class _BlockStyle(_LinearStyle):
    """A column or a row layer. Its call has a short path for inference.

    A decoded token's product takes less time than the host needs for the general path.
    """

    def _bind(self, sharded: ShardedLayer) -> None:
        super()._bind(sharded)
        cls = type(self.layer)
        is_native = cls.__getattr__ is nn.Module.__getattr__ and "bias" in self.layer._parameters
        is_built_in = type(self).__module__ == __name__ and self._region is not None
        # A backend that gathers on access gives the layer another class.
        self._native_class = cls if is_native and is_built_in else None
        self._plain_classes = plain_parameter_classes()
        self._is_row, self._width = self.shard_dim == 1, self._partition.length(self._rank)

    def __call__(self, x: Any = None, /, **kwargs: Any) -> torch.Tensor:
        if torch.is_grad_enabled() or is_in_compiled_call() or type(x) is not torch.Tensor:
            return super().__call__(**kwargs) if x is None else super().__call__(x, **kwargs)
        layer = self.layer
        parameters = layer._parameters
        weight, bias = parameters.get("weight"), parameters.get("bias")
        is_plain = (
            type(layer) is self._native_class
            and type(weight) in self._plain_classes
            and (bias is None or type(bias) in self._plain_classes)
            and "weight" not in layer.__dict__
            and "bias" not in layer.__dict__
            and adapter_state.get_adapter_state(layer) is None
            and self._region.can_stay_closed()  # type: ignore[union-attr]
        )
        if not is_plain or kwargs or (self._is_row and x.shape[-1] != self._width):
            return super().__call__(x, **kwargs)
        with no_torch_function_subclass():
            if self._transposed:
                weight = weight.T
            if not self._is_row:
                return functional.linear(x, weight, bias)
            total = autograd.all_reduce_(functional.linear(x, weight), self.group)
            return total if bias is None else total + bias.to(total.dtype)


@register_style("column")
class ColwiseParallel(_BlockStyle):
    """Shards the output features, and returns this rank's. A row layer ends its block."""

    _is_column = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        region, partition = self._region, self._partition
        assert region is not None
        weight, bias = self.weight, self.bias
        region.open(x.device)
        if partition.replicated:
            weight = autograd.sync_replica_grads(weight, partition, 0, self.group)
            if bias is not None:
                bias = autograd.sync_replica_grads(bias, partition, 0, self.group)
        return self._linear(x if self._is_chained else region.enter(x), weight, bias)


@register_style("fused_column")
class FusedColwiseParallel(ColwiseParallel):
    """A column layer whose output is several segments, such as q, k and v. Each is sharded."""


@register_style("interleaved_column")
class InterleavedColwiseParallel(ColwiseParallel):
    """A column layer that keeps each head's q, k and v together."""


@register_style("row")
class RowwiseParallel(_BlockStyle):
    """Shards the input features. Takes this rank's or all of them, and returns the full output."""

    shard_dim = 1
    _takes_sharded_input = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._region is not None:
            self._region.leave(x)
        weight, bias = self.weight, self.bias
        if x.shape[-1] != weight.shape[1]:
            if x.shape[-1] != self._partition.size:
                raise ValueError(
                    f"{self._path}: expected this rank's {weight.shape[1]} features or all "
                    f"{self._partition.size}, found {x.shape[-1]}. The model took a path that the "
                    "plan was not made for; pass example_inputs that take it."
                )
            x = self.scatter_to_region(x)
        total = self._reduce_tokens(self._linear(x, weight))
        return total if bias is None else total + bias.to(total.dtype)

    @classmethod
    def traffic(cls, shape: tuple[int, int]) -> tuple[int, int]:
        return 2 * shape[0], shape[1]


@register_style("embedding")
class VocabParallelEmbedding(ParallelStyle):
    """Shards the rows. Each rank looks up the ids that it holds, and the results are summed."""

    kind = "embedding"

    def __init__(self) -> None:
        padding, rows = vars(self.layer).get("padding_idx"), self.local_range
        if padding is not None:
            local = padding - rows.start if padding in rows else None
            module_state.patch_attr(self.layer, "padding_idx", local)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = self.local_range
        nearest = x.clamp(rows.start, rows.stop - 1)
        is_remote, is_unknown = nearest != x, x.clamp(0, self._partition.size - 1) != x
        # An id outside the vocabulary stays out of range, so that every rank raises.
        ids = (nearest - rows.start).masked_fill_(is_unknown, rows.stop - rows.start)
        found = type(self.layer).forward(self.layer, ids)
        return self._reduce_tokens(found.masked_fill(is_remote.unsqueeze(-1), 0))

    @classmethod
    def traffic(cls, shape: tuple[int, int]) -> tuple[int, int]:
        return 2 * shape[1], 0


@register_style("head")
class GatheredColwiseParallel(_LinearStyle):
    """Shards the output features, and all-gathers them, as for a language model's head."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weight, self.bias
        return self.gather_from_region(self._linear(self.copy_to_region(x), weight, bias))

    @classmethod
    def traffic(cls, shape: tuple[int, int]) -> tuple[int, int]:
        return shape[0], 2 * shape[1]


class ReplicatedNorm(ParallelStyle):
    """Inside a block, runs a module that needs all features, such as a norm, on every rank."""

    kind = "norm"
    _takes_token_shards = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        full = type(self.layer).forward(self.layer, self.gather_from_region(x))
        return self.scatter_to_region(full)


def get_default_style(kind: str) -> type[ParallelStyle]:
    """Return the style that shards a layer of this kind along the vocabulary."""
    return VocabParallelEmbedding if kind == "embedding" else GatheredColwiseParallel
