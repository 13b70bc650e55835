"""Finds out whether a package has installed an older NCCL over that of a CUDA build of torch.

NVIDIA's wheels for each CUDA version all own the same file, and BMTrain requires the one for
CUDA 11. Nothing here imports torch, which may be what fails.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib_metadata import Distribution

_SONAME = "libnccl.so.2"
_LIBRARY = f"nvidia/nccl/lib/{_SONAME}"
_REINSTALL = "pip install --force-reinstall"


def check_loaded(device_type: str) -> None:
    """Raise if torch runs on a replaced NCCL. Only warn if the ranks will not use it."""
    if (problem := describe_loaded()) is None:
        return
    if device_type == "cuda":
        raise RuntimeError(problem)
    warnings.warn(problem, RuntimeWarning, stacklevel=4)


def describe_loaded() -> str | None:
    """Return the cause and the cure if this process has loaded a replaced NCCL, or else None."""
    loaded = _get_loaded_version()
    own = _find_torchs_wheel() if loaded else None
    other = own and _find_overwriting_wheel(own)
    # The user may have put yet another library first, with LD_PRELOAD or LD_LIBRARY_PATH.
    if own and other and _parse_version(other) == loaded:
        return _describe_overwritten(own, other)
    return None


def explain_import_error(error: BaseException) -> str:
    """Return the text to add to an import's error: the cause and the cure, if that is NCCL."""
    if not re.search(rf"undefined symbol: nccl|{_SONAME}: cannot open", str(error)):
        return ""
    own = _find_torchs_wheel()
    if own and (other := _find_overwriting_wheel(own)):
        return f". {_describe_overwritten(own, other)}"
    if own and not _locate(own).exists():
        return f". torch's NCCL is gone, as after uninstalling another one. {_describe_cure(own)}"
    pin = f"=={torch.version}" if (torch := _find("torch")) else ""
    return (
        ". torch finds an older NCCL than its own, or none. Take any other out of LD_PRELOAD and "
        f"LD_LIBRARY_PATH, or run: {_REINSTALL} torch{pin}"
    )


def _describe_overwritten(own: Distribution, other: Distribution) -> str:
    return f"{other.name} has installed an older NCCL over torch's. {_describe_cure(own)}"


def _describe_cure(own: Distribution) -> str:
    return f"Run: {_REINSTALL} --no-deps {own.name}=={own.version}"


def _find(name: str) -> Distribution | None:
    from importlib_metadata import distributions  # Slow, and of no use to a build without NCCL.

    found: Any = next(iter(distributions(name=name)), None)
    return found


def _get_loaded_version() -> tuple[int, ...] | None:
    if sys.platform != "linux":
        return None
    code = ctypes.c_int()
    try:
        ctypes.CDLL(_SONAME, os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code))
    except (OSError, AttributeError):
        return None
    return code.value // 10000, code.value // 100 % 100, code.value % 100


def _find_torchs_wheel() -> Distribution | None:
    """Return the NCCL wheel that torch requires. A CPU, conda or container build has none."""
    torch = _find("torch")
    for requirement in (torch and torch.requires) or ():
        if name := re.match(r"nvidia[-_]nccl[\w-]*", requirement):
            return _find(name[0])
    return None


def _find_overwriting_wheel(own: Distribution) -> Distribution | None:
    """Return the older wheel whose library is in the place of this one's, if there is one."""
    library = _locate(own)
    # The size tells the wheels' libraries apart. A hash would read 200 MB.
    if not library.exists() or (size := library.stat().st_size) == _get_recorded_size(own):
        return None
    for folder in Path(str(own.locate_file(""))).glob("nvidia_nccl*.dist-info"):
        other = own.at(folder)
        if _get_recorded_size(other) == size and _parse_version(other) < _parse_version(own):
            return other
    return None


def _locate(wheel: Distribution) -> Path:
    return Path(str(wheel.locate_file(_LIBRARY)))


def _get_recorded_size(wheel: Distribution) -> int | None:
    return next((file.size for file in wheel.files or () if str(file) == _LIBRARY), None)


def _parse_version(wheel: Distribution) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", wheel.version)[:3]))
