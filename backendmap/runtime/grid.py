"""The ranks as replicas of one tensor-parallel group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from backendmap.runtime.group import Group


@dataclass(frozen=True)
class Grid:
    """This rank's two groups. Neighbouring ranks share ``tp``, so that it stays inside a node.

    Attributes:
        backend: the backend that the groups belong to.
        tp: the ranks that compute one batch together.
        dp: the ranks that hold what this one holds, each with a batch of its own.
    """

    backend: str
    tp: Group
    dp: Group

    def __deepcopy__(self, memo: Any) -> Grid:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A parallelized model cannot be pickled: this rank holds only a part of it. "
            'Use full_state_dict(model), or convert(model, to="hf") first.'
        )
