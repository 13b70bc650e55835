"""Fingerprints of all that a module's call depends on, other than the values of its parameters.

Calls with equal fingerprints run the same code on the same state. Whatever cannot be read, such as
an iterator's position, leaves a call without a fingerprint.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from xxhash import xxh3_128_digest

from backendmap._compat import closures
from backendmap._compat.dispatch import no_dispatch, no_torch_function
from backendmap._compat.nn import HOOK_TABLES
from backendmap.checkpoint.io.reader import as_memoryview
from backendmap.parallel.infer.op_log import is_dense
from backendmap.parallel.infer.user_code import find_conditions, is_user_code
from backendmap.parallel.tensor.attr_patch import ConfigProxy

_ATOMS = {bool, int, float, complex, str, bytes, range, type(None), type(...), object}
_ATOMS |= {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}
_SEQUENCES = {list, tuple, set, frozenset}
_TABLES = {dict, OrderedDict}
_HOOK_TABLES = frozenset(HOOK_TABLES)
_OWN_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}
# transformers' name for a layer's slot in the KV cache.
_CACHE_SLOT = "layer_idx"
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__
# The most elements of a tensor that is copied to be read, since its rows may overlap.
_MAX_COPIED = 1 << 22


class _UnreadableError(Exception):
    pass


def fingerprint(module: nn.Module, arguments: object = ()) -> object:
    """Return a value that is equal for calls that are alike; None if that cannot be told.

    It leaves out a library's KV cache and the module's slot in it, if all of the code is the
    library's and no condition there names the slot.
    """
    reader = _Reader(module)
    try:
        with no_torch_function(), no_dispatch():
            reader.read_all((module, arguments))
        if reader.may_branch_on_slot:
            reader.read_all([reader.slots])
    except (_UnreadableError, RecursionError):
        return None
    return None if reader.may_branch_on_slot and reader.has_cache else tuple(reader.tokens)


def _is_users(code: Any) -> bool:
    """Whether a function or class is neither Python's, torch's nor a model library's."""
    # functools.wraps gives a function the module of the one that it replaces.
    is_function = isinstance(code, FunctionType)
    return _is_users_module(
        str(code.__globals__.get("__name__") if is_function else code.__module__)
    )


@lru_cache(maxsize=1024)
def _is_users_module(name: str) -> bool:
    member = SimpleNamespace(__module__=name)
    # transformers wraps its functions in classes of that package, if it is installed.
    return is_user_code(member) and closures.is_followed(member) and not name.startswith("kernels.")


@lru_cache(maxsize=1024)
def _may_branch_on_slot(cls: type) -> bool:
    methods, callees = closures.methods_and_callees(cls)
    functions = [*methods, *callees]
    return any(map(_is_users, functions)) or _CACHE_SLOT in find_conditions(functions)


@lru_cache(maxsize=1024)
def _is_planning_state(cls: type) -> bool:
    """Whether a trace or a replay attaches such objects to modules, as the plan says."""
    return cls.__module__.startswith(("backendmap.parallel.", "backendmap.model.module_state"))


def _has_only_dict(cls: type) -> bool:
    """Whether all state of this class's objects is in their ``__dict__``."""
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return cls.__basicsize__ <= _PLAIN_SIZE and bool(cls.__dictoffset__) and not has_slots


