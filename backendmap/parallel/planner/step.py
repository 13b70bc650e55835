"""Running one training step on a clone of a model whose tensors are shape tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from backendmap._compat.autograd import in_backward
from backendmap._compat.dispatch import redispatch_function
from backendmap.core import fqn
from backendmap.model import containers, signature, traversal
from backendmap.model.integration import get_integration, get_integrations
from backendmap.model.param_dtypes import to_float32
from backendmap.model.storage import ParamRef
from backendmap.parallel import clone
from backendmap.parallel.loss_items import count_rows
from backendmap.parallel.planner import marking
from backendmap.parallel.planner.kernels import AcceleratorKernels
from backendmap.parallel.planner.profile import Profile
from backendmap.parallel.planner.recorder import Recorder, get_label, set_label
from backendmap.parallel.planner.shape_tensor import (
    ShapeTensor,
    ShapeTensorMode,
    Spec,
    as_shape_tensor,
    make_shape_tensor,
)
from backendmap.parallel.planner.sharding import Label
from backendmap.parallel.planner.weights import ShardedModel, Weight


@dataclass(frozen=True)
class StepKind:
    """The choices that change which operations a step runs, and not just their sizes.

    Attributes:
        gathers_half: whether the repeated layers' matrices are gathered in half precision.
        gathers_half_experts: whether the experts that ``ep`` places are.
        drops_cache: whether the model makes no KV cache, whose copies change what is saved.
        is_cuda: whether the device fuses all that CUDA does. Another may lack fused attention with
            dropout or for a ring, and may compose an operation of several.
    """

    is_mixed: bool
    gathers_half: bool
    gathers_half_experts: bool
    checkpoints: bool
    has_cp: bool
    has_ep: bool
    drops_cache: bool
    is_cuda: bool


@dataclass(frozen=True)
class Batch:
    """Keyword inputs. ``rows`` is the first size of those tensors that micro-batches split."""

    inputs: dict[str, Any]
    rows: int

    @classmethod
    def of(cls, inputs: dict[str, Any]) -> Batch:
        return cls(inputs, count_rows(inputs))

    @property
    def length(self) -> int:
        """The tokens of a row, if the first input with rows has a second dimension."""
        return next((t.shape[1] for t in signature.tensors_in(self.inputs) if t.dim() > 1), 1)

    @property
    def row_bytes(self) -> float:
        return sum(each.nbytes for each in signature.tensors_in(self.inputs)) / self.rows


def record_step(
    model: nn.Module,
    batch: Batch,
    sharded: ShardedModel,
    units: Sequence[str],
    cp_entries: Sequence[tuple[str, Any]],
    kind: StepKind,
) -> Profile:
    """Return the profile of a forward and a backward pass. The model is not changed.

    Args:
        units: the names of the repeated layers.
    """
    run = partial(_record, model, batch, sharded, units, cp_entries, kind)
    try:
        return run(_find_marker(sharded, batch))
    except Exception:  # The model may need this very batch size, or what each layer leaves behind.
        try:
            return run(None)
        except Exception as error:
            raise ValueError(
                f"{type(model).__name__} does not train on example_inputs with tensors that have "
                f"shapes and no values: {type(error).__name__}: {error}. Pass a batch for which "
                "model(**example_inputs) returns a loss, and use only kernels that torch knows."
            ) from error


def _find_marker(sharded: ShardedModel, batch: Batch) -> int:
    """Return a prime number of rows that divides no other size, not even of a shifted sequence."""
    sizes = {size for weight in sharded.weights.values() for size in weight.shape}
    for tensor in signature.tensors_in(batch.inputs):
        sizes |= {size + shift for size in tensor.shape[1:] for shift in (-1, 0, 1)}
    primes = (n for n in count(7) if all(n % divisor for divisor in range(2, n)))
    return next(n for n in primes if all(size % n for size in sizes if size))


def _record(
    model: nn.Module,
    batch: Batch,
    sharded: ShardedModel,
    units: Sequence[str],
    cp_entries: Sequence[tuple[str, Any]],
    kind: StepKind,
    marker: int | None,
) -> Profile:
    rows = marker or batch.rows
    length = batch.length if kind.has_cp else None
    recorder = Recorder(marker, sharded.by_heads, length, is_cuda=kind.is_cuda)
    make_tensor = partial(_make_tensor, sharded.weights, set(units), kind)
    cloned = clone.clone_model(model, make_tensor, as_shape_tensor).train()
    modules = dict(traversal.named_modules(cloned, aliases=True))
    for integration in get_integrations():
        integration.use_sdpa(cloned)
    if kind.checkpoints:
        _enable_checkpointing(cloned, [modules[name] for name in units])
    marking.mark_modules(recorder, modules, sharded, cp_entries if kind.has_cp else (), rows)
    skipped = _add_sections(recorder, cloned, sharded, units, may_skip=marker is not None)
    trained = {name: each for name, each in cloned.named_parameters() if each.requires_grad}
    for name, parameter in trained.items():
        parameter.register_post_accumulate_grad_hook(recorder.finish_gradient)
        parameter.register_post_accumulate_grad_hook(partial(_discard, trained, name))
    inputs = containers.map_tensors(
        partial(_make_input, batch.rows, rows), clone.clone_inputs(batch.inputs)
    )
    if kind.drops_cache:
        inputs = get_integration(cloned).without_cache(cloned, inputs)
    autocast = torch.autocast("cpu", torch.bfloat16, cache_enabled=False)
    kernels = AcceleratorKernels(recorder.attend, always_fuses=kind.has_cp or kind.is_cuda)
    with ShapeTensorMode(recorder.on_op, rows, decomposes=not kind.is_cuda), kernels:
        with autocast if kind.is_mixed else nullcontext():
            output = cloned(**inputs)
        loss, has_loss = _find_loss(
            containers.map_tensors(to_float32, output) if kind.is_mixed else output
        )
        del output
        recorder.begin_backward()
        # Past the mode, which would otherwise be off while a checkpoint is recomputed.
        redispatch_function(torch.autograd.backward, (), (loss,), {})
        del loss
    recorder.rewind(0)
    unused = {id(sharded.weights[name]) for name in trained if not fqn.find_parent(name, skipped)}
    return Profile.of(recorder, rows, unused, has_loss=has_loss)


def _discard(table: dict[str, Any], name: str, _: object) -> None:
    table.pop(name, None)


def _make_tensor(
    weights: Mapping[str, Weight], units: set[str], kind: StepKind, ref: ParamRef
) -> torch.Tensor:
    if not ref.is_parameter:
        return as_shape_tensor(ref.raw)
    weight = weights[ref.path]
    stored = weight.stored_dtype(is_mixed=kind.is_mixed)
    in_unit = kind.gathers_half and fqn.find_parent(ref.path, units) is not None
    is_half = kind.gathers_half_experts if weight.label.experts else in_unit
    dtype = torch.bfloat16 if is_half and weight.is_matrix and weight.is_shardable else stored
    tensor = make_shape_tensor(Spec.contiguous(weight.shape, dtype))
    set_label(tensor, weight.label)
    parameter = nn.Parameter(tensor, weight.is_trained)
    if weight.is_trained:
        parameter.grad_dtype = stored
    return parameter


def _make_input(given: int, rows: int, tensor: torch.Tensor) -> ShapeTensor:
    """Return a shape tensor for an input, with ``rows`` in place of its ``given`` rows."""
    has_rows = tensor.shape[:1] == (given,)
    spec = Spec.contiguous((rows, *tensor.shape[1:]) if has_rows else tensor.shape, tensor.dtype)
    values = None
    if spec.is_computed() and not tensor.is_meta:
        values = tensor.detach().cpu()
        values = values[torch.arange(rows) * given // rows] if has_rows else values.clone()
    elif spec.is_computed() and not tensor.is_floating_point():
        values = torch.ones(spec.shape, dtype=tensor.dtype)
    made = make_shape_tensor(spec, None, values if values is None else values.contiguous())
    set_label(made, Label(has_rows=has_rows))
    return made.requires_grad_(tensor.requires_grad)  # type: ignore[return-value]


def _find_loss(output: Any) -> tuple[torch.Tensor, bool]:
    """Return the model's loss and True; or else a squared error of its first output, and False."""
    found = [each for each in signature.tensors_in(output) if each.requires_grad]
    if not found:
        raise ValueError("no output has a gradient")
    scalars = [each for each in found if not each.dim()]
    return (scalars[0], True) if scalars else (found[0].square().mean(), False)


