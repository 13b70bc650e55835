"""The implementations of attention over a sharded sequence, and how "auto" chooses one."""

from __future__ import annotations

from abc import abstractmethod
from math import gcd
from typing import Any, Literal

from pydantic import PositiveInt
from torch import Tensor

from backendmap.parallel.context.attention import ring, ulysses
from backendmap.parallel.context.attention.args import AttentionArgs
from backendmap.registry import selection
from backendmap.registry.config import ConfigBundle, ModuleConfig
from backendmap.registry.module import ModuleBase
from backendmap.registry.selection import Choice
from backendmap.registry.table import AUTO, ModuleRegistry


class AttentionConfig(ModuleConfig):
    """The sizes and the mask from which an attention implementation is chosen.

    Attributes:
        ranks: the size of the context-parallel group.
        heads: the number of query heads on a rank, after tensor parallelism.
        kv_heads: the number of key and value heads on a rank, by default ``heads``.
        mask: "none", "causal", "keys" (the same for all queries, as padding is) or "pairs" (any
            other).
        device: the device type, such as "cpu" or "cuda".
        ranks_per_node: how many of the ``ranks`` share a node, by default all.

    Raises:
        ValueError: a size is not a positive integer, or a field or the mask is unknown.
    """

    ranks: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt | None = None
    mask: Literal["none", "causal", "keys", "pairs"] = "none"
    device: str = "cpu"
    ranks_per_node: PositiveInt | None = None


def best_ulysses_degree(config: AttentionConfig) -> int:
    """Return the largest Ulysses group with no idle rank or replicated keys, within a node."""
    # A ring balances all masks but "pairs", for which replicating the keys is worth it.
    heads = config.heads if config.mask == "pairs" else config.kv_heads or config.heads
    per_node = None if config.device == "cpu" else config.ranks_per_node
    return gcd(config.ranks, heads, per_node or config.ranks)


class Attention(ModuleBase):
    """The base class of the implementations of context-parallel attention."""

    config: AttentionConfig

    @classmethod
    def name(cls) -> str:
        return cls.__name__.lower()

    @classmethod
    def config_class(cls) -> type[ModuleConfig]:
        return AttentionConfig

    @classmethod
    def supports_config(cls, config: AttentionConfig) -> bool:
        return cls.objection(config) is None

    @classmethod
    def slow_reason(cls, config: AttentionConfig) -> str | None:
        """Return why "auto" should pass this implementation over, though it would be correct."""
        return None

    @abstractmethod
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs) -> Tensor:
        """Collective: return the output for this rank's queries."""


class AttentionRegistry(ModuleRegistry):
    """The implementations for ``parallelize(attention=...)``: "ring", "ulysses" and "hybrid".

    ``explain`` tells which one "auto" chooses for an `AttentionConfig`, and why.
    """

    @classmethod
    def associated_class(cls) -> type[Attention]:
        """Return the base class of the attention implementations.

        Returns:
            The class that each registered implementation subclasses. It is not public.
        """
        return Attention

    @classmethod
    def _choose(cls, bundle: ConfigBundle[Any], backend: str | None) -> Choice:
        choice = super()._choose(bundle, backend)
        if bundle.name != AUTO or choice.chosen is None:
            return choice
        loaded: dict[str, Any] = {name: cls._load(name) for name in cls.names()}
        slow = {
            name: why for name, each in loaded.items() if (why := each.slow_reason(bundle.config))
        }
        best = selection.select_best(
            (name for name in loaded if name not in slow), cls._load, bundle.config
        )
        return Choice(best.chosen, best.passed_over | slow)


@AttentionRegistry.register_module
class Ring(Attention):
    """Ring attention over all ranks of the group."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs) -> Tensor:
        return ring.ring_attention(q, k, v, args, range(args.group.size))


@AttentionRegistry.register_module
class Ulysses(Attention):
    """Ulysses attention over all ranks of the group."""

    priority = 2

    @classmethod
    def slow_reason(cls, config: AttentionConfig) -> str | None:
        degree = best_ulysses_degree(config)
        if degree == config.ranks:
            return None
        return f"the heads and nodes suit an all-to-all among {degree} ranks, not {config.ranks}"

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs) -> Tensor:
        return ulysses.ulysses_attention(q, k, v, args, args.group.size)


@AttentionRegistry.register_module
class Hybrid(Attention):
    """Ulysses within subgroups of neighbouring ranks, and a ring across the subgroups."""

    priority = 1

    @classmethod
    def objection(cls, config: AttentionConfig) -> str | None:
        return None if _divisors(config.ranks) else f"{config.ranks} ranks do not form equal groups"

    @classmethod
    def slow_reason(cls, config: AttentionConfig) -> str | None:
        return (
            "the heads and nodes suit no all-to-all" if best_ulysses_degree(config) == 1 else None
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, args: AttentionArgs) -> Tensor:
        return ulysses.ulysses_attention(q, k, v, args, hybrid_degree(self.config))


def hybrid_degree(config: AttentionConfig) -> int:
    """Return the size of the Ulysses groups of "hybrid"."""
    divisors, best = _divisors(config.ranks), best_ulysses_degree(config)
    return max((each for each in divisors if not best % each), default=divisors[0])


def _divisors(ranks: int) -> list[int]:
    return [each for each in range(2, ranks) if not ranks % each]
