"""The ranks as a mesh of replicas, parts of the sequence and parts of the weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from backendmap.distributed.process_group import Group


@dataclass(frozen=True)
class ParallelDims:
    """This rank's groups. Neighbouring ranks share ``tp``, so that it stays inside a node.

    Attributes:
        backend: the backend that the groups belong to.
        tp: the ranks that compute the same tokens together.
        dp: the ranks that hold what this one holds, each with tokens of its own.
        cp: those of ``dp`` that share this rank's sequences, if any do.
        both: the ranks along ``tp`` and ``cp``, if there is a ``cp``.
    """

    backend: str
    tp: Group
    dp: Group
    cp: Group | None = None
    both: Group | None = None

    @property
    def replica(self) -> Group:
        """The ranks that compute one batch together."""
        return self.both or self.tp

    @property
    def replicas(self) -> int:
        return self.dp.size // (self.cp.size if self.cp else 1)

    def __deepcopy__(self, memo: Any) -> ParallelDims:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A parallelized model cannot be pickled: this rank holds only a part of it. "
            'Use full_state_dict(model), or convert(model, to="hf") first.'
        )
