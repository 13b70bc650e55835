"""Finding how experts are called, so that expert parallelism can give them other ranks' tokens.

A form is accepted if two ranks' shares of the experts, each run by `run_sorted`, give the output of
the whole module.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import nn

from backendmap.core import fqn
from backendmap.model import signature
from backendmap.model.integration import get_integrations
from backendmap.model.traversal import join_name
from backendmap.parallel.expert import local
from backendmap.parallel.expert.block import FeatureLayout
from backendmap.parallel.expert.layer import ExpertCall, ExpertLayer
from backendmap.parallel.infer import fake_weights, user_code
from backendmap.parallel.infer.expert_lists import describe_structure
from backendmap.parallel.infer.expert_shard import (
    Example,
    FusedExperts,
    computing,
    copy_module,
    is_close,
    set_tensor,
)
from backendmap.parallel.infer.proxy_model import ProxyModel
from backendmap.parallel.infer.tracer import Trace

# A limit on an expert's tokens shows only if it gets many.
_MANY_TOKENS, _MAX_ELEMENTS = 40, 1 << 24
_TABLES = ("_parameters", "_buffers", "_modules")
_Case = tuple[Example, torch.Tensor]


def describe_fused(experts: FusedExperts, layout: FeatureLayout | None) -> ExpertLayer:
    """Return the layer, still without a name. Its ``call`` is None if no form is valid."""
    holders = {fqn.parent_name(name) for name in experts.weights}
    others = [
        name
        for name, shape in experts.shapes.items()
        if name not in experts.weights and shape[:1] == (experts.count,)
    ]
    biases = (n for n in others if fqn.parent_name(n) in holders and len(experts.shapes[n]) > 1)
    opaque = ExpertLayer("", experts.count, (*experts.weights, *biases))
    call = _guess_call(experts.module, experts.examples[0].values)
    if call is None or not _count_many_tokens(experts.module, _row_size(experts, call))[1]:
        return opaque
    module = _build(experts, layout)
    if module is None or _keeps_values(module, experts.examples):
        return opaque
    try:
        cases = _run_cases(module, experts)
    except Exception:  # The model's code may raise anything on other routings.
        return opaque
    counts = [
        join_name(prefix, name)
        for prefix, each in module.named_modules()
        for name, value in vars(each).items()
        if type(value) is int and value == experts.count
    ]
    # Another size may equal the number of experts.
    count_options = [tuple(counts), *((each,) for each in counts), ()]
    tensor_options = [tuple(others), tuple(n for n in others if len(experts.shapes[n]) > 1), ()]
    for chosen, paths in product(dict.fromkeys(tensor_options), dict.fromkeys(count_options)):
        tensors = (*experts.weights, *chosen)
        shared = tuple(name for name, _ in module.named_parameters() if name not in tensors)
        layer = replace(opaque, tensors=tensors, shared=shared, call=replace(call, counts=paths))
        with suppress(Exception):
            if (valid := _validate(module, layer, cases)) is not None:
                return valid
    return opaque


def _build(experts: FusedExperts, layout: FeatureLayout | None) -> nn.Module | None:
    """Return a copy that runs, with few features if there is a way to take them."""
    example = experts.examples[0]
    for each in experts.layouts() if layout is None else [layout]:
        module = experts.build(each, range(experts.width(each)))
        with suppress(Exception), computing(module, training=example.training):
            module(**example.copy_values())
            return module
    return copy_module(experts.module) if experts.is_small else None


def _keeps_values(module: nn.Module, examples: list[Example]) -> bool:
    """Whether the module keeps a result, such as a statistic, which would be of one rank's rows."""
    proxy = ProxyModel(module)
    for example in examples:
        try:
            trace = Trace(proxy, example.values, training=example.training, saves=False)
            if _changes_attributes(copy_module(module), example):
                return True
        except Exception:
            return True
        (call,) = trace.calls_of[""]
        if trace.log.kept - {view.storage for view in (*call.inputs, *call.outputs)}:
            return True
    return False


