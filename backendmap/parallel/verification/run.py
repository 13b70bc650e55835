"""The runs that ``verify`` compares: of a copy of the model alone, and as each simulated rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from backendmap._compat.pytree import tree_map_only
from backendmap.core.fqn import PlanError
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import Group
from backendmap.model import module_state, signature
from backendmap.model.integration import get_integrations
from backendmap.model.storage import ParamRef
from backendmap.parallel import clone
from backendmap.parallel.context import apply as context
from backendmap.parallel.context.seq_layout import FEWEST_PER_RANK
from backendmap.parallel.context.state import ContextParallelError, CPState
from backendmap.parallel.context.tensor import full_tensor
from backendmap.parallel.infer import fake_weights
from backendmap.parallel.resolve import ResolvedPlan
from backendmap.parallel.tensor import apply


@dataclass
class RunResult:
    """One rank's values. ``seen`` has each module's outputs, in the order that they came."""

    model: nn.Module
    dims: ParallelDims | None = None
    of_inputs: bool = True
    running: list[str] = field(default_factory=list)
    seen: list[tuple[str, list[torch.Tensor]]] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    gradients: dict[str, torch.Tensor | None] = field(default_factory=dict)

    @property
    def tp(self) -> Group:
        assert self.dims is not None
        return self.dims.group("tp")


def clone_with_full_weights(model: nn.Module) -> nn.Module:
    plain = clone.clone_model(model, _trainable, _widened).eval()
    for integration in get_integrations():
        integration.use_eager_kernels(plain)
    return plain


def run_reference(plain: nn.Module, inputs: dict[str, Any]) -> RunResult:
    stream = torch.get_rng_state()
    try:
        return _filled(RunResult(clone.reclone(plain, _sharing)), inputs)
    except RuntimeError:  # Some models write in place to what an input's gradient would need.
        torch.set_rng_state(stream)
        return _filled(RunResult(clone.reclone(plain, _sharing), of_inputs=False), inputs)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.detach().to("cpu", torch.float32 if narrow else tensor.dtype)


def _trainable(ref: ParamRef) -> torch.Tensor:
    values = _widened(ref.raw)
    values = values.clone() if values.is_inference() else values
    return nn.Parameter(values, values.is_floating_point()) if ref.is_parameter else values


def _sharing(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter of its own, for a gradient of its own, on the same memory."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.clone()


def run_on_rank(
    plain: nn.Module,
    resolved: ResolvedPlan | None,
    entries: list[tuple[str, Any]],
    attention: str,
    inputs: dict[str, Any],
    of_inputs: bool,
    dims: ParallelDims,
) -> RunResult:
    run = RunResult(clone.reclone(plain, _sharing), dims, of_inputs)
    for module in run.model.modules():
        module_state.ensure_state(module).dims = dims
    if resolved is not None:
        apply.apply_tp(run.model, resolved.scheme, resolved.inventory, dims)
    if not entries:
        return _filled(run, inputs)
    context.apply_cp(run.model, entries, cp_state := CPState(dims, attention, dims.size("cp")))
    try:
        _filled(run, inputs)
    except ContextParallelError as error:
        raise PlanError(run.running[-1] if run.running else "", str(error)) from None
    if not cp_state.has_split:
        raise ValueError(
            f"Nothing was split. Pass example_inputs of {FEWEST_PER_RANK * dims.size('cp')} tokens "
            "or more, without a cache, that run the modules of the cp_plan."
        )
    return run


def _filled(run: RunResult, inputs: dict[str, Any]) -> RunResult:
    model = run.model
    leaves: list[torch.Tensor] = []
    doubles = {parameter.dtype for parameter in model.parameters()} == {torch.float64}

    def note(name: str, module: nn.Module, args: Any, result: Any) -> None:
        run.running.pop()
        found = (full_tensor(tensor.detach()).clone() for tensor in signature.tensors_in(result))
        run.seen.append((name, list(found)))

    def fed(tensor: torch.Tensor, name: str) -> torch.Tensor:
        made = (tensor.double() if doubles and tensor.is_floating_point() else tensor).clone()
        made = _widened(made)
        if run.of_inputs and made.is_floating_point() and "mask" not in name:
            leaves.append(made.requires_grad_())
        return made.clone()

    for name, module in model.named_modules():
        module.register_forward_pre_hook(partial(lambda own, *_: run.running.append(own), name))
        module.register_forward_hook(partial(note, name))
    given = clone.clone_inputs(inputs)
    given = {k: tree_map_only(torch.Tensor, partial(fed, name=k), v) for k, v in given.items()}
    run.outputs = list(map(full_tensor, signature.output_values(model(**given))))
    count = len(run.seen)
    ends = [signature.as_real(output) for output in run.outputs if output.requires_grad]
    if ends:
        terms = [(end * fake_weights.noise(end.shape, "")).sum().float() for end in ends]
        torch.stack(terms).sum().backward()
    del run.seen[count:]
    run.gradients = {f"<input {index}>": leaf.grad for index, leaf in enumerate(leaves)}
    run.gradients |= {name: parameter.grad for name, parameter in model.named_parameters()}
    return run
