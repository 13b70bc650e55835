"""Checking that sequence parallelism applies to a model, and registering its hooks."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from backendmap._compat.features import SEQUENCE_PARALLEL, require
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, traversal
from backendmap.model.integration import is_library_model
from backendmap.parallel.resolve import ResolvedPlan
from backendmap.parallel.sequence.grad_sync import SPGradReducer
from backendmap.parallel.sequence.hooks import RootHook
from backendmap.parallel.sequence.state import SPState

# The trainers' value of the option: on where it applies, and silent elsewhere.
AUTO: Any = "auto"


def check_sequence_parallel(option: object, resolved: ResolvedPlan | None, plan: object) -> bool:
    """Return whether the option is on, or raise if it was asked for and cannot apply."""
    if not isinstance(option, bool) and option is not AUTO:
        raise TypeError(f"Expected sequence_parallel as True or False, found {option!r:.40}.")
    if option is False:
        _warn_of_style(getattr(plan, "tp_plan", plan))
        return False
    applies = resolved is not None and any(
        (resolved.bound_plan.blocks, resolved.bound_plan.expert_blocks)
    )
    if applies:
        require(SEQUENCE_PARALLEL)
    elif option is True and resolved is None:
        raise ValueError(
            "sequence_parallel shards activations over the tensor-parallel ranks, and tp is 1. "
            "Pass tp=2 or more, or cp= to shard a sequence without tensor parallelism."
        )
    elif option is True:
        raise ValueError(
            "sequence_parallel shards the activations between tensor-parallel blocks, and the plan "
            "has none. Leave it out; infer_plan(model).replicated says why each layer is whole."
        )
    return applies


def _warn_of_style(tp_plan: object) -> None:
    styles = tp_plan.items() if isinstance(tp_plan, Mapping) else ()
    if patterns := [pattern for pattern, style in styles if style == "sequence_parallel"]:
        warnings.warn(
            f'The plan gives {patterns[0]} the style "sequence_parallel", which by itself leaves '
            "the layer and its activations whole. Pass sequence_parallel=True, which shards them "
            "for the entire model.",
            stacklevel=5,
        )


def apply_sp(
    model: nn.Module, dims: ParallelDims, control: Group, *, warns: bool, defers: bool = True
) -> None:
    """Make the model's blocks leave their outputs sharded. Call it after ``apply_tp``.

    Args:
        control: a group of the tensor-parallel ranks, for messages between their hosts.
        warns: whether to say that the model's code leaves little to save.
        defers: whether sums over the tokens may wait for the end of a backward pass. Ranks that are
            threads of one process share that end.
    """
    state = SPState(SPGradReducer(model, dims, control, defers=defers))
    root_hook = RootHook(state, warns=warns)
    module_state.track(model, root_hook)
    for name, module in traversal.named_modules(model):
        module_state.ensure_state(module).sequence = state
        if not name or is_library_model(module):
            before, after = partial(root_hook.before, name), partial(root_hook.after, name)
            module_state.track(
                module,
                module.register_forward_pre_hook(before, with_kwargs=True),
                module.register_forward_hook(after, prepend=True, always_call=True),
            )
