"""The layers that one rank holds, and the bytes of their weights under a layout."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from math import prod
from typing import NamedTuple

from backendmap.core import fqn
from backendmap.parallel.cost_model import ring_share
from backendmap.parallel.planner.layout import Layout
from backendmap.parallel.planner.profile import Profile
from backendmap.parallel.planner.weights import Weight


class WeightBytes(NamedTuple):
    """The sizes of some weights on the fullest rank. Those of FSDP2 are 0 where it has no part.

    Attributes:
        stored: the weights or their shards.
        trained: those with a gradient, which is as large.
        whole: the part of ``trained`` that FSDP2 does not manage.
        bucketed: the part of ``whole`` that is copied, to be averaged during the backward pass.
        gathered: FSDP2's copy, in the dtypes that are sent.
        gathered_wide: the same in the stored dtypes, as the root has it.
        reduced: its gradients before their reduce-scatter.
        experts_gathered: as ``gathered``, for the unit of the experts that ``ep`` places.
        experts_reduced: as ``reduced``, for that unit.
        averaged: the bytes that a rank sends to average ``whole``.
        unsharded: ``trained`` in one process.
    """

    stored: float = 0
    trained: float = 0
    whole: float = 0
    bucketed: float = 0
    gathered: float = 0
    gathered_wide: float = 0
    reduced: float = 0
    experts_gathered: float = 0
    experts_reduced: float = 0
    averaged: float = 0
    unsharded: float = 0


def add_bytes(parts: Iterable[tuple[WeightBytes, int]]) -> WeightBytes:
    """Return the sum of some sizes, each so many times."""
    totals = [0.0] * len(WeightBytes._fields)
    for sizes, count in parts:
        totals = [total + count * size for total, size in zip(totals, sizes, strict=True)]
    return WeightBytes(*totals)


class WeightStorage(NamedTuple):
    """What of a layout decides how weights are stored."""

    tp_index: int
    ep: int
    is_mixed: bool
    has_fsdp: bool
    shards: int
    replicas: int
    expert_shards: int
    expert_replicas: int

    @classmethod
    def of(cls, layout: Layout, tp_index: int) -> WeightStorage:
        return cls(
            *(tp_index, layout.ep, layout.is_mixed, layout.has_fsdp, layout.shards),
            *(layout.dp * layout.cp, layout.expert_shards, layout.expert_replicas),
        )


@lru_cache(maxsize=1 << 14)
def measure_weight(weight: Weight, has_gradient: bool, storage: WeightStorage) -> WeightBytes:
    """Return the sizes of one weight."""
    experts = weight.label.experts
    is_managed = storage.has_fsdp and weight.is_shardable
    if experts:
        is_managed = is_managed and storage.expert_shards > 1 and experts >= storage.ep
    shards = (storage.expert_shards if experts else storage.shards) if is_managed else 1
    itemsize = weight.stored_dtype(is_mixed=storage.is_mixed).itemsize
    stored = weight.count_elements(storage.tp_index, storage.ep, shards) * itemsize
    trained = stored * has_gradient
    sizes = WeightBytes(stored, trained, unsharded=prod(weight.shape) * itemsize * has_gradient)
    if not is_managed:
        replicas = storage.expert_replicas if experts else storage.replicas
        # Buckets start at other collectives: FSDP2's, or else, for dense weights, attention's.
        is_bucketed = replicas > 1 and (storage.has_fsdp or not experts)
        averaged = 2 * ring_share(replicas) * trained
        return sizes._replace(whole=trained, bucketed=trained * is_bucketed, averaged=averaged)
    wide = stored * shards
    sent = wide * 2 / itemsize if storage.is_mixed and weight.is_matrix else wide
    if experts:
        return sizes._replace(experts_gathered=sent, experts_reduced=trained * shards)
    return sizes._replace(gathered=sent, gathered_wide=wide, reduced=trained * shards)


@dataclass(frozen=True, eq=False)
class WeightGroup:
    """The weights of one layer, each with whether it gets a gradient. Like layers share one."""

    weights: tuple[tuple[Weight, bool], ...]
    _sizes: dict[WeightStorage, tuple[WeightBytes, WeightBytes]]

    def measure(self, storage: WeightStorage) -> tuple[WeightBytes, WeightBytes]:
        """Return the sum of the weights' sizes, and the largest of each kind."""
        if storage not in self._sizes:
            sizes = [WeightBytes(), *(measure_weight(*each, storage) for each in self.weights)]
            columns = list(zip(*sizes, strict=True))
            self._sizes[storage] = WeightBytes(*map(sum, columns)), WeightBytes(*map(max, columns))
        return self._sizes[storage]


