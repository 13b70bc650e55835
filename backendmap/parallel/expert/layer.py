"""The description of one layer of experts, as expert parallelism needs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from backendmap.model.traversal import join_name


@dataclass(frozen=True)
class ExpertCall:
    """How experts are called, and that they treat each token alone. It is validated numerically.

    Attributes:
        form: what the module takes. In each form it returns one tensor, shaped like the tokens
            but for the last dimension.

            - "routed": tokens [..., H], their experts' indices [..., K] and their routing weights
              [..., K]. It returns each token's weighted sum. An index past the last adds nothing.
            - "grouped": rows [P, H] that are sorted by expert, and a list of each expert's count.
            - "batched": as many rows for each expert, in their order: [E * C, H] or [E, C, H].
            - "members": the module is not called for this. Each member takes rows [..., H].
        arguments: the names of those arguments, in the order given here. They are the first
            parameters of ``forward``, in some order.
        ndims: the number of dimensions of each that is a tensor.
        width: the features of an output row.
        counts: the attributes that hold the number of experts, relative to the module.
        has_kernel: whether the integration's ``run_sorted_experts`` computes these experts.
    """

    form: Literal["routed", "grouped", "batched", "members"]
    arguments: tuple[str, ...]
    ndims: tuple[int, ...]
    width: int
    counts: tuple[str, ...] = ()
    has_kernel: bool = False


@dataclass(frozen=True)
class ExpertLayer:
    """One layer of experts: fused in ``tensors``, or a list of ``members``.

    Attributes:
        name: the innermost module whose call encloses all use of the experts. The names below are
            relative to it. It may hold the router too, unless the experts are fused and have a
            ``call``.
        count: the number of experts.
        tensors: the parameters and buffers that hold an equal share for each expert, in order,
            along dimension 0. That is ``count`` long, or a multiple of it.
        members: each expert's module, in order.
        shared: the other parameters of fused experts with a ``call``, which every expert uses.
        call: None if only the module's own code can run the experts, and needs all their weights.
    """

    name: str
    count: int
    tensors: tuple[str, ...] = ()
    members: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    call: ExpertCall | None = None

    def path(self, relative: str) -> str:
        """Return the full name for one that is relative to the layer's module."""
        return join_name(self.name, relative)
