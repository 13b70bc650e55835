"""What `estimate` and `suggest` return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from backendmap.core.byte_sizes import format_bytes

CATEGORIES = ("weights", "gradients", "optimizer_state", "activations", "buffers")


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The result of `estimate`: the fullest rank at its fullest moment. It prints as a sentence.

    Attributes:
        peak_bytes: the sum of the next five.
        weights: the rank's parameters or their shards.
        gradients: those that exist at that moment, which may be before the first one.
        optimizer_state: such as AdamW's two moments.
        activations: the batch, and all that the passes compute from it and keep.
        buffers: gathered weights, gradients on their way, the optimizer's temporaries, and the
            model's own buffers.
        link_bytes: the most that a rank sends in a step, by axis: "tp", "cp", "dp",
            "dp_replicate", "ep" and "pp".
        step_seconds: the time of a step by a model that is not calibrated on GPUs. It serves to
            compare layouts.
    """

    peak_bytes: int
    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    buffers: int
    link_bytes: dict[str, int]
    step_seconds: float

    def __str__(self) -> str:
        parts = (f"{format_bytes(getattr(self, n))} of {n.replace('_', ' ')}" for n in CATEGORIES)
        links = [
            f"{format_bytes(sent)} on {axis}" for axis, sent in self.link_bytes.items() if sent
        ]
        return (
            f"{format_bytes(self.peak_bytes)} at the peak: {', '.join(parts)}. "
            f"A step sends {', '.join(links) or 'nothing'}."
        )


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """One layout from `suggest`.

    Attributes:
        options: the keywords for `parallelize`, without those that have their default.
        microbatches: the argument for `forward_backward`.
        activation_checkpointing: whether each repeated layer must be checkpointed. That is the
            model's own setting, which `parallelize` leaves alone.
        batch_size: the rows of one data-parallel replica's batch.
        estimate: the layout's `Estimate`.
    """

    options: dict[str, Any]
    microbatches: int
    activation_checkpointing: bool
    batch_size: int
    estimate: Estimate
