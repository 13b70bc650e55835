"""RNG state that differs between ranks inside a parallel block, and is the same outside."""

from __future__ import annotations

import math
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from backendmap.distributed.consensus import hash_repr, tensor_checksum
from backendmap.distributed.process_group import Group, broadcast_


class _DeviceGenerator:
    """An accelerator's default generator, through the functions that every device module has."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._module = device, torch.get_device_module(device)

    def get_state(self) -> torch.Tensor:
        return self._module.get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        self._module.set_rng_state(state, self.device)

    def initial_seed(self) -> int:
        # Where torch's own generators keep it.
        return int.from_bytes(self.get_state()[:8].tolist(), sys.byteorder)

    def manual_seed(self, seed: int) -> None:
        with torch.accelerator.device_index(self.device.index):
            self._module.manual_seed(seed)
        if self.initial_seed() != seed:
            raise NotImplementedError(
                f"The random generator of {self.device} does not tell its seed, so ranks cannot "
                f"draw different numbers. torch.{self.device.type} needs default_generators."
            )


Generator = torch.Generator | _DeviceGenerator


def get_generator(device: torch.device) -> Generator:
    """Return torch's default generator for a device."""
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    generators = getattr(torch.get_device_module(device), "default_generators", None)
    return generators[device.index] if generators else _DeviceGenerator(device)


def draw_seed(device: torch.device) -> int:
    """Return a seed from a device's generator, and advance that, with no wait for the device."""
    seed = hash(tensor_checksum(get_generator(device).get_state())[-1])
    torch.rand(1, device=device)
    return seed


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed a device's generator for the body of a ``with`` statement, and then restore it."""
    generator = get_generator(device)
    original = generator.get_state()
    try:
        generator.manual_seed(seed)
        yield
    finally:
        generator.set_state(original)


class RNGTracker:
    """Forks the RNG state for this rank while any parallel region is open.

    The forked state is derived from the shared one, so activation checkpointing reproduces it. If
    no number was drawn from it, the shared state goes on as it would have in one process.
    """

    def __init__(self, group_rank: int) -> None:
        self._group_rank = group_rank
        self._regions: set[object] = set()
        self._seed: int | None = None
        self._recent_seeds: deque[int] = deque(maxlen=4096)
        self._fork: tuple[Generator, torch.Tensor, torch.Tensor] | None = None

    def _is_forked(self) -> bool:
        # An activation checkpoint that ends inside a block silently restores the shared state.
        return self._fork is not None and self._fork[0].initial_seed() == self._seed

    def open(self, region: object, device: torch.device) -> None:
        """Enter a region, which any object may identify. The first one forks the RNG state."""
        if not self._is_forked():
            self._regions.clear()
            generator = get_generator(device)
            shared_state = generator.get_state()
            self._seed = _mix_seed(hash(tensor_checksum(shared_state)[-1]), 1 + self._group_rank)
            generator.manual_seed(self._seed)
            self._recent_seeds.append(self._seed)
            self._fork = generator, shared_state, generator.get_state()
        self._regions.add(region)

    @contextmanager
    def opened(self, device: torch.device) -> Iterator[None]:
        """Keep the RNG state forked for the body of a ``with`` statement."""
        self.open(region := object(), device)
        try:
            yield
        finally:
            self.close(region)

    @contextmanager
    def shared(self, device: torch.device, name: str) -> Iterator[None]:
        """Draw from the state that the ranks share, for the code of the module ``name``."""
        generator, fork = get_generator(device), self._fork if self._is_forked() else None
        own_state = generator.get_state()
        start = own_state if fork is None else fork[1]
        generator.set_state(start)
        try:
            yield
            has_drawn = not torch.equal(generator.get_state(), start)
            if has_drawn and generator.initial_seed() in self._recent_seeds:
                raise RuntimeError(
                    f"An activation checkpoint begins inside the tensor-parallel block of {name}, "
                    "and cannot repeat the random numbers that the ranks share there. Checkpoint "
                    "the entire block, or turn the adapter's dropout off."
                )
        finally:
            if fork is not None:
                self._fork = generator, generator.get_state(), fork[2]
                generator.set_state(own_state)

    def close(self, region: object) -> None:
        """Leave a region. The last one restores the shared RNG state."""
        self._regions.discard(region)
        if not self._regions and self._fork is not None and self._is_forked():
            (generator, shared_state, initial_state), self._fork = self._fork, None
            used = not torch.equal(generator.get_state(), initial_state)
            generator.set_state(shared_state)
            if used:
                # Otherwise the next block, and the next step, would draw the same numbers again.
                torch.rand(1, device=generator.device)