class _Reader:
    """Flattens values into ``tokens``. An object that it meets again is given by its number."""

    def __init__(self, module: nn.Module) -> None:
        self.tokens: list[object] = []
        self.slots: list[object] = []
        self.has_cache = self.may_branch_on_slot = False
        self._modules = set(map(id, module.modules()))
        # With the objects, so that no other gets their ids.
        self._seen: dict[int, tuple[int, object]] = {}

    def read_all(self, values: Iterable[Any]) -> None:
        tokens = self.tokens
        for value in values:
            tokens.append(kind := type(value))
            if kind in _ATOMS:
                tokens.append(value)
            elif kind in _SEQUENCES:
                self.read_all(value)
            elif kind in _TABLES:
                self.read_all(value)
                self.read_all(value.values())
            elif (seen := self._seen.get(id(value))) is not None:
                tokens.append(seen[0])
            else:
                self._seen[id(value)] = len(self._seen), value
                self._read_object(value)
        tokens.append(None)

    def _read_object(self, value: Any) -> None:
        kind: type = type(value)
        if isinstance(value, nn.Module):
            self._read_module(value)
        elif isinstance(value, torch.Tensor):
            self._read_tensor(value)
        elif isinstance(value, MethodType):
            self.read_all((value.__self__, value.__func__))
        elif isinstance(value, partial):
            holder: type = type(getattr(value.func, "__self__", None))
            self.read_all(
                () if _is_planning_state(holder) else (value.func, value.args, value.keywords)
            )
        elif isinstance(value, FunctionType):
            self._read_function(value)
        elif isinstance(value, BuiltinFunctionType):
            self.tokens.append(value)
            self.read_all([value.__self__])
        elif isinstance(value, type):
            self.tokens.append(value)
            self._read_class(value)
        elif isinstance(value, Enum) or (kind is ModuleType and not closures.is_followed(value)):
            self.tokens.append(value)
        elif isinstance(value, staticmethod | classmethod | property):
            self.read_all([value.fget if isinstance(value, property) else value.__func__])
        elif _is_planning_state(kind) and kind is not ConfigProxy:
            pass
        elif "cache" in kind.__name__.lower() and not is_user_code(kind):
            self.has_cache = True
        elif kind is SimpleNamespace or _has_only_dict(kind):
            self.read_all((kind, vars(value)))
        else:
            raise _UnreadableError

    def _read_module(self, module: nn.Module) -> None:
        # Such as its parent, whose other layers each call would read again.
        if id(module) not in self._modules and next(module.parameters(), None) is not None:
            raise _UnreadableError
        if id(type(module)) not in self._seen:
            self.read_all([type(module)])
        state = vars(module)
        names = [name for name, value in state.items() if name not in _OWN_TABLES or value]
        if type(state.get(_CACHE_SLOT)) is int:
            names.remove(_CACHE_SLOT)
            self.slots.append(state[_CACHE_SLOT])
        self.tokens.append(tuple(names))
        # The key of a hook is unique to it.
        self.read_all([list(state[n].values()) if n in _HOOK_TABLES else state[n] for n in names])

    def _read_tensor(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in (torch.Tensor, nn.Parameter) or not is_dense(tensor):
            raise _UnreadableError
        self.tokens.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad))
        if vars(tensor):
            self.read_all(vars(tensor).items())
        if type(tensor) is torch.Tensor and tensor.numel():
            if not (tensor.is_cpu and (tensor.is_contiguous() or tensor.numel() <= _MAX_COPIED)):
                raise _UnreadableError
            values = tensor.detach().resolve_conj().resolve_neg().contiguous()
            self.tokens.append(xxh3_128_digest(as_memoryview(values)))

    def _read_function(self, function: FunctionType) -> None:
        self.tokens.append((function.__code__, id(function.__globals__)))
        if str(function.__module__).startswith("backendmap.parallel."):
            return
        cells = [closures.read_slot(cell, "cell_contents") for cell in function.__closure__ or ()]
        self.read_all((cells, function.__defaults__, function.__kwdefaults__, vars(function)))
        if _is_users(function):
            self.may_branch_on_slot = True
            if closures.has_import(function):
                raise _UnreadableError
            names = {name: 0 for code in closures.code_objects(function) for name in code.co_names}
            self._read_globals(function.__globals__, names)

    def _read_globals(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        """Read these names in a function's globals, and in the Python modules among them."""
        scopes = [scope]
        for each in scopes:
            for value in (each[name] for name in names if name in each):
                if not isinstance(value, ModuleType):
                    self.read_all([value])
                elif closures.is_followed(value) and not any(vars(value) is s for s in scopes):
                    scopes.append(vars(value))

    def _read_class(self, cls: Any) -> None:
        """Read the attributes and methods that the user's code gives a class."""
        if nn.Module in cls.__mro__:
            self.may_branch_on_slot |= _may_branch_on_slot(cls)
            # It may have replaced a library's.
            self.read_all([cls.forward] * _is_users(cls.forward))
        for base in filter(_is_users, cls.__mro__) if _is_users(cls) else ():
            self.may_branch_on_slot = True
            self.read_all(
                (name, value)
                for name, value in vars(base).items()
                if not name.startswith(("__", "_abc_"))
                or (name != "__init__" and isinstance(value, FunctionType))
            )
