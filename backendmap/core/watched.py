"""A dict that tells its owner which keys were changed."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any


class WatchedDict(dict[str, "Any"]):
    """Calls ``changed(key)`` after each edit, so that answers derived from it can be dropped."""

    __slots__ = ("_changed",)

    def __init__(self, items: Mapping[str, Any], changed: Callable[[str], None]) -> None:
        super().__init__(items)
        self._changed = changed

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _watched(edit: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: WatchedDict, /, *args: Any, **kwargs: Any) -> Any:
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
    setattr(WatchedDict, _name, _watched(getattr(dict, _name)))