def _mix_seed(seed: int, number: int) -> int:
    # The CPU's generator reads only the low 32 bits of a seed.
    return (seed + number * 0x9E3779B1) % (1 << 32)


def rng_checksum(device: torch.device) -> int:
    """Return a checksum of the RNG states of torch, Python and numpy."""
    states: list[object] = [tensor_checksum(each.get_state()) for each in _generators(device)]
    states.append(hash(random.getstate()[1]))
    if numpy_state := _get_numpy_state():
        states.append((zlib.crc32(numpy_state["state"]["key"]), numpy_state["state"]["pos"]))
    return zlib.crc32(repr(states).encode())


def broadcast_rng_state(group: Group, device: torch.device) -> None:
    """Collective: take the first rank's RNG states: torch's, a device's, Python's and numpy's."""
    for generator in _generators(device):
        broadcast_(state := generator.get_state(), group)
        generator.set_state(state)

    version, words, gauss = random.getstate()
    *new_words, gauss = _broadcast_floats([*words, math.nan if gauss is None else gauss], group)
    random.setstate((version, tuple(map(int, new_words)), None if math.isnan(gauss) else gauss))

    if numpy_state := _get_numpy_state():
        header = [numpy_state["state"]["pos"], numpy_state["has_gauss"], numpy_state["gauss"]]
        index, has_gauss, gauss, *key = _broadcast_floats(
            [*header, *numpy_state["state"]["key"].tolist()], group
        )
        twister = "MT19937", list(map(int, key)), int(index), int(has_gauss), gauss
        sys.modules["numpy"].random.set_state(twister)


def get_rng_states(device: torch.device) -> dict[str, Any]:
    """Return the RNG states as plain values: torch's by device type, "python" and "numpy"."""
    states: dict[str, Any] = {each.device.type: each.get_state() for each in _generators(device)}
    states["python"] = random.getstate()
    if numpy_state := _get_numpy_state():
        twister = numpy_state["state"]
        gauss = numpy_state["has_gauss"], numpy_state["gauss"]
        states["numpy"] = ("MT19937", twister["key"].tolist(), twister["pos"], *gauss)
    return states


def set_rng_states(states: Mapping[str, Any], device: torch.device) -> None:
    """Restore those states of `get_rng_states` whose generators this process has."""
    for generator in _generators(device):
        if generator.device.type in states:
            generator.set_state(states[generator.device.type])
    random.setstate(states["python"])
    if "numpy" in states and _get_numpy_state():
        sys.modules["numpy"].random.set_state(states["numpy"])


def seed_generator(name: str, seed: int, device: torch.device) -> None:
    """Seed one generator, by its name in `get_rng_states`."""
    if name == "python":
        random.seed(seed)
    elif name == "numpy":
        sys.modules["numpy"].random.seed(seed % (1 << 32))
    else:
        get_generator(device if name == device.type else torch.device(name)).manual_seed(seed)


@contextmanager
def seeded_generators(device: torch.device, *key: object) -> Iterator[None]:
    """Seed all generators by a key for the body of a ``with`` statement, and then restore them."""
    outer = get_rng_states(device)
    try:
        for name in outer:
            seed_generator(name, hash_repr(key), device)
        yield
    finally:
        set_rng_states(outer, device)


class HostRNG:
    """States of the host's generators, seeded by a key, which replace the program's for a while."""

    def __init__(self, *key: object) -> None:
        self._seed = hash_repr(key)
        self._states: dict[str, Any] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        cpu = torch.device("cpu")
        outer = get_rng_states(cpu)
        if self._states:
            set_rng_states(self._states, cpu)
        for name in outer.keys() - self._states.keys():
            seed_generator(name, self._seed, cpu)
        try:
            yield
        finally:
            self._states = get_rng_states(cpu)
            set_rng_states(outer, cpu)


def _generators(device: torch.device) -> list[Generator]:
    return list(dict.fromkeys([torch.default_generator, get_generator(device)]))


def _get_numpy_state() -> dict[str, Any] | None:
    # torch has imported numpy, if it is installed.
    numpy = sys.modules.get("numpy")
    state = numpy.random.get_state(legacy=False) if numpy else None
    return state if state and state["bit_generator"] == "MT19937" else None


def _broadcast_floats(values: list[float], group: Group) -> list[float]:
    broadcast_(sent := torch.tensor(values, dtype=torch.float64, device="cpu"), group)
    return sent.tolist()