def _enable_checkpointing(model: nn.Module, units: Sequence[nn.Module]) -> None:
    if any(get_integration(module).enable_checkpointing(module) for module in model.modules()):
        return
    for unit in units:
        vars(unit)["forward"] = partial(checkpoint, unit.forward, use_reentrant=False)


def _add_sections(
    recorder: Recorder,
    model: nn.Module,
    sharded: ShardedModel,
    units: Sequence[str],
    *,
    may_skip: bool,
) -> set[str]:
    """Begin a section at each top-level layer. Return the set that gets the skipped ones' names."""
    repeats, names = _Repeats(recorder), set(units)
    lasts = {fqn.parent_name(name): name for name in units}
    for name, module in traversal.named_modules(model):
        is_inside = name not in names and fqn.find_parent(name, names) is not None
        has_weights = next(module.parameters(recurse=False), None) is not None
        if name and not is_inside and (name in names or has_weights):
            hook = partial(_begin_section, recorder, name)
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
        if may_skip and name in names and name != lasts[fqn.parent_name(name)]:
            key = _describe_layer(name, module, sharded)
            vars(module)["forward"] = partial(repeats.run, name, key, module.forward)
    return repeats.skipped


def _begin_section(recorder: Recorder, name: str, _: object, *inputs: object) -> None:
    if not in_backward():
        recorder.begin_section(name)
        for tensor in (each for each in signature.tensors_in(inputs) if each.requires_grad):
            label = get_label(tensor)._replace(is_sp=False)
            recorder.section.amounts["inputs"][label] += tensor.nbytes


