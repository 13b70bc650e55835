"""The runs that ``verify`` compares: the unsharded reference, and each simulated rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap._compat.pytree import tree_map_only
from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.distributed.parallel_dims import EXPERT_DP, ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, signature, traversal
from backendmap.model.integration import get_integrations
from backendmap.model.storage import ParamRef
from backendmap.parallel import clone
from backendmap.parallel.context import apply as context
from backendmap.parallel.context.seq_layout import FEWEST_PER_RANK
from backendmap.parallel.context.state import ContextParallelError, CPState
from backendmap.parallel.context.tensor import full_tensor
from backendmap.parallel.expert.apply import apply_ep
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.resolve import ResolvedPlan
from backendmap.parallel.sequence.apply import apply_sp
from backendmap.parallel.sequence.regions import copy_all_tokens
from backendmap.parallel.tensor import apply
from backendmap.parallel.verification.threaded_group import ThreadedGroup


@dataclass
class RunResult:
    """The values of one run. ``module_outputs`` are in the order that the modules returned."""

    model: nn.Module
    dims: ParallelDims | None = None
    input_grads: bool = True
    experts: Sequence[ExpertLayer] = ()
    running: list[str] = field(default_factory=list)
    module_outputs: list[tuple[str, list[torch.Tensor]]] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    gradients: dict[str, torch.Tensor | None] = field(default_factory=dict)

    @property
    def tp(self) -> Group:
        assert self.dims is not None
        return self.dims.group("tp")


def clone_with_full_weights(model: nn.Module) -> nn.Module:
    """Return a trainable clone on the CPU, in eval mode and at least float32."""
    cloned = clone.clone_model(model, _make_trainable, _upcast).eval()
    for integration in get_integrations():
        integration.use_eager_kernels(cloned)
    return cloned


def run_reference(
    model: nn.Module, inputs: dict[str, Any], experts: Sequence[ExpertLayer] = ()
) -> RunResult:
    """Run forward and backward on an unsharded clone of the model."""

    def run(*, input_grads: bool) -> RunResult:
        cloned = clone.reclone(model, _share_memory)
        return _forward_backward(RunResult(cloned, None, input_grads, experts), inputs)

    rng_state = torch.get_rng_state()
    try:
        return run(input_grads=True)
    except RuntimeError:  # Some models write in place to what an input's gradient would need.
        torch.set_rng_state(rng_state)
        return run(input_grads=False)


def _upcast(tensor: torch.Tensor) -> torch.Tensor:
    narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.detach().to("cpu", torch.float32 if narrow else tensor.dtype)


def _make_trainable(ref: ParamRef) -> torch.Tensor:
    values = _upcast(ref.raw)
    values = values.clone() if values.is_inference() else values
    if ref.is_parameter and values.is_floating_point() and not values.any():
        # Zeros, as in a fresh bias, would hide an error in their use.
        values = values + fake_weights.noise(values.shape, ref.path) / 100
    return nn.Parameter(values, values.is_floating_point()) if ref.is_parameter else values


def _share_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Return a new parameter on the same memory, for a separate gradient. Clone other tensors."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.clone()


def run_on_rank(
    model: nn.Module,
    resolved: ResolvedPlan | None,
    entries: list[tuple[str, Any]],
    experts: Sequence[ExpertLayer],
    attention: str,
    inputs: dict[str, Any],
    input_grads: bool,
    dims: ParallelDims,
    *,
    has_sp: bool = False,
) -> RunResult:
    """Collective: shard a clone of the model for one simulated rank; run forward and backward."""
    run = RunResult(clone.reclone(model, _share_memory), dims, input_grads, experts)
    for module in run.model.modules():
        module_state.ensure_state(module).dims = dims
    if resolved is not None:
        apply.apply_tp(run.model, resolved.bound_plan, resolved.model_info, dims)
    if experts:
        apply_ep(run.model, experts, dims, dims.group(), entries)
    if has_sp:
        apply_sp(run.model, dims, dims.group("tp"), warns=False, defers=False)
    if not entries:
        return _forward_backward(run, inputs)
    context.apply_cp(run.model, entries, cp_state := CPState(dims, attention, dims.size("cp")))
    try:
        _forward_backward(run, inputs)
    except ContextParallelError as error:
        raise PlanError(run.running[-1] if run.running else "", str(error)) from None
    if not cp_state.has_split:
        raise ValueError(
            f"Nothing was split. Pass example_inputs of {FEWEST_PER_RANK * dims.size('cp')} tokens "
            "or more, without a cache, that run the modules of the cp_plan."
        )
    return run


def has_doubles(model: nn.Module) -> bool:
    """Whether all of a model's parameters are float64."""
    return {parameter.dtype for parameter in model.parameters()} == {torch.float64}