def _changes_attributes(module: nn.Module, example: Example) -> bool:
    """Whether a user's code changes an attribute or a global, such as a count of tokens."""
    if not (own := [each for each in module.modules() if user_code.user_functions(each)]):
        return False

    def describe() -> str:
        items = (item for each in own for item in vars(each).items())
        values = (v for name, v in items if name not in _TABLES and not torch.is_tensor(v))
        attributes = [getattr(value, "__dict__", None) or value for value in values]
        return repr([attributes, *user_code.find_named_values(module)])

    with computing(module, training=example.training):
        before = describe()
        module(**example.copy_values())
    return describe() != before


def _guess_call(module: nn.Module, values: dict[str, Any]) -> ExpertCall | None:
    names = signature.positional_names(module)[: len(values)]
    if set(names) != values.keys():
        return None
    tensors = [name for name in names if isinstance(values[name], torch.Tensor)]
    floats = [name for name in tensors if values[name].is_floating_point()]
    rest = [name for name in names if name not in floats]
    if not floats or values[floats[0]].dim() < 2:
        return None
    if len(floats) == 2 and len(tensors) == len(names) == 3:
        # The routing weights are shaped like the indices.
        floats.sort(key=lambda name: values[name].shape == values[rest[0]].shape)
        arguments = floats[0], rest[0], floats[1]
        return ExpertCall("routed", arguments, tuple(values[n].dim() for n in arguments), 0)
    ndims = (values[floats[0]].dim(),)
    if len(tensors) == 1 and [type(values[name]) for name in rest] == [list]:
        return ExpertCall("grouped", (*floats, *rest), ndims, 0)
    return ExpertCall("batched", tuple(names), ndims, 0) if len(names) == 1 else None


def _run_cases(module: nn.Module, experts: FusedExperts) -> list[_Case]:
    """Return the examples and the other routings, each with the module's output."""
    cases, others = [], other_routings(experts)
    for example in (*experts.examples, *others):
        # Most modules refuse an index past the last.
        errors = [Exception] if len(others) > 1 and example is others[-1] else []
        with suppress(*errors), computing(module, training=example.training):
            cases.append((example, module(**example.copy_values())))
    return cases


def _validate(module: nn.Module, layer: ExpertLayer, cases: list[_Case]) -> ExpertLayer | None:
    """Return the layer with its call completed, if that gives the module's outputs."""
    assert layer.call is not None
    first, first_output = cases[0]
    with computing(module, training=False):
        rows = first.values[layer.call.arguments[0]].flatten(0, -2)[:1]
        counts = [1] + [0] * (layer.count - 1)
        outputs = (each.run_sorted_experts(module, rows, counts) for each in get_integrations())
        has_kernel = layer.call.form == "routed" and any(each is not None for each in outputs)
    for option in dict.fromkeys([has_kernel, False]):
        call = replace(layer.call, width=first_output.shape[-1], has_kernel=option)
        found = replace(layer, call=call)
        if all(is_close(_run_as_two_ranks(module, found, e), output) for e, output in cases):
            return found
    return None


