"""ModuleRegistry: implementations by name, from decorators, dotted paths and backends."""

from __future__ import annotations

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar, overload

from backendmap.core import discovery
from backendmap.core.config_files import normalize_key
from backendmap.core.errors import PluginError
from backendmap.core.imports import import_object, qualified_name
from backendmap.core.messages import format_choices
from backendmap.registry import selection
from backendmap.registry.config import ConfigBundle
from backendmap.registry.module import ModuleBase
from backendmap.registry.selection import Choice

AUTO = "auto"

ClassT = TypeVar("ClassT", bound=type)
Entry = type[ModuleBase] | str

_register_lock = threading.RLock()


class ModuleRegistry(ABC):
    """The implementations of one interface. Subclass it; each subclass has its own table.

    Attributes:
        key: the registry's key in ``Backend(implementations={key: ...})``. A backend's
            implementations are named "backend.name". The key is not inherited.
        registry: the class or dotted path of each implementation registered here, by name.
    """

    key: ClassVar[str | None] = None
    registry: ClassVar[dict[str, Entry]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.key = vars(cls).get("key")
        cls.registry = dict(vars(cls).get("registry", {}))

    @classmethod
    @abstractmethod
    def associated_class(cls) -> type[ModuleBase]:
        """Return the class that every implementation derives from. Subclasses must define this.

        Returns:
            A subclass of ``ModuleBase``.
        """
        raise TypeError(
            f"{cls.__name__} has no interface. Define associated_class() on a subclass."
        )

    @overload
    @classmethod
    def register_module(cls, child_class: ClassT, *, replace: bool = False) -> ClassT: ...

    @overload
    @classmethod
    def register_module(cls, *, replace: bool = False) -> Callable[[ClassT], ClassT]: ...

    @classmethod
    def register_module(cls, child_class: Any = ..., *, replace: bool = False) -> Any:
        """Decorator: register a class under its ``name()``.

        Args:
            child_class: a concrete subclass of ``associated_class()``.
            replace: whether to replace an implementation of the same name.

        Returns:
            The class, unchanged; or a decorator, if ``child_class`` is left out.

        Raises:
            TypeError: the class is abstract, or does not derive from ``associated_class()``.
            ValueError: the name is invalid, or is taken and ``replace`` is False.
        """
        if child_class is ...:
            return partial(cls.register_module, replace=replace)
        cls._register(cls._check_class(child_class).name(), child_class, replace)
        return child_class

    @classmethod
    def register_lazy(cls, name: str, path: str, *, replace: bool = False) -> None:
        """Register a class by its dotted path, to be imported when it is named or by "auto".

        Args:
            name: the implementation's name, without outer spaces and other than "auto".
            path: the dotted path of a concrete subclass of ``associated_class()``.
            replace: whether to replace an implementation of the same name.

        Raises:
            ValueError: the name or the path is invalid, or the name is taken and ``replace`` is
                False.
        """
        cls.associated_class()
        cls._register(name, qualified_name(path), replace)

    @classmethod
    def names(cls, backend: str | None = None) -> list[str]:
        """Return the names of all implementations, or of one backend's. Imports none of them.

        Args:
            backend: list only this backend's. Without it, a broken plugin is skipped with a
                warning.

        Returns:
            The names. Those that a backend declares have the form "backend.name".

        Raises:
            ValueError: ``backend`` is unknown.
            PluginError: the plugin of ``backend`` is broken.
        """
        if backend is not None:
            discovery.get_backend(backend)
            own = [name for name in cls.registry if _backend_of(name) == backend]
            return list(dict.fromkeys([*cls._declared(backend), *own]))
        found = list(cls.registry)
        for name in discovery.backends() if cls.key else ():
            try:
                found += cls._declared(name)
            except PluginError as error:
                warnings.warn(f"{error} Its implementations are left out.", stacklevel=2)
        return list(dict.fromkeys(found))

    @classmethod
    def instantiate_config(
        cls, config_bundle: ConfigBundle[Any], *, backend: str | None = None
    ) -> Any:
        """Select an implementation for a bundle, and build the module with it.

        Args:
            config_bundle: the config, and an implementation's name, a backend's name or "auto".
            backend: have "auto" choose among this backend's implementations only.

        Returns:
            The result of ``implementation(config, implementation_config)``.

        Raises:
            KeyError: no implementation has the bundle's name.
            ValueError: the named implementation does not support the config; for "auto", none does.
            TypeError: ``config_bundle`` is not a ``ConfigBundle``.
            ImportError: the named implementation cannot be imported.
        """
        choice = cls._choose(config_bundle, backend)
        if choice.chosen is None:
            raise ValueError(
                f"{cls.__name__} cannot make {config_bundle.config!r} as {config_bundle.name!r}. "
                f"Change the config or the name.\n{str(choice) or 'It has no implementation.'}"
            )
        options = dict(config_bundle.implementation_config)
        return cls._load(choice.chosen)(config_bundle.config, options)

    @classmethod
    def explain(cls, config_bundle: ConfigBundle[Any], *, backend: str | None = None) -> Choice:
        """Return what ``instantiate_config`` would select, and why not each of the others.

        Args:
            config_bundle: the config, and an implementation's name, a backend's name or "auto".
            backend: have "auto" choose among this backend's implementations only.

        Returns:
            A printable ``Choice``. Its ``chosen`` is None if the config is unsupported.

        Raises:
            KeyError: no implementation has the bundle's name.
            TypeError: ``config_bundle`` is not a ``ConfigBundle``.
            ImportError: the named implementation cannot be imported.
        """
        choice = cls._choose(config_bundle, backend)
        others = {
            name: "was not asked for; name it, or its backend"
            for name in cls.names()
            if name != choice.chosen and name not in choice.passed_over
        }
        return Choice(choice.chosen, choice.passed_over | others)

    @classmethod
    def _choose(cls, bundle: ConfigBundle[Any], backend: str | None) -> Choice:
        cls.associated_class()
        if not isinstance(bundle, ConfigBundle):
            raise TypeError(
                f"Expected a ConfigBundle(name, config), found {type(bundle).__name__}."
            )
        name = bundle.name
        if name == AUTO:
            names = cls._auto_candidates() if backend is None else cls.names(backend)
        elif cls._entry(name) is not None:
            reason = selection.unsupported_reason(cls._load(name), bundle.config)
            return Choice(None, {name: reason}) if reason else Choice(name, {})
        elif cls.key and _is_backend(name):
            names = cls.names(name)
        else:
            offered = [AUTO, *cls.names()]
            if (meant := normalize_key(name, [*offered, *map(_backend_of, offered)])) != name:
                return cls._choose(bundle.model_copy(update={"name": meant}), backend)
            known = format_choices(name, offered)
            raise KeyError(f"{cls.__name__} has no implementation {name!r}. {known}")
        return selection.select_best(names, cls._load, bundle.config)

    @classmethod
    def _auto_candidates(cls) -> list[str]:
        return cls.names()

    @classmethod
    def _declared(cls, backend: str) -> Mapping[str, Entry]:
        offered = discovery.get_backend(backend)._implementations.get(cls.key or "", {})
        return {f"{backend}.{name}": path for name, path in offered.items()}

    @classmethod
    def _entry(cls, name: str) -> Entry | None:
        if name in cls.registry:
            return cls.registry[name]
        backend = _backend_of(name)
        return cls._declared(backend).get(name) if cls.key and _is_backend(backend) else None

    @classmethod
    def _load(cls, name: str) -> type[ModuleBase]:
        entry = cls._entry(name)
        if isinstance(entry, str):
            declared = discovery.loaded.get(backend := _backend_of(name))
            entry = import_object(entry, backend or name, declared._packages if declared else {})
        return cls._check_class(entry)

    @classmethod
    def _check_class(cls, candidate: object) -> type[ModuleBase]:
        interface = cls.associated_class()
        if not (isinstance(candidate, type) and issubclass(candidate, interface)):
            raise TypeError(
                f"{cls.__name__} takes subclasses of {interface.__name__}, found {candidate!r}."
            )
        if abstract := sorted(getattr(candidate, "__abstractmethods__", ())):
            raise TypeError(f"{candidate.__name__} is abstract. Define {', '.join(abstract)}.")
        return candidate

    @classmethod
    def _register(cls, name: object, entry: Entry, replace: bool) -> None:
        if not isinstance(name, str) or name != name.strip() or name in ("", AUTO):
            raise ValueError(f'Expected a name without spaces, other than "auto", found {name!r}.')
        declared = cls._entry(name)  # May import a plugin, which may register: not under the lock.
        with _register_lock:
            existing = cls.registry.get(name, declared)
            if existing is not None and not replace and not _is_lazy_entry_for(existing, entry):
                raise ValueError(
                    f"{cls.__name__} already has {name!r}: {qualified_name(existing)}. "
                    "Choose another name, or pass replace=True."
                )
            cls.registry[name] = entry


def _backend_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_backend(name: str) -> bool:
    # Listing the plugins reads every distribution, so that comes last.
    known = name in discovery.BUILT_IN or name in discovery.loaded
    return known or (bool(name) and name in discovery.backends())


def _is_lazy_entry_for(existing: Entry, entry: Entry) -> bool:
    """Whether ``existing`` is a path to the class ``entry``, which registers itself on import."""
    if not isinstance(existing, str) or isinstance(entry, str):
        return False
    package, _, name = existing.rpartition(".")
    return name == entry.__name__ and qualified_name(entry).startswith(f"{package}.")
