"""Encoding Python values as JSON, and decoding the same types.

See docs/reference/checkpoint-format.md.
"""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from backendmap.checkpoint.io.lazy_tensor import LazyTensor, is_shape
from backendmap.checkpoint.io.reader import as_memoryview
from backendmap.distributed.process_group import as_bytes

# With the index's own levels added, this stays within the depth limit of ``config_files``.
MAX_DEPTH = 24
_INLINE_BYTES = 64

_SEQUENCES: dict[str, Any] = {"$tuple": tuple, "$set": set}
_MAPPINGS: dict[str, Any] = {"$dict": dict, "$counter": Counter, "$ordered": OrderedDict}
_TAGS = {cls: tag for tag, cls in (_SEQUENCES | _MAPPINGS).items()}
_DTYPES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype) and "qint" not in str(value) and "quint" not in str(value)
}

StoreTensor = Callable[[torch.Tensor | LazyTensor], str]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: object) -> torch.dtype:
    if not isinstance(name, str) or name not in _DTYPES:
        raise ValueError(f"torch has no dtype {name!r:.40}")
    return _DTYPES[name]


def is_dense_tensor(tensor: torch.Tensor) -> bool:
    """Whether a tensor is strided, has values, and is not quantised, nested or a wrapper."""
    special = tensor.is_quantized or tensor.is_nested or hasattr(tensor, "__tensor_flatten__")
    return tensor.layout == torch.strided and not (special or tensor.is_meta)


def encode(value: Any, where: str, store: StoreTensor | None = None, depth: int = 0) -> Any:
    """Return a value as JSON. ``store`` puts a large tensor in a data file, and returns its key."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{where:.200} is nested too deeply, or contains itself. Flatten it.")

    def encode_item(item: Any, key: object, levels: int) -> Any:
        return encode(item, f"{where}[{key!r}]", store, depth + levels)

    cls = type(value)
    if value is None or cls in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": str(float(value))}
    if isinstance(value, torch.Tensor | LazyTensor):
        return _encode_tensor(value, where, store)
    if cls is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if cls is list:
        return [encode_item(item, index, 1) for index, item in enumerate(value)]
    if cls is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: encode_item(item, key, 1) for key, item in value.items()}
    if cls in _MAPPINGS.values():
        return {
            _TAGS[cls]: [
                [encode_item(k, k, 3), encode_item(item, k, 3)] for k, item in value.items()
            ]
        }
    if cls in _SEQUENCES.values():
        return {_TAGS[cls]: [encode_item(item, index, 2) for index, item in enumerate(value)]}
    hint = "Pass its state_dict()." if hasattr(value, "state_dict") else "Convert it to those."
    raise TypeError(
        f"{where:.200} is a {cls.__module__}.{cls.__name__}. A checkpoint holds no pickle: only "
        f"None, numbers, text, bytes, tensors, and lists, tuples, sets and dicts of them. {hint}"
    )


def _encode_tensor(value: torch.Tensor | LazyTensor, where: str, store: StoreTensor | None) -> Any:
    if isinstance(value, torch.Tensor) and not is_dense_tensor(value):
        raise TypeError(
            f"{where:.200} is a sharded, sparse or meta tensor. Pass an ordinary one with all its "
            "values, such as read() gives."
        )
    if store is not None and value.nbytes > _INLINE_BYTES:
        return {"$stored": store(value)}
    data = as_bytes(value.read() if isinstance(value, LazyTensor) else value).cpu()
    text = base64.b64encode(as_memoryview(data)).decode()
    return {"$tensor": [dtype_name(value.dtype), list(value.shape), text]}


def decode(value: Any, tensors: Mapping[str, LazyTensor]) -> Any:
    """Undo ``encode``, leaving large tensors unread. Raise a ValueError for a malformed value."""
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if not any(key.startswith("$") for key in value):
        return {key: decode(item, tensors) for key, item in value.items()}
    try:
        ((tag, body),) = value.items()
        return _decode_tagged(tag, body, tensors)
    except (KeyError, OverflowError, RuntimeError, TypeError, ValueError):
        raise ValueError(f"{value!r:.100} is no value of this format") from None


def _decode_tagged(tag: str, body: Any, tensors: Mapping[str, LazyTensor]) -> Any:
    if tag == "$float":
        return float(body)
    if tag == "$bytes":
        return base64.b64decode(body, validate=True)
    if tag == "$stored":
        return tensors[body]
    if tag == "$tensor":
        name, shape, text = body
        dtype, data = parse_dtype(name), bytearray(base64.b64decode(text, validate=True))
        if not is_shape(shape) or math.prod(shape) * dtype.itemsize != len(data):
            raise ValueError
        if not data:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(data, dtype=dtype).reshape(shape).clone()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(body, tensors))
    return _MAPPINGS[tag](dict(decode(body, tensors)))


def lazy_tensors(value: Any) -> Iterator[LazyTensor]:
    """Yield each ``LazyTensor`` in a nested container."""
    if isinstance(value, LazyTensor):
        yield value
    elif isinstance(value, dict):
        yield from lazy_tensors([*value, *value.values()])
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from lazy_tensors(item)


def map_leaves(value: Any, cls: type, function: Callable[[Any], Any]) -> Any:
    """Return a copy of a nested container, with ``function`` applied to each ``cls`` in it."""
    if isinstance(value, cls):
        return function(value)
    if type(value) in _MAPPINGS.values():
        return type(value)(dict(map_leaves(list(value.items()), cls, function)))
    if type(value) in (list, tuple, set):
        return type(value)(map_leaves(item, cls, function) for item in value)
    return value


def read_lazy_tensors(value: Any) -> Any:
    """Return a copy of a nested container with all its tensors read."""
    return map_leaves(value, LazyTensor, LazyTensor.read)
