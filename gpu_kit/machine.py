"""Computes on the accelerator, and describes this machine in the file that the argument names."""

import os
import platform
import sys
from pathlib import Path


def describe() -> str:
    import torch
    import transformers

    import backendmap
    from tests.support.accelerator import ACCELERATOR

    if not torch.accelerator.is_available():
        sys.exit(f"torch {torch.__version__} sees no accelerator.")
    torch.ones(1, device=ACCELERATOR).item()
    name = getattr(torch.get_device_module(ACCELERATOR), "get_device_name", lambda: ACCELERATOR)()
    facts = [f"{torch.accelerator.device_count()} {name}", f"{len(os.sched_getaffinity(0))} cores"]
    facts += [f"Python {platform.python_version()}"]
    facts += [f"{each.__name__} {each.__version__}" for each in (torch, transformers, backendmap)]
    if ACCELERATOR == "cuda":
        facts += [f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"]
    if ACCELERATOR == "sim":
        facts += ["**a simulated device, whose figures mean nothing**"]
    return ", ".join(facts)


def describe_in_a_fork(file: str) -> None:
    """Fail if an import has started the accelerator in the fork server, which spoils its forks."""
    from tests.support import forkserver, processes

    with forkserver.servers():
        processes.run("-m", "gpu_kit.machine", file, fork=True)


if __name__ == "__main__":
    if sys.argv[2:] == ["--fork"]:
        describe_in_a_fork(sys.argv[1])
    else:
        Path(sys.argv[1]).write_text(describe())