def copy_input(tensor: torch.Tensor, *, doubles: bool) -> torch.Tensor:
    """Return a copy of an input on the CPU, in a dtype that suits the clones."""
    return _upcast((tensor.double() if doubles and tensor.is_floating_point() else tensor).clone())


def random_loss(outputs: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Return a sum of the outputs with fixed random weights; None if none has a gradient."""
    ends = [signature.as_real(output) for output in outputs if output.requires_grad]
    losses = [(end * fake_weights.noise(end.shape, "")).sum().float() for end in ends]
    return torch.stack(losses).sum() if losses else None


def _forward_backward(run: RunResult, inputs: dict[str, Any]) -> RunResult:
    model = run.model
    leaves: list[torch.Tensor] = []
    doubles = has_doubles(model)

    def record(name: str, module: nn.Module, args: Any, result: Any) -> None:
        run.running.pop()
        found = (full_tensor(copy_all_tokens(tensor)) for tensor in signature.tensors_in(result))
        run.module_outputs.append((name, list(found)))

    def prepare_input(tensor: torch.Tensor, name: str) -> torch.Tensor:
        copied = copy_input(tensor, doubles=doubles)
        if run.input_grads and copied.is_floating_point() and "mask" not in name:
            leaves.append(copied.requires_grad_())
        return copied.clone()

    for name, module in model.named_modules():
        if any(_runs_on_one_rank(name, layer) for layer in run.experts):
            continue
        module.register_forward_pre_hook(
            partial(lambda called, *_: run.running.append(called), name)
        )
        module.register_forward_hook(partial(record, name))
    given = clone.clone_inputs(inputs)
    given = {
        k: tree_map_only(torch.Tensor, partial(prepare_input, name=k), v) for k, v in given.items()
    }
    run.outputs = list(map(full_tensor, signature.output_values(model(**given))))
    count = len(run.module_outputs)
    if (loss := random_loss(run.outputs)) is not None:
        loss.backward()
    del run.module_outputs[count:]
    run.gradients = {f"<input {index}>": leaf.grad for index, leaf in enumerate(leaves)}
    run.gradients |= {name: parameter.grad for name, parameter in model.named_parameters()}
    if run.experts and run.dims is not None:
        _reduce_gradients(run, run.dims)
    return run


def _runs_on_one_rank(name: str, layer: ExpertLayer) -> bool:
    if layer.members:
        return any(fqn.is_within(name, layer.path(member)) for member in layer.members)
    return name != layer.name and fqn.is_within(name, layer.name)


def _reduce_gradients(run: RunResult, dims: ParallelDims) -> None:
    """Collective: do what a backend does for the replicas. Here they all have the same batch."""
    for ref in traversal.unique_refs(traversal.parameter_refs(run.model)):
        group = dims.group(EXPERT_DP if ref._is_ep_sharded else "dp")
        assert isinstance(group, ThreadedGroup)
        found = [each for each in group.all_gather_object(ref.raw.grad) if each is not None]
        count = dims.size("dp", "cp") if ref._is_ep_sharded else group.size
        run.gradients[ref.path] = sum(found[1:], found[0]) / count if found else None
