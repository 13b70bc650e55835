"""An optimizer's memory for each byte of weights, found by stepping it on shape tensors."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import nn, optim

from backendmap.optim.per_parameter import is_per_parameter
from backendmap.parallel.planner.recorder import Recorder
from backendmap.parallel.planner.shape_tensor import ShapeTensorMode, Spec, make_shape_tensor

OptimizerClass = Callable[..., optim.Optimizer]
_SHAPE = 4096, 4096


class OptimizerCosts(NamedTuple):
    """Bytes for each byte of trained weights.

    Attributes:
        temporary: what a step holds for all weights at once, as the foreach kernels do.
        temporary_of_largest: what it holds for one weight at a time.
        needs_full: whether one rank updates each weight in full.
    """

    state: float = 0.0
    temporary: float = 0.0
    temporary_of_largest: float = 0.0
    needs_full: bool = False


def measure_optimizer(build: OptimizerClass | None, dtype: torch.dtype) -> OptimizerCosts:
    """Return the costs of the optimizer that ``build(parameters)`` makes."""
    if build is None:
        return OptimizerCosts()
    try:
        (_, two, _), (state, three, needs_full) = (_step(build, dtype, count) for count in (2, 3))
    except Exception as error:
        raise ValueError(
            f"optimizer(parameters).step() fails on tensors without values: "
            f"{type(error).__name__}: {error}. Pass a class such as torch.optim.AdamW, or a "
            "functools.partial of one with its options, or None to leave it out."
        ) from error
    return OptimizerCosts(state / 3, three - two, max(3 * two - 2 * three, 0), needs_full)


def _step(build: OptimizerClass, dtype: torch.dtype, count: int) -> tuple[float, float, bool]:
    """Return the state and a second step's temporaries, in sizes of one of ``count`` weights."""
    recorder, spec = Recorder(), Spec.contiguous(_SHAPE, dtype)
    weights = [nn.Parameter(make_shape_tensor(spec)) for _ in range(count)]
    for weight in weights:
        weight.grad = make_shape_tensor(spec)
    with ShapeTensorMode(recorder.on_op):
        instance = build(weights)
        for group in instance.param_groups:
            # torch's default on an accelerator, but for Adafactor.
            is_default = group.get("foreach", False) is None and not group.get("fused")
            if is_default and not is_per_parameter(instance):
                group["foreach"] = True
        instance.step()
        first = len(recorder.events)
        instance.step()
    changes = (sign and sign * each.nbytes / weights[0].nbytes for sign, each in recorder.events)
    held = list(accumulate(changes))
    return held[-1], max(held[first - 1 :]) - held[-1], is_per_parameter(instance)
