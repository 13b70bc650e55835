"""Python processes that are forked from a server with torch loaded, which saves seconds on each.

multiprocessing's own fork server does not serve here: it has one hash seed, where ranks must
differ in theirs; its children cannot use it in turn; and they skip the handlers of ``atexit``.
"""

import atexit
import contextlib
import gc
import importlib.util
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from functools import cache
from multiprocessing.connection import Client, Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from unittest.mock import patch

from tests.support.accelerator import add_simulated_device

FOLDER = "BACKENDMAP_TEST_FORKSERVERS"
# Each gives a set of placements another order. Rank r has the one at r % 4.
HASH_SEEDS = (1, 7, 13, 6)
# No framework that backendmap or a plugin patches, starts or must find absent.
PRELOADED = (
    "backendmap.adapters",
    "backendmap.checkpoint",
    "backendmap.parallel",
    "hypothesis",
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
)
_SERVE = f"import sys, {__name__} as server; server.serve(int(sys.argv[1]))"


@contextlib.contextmanager
def servers():
    """Serve this process and all that it starts. A server loads nothing until it is asked."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.environ[FOLDER] = folder
        stack.callback(os.environ.pop, FOLDER)
        for seed in HASH_SEEDS:
            with socket.create_server(f"{folder}/{seed}", family=socket.AF_UNIX) as listener:
                server = subprocess.Popen(
                    [sys.executable, "-u", "-c", _SERVE, str(listener.fileno())],
                    env={**os.environ, "PYTHONHASHSEED": str(seed), "OMP_NUM_THREADS": "1"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    cwd=Path(__file__).parents[2],
                )
            stack.enter_context(server)
            stack.callback(server.kill)
        yield


class Forked:
    """As much of ``subprocess.Popen`` as the tests and ``launch`` use, in a session of its own."""

    def __init__(self, arguments, env, cwd=None, stdout=1, stderr=2, seed=HASH_SEEDS[0]):
        self.arguments, self.returncode = arguments, None
        self._line = Client(f"{os.environ[FOLDER]}/{seed}")
        self._line.send((arguments, env, os.path.abspath(cwd or ".")))
        read, write = os.pipe()
        for descriptor in (read, stdout, stderr):
            send_handle(self._line, descriptor, None)
        os.close(read)
        self.stdin = os.fdopen(write, "wb")
        self.pid = self._line.recv()

    def poll(self, timeout=0):
        if self.returncode is None and self._line.poll(timeout):
            with self._line:
                self.returncode = self._line.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.arguments, timeout)
        return self.returncode


def kill(pid):
    """End a forked process and what it started. At first it has no group of its own."""
    for send in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            send(pid, signal.SIGKILL)


@cache
def _wait_until_loaded(seed):
    process = Forked(["-c", ""], dict(os.environ), seed=seed)
    process.stdin.close()
    process.wait()


def spawn_rank(folder, environment):
    """Takes the place of the launcher's ``_spawn``."""
    from backendmap.distributed.launcher import _BOOT

    seed = HASH_SEEDS[int(environment["RANK"]) % len(HASH_SEEDS)]
    arguments = ["-c", _BOOT, json.dumps(list(map(str, sys.path))), folder]
    environment = {**environment, "PYTHONHASHSEED": str(seed)}
    if FOLDER in os.environ:
        # Or the first rank's timeout would run while the servers of the others load.
        for each in HASH_SEEDS[: int(environment["WORLD_SIZE"])]:
            _wait_until_loaded(each)
        return Forked(arguments, environment, seed=seed)
    options = {"env": environment, "stdin": subprocess.PIPE, "start_new_session": True}
    return subprocess.Popen([sys.executable, "-u", *arguments], **options)


def serve(descriptor):
    listener = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # With more ranks than cores, a gloo thread that interrupts the holder of its lock spins.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # The first handler runs last.
    atexit.register(_skip_teardown, succeeded := threading.Event())
    # Its input ends when the tests do, however they do.
    while sys.stdin not in wait([listener, sys.stdin]):
        line = Connection(listener.accept()[0].detach())
        _preload()
        if not os.fork():
            listener.close()
            _execute(*_fork_and_report(line))
            return succeeded.set()
        line.close()


def _skip_teardown(succeeded):
    """Freeing the modules would copy the server's pages, which takes a second in each process."""
    if succeeded.is_set():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _preload():
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _load_torchao()
    for name in PRELOADED:
        if importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    if importlib.util.find_spec("trl"):  # Then all that the trainer needs is there too.
        importlib.import_module("transformers.trainer")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)


def _load_torchao():
    """transformers imports torchao's MX kernels, which start CUDA. No fork could use it then."""
    import torch
    from torch.utils._triton import has_triton

    if "torchao" not in sys.modules and torch.version.cuda and importlib.util.find_spec("torchao"):
        importlib.import_module("torchao")
        with patch.object(torch.cuda, "is_available", lambda: False):
            importlib.import_module("torchao.prototype.mx_formats")
        has_triton.cache_clear()


def _fork_and_report(line):
    """Return in a new process. This one stays to tell the client its id and how it ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request = line.recv()
    for number in range(3):
        os.dup2(descriptor := recv_handle(line), number)
        os.close(descriptor)
    if not (child := os.fork()):
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        line.close()
        return request
    os.closerange(0, 3)
    with contextlib.suppress(BrokenPipeError):
        line.send(child)
    # A child that is paused could not notice that the client has died.
    if line in wait([line, os.pidfd_open(child)]):
        kill(child)
    with contextlib.suppress(BrokenPipeError):
        line.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def _execute(arguments, env, cwd):
    """Do what ``python *arguments`` would."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    add_simulated_device()
    # Equal random states on all ranks would hide faults.
    sys.modules["torch"].seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    first, *rest = arguments
    own = cwd if first in ("-c", "-m") else os.path.dirname(os.path.abspath(first))
    given = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = [own, *given, *(entry for entry in sys.path[1:] if entry not in inherited)]
    importlib.import_module("backendmap.distributed.launcher")._spawn = spawn_rank
    if first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        exec(rest[0], vars(sys.modules["__main__"]))
    elif first == "-m":
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = arguments
        runpy.run_path(first, run_name="__main__")
