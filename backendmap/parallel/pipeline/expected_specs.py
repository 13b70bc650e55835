"""The tensors that a stage expects, so that it can start to receive them before they exist.

torch's interleaved schedules do that, and compute meanwhile. A stage that waited there for the
shapes would leave that time idle. Nothing here communicates.
"""

from __future__ import annotations

from collections.abc import Sequence

from backendmap.distributed.consensus import hash_repr
from backendmap.model import signature
from backendmap.parallel.pipeline.wire import Spec

# A stage and a micro-batch.
Key = tuple[int, int]

_MAX_ENTRIES = 1 << 12


def hash_shapes(inputs: object, microbatches: int) -> list[int]:
    """Return a hash of the shapes of each micro-batch, or of all if `inputs` is no list of them."""
    if not (isinstance(inputs, list | tuple) and len(inputs) == microbatches):
        return [hash_repr((index, hash_shapes([inputs], 1))) for index in range(microbatches)]
    tensors = map(signature.tensors_in, inputs)
    return [hash_repr([t.shape for t in each if not t.is_nested]) for each in tensors]


def have_same_buffers(one: Sequence[Spec], other: Sequence[Spec]) -> bool:
    """Whether the buffers for some tensors also serve the others."""
    return [(s.shape, s.dtype, s.order) for s in one] == [
        (s.shape, s.dtype, s.order) for s in other
    ]


class ExpectedSpecs:
    """What each stage has been sent for inputs of the same shapes.

    Both ends of a link keep one. They see the same messages in the same order, and so agree.
    """

    def __init__(self) -> None:
        self._shapes: Sequence[int] = ()
        # None where the shapes of the inputs do not decide.
        self._specs: dict[tuple[int, int], list[Spec] | None] = {}
        self._seen: set[int] = set()
        self._wrong: list[tuple[int, int]] = []

    def start_step(self, shapes: Sequence[int]) -> None:
        """Take the step's `hash_shapes`, the same on all stages. With none, nothing is expected."""
        # Only now, because the receiver learns of a mistake later than the sender.
        self._specs |= dict.fromkeys(self._wrong)
        self._shapes, self._wrong = shapes, []
        if len(self._seen) > _MAX_ENTRIES:
            self._specs, self._seen = {}, set()
        self._seen.update(shapes)

    def get(self, key: Key) -> list[Spec] | None:
        """Return the tensors for which the receiver does not wait to be told, if there are any."""
        return self._specs.get((key[0], self._shapes[key[1]])) if self._shapes else None

    def add(self, key: Key, specs: list[Spec]) -> None:
        """Note the tensors that a stage is sent."""
        if self._shapes:
            entry = key[0], self._shapes[key[1]]
            expected = self._specs.setdefault(entry, specs)
            if expected is not None and not have_same_buffers(expected, specs):
                self._wrong.append(entry)
