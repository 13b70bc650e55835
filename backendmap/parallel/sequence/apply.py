"""Checking that sequence parallelism applies to a model, and registering its hooks."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from backendmap._compat import bytecode
from backendmap._compat.features import CONTEXT_PARALLEL, SEQUENCE_PARALLEL, require
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, traversal
from backendmap.model.integration import is_library_model
from backendmap.parallel.infer.user_code import user_code_objects
from backendmap.parallel.plan import as_plan
from backendmap.parallel.resolve import ResolvedPlan
from backendmap.parallel.sequence.grad_sync import SPGradReducer
from backendmap.parallel.sequence.hooks import RootHook
from backendmap.parallel.sequence.state import SPState
from backendmap.parallel.sequence.tensor import DataAssignmentMode
from backendmap.parallel.tensor import schema


def check_sequence_parallel(option: object, resolved: ResolvedPlan | None, plan: object) -> bool:
    """Return whether the option is on, or raise if it cannot apply."""
    if not isinstance(option, bool):
        raise TypeError(f"Expected sequence_parallel as True or False, found {option!r:.40}.")
    if not option:
        given = as_plan(plan)
        if resolved is not None and given and schema.has_style(given.tp_plan, "sequence_parallel"):
            warnings.warn(
                'The plan has the style "sequence_parallel", which by itself leaves a layer and '
                "its activations whole. Pass sequence_parallel=True, which shards the activations "
                "of the entire model.",
                stacklevel=4,
            )
        return False
    if resolved is None:
        raise ValueError(
            "sequence_parallel shards activations over the tensor-parallel ranks, and tp is 1. "
            "Pass tp=2 or more, or cp= to shard a sequence without tensor parallelism."
        )
    bound_plan = resolved.bound_plan
    if not (bound_plan.blocks or bound_plan.expert_blocks or bound_plan.attention):
        raise ValueError(
            "sequence_parallel shards the activations between tensor-parallel blocks, and the plan "
            "has none. Leave it out; infer_plan(model).replicated says why each layer is whole."
        )
    require(CONTEXT_PARALLEL)
    require(SEQUENCE_PARALLEL)
    return True


def apply_sp(
    model: nn.Module, dims: ParallelDims, control: Group, *, warns: bool = True, defers: bool = True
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
        # The mode slows every operation, so only code that needs it runs under it.
        codes = user_code_objects([module], hooks=False)
        if any(bytecode.assigns_attribute(code, "data") for code in codes):
            module_state.wrap_method(module, "forward", _call_with_data_assignments)
        if not name or is_library_model(module):
            before, after = partial(root_hook.before, name), partial(root_hook.after, name)
            module_state.track(
                module,
                module.register_forward_pre_hook(before, with_kwargs=True),
                module.register_forward_hook(after, prepend=True, always_call=True),
            )


def _call_with_data_assignments(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with DataAssignmentMode():
        return forward(*args, **kwargs)
