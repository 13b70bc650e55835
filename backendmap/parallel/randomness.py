"""Random numbers that differ between ranks inside a block, and stay in step outside."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from backendmap.distributed.agreement import fingerprint


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


class Fork:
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
            generator = generator_of(device)
            common = generator.get_state()
            self._seed = _mixed(hash(fingerprint(common)[-1]), 1 + self._position)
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