def _describe_layer(name: str, layer: nn.Module, sharded: ShardedModel) -> tuple[Any, ...]:
    settings = [
        (type(module), key, value)
        for module in layer.modules()
        for key, value in vars(module).items()
        if isinstance(value, int | float | str | None)
        if not (type(value) is int and key.endswith(("idx", "id", "index")))
    ]
    weights = [sharded.weights[path] for path, _ in layer.named_parameters(name)]
    return *settings, *weights


class _Repeats:
    """Skips a layer that would only repeat two earlier ones, so that depth costs no time."""

    def __init__(self, recorder: Recorder) -> None:
        self.skipped: set[str] = set()
        self._recorder, self._has_run = recorder, set[str]()
        # For each kind of call, the sections that have run it, and what else it returns.
        self._seen: dict[object, list[tuple[int, tuple[None, ...] | None]]] = {}

    def run(
        self, name: str, key: Any, forward: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        tensors = signature.tensors_in((args, kw))
        if not tensors or (in_backward() and name not in self.skipped):
            return forward(*args, **kw)
        specs = ((Spec.of(each), each.requires_grad) for each in tensors)
        seen = self._seen.setdefault((key, *specs), [])
        if in_backward():  # A reentrant checkpoint needs a result that is not its input.
            return tensors[0].view_as(tensors[0])
        if len(seen) > 1 and name not in self._has_run:
            self.skipped.add(name)
            self._recorder.section.twin, rest = seen[1]
            return tensors[0] if rest is None else (tensors[0], *rest)
        self._has_run.add(name)
        output = forward(*args, **kw)
        first, *others = output if type(output) is tuple and output else [output]
        is_alike = isinstance(first, torch.Tensor) and Spec.of(first) == Spec.of(tensors[0])
        if is_alike and all(each is None for each in others):
            rest = tuple(others) if type(output) is tuple else None
            seen.append((len(self._recorder.sections) - 1, rest))
        return output
