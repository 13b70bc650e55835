"""The CPU as BMTrain's device: opt-in, and visible only to BMTrain and ModelCenter.

Their modules get their own ``torch``, on which "cuda" means the CPU, and their own NCCL binding.
The four CUDA members of tensors and storages that they use check who is asking.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial, wraps
from inspect import getattr_static, isbuiltin
from types import SimpleNamespace
from typing import Any

import bmtrain as bmt
import torch

from backendmap.backends.bmt import rendezvous
from backendmap.backends.bmt.gloo import GlooBinding

_PACKAGES = ("bmtrain", "model_center")
_enabled = False


def is_enabled() -> bool:
    return _enabled


def enable(timeout: timedelta) -> None:
    """Collective: make BMTrain compute on the CPU, for the rest of this process's life."""
    global _enabled
    if _enabled:
        return
    if importlib.util.find_spec("model_center"):
        # Now, because its layers name the device too. Its models reach it only through them.
        importlib.import_module("model_center.layer")
    vars(sys.modules["bmtrain.init"])["dist"], store = rendezvous.make_rendezvous(timeout)
    binding = GlooBinding(store, timeout)
    stand_ins = {id(torch): _Torch(), id(bmt.C): binding}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _PACKAGES and module is not None:
            names = vars(module)
            names.update({k: stand_ins[id(v)] for k, v in names.items() if id(v) in stand_ins})
    _ByCaller.install(torch.Tensor, "is_cuda", lambda _: True)
    _ByCaller.install(torch.Tensor, "cuda", lambda tensor: lambda *_, **__: tensor)
    _ByCaller.install(torch.Tensor, "record_stream", lambda _: _nothing)
    _ByCaller.install(torch.TypedStorage, "is_cuda", lambda _: True)
    _enabled = True


def _nothing(*_: Any, **__: Any) -> None:
    return None


class _ByCaller:
    """An attribute that has another value for code in BMTrain and ModelCenter."""

    def __init__(self, honest: Any, pretended: Callable[[Any], Any]) -> None:
        self._honest, self._pretended = honest, pretended

    @classmethod
    def install(cls, owner: type, name: str, pretended: Callable[[Any], Any]) -> None:
        setattr(owner, name, cls(getattr_static(owner, name), pretended))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__") or ""
        if instance is not None and caller.partition(".")[0] in _PACKAGES:
            return self._pretended(instance)
        return self._honest.__get__(instance, owner)


class _Queue:
    """A stream or an event. Work on the CPU is done when its call returns, so none waits."""

    cuda_stream = 0
    __init__ = synchronize = wait_stream = wait_event = record = wait = _nothing

    def record_event(self, event: _Queue | None = None) -> _Queue:
        return event or _Queue()


class _Cuda:
    Stream = Event = current_stream = _Queue
    set_device = synchronize = staticmethod(_nothing)
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    stream = nullcontext

    def current_device(self) -> str:
        return "cpu"

    def __getattr__(self, name: str) -> Any:
        if name.endswith(("Storage", "Tensor")):
            return getattr(torch, name)
        raise AttributeError(f'BMTrain wants torch.cuda.{name}, which device="cpu" does not offer.')


class _Torch:
    cuda = _Cuda()
    random = SimpleNamespace(fork_rng=lambda devices, **rest: torch.random.fork_rng([], **rest))

    def __getattr__(self, name: str) -> Any:
        member = getattr(torch, name)
        if isbuiltin(member):
            member = wraps(member)(partial(_on_cpu, member))
        setattr(self, name, member)
        return member


def _on_cpu(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if str(kwargs.get("device")).startswith("cuda"):
        kwargs["device"] = "cpu"
    kwargs.pop("pin_memory", None)
    return function(*args, **kwargs)
