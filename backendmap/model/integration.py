"""The interface through which the rest of the package asks about a model library's conventions.

The implementations are in ``integrations/``, and are reached by dotted path, as backends are.
None imports its library before a model of that library is met.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, wraps
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, cast

from torch import Tensor, nn

from backendmap.distributed.parallel_dims import ParallelDims

if TYPE_CHECKING:
    from backendmap.model.transfer import Source

_INTEGRATIONS = (
    "backendmap.integrations.transformers.integration:TransformersIntegration",
    "backendmap.integrations.diffusers:DiffusersIntegration",
    "backendmap.integrations.peft.integration:PeftIntegration",
    "backendmap.integrations.lightning.integration:LightningIntegration",
    "backendmap.integrations.accelerate.integration:AccelerateIntegration",
)

# The batch size and the sequence length of inputs that are guessed.
EXAMPLE_BATCH, EXAMPLE_LENGTH = 2, 7

Inputs = dict[str, Any]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class Export(NamedTuple):
    """Some of a model's weights, and what makes the tensors of its files from them."""

    names: tuple[str, ...]
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict


class Integration:
    """The base class, for a library with no conventions. Each integration overrides what differs.

    Attributes:
        package: the name of the library's top-level package.
        style_aliases: maps the library's names of tensor-parallel styles to backendmap's.
        task_heads: the modules of its models that start at random, and so train with an adapter.
        per_parameter_optimizers: the dotted paths of its optimizers that need full matrices, and
            update each on its own.
    """

    package: ClassVar[str] = ""
    style_aliases: ClassVar[Mapping[str, str]] = {}
    task_heads: ClassVar[tuple[str, ...]] = ()
    per_parameter_optimizers: ClassVar[tuple[str, ...]] = ()

    def owns(self, module: nn.Module) -> bool:
        """Whether the module is one of the library's models, which users may call on its own."""
        return False

    # Asked of the integration that owns the model: see ``get_integration``.

    def shipped_tp_plan(self, model: Any) -> dict[str, Any]:
        """Return the ``tp_plan`` that the model ships, which may name layers that it lacks."""
        return {}

    def base_model_prefix(self, model: Any) -> str:
        """Return the name of the module that a shipped plan's patterns may be relative to."""
        return ""

    def example_inputs(self, model: Any, length: int = EXAMPLE_LENGTH) -> Inputs | None:
        """Return small inputs for the model's main task, if they can be guessed."""
        return None

    def with_padding_mask(self, model: Any, inputs: Inputs) -> Iterable[Inputs]:
        """Yield the inputs with a padding mask, on which attention takes another path."""
        return ()

    def with_optional_inputs(self, model: Any, inputs: Inputs) -> Iterable[Inputs]:
        """Yield the inputs with one optional input added, which may run further layers."""
        return ()

    def model_configs(self, model: Any) -> dict[str, Any]:
        """Return the JSON files, by name, from which the library could build the model again."""
        return {}

    def map_checkpoint_keys(self, model: Any, names: set[str], stored: dict[str, Any]) -> Any:
        """Return a checkpoint's lazy tensors under the ``names`` that the model has for them."""
        return stored

    def plan_export(self, model: Any, tensors: dict[str, Tensor], original: bool) -> list[Export]:
        """Return how to get the tensors of the model's files, given its own on the meta device."""
        return [Export((name,)) for name in tensors]

    def init_weights(self, model: Any, module: nn.Module) -> None:
        """Initialise the parameters and buffers of one module as the model would."""

    def enable_checkpointing(self, clone: Any) -> bool:
        """Turn on the model's own activation checkpointing, and return whether it has any."""
        return False

    def adapter_config(self, model: Any) -> dict[str, Any]:
        """Return the fields of PEFT's adapter_config.json that say which model this is."""
        return {}

    def after_dequantize(self, model: Any) -> None:
        """Called after ``convert`` has dequantised the model's weights."""

    def without_cache(self, model: Any, inputs: Inputs) -> Inputs:
        """Return the inputs with what keeps the model from making a KV cache, unless they ask."""
        return inputs

    def shifts_labels(self, model: Any) -> bool:
        """Whether the model's own loss has each position predict the label of the next."""
        return False

    # Asked of every integration, since a user's model may wrap or imitate the library's.

    def without_wrappers(self, model: nn.Module) -> AbstractContextManager[nn.Module]:
        """Take the library's wrappers off a model for a while, and yield the model inside them.

        If that has been parallelized meanwhile, the wrappers follow it, which is collective.
        """
        return nullcontext(model)

    def base_model(self, model: nn.Module) -> nn.Module:
        """Return the model inside the library's wrappers for adapters."""
        return model

    def merged_weights(self, model: nn.Module) -> dict[str, Source] | None:
        """Return the base model's tensors with the library's adapters merged, if there are any."""
        return None

    def adapter_settings(self, model: nn.Module) -> dict[str, str]:
        """Describe what no tensor holds of each adapter, like its scale, by "<layer>.<adapter>"."""
        return {}

    def use_eager_kernels(self, clone: nn.Module) -> None:
        """Make a clone of a model use kernels that run anywhere, and run each layer once."""

    def use_sdpa(self, clone: nn.Module) -> None:
        """Make a clone of a model call torch's attention in place of other fused kernels."""

    def run_sorted_experts(self, module: nn.Module, rows: Any, counts: Sequence[int]) -> Any:
        """Return what its fused experts give for rows sorted by expert; None for other modules."""

    def fit_expert_kernels(self, module: nn.Module, features: int) -> None:
        """Make its fused experts use kernels that take a shard of this many features."""

    def check_call(self, module: nn.Module, kwargs: Inputs) -> None:
        """Raise if a parallelized model cannot serve a call with these arguments."""

    def check_pipeline_call(self, kwargs: Inputs) -> None:
        """Raise if a pipelined model cannot serve a call with these arguments."""

    def collected_outputs(self) -> Mapping[str, Any]:
        """Return the lists, by name, in which hooks collect outputs of the call that is running."""
        return {}

    def has_kv_cache(self, kwargs: Inputs) -> bool:
        """Whether a call continues from a cache that an earlier call has filled."""
        return False

    def after_parallelize(self, model: nn.Module, dims: ParallelDims) -> None:
        """Patch the methods, such as ``generate``, that must know of the other ranks."""

    def after_convert(self, model: nn.Module) -> None:
        """Called after ``convert`` has sharded a model that is not parallelized."""

    def after_params_change(self, model: nn.Module) -> None:
        """Called after an adapter is added, merged or removed."""

    def params_read_by_scheduler(self, optimizer: Any) -> list[Any]:
        """Return the parameters whose state a scheduler of the library reads, on every rank."""
        return []

    def registered_cp_plans(self) -> Mapping[str, Any]:
        """Return a ``cp_plan`` for each of some classes, by dotted path."""
        return {}

    def default_cp_plan(self, model: nn.Module) -> dict[str, Any]:
        """Return a ``cp_plan`` for a model that has none; empty if none is known."""
        return {}

    def convert_cp_spec(self, value: Any) -> Any:
        """Convert the library's own ``CPInput`` or ``CPOutput``; return other values unchanged."""
        return value

    def install_cp_hooks(self, model: nn.Module, cp_state: Any) -> None:
        """Add the hooks that the library's models need, after those of the ``cp_plan``."""


_NONE = Integration()


@cache
def get_integrations() -> tuple[Integration, ...]:
    """Return one instance of each integration."""
    return tuple(resolve_name(path)() for path in _INTEGRATIONS)


def get_integration(model: nn.Module) -> Integration:
    """Return the integration that owns the model, or else one that has no conventions."""
    return next((each for each in get_integrations() if each.owns(model)), _NONE)


def is_library_model(module: nn.Module) -> bool:
    """Whether an integration owns the module."""
    return get_integration(module) is not _NONE


def without_wrappers(function: FunctionT) -> FunctionT:
    """Decorate a function of a model, so that it sees none of the libraries' wrappers."""

    @wraps(function)
    def call(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        inner = model
        with ExitStack() as stack:
            for integration in get_integrations():
                inner = stack.enter_context(integration.without_wrappers(inner))
            result = function(inner, *args, **kwargs)
        return model if result is inner else result

    return cast(FunctionT, call)
