"""The modules that may be experts, by their shapes alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from backendmap.core import fqn
from backendmap.model.traversal import join_name
from backendmap.parallel.tensor.model_info import ModelInfo


@dataclass(frozen=True)
class Stack:
    """Weights that each hold a matrix for each of ``count`` experts, along dimension 0.

    Attributes:
        module: the innermost module that holds them all.
        weights: their full names.
    """

    module: str
    count: int
    weights: tuple[str, ...]


def find_stacks(model_info: ModelInfo) -> list[Stack]:
    """Return the candidates for fused experts. Of those that share a weight, the best is first."""
    stacks = [
        stack
        for name, module in model_info.modules.items()
        if name not in model_info.layers and not hasattr(module, "kernel_size")
        for stack in _own_stacks(name, module)
    ]
    siblings: dict[tuple[str, int], list[str]] = defaultdict(list)
    for stack in stacks:
        if len(stack.weights) == 1 and stack.module:
            siblings[fqn.parent_name(stack.module), stack.count] += stack.weights
    joined = [Stack(*key, tuple(weights)) for key, weights in siblings.items() if len(weights) > 1]
    return joined + stacks


def _own_stacks(name: str, module: nn.Module) -> Iterator[Stack]:
    by_count: dict[int, list[str]] = defaultdict(list)
    by_rows: dict[int, list[str]] = defaultdict(list)
    for own, weight in module._parameters.items():
        if weight is not None and weight.dim() in (2, 3) and min(weight.shape[1:]) > 1:
            (by_count if weight.dim() == 3 else by_rows)[len(weight)].append(join_name(name, own))
    yield from (Stack(name, count, tuple(weights)) for count, weights in by_count.items())
    # The experts' matrices one below the other, with two attributes that say how.
    numbers = sorted({n for n in vars(module).values() if type(n) is int and n > 1})
    for rows, weights in by_rows.items():
        counts = (n for n in numbers if len(weights) > 1 and rows / n in numbers)
        yield from (Stack(name, count, tuple(weights)) for count in counts)


def find_lists(model_info: ModelInfo) -> dict[str, list[str]]:
    """Return the names in each list or dict of several modules of one class that have weights."""
    found = {}
    for name, module in model_info.modules.items():
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            members = {
                join_name(name, own): type(member)
                for own, member in module.named_children()
                if next(member.parameters(), None) is not None
            }
            is_own = members.keys() <= model_info.modules.keys()
            if is_own and len(members) > 1 and len(set(members.values())) == 1:
                found[name] = list(members)
    return found


def find_possible_owners(model_info: ModelInfo) -> set[str]:
    """Return the modules whose call may enclose a layer of experts."""
    names = {stack.module for stack in find_stacks(model_info)} | find_lists(model_info).keys()
    return {"", *(fqn.parent_name(name, up) for name in names for up in range(3))}
