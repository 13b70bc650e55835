"""Random numbers that differ between ranks inside a block, and stay in step outside."""

from __future__ import annotations

import torch

from backendmap.runtime.agreement import fingerprint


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
        self._depth = 0
        self._open: tuple[torch.Generator, torch.Tensor, torch.Tensor] | None = None

    def open(self, device: torch.device) -> None:
        self._depth += 1
        if self._open is None:
            generator = generator_of(device)
            common = generator.get_state()
            seed = hash(fingerprint(common)[-1])
            generator.manual_seed(_mixed(seed, 1 + self._position))
            self._open = generator, common, generator.get_state()

    def close(self) -> None:
        self._depth -= 1
        if self._depth == 0 and self._open is not None:
            (generator, common, fresh), self._open = self._open, None
            used = not torch.equal(generator.get_state(), fresh)
            generator.set_state(common)
            if used:
                # Or the next block, and the next step, would draw the same numbers again.
                torch.rand(1, device=generator.device, generator=generator)


def _mixed(seed: int, number: int) -> int:
    # The CPU's generator reads only the low 32 bits of a seed.
    return (seed + number * 0x9E3779B1) % (1 << 32)
