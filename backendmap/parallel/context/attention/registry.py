"""The implementations of attention over a split sequence, and how "auto" chooses one."""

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
    """What the choice depends on. The heads are those that tensor parallelism leaves a rank.

    Attributes:
        kv_heads: the default is ``heads``.
        mask: "keys" is the same for all queries, as padding is; "pairs" is any other.
        ranks_per_node: of the ``ranks``; the default is all.
    """

    ranks: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt | None = None
    mask: Literal["none", "causal", "keys", "pairs"] = "none"
    device: str = "cpu"
    ranks_per_node: PositiveInt | None = None


def _best_degree(config: AttentionConfig) -> int:
    """Return how many ranks can trade heads without idling, copying keys or leaving the node."""
    # A ring balances all masks but those of pairs, for which copies of the keys are worth it.
    heads = config.heads if config.mask == "pairs" else config.kv_heads or config.heads
    near = None if config.device == "cpu" else config.ranks_per_node
    return gcd(config.ranks, heads, near or config.ranks)


class Attention(ModuleBase):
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
    def drawback(cls, config: AttentionConfig) -> str | None:
        """Return why "auto" should pass it over, though it would give the right numbers."""
        return None

    @abstractmethod
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, task: AttentionArgs) -> Tensor:
        """Collective: return the output for this rank's queries."""


class AttentionRegistry(ModuleRegistry):
    """What ``parallelize(attention=...)`` names: "ring", "ulysses" and "hybrid"."""

    @classmethod
    def associated_class(cls) -> type[Attention]:
        return Attention

    @classmethod
    def _choose(cls, bundle: ConfigBundle[Any], backend: str | None) -> Choice:
        choice = super()._choose(bundle, backend)
        if bundle.name != AUTO or choice.chosen is None:
            return choice
        loaded: dict[str, Any] = {name: cls._load(name) for name in cls.names()}
        poor = {name: why for name, each in loaded.items() if (why := each.drawback(bundle.config))}
        best = selection.select_best(
            (name for name in loaded if name not in poor), cls._load, bundle.config
        )
        return Choice(best.chosen, best.passed_over | poor)


@AttentionRegistry.register_module
class Ring(Attention):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, task: AttentionArgs) -> Tensor:
        return ring.ring_attention(q, k, v, task, range(task.group.size))


@AttentionRegistry.register_module
class Ulysses(Attention):
    priority = 2

    @classmethod
    def drawback(cls, config: AttentionConfig) -> str | None:
        degree = _best_degree(config)
        if degree == config.ranks:
            return None
        return f"the heads and the nodes suit a trade among {degree} ranks, not {config.ranks}"

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, task: AttentionArgs) -> Tensor:
        return ulysses.ulysses_attention(q, k, v, task, task.group.size)


@AttentionRegistry.register_module
class Hybrid(Attention):
    """Ulysses among neighbours, and a ring across them."""

    priority = 1

    @classmethod
    def objection(cls, config: AttentionConfig) -> str | None:
        return None if _divisors(config.ranks) else f"{config.ranks} ranks do not form equal sets"

    @classmethod
    def drawback(cls, config: AttentionConfig) -> str | None:
        return "the heads and the nodes suit no trade" if _best_degree(config) == 1 else None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, task: AttentionArgs) -> Tensor:
        divisors, best = _divisors(self.config.ranks), _best_degree(self.config)
        degree = max((each for each in divisors if not best % each), default=divisors[0])
        return ulysses.ulysses_attention(q, k, v, task, degree)


def _divisors(ranks: int) -> list[int]:
    return [each for each in range(2, ranks) if not ranks % each]
