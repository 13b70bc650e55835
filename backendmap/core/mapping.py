"""BackendMapping: a backend's classes by kind."""

from __future__ import annotations

from collections.abc import Mapping
from sys import modules

from backendmap.core.backend import normalize_kind
from backendmap.core.discovery import NATIVE_BACKEND, get_backend, import_required
from backendmap.core.imports import import_object, qualified_name
from backendmap.core.kinds import LAYERS
from backendmap.core.messages import format_choices
from backendmap.core.type_check import ClassMatch, mro_distance

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

# Some frameworks make a class for each module, and a cache must not keep them all alive.
_CACHED_CLASSES = 4096


class BackendMapping(Mapping[str, type]):
    """Maps a kind such as ``"linear"`` to a backend's class, which is imported on first use.

    Args:
        backend: the name of a built-in backend ("hf", "bmt") or of an installed plugin.

    Attributes:
        backend: the backend's name.
        backend_mapping: the dotted path of each kind. Assigning to a kind replaces its classes.
        registered: the class of each kind that is loaded so far.

    Raises:
        ValueError: no backend has this name.
        PluginError: its plugin is broken or stale, or two distributions claim the name.

    Examples:
        ```python
        import torch
        from backendmap import BackendMapping

        mapping = BackendMapping("hf")
        layer = mapping.build("linear", in_features=4, out_features=8)
        assert mapping["linear"] is torch.nn.Linear
        assert mapping.kind_of(layer) == "linear"
        ```
    """

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._declared = declared = get_backend(backend)
        self._native = BackendMapping(NATIVE_BACKEND) if declared._wraps else None
        self._paths = _ObservedDict(
            {kind: qualified_name(target) for kind, target in declared._classes.items()},
            self._on_path_change,
        )
        # Classes that were passed as objects, and so may have no importable path.
        self._given = {kind: c for kind, c in declared._classes.items() if isinstance(c, type)}
        self._registered = _ObservedDict(self._given, self._on_class_change)
        self._also: dict[str, tuple[str | type, ...]] = dict(declared._also)
        self._clear_caches()

    @property
    def backend_mapping(self) -> dict[str, str]:
        return self._paths

    @backend_mapping.setter
    def backend_mapping(self, paths: Mapping[str, str]) -> None:
        _assign(self._paths, paths)

    @property
    def registered(self) -> dict[str, type]:
        return self._registered

    @registered.setter
    def registered(self, classes: Mapping[str, type]) -> None:
        _assign(self._registered, classes)

    def load(self, model_type: str) -> type:
        """Return the canonical class of a kind, importing it if need be.

        Args:
            model_type: the kind, such as "linear".

        Returns:
            The class, which is then cached in ``registered``.

        Raises:
            KeyError: the backend has no such kind.
            BackendNotInstalledError: the class's package is not installed.
            BackendImportError: the package is installed, but fails to import.
            TypeError: the kind's dotted path names something other than a class.
        """
        if model_type in self._registered:
            return self._registered[model_type]
        path = qualified_name(self._path(model_type))
        cls = import_object(path, self.backend, self._declared._packages)
        if not isinstance(cls, type):
            raise TypeError(
                f"Backend {self.backend!r} maps {model_type!r} to {path}, "
                f"which is a {type(cls).__name__}. Name a class."
            )
        dict.__setitem__(self._registered, model_type, cls)
        self._clear_caches()
        return cls

    def check_type(self, module: object, expect_type: str) -> bool:
        """Whether ``module`` is an instance of any class of a kind. Never imports.

        Args:
            module: any object, usually a module or a parameter.
            expect_type: the kind, such as "linear".

        Returns:
            True for an instance of one of the kind's classes, or of a subclass.

        Raises:
            KeyError: the backend has no such kind.
        """
        try:
            answer = self._answers[expect_type][type(module)]
        except KeyError:
            pass
        else:
            if answer is True:
                return True
            if callable(answer):
                return answer(module)
            # A miss is stored as the number of imported modules: an import may invalidate it.
            if answer == len(modules):
                return False
        return self._check_uncached(module, expect_type)

    def _check_uncached(self, obj: object, kind: str) -> bool:
        answers, imported = self._answers, len(modules)
        own = self._match(type(obj), kind)
        matches = [own, *self._native_matches(obj, kind)]
        tests = [test for match in matches for _, test in match.tests]
        known = trim_cache(answers.setdefault(kind, {}))
        if any(match.base is not None for match in matches):
            known[type(obj)] = True
            return True
        if not tests and all(match.settled for match in matches):
            known[type(obj)] = imported
        elif len(tests) == 1 and all(match.complete for match in matches):
            known[type(obj)] = tests[0]
        return any(test(obj) for test in tests)

    def kind_of(self, obj: object) -> str | None:
        """Return the most specific kind of ``obj`` in this backend, or None. Never imports.

        Args:
            obj: any object, usually a module or a parameter.

        Returns:
            The kind whose class is nearest in the MRO; "module" only if no other kind matches.
        """
        kinds = [kind for kind in self._paths if self.check_type(obj, kind)]
        if len(kinds) > 1 and "module" in kinds:
            kinds.remove("module")
        if len(kinds) > 1:
            kinds.sort(
                key=lambda kind: min(mro_distance(type(obj), b) for b in self._bases(obj, kind))
            )
        return kinds[0] if kinds else None

    def register(self, kind: str, target: str | type) -> None:
        """Make ``target`` the canonical class of ``kind``, in this mapping only.

        Classes that were of that kind still pass ``check_type``.

        Args:
            kind: an existing kind, or a new one.
            target: a class, or its dotted path, which is imported on first use.

        Raises:
            TypeError: ``kind`` is not a non-empty string, or ``target`` is no class or string.
            ValueError: the dotted path is malformed.
        """
        path = qualified_name(target)
        former = self._targets(kind) if normalize_kind(kind) in self._paths else ()
        self._paths[kind] = path
        if isinstance(target, type):
            self._registered[kind] = target
        self._also[kind] = former
        self._clear_caches()

    def build(self, kind: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return a new, initialised layer. The arguments are those of torch.nn's class.

        The backend's best implementation in ``backendmap.registry`` builds it. A class that was
        registered on this mapping, or comes from a names-only plugin, gets the arguments unchanged.

        Args:
            kind: the kind of layer, such as "linear".
            *args: positional arguments of the torch.nn class.
            **kwargs: keyword arguments of the torch.nn class. In addition, ``implementation``
                names the implementation to use, and ``implementation_config`` holds its options.

        Returns:
            The backend's layer.

        Raises:
            KeyError: the backend has no such kind, or no such implementation.
            ValueError: the implementation does not support the arguments, or an option is invalid.
            BackendNotInstalledError: the backend's package is not installed.
            BackendImportError: the package is installed, but fails to import.
        """
        cls = self.load(kind)
        declared = self._declared
        replaced = declared._classes.get(kind) != self._targets(kind)[0]
        if replaced or not declared._implementations or kind not in LAYERS:
            return cls(*args, **kwargs)
        return import_required("backendmap.registry.layers.build")(
            self.backend, kind, *args, **kwargs
        )

    def _path(self, kind: str) -> str:
        if kind not in self._paths:
            known = format_choices(kind, list(self._paths))
            raise KeyError(f"Backend {self.backend!r} has no kind {kind!r}. {known}")
        return self._paths[kind]

    def _targets(self, kind: str) -> tuple[str | type, ...]:
        return self._given.get(kind) or qualified_name(self._path(kind)), *self._also.get(kind, ())

    def _match(self, cls: type, kind: str) -> ClassMatch:
        matches, imported = self._matches, len(modules)
        imported_then, match = matches.get((cls, kind), (0, None))
        if match is None or imported_then != imported:
            match = ClassMatch(cls, kind, self._targets(kind), self._declared._decide)
            if match.settled:
                trim_cache(matches)[cls, kind] = imported, match
        return match

    def _native_matches(self, obj: object, kind: str) -> list[ClassMatch]:
        """Return the native backend's match, if ``obj`` is a torch layer subclassed by this one."""
        native = self._native
        if native is None or kind in ("module", "parameter") or kind not in native:
            return []
        if "module" not in self._paths or not self.check_type(obj, "module"):
            return []
        return [native._match(type(obj), kind)]

    def _bases(self, obj: object, kind: str) -> list[type]:
        """Return the classes through which ``obj`` is of this kind."""
        matches = [self._match(type(obj), kind), *self._native_matches(obj, kind)]
        return [base for match in matches if (base := match.base_of(obj)) is not None]

    def _clear_caches(self) -> None:
        # New dicts, so that a check under way in another thread fills the old ones.
        self._matches: dict[tuple[type, str], tuple[int, ClassMatch]] = {}
        self._answers: dict[str, dict[type, Any]] = {}

    def _on_path_change(self, kind: str) -> None:
        dict.pop(self._registered, kind, None)
        self._given.pop(kind, None)
        self._also.pop(kind, None)
        self._clear_caches()

    def _on_class_change(self, kind: str) -> None:
        self._given.pop(kind, None)
        if kind in self._registered:
            self._given[kind] = self._registered[kind]
        self._clear_caches()

    def __getitem__(self, kind: str) -> type:
        return self.load(kind)

    def __contains__(self, kind: object) -> bool:
        return kind in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, BackendMapping):
            return self.__reduce__() == other.__reduce__()
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self.backend)

    def __reduce__(self) -> tuple[Any, ...]:
        # Loaded classes stay out, or unpickling would import their framework.
        return type(self), (self.backend,), (dict(self._paths), self._given, self._also)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        paths, given, also = state
        self.backend_mapping = paths
        self.registered = given
        self._also = dict(also)
        self._clear_caches()

    def __repr__(self) -> str:
        return f"BackendMapping({self.backend!r})"


def _assign(target: dict[str, Any], items: Mapping[str, Any]) -> None:
    for key in target.keys() - items.keys():
        del target[key]
    target.update(items)


def trim_cache(cache: dict[Any, Any]) -> dict[Any, Any]:
    """Empty a cache that is keyed by class if it is full, and return it."""
    if len(cache) >= _CACHED_CLASSES:
        cache.clear()
    return cache


class _ObservedDict(dict[str, "Any"]):
    """A dict that calls ``changed(key)`` after each edit, so that caches can be cleared."""

    __slots__ = ("_changed",)

    def __init__(self, items: Mapping[str, Any], changed: Callable[[str], None]) -> None:
        super().__init__(items)
        self._changed = changed

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _observe(edit: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: _ObservedDict, /, *args: Any, **kwargs: Any) -> Any:
        before = dict(self)
        try:
            return edit(self, *args, **kwargs)
        finally:
            for key in {*before, *self}:
                if before.get(key) != self.get(key):
                    self._changed(key)

    return method


for _name in (
    "__delitem__",
    "__ior__",
    "__setitem__",
    "clear",
    "pop",
    "popitem",
    "setdefault",
    "update",
):
    setattr(_ObservedDict, _name, _observe(getattr(dict, _name)))
