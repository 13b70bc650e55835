"""Validating a plan again before a call that may take a branch that no example took.

Python's numbers, flags and optional arguments choose branches without any operation to trace.
"""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from backendmap._compat import closures
from backendmap._compat.compile import dynamo_disable
from backendmap._compat.pytree import tree_map_only
from backendmap.core.fqn import PlanError
from backendmap.distributed import state
from backendmap.model import module_state, signature, traversal
from backendmap.model.integration import is_library_model
from backendmap.parallel.infer import fake_weights, infer, user_code
from backendmap.parallel.infer.side_effects import restoring_shared_state
from backendmap.parallel.infer.tracer import run_trace
from backendmap.parallel.resolve import ResolvedPlan
from backendmap.parallel.tensor.bound_plan import BoundTPPlan

_SCALARS = {bool, int, float, str, type(None)}
# Stands for any value that is no scalar.
_OBJECT = ...


class Variable(NamedTuple):
    """An attribute, global or cell that the model's code names.

    Attributes:
        in_proxy: the holder's counterpart in the proxy model; the holder itself if they share it.
        planned: its value when the plan was made.
    """

    holder: Any
    in_proxy: Any
    name: str
    planned: Any


def install_revalidation(model: nn.Module, resolved: ResolvedPlan, ranks: int) -> None:
    """Hook a `Revalidation` into a model that has sharded blocks, and code of the user's."""
    has_blocks = resolved.bound_plan.blocks or resolved.bound_plan.expert_blocks
    if has_blocks and resolved.examples and resolved.proxy.functions:
        hook = Revalidation(model, resolved, ranks)
        module_state.track(model, model.register_forward_pre_hook(hook, with_kwargs=True))


