"""The schedules of ``torch.distributed.pipelining`` by name, and where each puts its stages."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from backendmap.core.messages import format_choices

_ONE_STAGE = ("1F1B", "GPipe")
_LOOPED = ("Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble")
_V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
_NAMES = [*_ONE_STAGE, *_LOOPED, *_V_SHAPED]


def check_schedule(name: object) -> str:
    """Return torch's spelling of a schedule's name, or raise. None is "1F1B"."""
    if name is None:
        return "1F1B"
    if not isinstance(name, str):
        raise TypeError(f'Expected schedule as a name, such as "1F1B", found {name!r:.40}.')
    typed = "".join(filter(str.isalnum, name)).lower().removeprefix("schedule")
    short = {"interleaved": "Interleaved1F1B", "zerobubble": "InterleavedZeroBubble"}
    if (found := (short | {each.lower(): each for each in _NAMES}).get(typed)) is None:
        raise ValueError(f"Unknown schedule {name!r:.40}. {format_choices(name, _NAMES)}")
    return found


def stage_ranks(name: str, ranks: int) -> list[int]:
    """Return the pipeline rank of each stage. The interleaved schedules give each rank two."""
    first = list(range(ranks))
    return first if name in _ONE_STAGE else first + (first if name in _LOOPED else first[::-1])


def choose_schedule(name: str, ranks: int, microbatches: int, *, has_backward: bool) -> str:
    """Return the schedule to run, which places its stages as the named one does."""
    if name in _ONE_STAGE:
        return name if has_backward and microbatches >= ranks else "GPipe"
    if has_backward:
        return name
    return "LoopedBFS" if name in _LOOPED else "ZBVZeroBubble"


@contextmanager
def explain_microbatches(name: str, stages: int, microbatches: int) -> Iterator[None]:
    """Add the cure to the error of a schedule that refuses a number of micro-batches."""
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f'The schedule "{name}" cannot run {microbatches} micro-batches on {stages} stages: '
            f"{error} Pass microbatches={stages}, or a multiple of it."
        ) from None
