"""Runs BMTrain on the CPU. The emulation is opt-in, and visible only to BMTrain and ModelCenter.

Their modules get their own ``torch``, on which "cuda" means the CPU, and their own NCCL binding.
The four CUDA members of tensors and storages that they use are patched to check their caller.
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


def cuda() -> Any:
    """Return the ``torch.cuda`` that BMTrain sees."""
    return _TorchProxy.cuda if _enabled else torch.cuda


def enable(timeout: timedelta) -> None:
    """Collective: make BMTrain compute on the CPU, for the rest of this process's life."""
    global _enabled
    if _enabled:
        return
    if importlib.util.find_spec("model_center"):
        # Imported now to be patched: its layers name "cuda", and its models only use its layers.
        importlib.import_module("model_center.layer")
    vars(sys.modules["bmtrain.init"])["dist"], store = rendezvous.make_rendezvous(timeout)
    binding = GlooBinding(store, timeout)
    replacements = {id(torch): _TorchProxy(), id(bmt.C): binding}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _PACKAGES and module is not None:
            names = vars(module)
            names.update(
                {k: replacements[id(v)] for k, v in names.items() if id(v) in replacements}
            )
    _CallerPatch.install(torch.Tensor, "is_cuda", lambda _: True)
    _CallerPatch.install(torch.Tensor, "cuda", lambda tensor: lambda *_, **__: tensor)
    _CallerPatch.install(torch.Tensor, "record_stream", lambda _: _noop)
    _CallerPatch.install(torch.TypedStorage, "is_cuda", lambda _: True)
    _enabled = True


def _noop(*_: Any, **__: Any) -> None:
    return None


class _CallerPatch:
    """A descriptor that gives BMTrain and ModelCenter a patched value, and others the original."""

    def __init__(self, original: Any, patched: Callable[[Any], Any]) -> None:
        self._original, self._patched = original, patched

    @classmethod
    def install(cls, owner: type, name: str, patched: Callable[[Any], Any]) -> None:
        setattr(owner, name, cls(getattr_static(owner, name), patched))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__") or ""
        if instance is not None and caller.partition(".")[0] in _PACKAGES:
            return self._patched(instance)
        return self._original.__get__(instance, owner)


class _FakeStream:
    """A no-op CUDA stream or event. CPU work is done when its call returns, so nothing waits."""

    cuda_stream = 0
    __init__ = synchronize = wait_stream = wait_event = record = wait = _noop

    def record_event(self, event: _FakeStream | None = None) -> _FakeStream:
        return event or _FakeStream()


class _FakeCuda:
    """The ``torch.cuda`` that BMTrain sees."""

    Stream = Event = current_stream = _FakeStream
    set_device = synchronize = staticmethod(_noop)
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    stream = nullcontext

    def current_device(self) -> str:
        return "cpu"

    def __getattr__(self, name: str) -> Any:
        if name.endswith(("Storage", "Tensor")):
            return getattr(torch, name)
        raise AttributeError(f'BMTrain wants torch.cuda.{name}, which device="cpu" does not offer.')


class _TorchProxy:
    """The ``torch`` that BMTrain sees."""

    cuda = _FakeCuda()
    random = SimpleNamespace(fork_rng=lambda devices, **rest: torch.random.fork_rng([], **rest))

    def __getattr__(self, name: str) -> Any:
        member = getattr(torch, name)
        if isbuiltin(member):
            member = wraps(member)(partial(_call_on_cpu, member))
        setattr(self, name, member)
        return member


def _call_on_cpu(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if str(kwargs.get("device")).startswith("cuda"):
        kwargs["device"] = "cpu"
    kwargs.pop("pin_memory", None)
    return function(*args, **kwargs)