def _count_many_tokens(module: nn.Module, row_size: int) -> tuple[int, bool]:
    """Return how many tokens to try on one expert, and whether no capacity can be above that.

    Any integer in the user's code may be a capacity. One that is a size of a weight seldom is.
    """
    integers = user_code.find_integers(module)
    sizes = {size for each in (*module.parameters(), *module.buffers()) for size in each.shape}
    tried = {n for n in integers if n * row_size <= _MAX_ELEMENTS // (16 if n in sizes else 1)}
    return max([_MANY_TOKENS, *(n + 1 for n in tried)]), integers <= tried | sizes


def _row_size(experts: FusedExperts, call: ExpertCall) -> int:
    """Return by how many elements the module's input grows, if one expert gets another token."""
    width = experts.examples[0].values[call.arguments[0]].shape[-1]
    return int(width * (experts.count if call.form == "batched" else 1))


def other_routings(experts: FusedExperts) -> list[Example]:
    """Return a call with many tokens for few experts and, if routed, one past the last expert."""
    example, count = experts.examples[0], experts.count
    if (call := _guess_call(experts.module, example.values)) is None:
        return []
    given = tokens, *_ = [example.values[name] for name in call.arguments]
    many, _ = _count_many_tokens(experts.module, _row_size(experts, call))
    if call.form != "routed":
        if not any(map(user_code.user_functions, experts.module.modules())):
            return []
        counts = [many] * count if call.form == "batched" else [many] + [0] * (count - 1)
        leading = (count, -1) if call.form == "batched" and tokens.dim() > 2 else (-1,)
        rows = fake_weights.noise([sum(counts), tokens.shape[-1]], "tokens").unflatten(0, leading)
        rows = rows[(None,) * (tokens.dim() - rows.dim())]
        return [Example(dict(zip(call.arguments, (rows, counts), strict=False)), example.training)]
    indices = given[1]
    first = torch.arange(indices.shape[-1]).expand(many, -1) % count
    beyond = first[:3].clone()
    beyond[1, 0] = count
    found = []
    for chosen in (first, beyond):
        rows = fake_weights.noise([len(chosen), tokens.shape[-1]], "tokens")
        values = rows, chosen.to(indices.dtype), fake_weights.noise(chosen.shape, "weights")
        shaped = (x[(None,) * (like.dim() - 2)] for x, like in zip(values, given, strict=True))
        found.append(Example(dict(zip(call.arguments, shaped, strict=True)), example.training))
    return found


def _run_as_two_ranks(module: nn.Module, layer: ExpertLayer, example: Example) -> torch.Tensor:
    """Each rank gets the tokens in two calls, so that a dependence between them shows."""
    assert layer.call is not None
    tokens, *rest = (example.values[name] for name in layer.call.arguments)
    rows = tokens.flatten(0, -2)
    if layer.call.form == "routed":
        indices, weights = (each.reshape(len(rows), -1) for each in rest)
    else:
        counts = rest[0] if rest else [len(rows) // layer.count] * layer.count
        indices = local.expert_of_rows(counts, rows.device).unsqueeze(1)
        weights = torch.ones(indices.shape)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    output, middle = rows.new_zeros(len(rows), layer.call.width), max(1, (layer.count - 1) // 2)
    for part in (range(middle), range(middle, layer.count)):
        share = copy_module(module)
        for name in layer.tensors:
            each = len(tensors[name]) // layer.count
            set_tensor(share, name, tensors[name].detach()[part.start * each : part.stop * each])
        with computing(share, training=example.training):
            for half in (slice(0, None, 2), slice(1, None, 2)):
                routing = rows[half], indices[half], weights[half]
                output[half] += local.run_routed(share, layer, part, *routing)
    return output.unflatten(0, tokens.shape[:-1])


def describe_members(trace: Trace, members: list[str]) -> ExpertCall | None:
    """Return the call of a list's members, if each takes rows and treats each of them alone."""
    calls = [call for name in members for call in trace.calls_of.get(name, ())]
    shapes = [shape for call in calls for shape in call.arguments.values()]
    if len(shapes) != len(calls) or not all(shapes) or len({s[-1] for s in shapes if s}) > 1:
        return None
    shape, arguments = shapes[0], tuple(calls[0].arguments)
    assert shape is not None
    modules = (trace.model_info.modules[name] for name in members)
    kinds = {describe_structure(member): member for member in modules}
    width, *others = (_find_row_width(member, arguments, shape[-1]) for member in kinds.values())
    return ExpertCall("members", arguments, (len(shape),), width) if width and all(others) else None


def _find_row_width(member: nn.Module, arguments: tuple[str, ...], features: int) -> int:
    """Return the width of a member's output; 0 unless it treats each row alone."""
    count, is_enough = _count_many_tokens(member, features)
    rows, widths = fake_weights.noise([count, features], "rows"), set()
    with suppress(Exception):
        module = copy_module(member)
        for training in (False, True):
            with computing(module, training=training):
                expected = module(rows.clone())
                found = torch.cat([module(part.clone()) for part in rows.split([2, count - 2])])
            widths.add(expected.shape[-1] if is_close(found, expected) else 0)
        examples = [Example(dict.fromkeys(arguments, rows[:5]), t) for t in (False, True)]
        is_rowwise = expected.shape[:-1] == (count,) and widths == {expected.shape[-1]}
        if is_enough and is_rowwise and not _keeps_values(module, examples):
            return widths.pop()
    return 0
