"""The configs of the layers that every backend has. Their fields are torch.nn's arguments."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from backendmap.core.discovery import NATIVE_BACKEND, import_required
from backendmap.core.dtypes import canonical_dtype_name
from backendmap.core.imports import isinstance_by_name
from backendmap.core.kinds import WEIGHT_DIMENSIONS
from backendmap.core.mapping import BackendMapping
from backendmap.core.messages import format_choices
from backendmap.registry.config import ModuleConfig

_DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"Expected a number, found {value}.")
    return operator.index(value) if hasattr(value, "__index__") else value


def _shape(value: Any) -> Any:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _dtype(value: Any) -> Any:
    if isinstance_by_name(value, "torch.dtype"):
        return canonical_dtype_name(value)
    if not isinstance(value, str):
        return value
    if (name := canonical_dtype_name(value)) not in _DTYPES:
        raise ValueError(f"Unknown dtype {value[:80]!r}. {format_choices(name, _DTYPES)}")
    return name


def _word(value: Any) -> Any:
    named = isinstance(value, str) or isinstance_by_name(value, "torch.device")
    return str(value).strip().lower() if named else value


Integer = Annotated[int, BeforeValidator(_number)]
Size = Annotated[Integer, Field(ge=0)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_number)]


class LayerConfig(ModuleConfig):
    """``dtype`` and ``device`` are kept as names; None is torch's default."""

    dtype: Annotated[str | None, BeforeValidator(_dtype)] = None
    device: Annotated[str | None, BeforeValidator(_word)] = None

    _kind: ClassVar[str]
    _layer: Any = PrivateAttr(default=None)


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
    max_norm: Amount | None = None
    norm_type: Amount = 2.0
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
    eps: Amount | None = None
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


def config_kind(config: LayerConfig) -> str:
    return config.kind if isinstance(config, NormConfig) else config._kind


def as_arguments(config: LayerConfig) -> dict[str, Any]:
    """Return the keywords for torch's class, less the defaults that another class may not know."""
    kind = config_kind(config)
    given = {
        name: getattr(config, name)
        for name, field in CONFIGS[kind].model_fields.items()
        if getattr(config, name) not in (None, field.default) or (kind, name) == ("linear", "bias")
    }
    given.pop("kind", None)
    if kind == "rms_norm":
        given.pop("bias", None)
    if "dtype" in given:
        given["dtype"] = import_required(f"torch.{_dtype(given['dtype'])}")
    return given


def build_torch_layer(config: LayerConfig) -> Any:
    """Return torch's own layer, initialised: the one that the config was taken from, if any."""
    if config._layer is not None:
        return config._layer
    return BackendMapping(NATIVE_BACKEND).load(config_kind(config))(**as_arguments(config))


def from_layer(kind: str, layer: Any) -> LayerConfig:
    """Return the config of one of torch's own layers. It is for that layer, and one use, only."""
    cls, weight = CONFIGS[kind], layer._parameters.get("weight")
    given = {name: vars(layer)[name] for name in vars(layer).keys() & cls.model_fields}
    given |= {"kind": kind, "bias": layer._parameters.get("bias") is not None}
    if weight is not None:
        # The weight is the truth: pruning often leaves the attributes behind.
        given |= dict(zip(WEIGHT_DIMENSIONS.get(kind, ()), weight.shape, strict=False))
        given |= {"dtype": _dtype(weight.dtype), "device": str(weight.device)}
    # Unchecked, because torch has accepted these values, and it takes more than a file may hold.
    config = cls.model_construct(**{name: given[name] for name in given.keys() & cls.model_fields})
    config._layer = layer
    return config
