"""Composing index.json, and the list of what one writer puts in its file."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from backendmap.checkpoint import index, values
from backendmap.checkpoint.checksums import FileRecord
from backendmap.checkpoint.contents import Contents
from backendmap.files.safetensors import Entry
from backendmap.files.stored import Box, Shape, Stored

# Each box after the rank that writes it.
Layout = tuple[tuple[int, Box], ...]


@dataclass(frozen=True)
class Dealt:
    """A tensor that is about to be written. ``mine`` gives the values of this rank's boxes."""

    dtype: torch.dtype
    shape: Shape
    layout: Layout
    mine: dict[Box, Callable[[], torch.Tensor]]

    @classmethod
    def by_first(cls, tensor: torch.Tensor | Stored) -> Dealt:
        box = Box.whole(tensor.shape)
        get = tensor.read if isinstance(tensor, Stored) else tensor.detach
        if not all(box.sizes):
            return cls(tensor.dtype, box.sizes, (), {})
        return cls(tensor.dtype, box.sizes, ((0, box),), {box: get})


def entries_of(tensors: dict[str, Dealt]) -> list[Entry]:
    return [
        Entry(index.entry_key(key, box, tensor.shape), tensor.dtype, box.sizes, get)
        for key, tensor in tensors.items()
        for box, get in tensor.mine.items()
    ]


class Draft:
    """An index that lacks only its files. It holds copies of the plain values."""

    def __init__(self, contents: Contents[Dealt]) -> None:
        self.tensors = dict(contents.tensors())
        state = contents.optimizer
        self._plain = {
            "ties": contents.ties,
            "scales": contents.scales,
            "modules": {key: self._encoded(v, key) for key, v in contents.modules.items()},
            "optimizer": state
            and {
                "kind": state.kind,
                "groups": self._encoded(state.groups, "optimizer.param_groups"),
                "elements": {name: list(keys) for name, keys in state.elements.items()},
                "others": {
                    name: {k: self._encoded(v, f"the {k} of {name}") for k, v in others.items()}
                    for name, others in state.others.items()
                },
                "offloaded": state.offloaded,
            },
            "extra": self._encoded(contents.extra, "extra"),
            "documents": contents.documents,
        }

    def _encoded(self, value: Any, where: str) -> Any:
        return values.encoded(value, where, self._keep)

    def _keep(self, tensor: torch.Tensor | Stored) -> str:
        key = f"values/{len(self.tensors)}"
        self.tensors[key] = Dealt.by_first(tensor)
        return key

    def text(self, records: Sequence[FileRecord]) -> bytes:
        """``records`` has each rank's file."""
        numbers: dict[Layout, int] = {}
        # Many tensors have the very same one, which for a thousand ranks is slow to hash.
        by_id: dict[int, int] = {}
        for tensor in self.tensors.values():
            if id(tensor.layout) not in by_id:
                by_id[id(tensor.layout)] = numbers.setdefault(tensor.layout, len(numbers))
        table = {
            "format": index.FORMAT,
            "version": index.VERSION,
            "checksum": "",
            "files": [record._asdict() for record in records],
            "layouts": [[(rank, *box) for rank, box in layout] for layout in numbers],
            "tensors": {
                key: {
                    "dtype": values.dtype_name(tensor.dtype),
                    "shape": tensor.shape,
                    "layout": by_id[id(tensor.layout)],
                }
                for key, tensor in self.tensors.items()
            },
            **self._plain,
        }
        table["checksum"] = index.checksum_of(table)
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        if len(text) > index.MAX_MIB << 20:
            raise ValueError(
                f"The index would be over {index.MAX_MIB} MiB. Pass large extra values as tensors."
            )
        return text