class Revalidation:
    """A forward pre-hook that traces a call first, if a condition may have a new outcome in it."""

    def __init__(self, model: nn.Module, resolved: ResolvedPlan, ranks: int) -> None:
        self._resolved, self._ranks = resolved, ranks
        variables = _find_variables(model, resolved.model_info.modules)
        self._variables = list({(id(v.holder), v.name): v for v in variables}.values())
        # A library's integration has added the arguments that change the path to the examples.
        parameters = signature.forward_parameters(model)
        self._defaults = (
            None if is_library_model(model) else {p.name: p.default for p in parameters}
        )
        self._last: object = None
        self._validated = {
            outcome
            for inputs, training in resolved.examples
            for outcome in self._outcomes(self._values(inputs, training))
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> Revalidation:
        copied = copy.copy(self)
        copied._variables = [
            v if v.holder is v.in_proxy else v._replace(holder=copy.deepcopy(v.holder, memo))
            for v in self._variables
        ]
        return copied

    @dynamo_disable
    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        inputs = signature.bind_arguments(model, args, kwargs)
        values = self._values(inputs, model.training)
        if values != self._last:
            if new := set(self._outcomes(values)) - self._validated:
                self._validate(inputs, model.training, sorted({name for name, *_ in new}))
                self._validated |= new
            self._last = values

    def _values(self, inputs: dict[str, Any], training: bool) -> list[tuple[str, Any]]:
        """Return the name and value of each variable, then of each argument, then of the mode."""
        named = [(v.name, getattr(v.holder, v.name, None)) for v in self._variables]
        named += [] if self._defaults is None else (self._defaults | inputs).items()
        named.append(("training", training))
        return [(name, value if type(value) in _SCALARS else _OBJECT) for name, value in named]

    def _outcomes(self, values: list[tuple[str, Any]]) -> Iterator[tuple[Any, ...]]:
        """Yield how each value compares with 0, and with the other operands of its conditions."""
        by_name: dict[object, set[Any]] = defaultdict(set)
        for name, value in values:
            by_name[name].add(value)
        for index, (name, value) in enumerate(values):
            # An attribute that comes to hold an object is the model's own state, such as a cache.
            if value is _OBJECT and index < len(self._variables):
                continue
            place = min(index, len(self._variables))
            for operand in (0, *self._resolved.proxy.conditions.get(name, ())):
                for other in by_name.get(operand, [operand]):
                    yield name, place, values[-1], operand, _compare(value, other)

    def _validate(self, inputs: dict[str, Any], training: bool, names: list[str]) -> None:
        proxy, bound_plan = self._resolved.proxy, self._resolved.bound_plan
        blocks = BoundTPPlan(bound_plan.blocks, expert_blocks=bound_plan.expert_blocks)
        cause = f"The plan was made for other values of {', '.join(map(repr, names[:5]))}"
        cure = "Call parallelize() with the attributes and the example_inputs of this call"
        try:
            with self._giving_values_to_proxy(), restoring_shared_state(proxy):
                small = crop_inputs(inputs, self._resolved.examples[0][0])
                traces = [run_trace(proxy, small, training=training)]
                infer.check_given_plan(traces, blocks, self._ranks)
        except PlanError as error:
            raise PlanError(
                error.module, f"{error.cause}. {cause}. {cure}, or leave the block out of the plan."
            ) from None
        except Exception as error:
            if state.rank() == 0:
                warnings.warn(
                    f"{cause}, and this call cannot be traced: {type(error).__name__}: "
                    f"{error!s:.200}. Code that only it runs sees one rank's heads, and may give "
                    f"wrong numbers. {cure}.",
                    stacklevel=1,
                )

    @contextmanager
    def _giving_values_to_proxy(self) -> Iterator[None]:
        with fake_weights.deterministic_cpu(), ExitStack() as stack:
            for holder, in_proxy, name, planned in self._variables:
                value = getattr(holder, name, None)
                if holder is not in_proxy and type(value) in _SCALARS and value != planned:
                    stack.callback(object.__setattr__, in_proxy, name, getattr(in_proxy, name))
                    object.__setattr__(in_proxy, name, value)
            yield


def _find_variables(model: nn.Module, in_proxy: dict[str, nn.Module]) -> Iterator[Variable]:
    for path, module in traversal.named_modules(model):
        functions = user_code.user_functions(in_proxy[path]) if path in in_proxy else []
        names = {name for f in functions for c in closures.code_objects(f) for name in c.co_names}
        slots = [(module, in_proxy[path], name) for name in names - {"training"}]
        slots += [(h, h, name) for f in functions for h, name in closures.named_slots(f)]
        direct = len(slots)
        for index, (holder, counterpart, name) in enumerate(slots):
            value, other = (closures.read_slot(each, name) for each in (holder, counterpart))
            if type(value) in _SCALARS and type(other) in _SCALARS:
                yield Variable(holder, counterpart, name, value)
            elif index < direct and not (callable(value) or isinstance(value, ModuleType)):
                # Such as a config.
                slots += [
                    (value, other, n) for n in names.intersection(getattr(value, "__dict__", ()))
                ]


def _compare(value: Any, other: Any) -> object:
    if isinstance(value, int | float) and isinstance(other, int | float):
        return value < other, value > other
    return value is None, value == other


def crop_inputs(inputs: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
    """Return a call's inputs with its batch and lengths cut to the example's, to trace quickly."""
    pairs = {
        name: list(zip(value.shape, example[name].shape, strict=False))
        for name, value in inputs.items()
        if isinstance(value, torch.Tensor) and isinstance(example.get(name), torch.Tensor)
    }
    smaller = {size: small for dims in pairs.values() for size, small in dims if small < size}

    def crop(name: str, tensor: torch.Tensor) -> torch.Tensor:
        dims = pairs.get(name) or [(size, smaller.get(size, size)) for size in tensor.shape]
        return tensor[tuple(slice(small) for _, small in dims)]

    return {
        name: tree_map_only(torch.Tensor, partial(crop, name), value)
        for name, value in inputs.items()
    }
