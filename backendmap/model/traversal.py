"""Walking a model under its logical names, through any wrappers. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from torch import nn

from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.core.messages import format_choices
from backendmap.model.storage import ParamRef, get_storages, is_logical

if TYPE_CHECKING:
    from backendmap.plugin import Runtime

Node = tuple[str, list[nn.Module]]

_walked: ContextVar[tuple[nn.Module, list[Node]] | None] = ContextVar("walked", default=None)


def wrapper_chain(module: nn.Module) -> list[nn.Module]:
    """Return ``module`` and what it wraps, from the outside in. The last is the logical module."""
    if not isinstance(module, nn.Module):
        hint = " Pass the model itself, not its parameters()." * isinstance(module, Iterator)
        raise TypeError(f"Expected a torch.nn.Module, found {type(module).__name__}.{hint}")
    for storage in get_storages(module):
        inner = storage.inner(module)
        if inner is not None:
            return [module, *wrapper_chain(inner)]
    return [module]


def unwrap(module: nn.Module) -> nn.Module:
    return wrapper_chain(module)[-1]


def join_name(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def named_wrapper_chains(model: nn.Module, *, aliases: bool = False) -> Iterator[Node]:
    """Yield each logical name with its ``wrappers``, in the order of ``named_modules``.

    A module that is used in several places comes once, or with ``aliases`` under each name.
    """
    walked = _walked.get()
    if walked is not None and walked[0] is model and not aliases:
        return iter(walked[1])
    return _walk(model, aliases)


@contextmanager
def cached_traversal(model: nn.Module) -> Iterator[None]:
    """Walk the model only once for a block of code that adds and removes no module."""
    token = _walked.set((model, list(named_wrapper_chains(model))))
    try:
        yield
    finally:
        _walked.reset(token)


def _walk(model: nn.Module, aliases: bool) -> Iterator[Node]:
    first_names: dict[int, str] = {}
    pending = [("", model)]
    while pending:
        name, outer = pending.pop()
        chain = wrapper_chain(outer)
        first = first_names.setdefault(id(chain[-1]), name)
        if first != name:
            if not aliases:
                continue
            if not first or name.startswith(first + "."):
                raise ValueError(f"{name} is a module that contains itself. Remove the cycle.")
        yield name, chain
        children = reversed(chain[-1]._modules.items())
        pending.extend(
            (join_name(name, key), child) for key, child in children if child is not None
        )


def named_modules(model: nn.Module, *, aliases: bool = False) -> Iterator[tuple[str, nn.Module]]:
    return ((name, chain[-1]) for name, chain in named_wrapper_chains(model, aliases=aliases))


def own_parameters(prefix: str, layer: nn.Module) -> list[ParamRef]:
    held = layer._parameters.items()
    return [ParamRef(join_name(prefix, name), layer, name) for name, raw in held if raw is not None]


def own_buffers(prefix: str, layer: nn.Module) -> list[ParamRef]:
    held = (name for name, raw in layer._buffers.items() if raw is not None)
    return [
        ParamRef(join_name(prefix, name), layer, name) for name in held if is_logical(layer, name)
    ]


def own_tensors(prefix: str, layer: nn.Module) -> list[ParamRef]:
    return [*own_parameters(prefix, layer), *own_buffers(prefix, layer)]


def tensor_refs(model: nn.Module, *, aliases: bool = False) -> list[ParamRef]:
    """Return the model's parameters and buffers, in the order of ``state_dict``."""
    named = named_modules(model, aliases=aliases)
    return [ref for name, layer in named for ref in own_tensors(name, layer)]


def parameter_refs(model: nn.Module) -> list[ParamRef]:
    """Return the model's parameters; a tied one comes once for each layer that holds it."""
    return [ref for name, layer in named_modules(model) for ref in own_parameters(name, layer)]


def buffer_refs(model: nn.Module) -> list[ParamRef]:
    return [ref for name, layer in named_modules(model) for ref in own_buffers(name, layer)]


def refs_by_tensor(refs: list[ParamRef]) -> dict[int, list[ParamRef]]:
    """Return the slots of each tensor, by the id of its ``raw``. A tied weight has several."""
    found: dict[int, list[ParamRef]] = {}
    for ref in refs:
        found.setdefault(id(ref.raw), []).append(ref)
    return found


def unique_refs(refs: list[ParamRef]) -> list[ParamRef]:
    """Return the first slot of each tensor."""
    return [own[0] for own in refs_by_tensor(refs).values()]


def tied_refs(refs: list[ParamRef]) -> list[list[ParamRef]]:
    """Return the slots of each tensor that has several."""
    return [own for own in refs_by_tensor(refs).values() if len(own) > 1]


def find(model: nn.Module, kind: str) -> list[tuple[str, Any]]:
    """Return the (logical name, layer) pairs of one kind, each layer once. Never communicates.

    ``"module"`` gives every module, and ``"parameter"`` the parameters as the backend stores them.
    """
    if kind == "parameter":
        return [(ref.path, ref.raw) for ref in unique_refs(parameter_refs(model))]
    found = [
        (name, layer)
        for name, layer in named_modules(model)
        if kind == "module" or dispatch.kind_of(layer) == kind
    ]
    kinds = list(
        dict.fromkeys(k for name in dispatch.known_backends() for k in dispatch.get_mapping(name))
    )
    if kind not in kinds:
        raise KeyError(f"No backend has the kind {kind!r}. {format_choices(kind, kinds)}")
    return found


def backends_in(model: nn.Module) -> list[str]:
    """Return the backends, other than the plain one, that any part of the model belongs to."""
    found = dict.fromkeys(
        dispatch.backend_of(part)
        for _, chain in named_wrapper_chains(model)
        for part in (*chain, *chain[-1]._parameters.values())
    )
    return [name for name in found if name is not None and name != NATIVE_BACKEND]


def detect(model: nn.Module) -> str:
    """Return the name of the most specific backend in a model or layer. Never communicates."""
    if not isinstance(model, nn.Module) and (owner := dispatch.backend_of(model)):
        return owner
    found = backends_in(model)
    if len(found) > 1:
        raise ValueError(
            f"The model mixes the backends {', '.join(found)}. Ask describe() about each layer."
        )
    return found[0] if found else NATIVE_BACKEND


def get_ref(module: nn.Module, path: str) -> ParamRef:
    """Return the parameter or buffer at a dotted logical path."""
    layer = unwrap(module)
    *steps, name = str(path).split(".")
    for step in steps:
        child = layer._modules.get(step)
        if child is None:
            known = format_choices(step, list(layer._modules))
            raise KeyError(f"{path}: {type(layer).__name__} has no module {step!r}. {known}")
        layer = unwrap(child)
    names = [ref.name for ref in own_tensors("", layer)]
    if name not in names:
        raise KeyError(
            f"{type(layer).__name__} has no parameter or buffer {name!r}. {format_choices(name, names)}"
        )
    return ParamRef(path, layer, name)


def get_runtimes(model: nn.Module) -> list[Runtime]:
    """Return the runtime of native PyTorch, then that of each other backend in the model."""
    names = (NATIVE_BACKEND, *backends_in(model))
    return [runtime for name in names if (runtime := dispatch.get_component(name, "runtime"))]
