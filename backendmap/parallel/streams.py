"""The global random generators that a model may draw from: torch's, Python's and numpy's."""

from __future__ import annotations

import math
import random
import sys
import zlib
from typing import Any

import torch

from backendmap.distributed.agreement import fingerprint
from backendmap.distributed.group import Group, copy_from_first
from backendmap.parallel.randomness import generator_of


def checksum(device: torch.device) -> int:
    states: list[object] = [fingerprint(each.get_state()) for each in _generators(device)]
    states.append(hash(random.getstate()[1]))
    if of_numpy := _of_numpy():
        states.append((zlib.crc32(of_numpy["state"]["key"]), of_numpy["state"]["pos"]))
    return zlib.crc32(repr(states).encode())


def follow_first(group: Group) -> None:
    """Collective: take the states of the group's first rank."""
    for generator in _generators(group.device):
        copy_from_first(state := generator.get_state(), group)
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
    return list(dict.fromkeys([torch.default_generator, generator_of(device)]))


def _of_numpy() -> dict[str, Any] | None:
    # torch has imported numpy, if it is installed.
    numpy = sys.modules.get("numpy")
    state = numpy.random.get_state(legacy=False) if numpy else None
    return state if state and state["bit_generator"] == "MT19937" else None


def _firsts(values: list[float], group: Group) -> list[float]:
    copy_from_first(sent := torch.tensor(values, dtype=torch.float64, device="cpu"), group)
    return sent.tolist()
