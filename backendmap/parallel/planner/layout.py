"""One way to train a model: its degrees of parallelism, and the options that change its costs."""

from __future__ import annotations

from dataclasses import dataclass, fields
from math import gcd
from typing import Any

from backendmap.distributed.parallel_dims import check_degree
from backendmap.parallel.pipeline.schedules import check_schedule

_DEGREES = ("tp", "cp", "dp", "pp", "ep", "dp_replicate", "microbatches")
_FLAGS = ("sequence_parallel", "loss_parallel", "activation_checkpointing")
_NOT_FOR_PARALLELIZE = ("microbatches", "activation_checkpointing")


@dataclass(frozen=True)
class Layout:
    """The keywords of `parallelize`, with the micro-batches and activation checkpointing."""

    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1
    dp_replicate: int = 1
    sequence_parallel: bool = False
    loss_parallel: bool = False
    precision: str | None = None
    attention: str = "auto"
    schedule: str | None = None
    microbatches: int = 1
    activation_checkpointing: bool = False

    def check(self, rows: int) -> None:
        """Raise unless the sizes suit each other, and a batch of so many rows."""
        for name in _DEGREES:
            check_degree(name, getattr(self, name))
        for name in _FLAGS:
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"Expected {name} as True or False, found {value!r:.40}.")
        if self.dp % self.dp_replicate:
            raise ValueError(
                f"Expected a dp_replicate that divides dp={self.dp}, found {self.dp_replicate}. dp "
                "counts all replicas, and dp_replicate the full copies of the weights."
            )
        if self.stage_ranks % self.ep:
            raise ValueError(
                f"Expected an ep that divides tp * cp * dp = {self.stage_ranks}, found {self.ep}. "
                f"It adds no ranks: pass, for example, dp={self.ep}, ep={self.ep}."
            )
        check_schedule(self.schedule)
        if self.microbatches > rows:
            raise ValueError(
                f"Expected at most one micro-batch for each of the batch's {rows} rows, found "
                f"microbatches={self.microbatches}. Pass fewer, or all of a replica's batch."
            )

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `parallelize` that differ from its defaults."""
        own = (each for each in fields(self) if each.name not in _NOT_FOR_PARALLELIZE)
        return {f.name: getattr(self, f.name) for f in own if getattr(self, f.name) != f.default}

    @property
    def stage_ranks(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def is_mixed(self) -> bool:
        return self.precision is not None

    @property
    def has_fsdp(self) -> bool:
        return self.dp > 1

    @property
    def shards(self) -> int:
        """The ranks that FSDP2 shards one copy of a weight over."""
        return self.dp * self.cp // self.dp_replicate if self.has_fsdp else 1

    @property
    def expert_replicas(self) -> int:
        return self.stage_ranks // self.ep

    @property
    def expert_shards(self) -> int:
        """The ranks that FSDP2 shards one copy of a placed expert over."""
        replicas = self.expert_replicas
        return replicas // gcd(replicas, self.dp_replicate) if self.has_fsdp else 1
