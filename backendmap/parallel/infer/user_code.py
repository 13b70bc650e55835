"""What the bytecode of a model's own functions shows of the paths that no trace takes.

The code of torch and of model libraries is left out: their integrations add the examples it needs.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from torch import nn

from backendmap._compat import bytecode, closures
from backendmap._compat.pytree import tree_leaves
from backendmap.core import fqn
from backendmap.core.fqn import PlanError
from backendmap.model.integration import get_integrations
from backendmap.model.traversal import join_name
from backendmap.parallel.tensor.bound_plan import TPBlock


def is_user_code(function_or_class: object) -> bool:
    package = str(getattr(function_or_class, "__module__", "")).partition(".")[0]
    return package not in ("torch", "backendmap", *(each.package for each in get_integrations()))


def user_functions(module: nn.Module, *, hooks: bool = True) -> list[FunctionType]:
    """Return the user's functions that a call of this module itself may run."""
    cls: type = type(module)
    methods, callees = closures.methods_and_callees(cls) if is_user_code(cls) else ([], [])
    attached = closures.attached_functions(module, hooks=hooks)
    return list(filter(is_user_code, (*methods, *callees, *attached)))


def user_code_objects(modules: Iterable[nn.Module], *, hooks: bool = True) -> Iterator[CodeType]:
    """Yield the code of these modules' `user_functions`, and of the functions defined in those."""
    for module in modules:
        for function in user_functions(module, hooks=hooks):
            yield from closures.code_objects(function)


def find_conditions(functions: Iterable[FunctionType]) -> dict[object, set[object]]:
    """Return for each name in a condition the names and constants that it may be compared with."""
    found: dict[object, set[object]] = defaultdict(set)
    for function in functions:
        for code in closures.code_objects(function):
            for operands in bytecode.condition_operands(code):
                for name in operands:
                    found[name] |= operands - {name}
    return dict(found)


def has_branches(module: nn.Module) -> bool:
    """Whether the user's code in a module or its submodules has more than one path."""
    return any(map(bytecode.has_branch, user_code_objects(module.modules())))


def find_named_values(module: nn.Module) -> Iterator[object]:
    """Yield the attributes, globals and cells that the user's code in a module names.

    Of an object such as a config, the named attributes are yielded too. Hooks are left out.
    """
    for each in module.modules():
        functions = user_functions(each, hooks=False)
        names = sorted({n for f in functions for c in closures.code_objects(f) for n in c.co_names})
        slots = [(each, name) for name in names]
        slots += [slot for function in functions for slot in closures.named_slots(function)]
        for value in (closures.read_slot(*slot) for slot in slots):
            if not (callable(value) or isinstance(value, ModuleType)):
                yield value
                yield from (closures.read_slot(value, name) for name in names)


def find_integers(module: nn.Module) -> set[int]:
    """Return the integers that the user's code in a module names or spells out."""
    codes = user_code_objects(module.modules(), hooks=False)
    literals = [constant for code in codes for constant in code.co_consts]
    values = tree_leaves([*literals, *find_named_values(module)])
    # From Python 3.14, a slice of literals is one constant.
    return {n for x in values if type(n := x.stop if type(x) is slice else x) is int}


def check_node_hooks(modules: dict[str, nn.Module], block: TPBlock) -> None:
    """Raise if the block's code hooks a node of autograd's graph, which no trace shows."""
    for function in (f for m in modules[block.owner].modules() for f in user_functions(m)):
        names = {name for code in closures.code_objects(function) for name in code.co_names}
        if "grad_fn" in names and names & {"register_hook", "register_prehook"}:
            raise PlanError(
                block.row, f"a hook on a grad_fn in {function.__name__}() may mix features"
            )


class ColumnMethod(NamedTuple):
    """A public method other than ``forward`` that calls a block's columns.

    Attributes:
        module: the name of its module, which is the block's or one above it.
        is_traced: whether ``forward`` names it.
    """

    module: str
    name: str
    is_traced: bool
    runs_row: bool


def find_column_methods(modules: dict[str, nn.Module], block: TPBlock) -> Iterator[ColumnMethod]:
    for path in dict.fromkeys(fqn.with_parents(block.owner)):
        cls: type = type(modules[path])
        calls = _calls_by_method(cls)
        for name in (m for m in calls if m != "forward" and not m.startswith("_")):
            paths = _called_through(name, calls)
            if any(_runs(paths, column, block.owner) for column in block.columns):
                is_traced = any(m.__name__ == name for m in closures.methods_and_callees(cls)[0])
                yield ColumnMethod(path, name, is_traced, _runs(paths, block.row, block.owner))


def check_other_methods(modules: dict[str, nn.Module], block: TPBlock) -> None:
    """Raise if a public method that no trace runs calls the block's columns."""
    for method in find_column_methods(modules, block):
        if not method.is_traced:
            raise PlanError(
                block.row,
                f"{type(modules[method.module]).__name__}.{method.name}() calls its columns, and "
                "would see one rank's features",
            )


@lru_cache(maxsize=1024)
def _calls_by_method(cls: type) -> dict[str, set[str]]:
    return {
        name: {path for code in closures.code_objects(f) for path in bytecode.called_paths(code)}
        for base in filter(is_user_code, reversed(cls.__mro__))
        for name, value in vars(base).items()
        if isinstance(value, FunctionType) and isinstance(f := inspect.unwrap(value), FunctionType)
    }


def _called_through(method: str, calls: dict[str, set[str]]) -> set[str]:
    """Return what a method calls, also through its class's methods other than ``forward``."""
    paths = [method]
    for path in paths:
        paths += calls.get(path, set()) - {"forward", *paths}
    return set(paths)


def _runs(paths: set[str], layer: str, owner: str) -> bool:
    """Whether one of these paths may be the layer, or a module between it and ``owner``."""
    parts = fqn.relative_name(layer, owner).split(".")
    names = (join_name(owner, ".".join(parts[: end + 1])) for end in range(len(parts)))
    return any(f".{name}".endswith(f".{path}") for name in names for path in paths)
