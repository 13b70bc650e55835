"""The configs of the layers that every backend has. Their fields are torch.nn's arguments."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from backendmap.core.discovery import PLAIN, choices, needed
from backendmap.core.ownership import mapping
from backendmap.core.paths import is_a
from backendmap.registry.config import ModuleConfig, validated

_DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
_SHORT_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}


def _integer(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"Expected a number, found {value}.")
    return operator.index(value) if hasattr(value, "__index__") else value


def _shape(value: Any) -> Any:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _dtype(value: Any) -> Any:
    if is_a(value, "torch.dtype"):
        return str(value).removeprefix("torch.")
    if not isinstance(value, str):
        return value
    name = value.strip().lower().removeprefix("torch.")
    if (name := _SHORT_DTYPES.get(name, name)) not in _DTYPES:
        raise ValueError(f"Unknown dtype {value[:80]!r}. {choices(name, _DTYPES)}")
    return name


def _word(value: Any) -> Any:
    named = isinstance(value, str) or is_a(value, "torch.device")
    return str(value).strip().lower() if named else value


Integer = Annotated[int, BeforeValidator(_integer)]
Size = Annotated[Integer, Field(ge=0)]


class LayerConfig(ModuleConfig):
    """``dtype`` and ``device`` are kept as names; None is torch's default."""

    dtype: Annotated[str | None, BeforeValidator(_dtype)] = None
    device: Annotated[str | None, BeforeValidator(_word)] = None

    _kind: ClassVar[str]
    # What a file cannot hold: an embedding's `_weight` and `_freeze`.
    _further: dict[str, Any] = PrivateAttr(default_factory=dict)


class LinearConfig(LayerConfig):
    """The arguments of ``torch.nn.Linear``."""

    _kind = "linear"

    in_features: Size
    out_features: Size
    bias: bool = True


class EmbeddingConfig(LayerConfig):
    """The arguments of ``torch.nn.Embedding``."""

    _kind = "embedding"

    num_embeddings: Size
    embedding_dim: Size
    padding_idx: Integer | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False

    @model_validator(mode="after")
    def _pads_inside(self) -> EmbeddingConfig:
        if self.padding_idx and not -self.num_embeddings <= self.padding_idx < self.num_embeddings:
            raise ValueError(
                f"padding_idx {self.padding_idx} is outside {self.num_embeddings} rows."
            )
        return self


class NormConfig(LayerConfig):
    """The arguments of ``torch.nn.LayerNorm`` or ``RMSNorm``. None is that class's default."""

    kind: Annotated[Literal["layer_norm", "rms_norm"], BeforeValidator(_word)] = "layer_norm"
    normalized_shape: Annotated[tuple[Size, ...], BeforeValidator(_shape)]
    eps: float | None = None
    elementwise_affine: bool = True
    bias: bool | None = None

    @model_validator(mode="after")
    def _has_no_rms_bias(self) -> NormConfig:
        if self.kind == "rms_norm" and self.bias:
            raise ValueError('An RMS norm has no bias. Leave it out, or set kind to "layer_norm".')
        return self


CONFIGS: dict[str, type[LayerConfig]] = {
    "linear": LinearConfig,
    "embedding": EmbeddingConfig,
    "layer_norm": NormConfig,
    "rms_norm": NormConfig,
}


def kind_of(config: LayerConfig) -> str:
    return config.kind if isinstance(config, NormConfig) else config._kind


def as_arguments(config: LayerConfig) -> dict[str, Any]:
    """Return the keywords that torch's class takes, without those that are None or left out."""
    fields = CONFIGS[kind_of(config)].model_fields
    given = {name: getattr(config, name) for name in fields if name in config.model_fields_set}
    given.pop("kind", None)
    if kind_of(config) == "rms_norm":
        given.pop("bias", None)
    if config.dtype is not None:
        given["dtype"] = needed(f"torch.{config.dtype}")
    return {name: value for name, value in given.items() if value is not None} | config._further


def plain_layer(config: LayerConfig) -> Any:
    """Return torch's own layer, initialised."""
    return mapping(PLAIN).load(kind_of(config))(**as_arguments(config))


def from_arguments(kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LayerConfig:
    """Return the config for a call of torch's class, taking all that torch would take."""
    cls = mapping(PLAIN).load(kind)
    try:
        given = dict(inspect.signature(cls).bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise TypeError(f"build({kind!r}): {error}. Pass those of {cls.__name__}.") from None
    further = {name: given.pop(name) for name in list(given) if name.startswith("_")}
    for flag in given.keys() & {"bias", "elementwise_affine", "scale_grad_by_freq", "sparse"}:
        given[flag] = bool(given[flag])
    if given.get("dtype") is not None:
        given["dtype"] = needed("torch.empty")(0, dtype=given["dtype"], device="meta").dtype
    if given.get("device") is not None:
        given["device"] = needed("torch.device")(given["device"])
    config = _made(kind, given, f"build({kind!r})")
    config._further = further
    return config


def from_layer(kind: str, layer: Any) -> LayerConfig:
    """Return the config of one of torch's own layers."""
    weight = layer._parameters.get("weight")
    given = {name: vars(layer)[name] for name in vars(layer).keys() & CONFIGS[kind].model_fields}
    if kind != "embedding":
        given["bias"] = layer._parameters.get("bias") is not None
    if weight is not None:
        # The weight is the truth: pruning often leaves the attributes behind.
        sizes = {"linear": ("out_features", "in_features")}.get(kind, ())
        sizes = ("num_embeddings", "embedding_dim") if kind == "embedding" else sizes
        given |= dict(zip(sizes, weight.shape, strict=False))
        given |= {"dtype": weight.dtype, "device": weight.device}
    return _made(kind, given, type(layer).__name__)


def _made(kind: str, given: dict[str, Any], where: str) -> LayerConfig:
    cls = CONFIGS[kind]
    return validated(cls, {**given, "kind": kind} if cls is NormConfig else given, where)
