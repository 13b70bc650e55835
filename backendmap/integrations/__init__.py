"""What backendmap knows of other libraries. Lower layers reach it through ``Integration``."""

from collections.abc import Callable, Mapping
from importlib import import_module


def _export_lazily(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's ``__getattr__`` and ``__dir__``. ``homes`` has each name's module."""

    def get(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return get, lambda: sorted({*vars(import_module(package)), *homes})
