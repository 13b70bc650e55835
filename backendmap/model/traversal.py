"""Walking a model under its logical names, through any wrappers. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from backendmap.core import dispatch
from backendmap.core.discovery import NATIVE_BACKEND
from backendmap.core.messages import format_choices
from backendmap.model import adapter_state
from backendmap.model.storage import ParamRef, get_storages, is_logical

if TYPE_CHECKING:
    from backendmap.plugin import Runtime

Node = tuple[str, list[nn.Module]]

# By a model's id, its walks with and without aliases.
_walks: ContextVar[dict[int, dict[bool, list[Node]]]] = ContextVar("walks")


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
    """Return the logical module inside any wrappers, such as DDP or ``torch.compile``."""
    return wrapper_chain(module)[-1]


def join_name(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def named_wrapper_chains(model: nn.Module, *, aliases: bool = False) -> Iterator[Node]:
    """Yield each module's logical name and wrappers, in the order of ``named_modules``.

    Args:
        model: a model on any backend.
        aliases: yield a module that is used in several places under each name, not just once.

    Yields:
        The name, and a list of the wrappers from the outside in that ends with the module itself.

    Raises:
        TypeError: ``model`` is not a module.
        ValueError: with ``aliases``, a module contains itself.
    """
    if (walks := _walks.get({}).get(id(model))) is None:
        return _walk(model, aliases)
    if aliases not in walks:
        walks[aliases] = list(_walk(model, aliases))
    return iter(walks[aliases])


@contextmanager
def cached_traversal(*models: nn.Module) -> Iterator[None]:
    """Repeat no walk of these models in a block of code that adds and removes no module."""
    token = _walks.set({id(model): {} for model in models} | _walks.get({}))
    try:
        yield
    finally:
        _walks.reset(token)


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
    """Yield each logical name and its unwrapped module. See ``named_wrapper_chains``."""
    return ((name, chain[-1]) for name, chain in named_wrapper_chains(model, aliases=aliases))


def own_parameters(prefix: str, layer: nn.Module) -> list[ParamRef]:
    """Return references to a layer's direct parameters, named under ``prefix``."""
    entries = layer._parameters.items()
    return [
        ParamRef(join_name(prefix, name), layer, name) for name, raw in entries if raw is not None
    ]


def own_buffers(prefix: str, layer: nn.Module) -> list[ParamRef]:
    """Return references to a layer's direct logical buffers, named under ``prefix``."""
    entries = (name for name, raw in layer._buffers.items() if raw is not None)
    return [
        ParamRef(join_name(prefix, name), layer, name)
        for name in entries
        if is_logical(layer, name)
    ]


def own_tensors(prefix: str, layer: nn.Module) -> list[ParamRef]:
    """Return references to a layer's direct parameters, then to its logical buffers."""
    return [*own_parameters(prefix, layer), *own_buffers(prefix, layer)]


def tensor_refs(model: nn.Module, *, aliases: bool = False) -> list[ParamRef]:
    """Return references to a model's parameters and buffers, in the order of ``state_dict``.

    Args:
        model: a model on any backend.
        aliases: list a module that is used in several places under each name, not just once.

    Returns:
        A `ParamRef` for each parameter and logical buffer, persistent or not.
    """
    named = named_modules(model, aliases=aliases)
    return [ref for name, layer in named for ref in own_tensors(name, layer)]


def parameter_refs(model: nn.Module) -> list[ParamRef]:
    """Return references to a model's parameters, without gathering any.

    Args:
        model: a model on any backend.

    Returns:
        A `ParamRef` for each parameter. A tied weight has one for each layer that holds it.
    """
    return [ref for name, layer in named_modules(model) for ref in own_parameters(name, layer)]


def buffer_refs(model: nn.Module) -> list[ParamRef]:
    """Return references to a model's logical buffers."""
    return [ref for name, layer in named_modules(model) for ref in own_buffers(name, layer)]


def named_adapter_states(model: nn.Module) -> Iterator[tuple[str, adapter_state.AdapterState]]:
    """Yield the adapter state of each layer that has one, with the layer's name."""
    for name, layer in named_modules(model):
        if (state := adapter_state.get_adapter_state(layer)) is not None:
            yield name, state


def named_adapters(model: nn.Module) -> Iterator[tuple[str, adapter_state.Adapter]]:
    """Yield each adapter of each layer, with the layer's name."""
    for name, state in named_adapter_states(model):
        yield from ((name, adapter) for adapter in state.additions.values())


def refs_by_tensor(refs: list[ParamRef]) -> dict[int, list[ParamRef]]:
    """Group references by ``id(ref.raw)``. A tied weight has several."""
    found: dict[int, list[ParamRef]] = {}
    for ref in refs:
        found.setdefault(id(ref.raw), []).append(ref)
    return found


def unique_refs(refs: list[ParamRef]) -> list[ParamRef]:
    """Return the first reference to each tensor."""
    return [aliases[0] for aliases in refs_by_tensor(refs).values()]


def tied_refs(refs: list[ParamRef]) -> list[list[ParamRef]]:
    """Return the references to each tensor that has several."""
    return [aliases for aliases in refs_by_tensor(refs).values() if len(aliases) > 1]


def find(model: nn.Module, kind: str) -> list[tuple[str, Any]]:
    """Return a model's layers of one kind, each once. Never communicates.

    Args:
        model: a model on any backend.
        kind: such as "linear" or "embedding". "module" gives every module, and "parameter" the
            parameters as the backend stores them.

    Returns:
        Pairs of a logical name and a layer, in the order of ``named_modules``.

    Raises:
        KeyError: no backend has this kind.
        TypeError: ``model`` is not a module.

    Examples:
        ```python
        import torch
        import backendmap as bm

        model = torch.nn.Sequential(torch.nn.Embedding(5, 2), torch.nn.Linear(2, 3))
        assert bm.find(model, "linear") == [("1", model[1])]
        ```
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
    """Return the backends, other than the native one, of the model's modules and parameters."""
    found = dict.fromkeys(
        dispatch.backend_of(obj)
        for _, chain in named_wrapper_chains(model)
        for obj in (*chain, *chain[-1]._parameters.values())
    )
    return [name for name in found if name is not None and name != NATIVE_BACKEND]


def detect(model: nn.Module | Tensor) -> str:
    """Return the name of the most specific backend in a model or layer. Never communicates.

    Args:
        model: a model, a layer or a parameter.

    Returns:
        The backend's name; "hf" if everything is native PyTorch.

    Raises:
        ValueError: the model mixes several backends other than "hf".
        TypeError: ``model`` is neither a module nor an object that a backend knows.
    """
    if not isinstance(model, nn.Module) and (backend := dispatch.backend_of(model)):
        return backend
    found = backends_in(cast(nn.Module, model))
    if len(found) > 1:
        raise ValueError(
            f"The model mixes the backends {', '.join(found)}. Ask describe() about each layer."
        )
    return found[0] if found else NATIVE_BACKEND


def get_ref(module: nn.Module, path: str) -> ParamRef:
    """Return a reference to the parameter or buffer at a dotted logical path."""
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
            f"{type(layer).__name__} has no parameter or buffer {name!r}. "
            f"{format_choices(name, names)}"
        )
    return ParamRef(path, layer, name)


def get_runtimes(model: nn.Module) -> list[Runtime]:
    """Return the runtime of native PyTorch, then that of each other backend in the model."""
    names = (NATIVE_BACKEND, *backends_in(model))
    return [runtime for name in names if (runtime := dispatch.get_component(name, "runtime"))]
