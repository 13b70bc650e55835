"""A simulated accelerator, "sim", which `register` adds to torch as an out-of-tree device.

Its tensors are ordinary tensors that ``torch.accelerator`` reports, and its collectives are the
backend "simccl". The CPU's kernels compute. As on a GPU: mixing devices raises, each thread has a
current device, there is a separate random generator, the backward pass runs on another thread,
collectives refuse host and non-contiguous tensors, and their results are not there until awaited.
Nor is a non-blocking copy to the host, until the host waits or has launched 1,024 more kernels.
It has one stream, so it shows no race, and says nothing of speed or of CUDA's own kernels.
"""

import collections
import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import types
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock

from tests.support.accelerator import VARIABLE

_SOURCE = Path(__file__).with_name("device.cpp")


@functools.cache
def build():
    """Compile device.cpp, once for each version of it and of torch. Needs g++ and ninja."""
    from torch.utils import cpp_extension

    versions = f"{torch.__version__} {sys.implementation.cache_tag}".encode()
    name = f"simdevice_{zlib.crc32(versions + _SOURCE.read_bytes()):08x}"
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    folder = Path(root, name)
    folder.mkdir(parents=True, exist_ok=True)
    # torch's own lock outlives a killed build, and loading would register the device here.
    with FileLock(folder / "build.lock"):
        if not (folder / "done").exists():
            (folder / "lock").unlink(missing_ok=True)
            _compile(name, folder)
            (folder / "done").touch()
    return folder / f"{name}.so"


def _compile(name, folder):
    code = (
        "import sys; from torch.utils.cpp_extension import load; "
        "load(sys.argv[1], [sys.argv[2]], ['-O0'], build_directory=sys.argv[3])"
    )
    path = os.environ["PATH"] + os.pathsep + os.path.dirname(sys.executable)  # For ninja.
    env = {**os.environ, "PATH": path, "PYTHONPATH": os.pathsep.join(sys.path), VARIABLE: ""}
    subprocess.run([sys.executable, "-c", code, name, _SOURCE, folder], env=env, check=True)


@functools.cache
def _native():
    library = build()
    spec = importlib.util.spec_from_file_location(library.stem, library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def reset():
    """Set the counts to zero, and the peak to what is held now."""
    _native().reset()


def counts():
    """Return what this process has done on the device since `reset`.

    ``host_syncs`` are waits for a result, and ``uploads`` are blocking copies from the host, for
    which CUDA waits too. ``collectives`` and ``bytes_sent`` count each call and its input; so do
    ``all_reduce`` and ``all_reduce_bytes``, and likewise each other kind. The rest are
    ``kernels``, ``peak_bytes``, ``bytes_held`` now, and ``syncs_with_work_queued``: those of the
    ``host_syncs`` that wait for an earlier event, and so do not leave the device idle.
    """
    return collections.Counter(_native().counts())


def _index(device):
    return device if device is None or isinstance(device, int) else torch.device(device).index


@functools.cache
def register():
    """Make "sim" this process's accelerator, for good. Call it before any backward pass."""
    native = _native()
    generator = native.generator()
    module = types.ModuleType("torch.sim")
    # No more than torch itself asks of a device module.
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        # Without it, torch 2.11 never takes the device for started, and skips `synchronize`.
        _lazy_init=lambda: None,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: native.device_count,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(_index(device)),
        stream=lambda stream: contextlib.nullcontext(),
        Stream=lambda *args, **kwargs: torch.Stream("sim"),
        Event=lambda *args, **kwargs: torch.Event("sim"),
        current_stream=lambda device=None: torch.Stream("sim"),
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
    )
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", module)
    dist.Backend.register_backend(
        "simccl",
        lambda *arguments: native.collectives(dist.ProcessGroupGloo(*arguments)),
        devices=["sim"],
    )