class Run(NamedTuple):
    """Like sections in a row. Memory is linear along them, so only their ends can be the peak.

    Attributes:
        section: the index of one of them in the profile; None for weights that the step leaves out.
        is_unit: whether FSDP2 gathers each on its own. The others belong to the root.
        is_inner: whether they lie between two more of their kind.
    """

    section: int | None
    group: WeightGroup
    is_unit: bool
    length: int = 1
    is_inner: bool = False


class Holding(NamedTuple):
    """The layers of one rank.

    Attributes:
        stages: those of each of its pipeline stages, in the order of the forward pass.
        idle: those that the step does not call.
        tied: its weights that another pipeline rank has too.
    """

    stages: tuple[tuple[Run, ...], ...]
    idle: tuple[Run, ...]
    tied: WeightGroup

    @property
    def runs(self) -> list[Run]:
        return [run for own in (*self.stages, self.idle) for run in own]


class Layers:
    """A model's weights, sorted into the sections of one profile."""

    def __init__(
        self, weights: dict[str, Weight], units: Collection[str], profile: Profile
    ) -> None:
        self._profile, self._units = profile, units
        self._groups: dict[object, WeightGroup] = {}
        self._by_layer: dict[str, list[tuple[Weight, bool]]] = {}
        for path, weight in weights.items():
            layer = fqn.find_parent(path, units) or fqn.parent_name(path)
            has_gradient = weight.is_trained and id(weight) not in profile.unused
            self._by_layer.setdefault(layer, []).append((weight, has_gradient))

    @property
    def idle(self) -> list[str]:
        """The layers with weights that the step does not call."""
        return sorted(self._by_layer.keys() - set(self._profile.names))

    def hold(self, stages: Sequence[Sequence[int]], idle: Sequence[str]) -> Holding:
        """Return what a rank holds with the sections of these stages, and these of `idle`."""
        seen: set[int] = set()
        profile = self._profile
        named = [[(profile.names[at], profile.find_twin(at)) for at in own] for own in stages]
        runs = tuple(self._find_runs(own, seen) for own in named)
        rest = self._find_runs([(name, None) for name in idle], seen)
        held = {name for own in named for name, _ in own} | set(idle)
        elsewhere = (pairs for name, pairs in self._by_layer.items() if name not in held)
        tied = {id(pair[0]): pair for pairs in elsewhere for pair in pairs if id(pair[0]) in seen}
        return Holding(runs, rest, self._get_group(tuple(tied.values())))

    def _get_group(self, weights: tuple[tuple[Weight, bool], ...]) -> WeightGroup:
        return self._groups.setdefault(weights, WeightGroup(weights, {}))

    def _find_runs(
        self, named: Sequence[tuple[str, int | None]], seen: set[int]
    ) -> tuple[Run, ...]:
        singles = []
        for name, section in named:
            own = [each for each in self._by_layer.get(name, ()) if id(each[0]) not in seen]
            own = list({id(each[0]): each for each in own}.values())
            seen.update(id(weight) for weight, _ in own)
            singles.append(Run(section, self._get_group(tuple(own)), name in self._units))
        runs: list[Run] = []
        for run, equals in groupby(singles):
            inner = len(list(equals)) - 2
            middle = [run._replace(length=inner, is_inner=True)] * (inner > 0)
            runs += [run, *middle, *[run] * (inner >= 0)]
        return tuple(runs)
