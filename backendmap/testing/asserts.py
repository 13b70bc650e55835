"""Assertions whose failure says what is wrong. They run under ``python -O`` too."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

import backendmap as bm


class Violation(AssertionError):
    """A broken backend contract. The message is complete, so it is shown without a traceback."""


def require(condition: object, message: str) -> None:
    """Raise `Violation` with ``message`` unless ``condition`` holds."""
    if not condition:
        raise Violation(message)


def is_close(found: object, expected: torch.Tensor, tolerance: float = 0.0) -> bool:
    """Whether no element is off by more than ``tolerance`` times the largest expected one."""
    if not isinstance(found, torch.Tensor) or found.shape != expected.shape:
        return False
    largest = expected.abs().max().item() if expected.numel() else 0
    return bool((_abs_difference(found, expected) <= tolerance * largest).all())


def require_close(found: object, expected: torch.Tensor, tolerance: float, message: str) -> None:
    """Raise `Violation` with ``message`` and the mismatch, unless `is_close` holds."""
    if not isinstance(found, torch.Tensor):
        detail = f"Expected a tensor, found {type(found).__name__}."
    elif found.shape != expected.shape:
        detail = f"Expected the shape {tuple(expected.shape)}, found {tuple(found.shape)}."
    elif is_close(found, expected, tolerance):
        return
    else:
        difference = _abs_difference(found, expected).max()
        detail = (
            f"It is off by up to {difference:.3g}, in values of up to {expected.abs().max():.3g}."
        )
    raise Violation(f"{message} {detail}")


def is_near(found: torch.Tensor, expected: torch.Tensor, error: float) -> bool:
    """Whether a quantised tensor is within a relative error, by norm. 0 demands equality."""
    if not error or found.shape != expected.shape:
        return is_close(found, expected)
    return bool(_abs_difference(found, expected).norm() <= error * expected.double().norm().item())


def _abs_difference(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (found.detach().cpu().double() - expected.detach().cpu().double()).abs()


@contextmanager
def lossy_writes() -> Iterator[None]:
    """Silence `LossyWriteWarning` within the context."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bm.LossyWriteWarning)
        yield
