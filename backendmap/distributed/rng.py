"""Random numbers that differ between ranks inside a block, and stay in step outside."""

from __future__ import annotations

import math
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from backendmap.distributed.consensus import tensor_checksum
from backendmap.distributed.process_group import Group, broadcast_


def get_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


class RNGTracker:
    """Gives this rank a stream of its own while any block is open.

    The stream follows from the common one, so activation checkpointing repeats it. If no number
    was drawn from it, the common stream goes on as it would have in one process.
    """

    def __init__(self, position: int) -> None:
        self._position = position
        self._holders: set[object] = set()
        self._seed: int | None = None
        self._open: tuple[torch.Generator, torch.Tensor, torch.Tensor] | None = None

    def _is_in_use(self) -> bool:
        # A checkpoint that ends inside a block puts the common stream back, without a word.
        return self._open is not None and self._open[0].initial_seed() == self._seed

    def open(self, holder: object, device: torch.device) -> None:
        if not self._is_in_use():
            self._holders.clear()
            generator = get_generator(device)
            common = generator.get_state()
            self._seed = _mixed(hash(tensor_checksum(common)[-1]), 1 + self._position)
            generator.manual_seed(self._seed)
            self._open = generator, common, generator.get_state()
        self._holders.add(holder)

    @contextmanager
    def opened(self, device: torch.device) -> Iterator[None]:
        self.open(holder := object(), device)
        try:
            yield
        finally:
            self.close(holder)

    def close(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders and self._open is not None and self._is_in_use():
            (generator, common, fresh), self._open = self._open, None
            used = not torch.equal(generator.get_state(), fresh)
            generator.set_state(common)
            if used:
                # Or the next block, and the next step, would draw the same numbers again.
                torch.rand(1, device=generator.device, generator=generator)


def _mixed(seed: int, number: int) -> int:
    # The CPU's generator reads only the low 32 bits of a seed.
    return (seed + number * 0x9E3779B1) % (1 << 32)


def rng_checksum(device: torch.device) -> int:
    states: list[object] = [tensor_checksum(each.get_state()) for each in _generators(device)]
    states.append(hash(random.getstate()[1]))
    if of_numpy := _of_numpy():
        states.append((zlib.crc32(of_numpy["state"]["key"]), of_numpy["state"]["pos"]))
    return zlib.crc32(repr(states).encode())


def broadcast_rng_state(group: Group) -> None:
    """Collective: take the states of the group's first rank."""
    for generator in _generators(group.device):
        broadcast_(state := generator.get_state(), group)
        generator.set_state(state)

    version, words, spare = random.getstate()
    *firsts, spare = _firsts([*words, math.nan if spare is None else spare], group)
    random.setstate((version, tuple(map(int, firsts)), None if math.isnan(spare) else spare))

    if of_numpy := _of_numpy():
        own = [of_numpy["state"]["pos"], of_numpy["has_gauss"], of_numpy["gauss"]]
        at, has_spare, spare, *key = _firsts([*own, *of_numpy["state"]["key"].tolist()], group)
        twister = "MT19937", list(map(int, key)), int(at), int(has_spare), spare
        sys.modules["numpy"].random.set_state(twister)


def _generators(device: torch.device) -> list[torch.Generator]:
    return list(dict.fromkeys([torch.default_generator, get_generator(device)]))


def _of_numpy() -> dict[str, Any] | None:
    # torch has imported numpy, if it is installed.
    numpy = sys.modules.get("numpy")
    state = numpy.random.get_state(legacy=False) if numpy else None
    return state if state and state["bit_generator"] == "MT19937" else None


def _firsts(values: list[float], group: Group) -> list[float]:
    broadcast_(sent := torch.tensor(values, dtype=torch.float64, device="cpu"), group)
    return sent.tolist()
