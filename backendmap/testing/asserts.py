"""Comparisons whose failure says what is wrong. They hold under ``python -O`` too."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

import backendmap as bm


class Violation(AssertionError):
    """A broken contract. Its message says all, and is shown without a traceback."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Violation(fault)


def is_close(found: object, expected: torch.Tensor, tolerance: float = 0.0) -> bool:
    """Whether no element is off by more than ``tolerance`` times the largest expected one."""
    if not isinstance(found, torch.Tensor) or found.shape != expected.shape:
        return False
    largest = expected.abs().max().item() if expected.numel() else 0
    return bool((_gap(found, expected) <= tolerance * largest).all())


def require_close(found: object, expected: torch.Tensor, tolerance: float, fault: str) -> None:
    if not isinstance(found, torch.Tensor):
        detail = f"Expected a tensor, found {type(found).__name__}."
    elif found.shape != expected.shape:
        detail = f"Expected the shape {tuple(expected.shape)}, found {tuple(found.shape)}."
    elif is_close(found, expected, tolerance):
        return
    else:
        gap = _gap(found, expected).max()
        detail = f"It is off by up to {gap:.3g}, in values of up to {expected.abs().max():.3g}."
    raise Violation(f"{fault} {detail}")


def is_near(found: torch.Tensor, expected: torch.Tensor, error: float) -> bool:
    """Whether a quantised tensor is within a relative error, by norm. 0 demands equality."""
    if not error or found.shape != expected.shape:
        return is_close(found, expected)
    return bool(_gap(found, expected).norm() <= error * expected.double().norm().item())


def _gap(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (found.detach().cpu().double() - expected.detach().cpu().double()).abs()


@contextmanager
def lossy_writes() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bm.LossyWriteWarning)
        yield
