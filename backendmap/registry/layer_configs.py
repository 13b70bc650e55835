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


def _normalize_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"Expected a number, found {value}.")
    return operator.index(value) if hasattr(value, "__index__") else value


def _normalize_shape(value: Any) -> Any:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _normalize_dtype(value: Any) -> Any:
    if isinstance_by_name(value, "torch.dtype"):
        return canonical_dtype_name(value)
    if not isinstance(value, str):
        return value
    if (name := canonical_dtype_name(value)) not in _DTYPES:
        raise ValueError(f"Unknown dtype {value[:80]!r}. {format_choices(name, _DTYPES)}")
    return name


def _normalize_name(value: Any) -> Any:
    named = isinstance(value, str) or isinstance_by_name(value, "torch.device")
    return str(value).strip().lower() if named else value


Integer = Annotated[int, BeforeValidator(_normalize_number)]
Size = Annotated[Integer, Field(ge=0)]
NonNegativeFloat = Annotated[float, Field(ge=0), BeforeValidator(_normalize_number)]


class LayerConfig(ModuleConfig):
    """Base class of the layer configs. ``dtype`` and ``device`` are stored as names."""

    dtype: Annotated[str | None, BeforeValidator(_normalize_dtype)] = None
    device: Annotated[str | None, BeforeValidator(_normalize_name)] = None

    _kind: ClassVar[str]
    _layer: Any = PrivateAttr(default=None)


class LinearConfig(LayerConfig):
    """The arguments of ``torch.nn.Linear``.

    Attributes:
        in_features: the size of each input sample.
        out_features: the size of each output sample.
        bias: whether the layer has a bias.
        dtype: the parameters' dtype, stored as its name; None is torch's default.
        device: the parameters' device, stored as its name; None is torch's default.
    """

    _kind = "linear"

    in_features: Size
    out_features: Size
    bias: bool = True


class EmbeddingConfig(LayerConfig):
    """The arguments of ``torch.nn.Embedding``.

    Attributes:
        num_embeddings: the number of rows.
        embedding_dim: the size of each row.
        padding_idx: a row that gets no gradient, if any. It may be negative.
        max_norm: if given, a row that is looked up is renormalised to at most this norm.
        norm_type: the p of the p-norm for ``max_norm``.
        scale_grad_by_freq: whether gradients are divided by each index's count in the batch.
        sparse: whether the weight's gradient is a sparse tensor.
        dtype: the parameters' dtype, stored as its name; None is torch's default.
        device: the parameters' device, stored as its name; None is torch's default.
    """

    _kind = "embedding"

    num_embeddings: Size
    embedding_dim: Size
    padding_idx: Integer | None = None
    max_norm: NonNegativeFloat | None = None
    norm_type: NonNegativeFloat = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False

    @model_validator(mode="after")
    def _check_padding_idx(self) -> EmbeddingConfig:
        if self.padding_idx and not -self.num_embeddings <= self.padding_idx < self.num_embeddings:
            raise ValueError(
                f"padding_idx {self.padding_idx} is outside {self.num_embeddings} rows."
            )
        return self


class NormConfig(LayerConfig):
    """The arguments of ``torch.nn.LayerNorm`` or ``RMSNorm``. None is that class's default.

    Attributes:
        kind: "layer_norm" or "rms_norm".
        normalized_shape: the sizes of the last dimensions, which are normalised; or one integer.
        eps: the value added to the denominator for numerical stability.
        elementwise_affine: whether the layer has learnable parameters.
        bias: whether a layer norm has a bias. An RMS norm cannot have one.
        dtype: the parameters' dtype, stored as its name; None is torch's default.
        device: the parameters' device, stored as its name; None is torch's default.
    """

    kind: Annotated[Literal["layer_norm", "rms_norm"], BeforeValidator(_normalize_name)] = (
        "layer_norm"
    )
    normalized_shape: Annotated[tuple[Size, ...], BeforeValidator(_normalize_shape)]
    eps: NonNegativeFloat | None = None
    elementwise_affine: bool = True
    bias: bool | None = None

    @model_validator(mode="after")
    def _check_no_rms_bias(self) -> NormConfig:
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
    """Return the kind of layer that a config describes, such as "linear" or "rms_norm"."""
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
        given["dtype"] = import_required(f"torch.{_normalize_dtype(given['dtype'])}")
    return given


def build_torch_layer(config: LayerConfig) -> Any:
    """Return an initialised native layer: the one that the config was taken from, if any."""
    if config._layer is not None:
        return config._layer
    return BackendMapping(NATIVE_BACKEND).load(config_kind(config))(**as_arguments(config))


def from_layer(kind: str, layer: Any) -> LayerConfig:
    """Return the config of a native layer. It refers to that layer, so use it only once."""
    cls, weight = CONFIGS[kind], layer._parameters.get("weight")
    given = {name: vars(layer)[name] for name in vars(layer).keys() & cls.model_fields}
    given |= {"kind": kind, "bias": layer._parameters.get("bias") is not None}
    if weight is not None:
        # Trust the weight over the attributes, which pruning often leaves stale.
        given |= dict(zip(WEIGHT_DIMENSIONS.get(kind, ()), weight.shape, strict=False))
        given |= {"dtype": _normalize_dtype(weight.dtype), "device": str(weight.device)}
    # Not validated: torch has accepted these values, and it accepts more than a file may hold.
    config = cls.model_construct(**{name: given[name] for name in given.keys() & cls.model_fields})
    config._layer = layer
    return config
