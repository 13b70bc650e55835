"""``from_pretrained``: a parallelized model, of which each rank reads only its own shards."""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch
from torch import nn

from backendmap.checkpoint.formats import quantization
from backendmap.core import discovery
from backendmap.core.discovery import NATIVE_BACKEND, import_required
from backendmap.distributed import state
from backendmap.distributed.accelerator import accelerator_type
from backendmap.distributed.consensus import collective_check
from backendmap.distributed.parallel_dims import check_degree
from backendmap.integrations.transformers.patches import patch_saving
from backendmap.integrations.transformers.pretrained_loading import DeferredWeights
from backendmap.model import module_state
from backendmap.optim.precision import FULL_PRECISION
from backendmap.parallel import parallelize

_ACTION = "from_pretrained()"
_HINT = "Give every rank the same files and options."
_BACKENDS = (NATIVE_BACKEND, "bmt")
_QUANTIZERS = ("bitsandbytes", "torchao")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")

_PLACEMENT = "Each rank's shards go to its own device; tp=, cp=, dp=, ep= and pp= choose them."
_KERNELS = "Call model.set_use_kernels() on the result."
# The options of transformers that cannot be honoured, each with what to do instead.
_REFUSED = {
    **dict.fromkeys(("device_map", "max_memory", "offload_folder", "offload_buffers"), _PLACEMENT),
    **dict.fromkeys(("device_mesh", "distributed_config", "tp_plan", "tp_size"), _PLACEMENT),
    **dict.fromkeys(("use_kernels", "kernel_config", "kernels_mode"), _KERNELS),
    "force_download": "Each rank would download. Run `hf download --force-download` beforehand.",
    "gguf_file": "Load the file with transformers, and save_pretrained() it first.",
    "state_dict": "Pass it to load_full_state_dict() afterwards.",
}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    backend: str = NATIVE_BACKEND,
    dtype: torch.dtype | str | None = None,
    *,
    model_class: Any = None,
    device: str | None = None,
    **options: Any,
) -> Any:
    """Collective: load a model of transformers, parallelized. Each rank reads only its shards.

    The result is that of transformers' own ``from_pretrained``, followed by `parallelize`. Weights
    that the files lack, such as a new head, are initialized from rank 0's seed. Float8 weights
    with block scales are dequantised. The backend is started if it does not run yet.

    Args:
        name_or_folder: the model's name on the hub, or a folder from ``save_pretrained``.
        backend: "hf" or "bmt".
        dtype: the dtype of the weights. By default it is the stored one, or float32 for a mixed
            ``precision``.
        model_class: a model class or an auto class. By default the one that the config names.
        device: the type of device, as `init` takes it. BMTrain runs on CPUs only with "cpu".
        **options: the keywords of `parallelize`, where ``dp`` defaults to the remaining ranks.
            All others go to transformers, as ``revision``, ``attn_implementation``, a config's
            field, or a ``quantization_config`` of bitsandbytes or torchao do.

    Returns:
        The sharded model in evaluation mode; with ``output_loading_info``, also that dict.

    Raises:
        NotImplementedError: the backend, the quantizer or an option of transformers, such as
            ``device_map``, is not supported; or the folder holds an adapter.
        ValueError: `parallelize` would raise it, the process runs another backend or device, or
            the ranks have different files.
        OSError: the model is not found.
        CheckpointError: a file is truncated or corrupt.

    Examples:
        ```python
        import transformers
        import backendmap as bm
        from backendmap.integrations.transformers import from_pretrained

        def local_shape():
            return tuple(from_pretrained("tiny", tp=2).transformer.h[0].mlp.c_fc.weight.shape)

        if __name__ == "__main__":
            config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
            transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
            assert bm.launch(local_shape, 2, device="cpu") == [(8, 16), (8, 16)]
        ```
    """
    keywords = list(inspect.signature(parallelize).parameters)[1:]
    layout = {name: options.pop(name) for name in keywords if name in options}
    tp, cp, pp = (check_degree(axis, layout.get(axis, 1)) for axis in ("tp", "cp", "pp"))
    _start(backend, device, tp)
    layout.setdefault("dp", max(state.world_size() // (tp * cp * pp), 1))

    weights = DeferredWeights()
    with collective_check(state.world_groups(), _ACTION, _HINT) as check:
        _check_options(options)
        source = os.path.expanduser(name_or_folder)
        config = _read_config(source, options)
        options["dtype"] = _choose_dtype(dtype or options.pop("torch_dtype", None), layout)
        options["use_kernels"] = False
        if _check_quantization(config, options, backend, layout):
            options["device_map"] = {"": state.device()}
        cls = model_class or _find_class(config, options)
        with weights.deferring():
            loaded = cls.from_pretrained(source, **options)
        model = loaded[0] if options.get("output_loading_info") else loaded
        weights.bind(model)
        check.must_match = backend, weights.digest
    model = weights.allocate(parallelize(_to_device(model), **layout), backend)
    with collective_check(state.world_groups(), _ACTION, _HINT):
        weights.fill(model)
    if state.world_size() == 1 and backend == NATIVE_BACKEND:
        # transformers' own would write our adapters among the weights, and not load them again.
        patch_saving(model, module_state.PARALLELIZE)
    return loaded


def _start(backend: str, device: str | None, tp: int) -> None:
    if backend not in _BACKENDS:
        raise NotImplementedError(
            f'from_pretrained() loads onto "hf" and "bmt", not {backend!r}. Load the model with '
            "transformers, and parallelize() or convert() it."
        )
    active = discovery.active_backend
    if active not in (backend, NATIVE_BACKEND):
        cure = f'Pass backend="{active}"' if active in _BACKENDS else "Use parallelize()"
        raise ValueError(f"This process runs the backend {active!r}, not {backend!r}. {cure}.")
    if backend != active:
        state.init(backend, device, tp_size=tp)
    elif state.world() is None and ("RANK" in os.environ or device or accelerator_type()):
        state.init(backend, device)
    elif device not in (None, state.device().type):
        raise ValueError(f"This process runs on {state.device()}. Leave out device={device!r}.")


def _check_options(options: dict[str, Any]) -> None:
    for name, cure in _REFUSED.items():
        if options.get(name) is not None and options[name] is not False:
            raise NotImplementedError(f"{_ACTION} cannot take {name}. {cure}")
    if not options.get("weights_only", True):
        raise NotImplementedError(f"{_ACTION} runs no pickle. Leave out weights_only=False.")


def _read_config(source: str, options: dict[str, Any]) -> dict[str, Any]:
    cls = import_required("transformers.PreTrainedConfig")
    config = options.get("config") or source
    if isinstance(config, cls):
        return config.to_dict()
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    return cls.get_config_dict(config, **hub)[0]


def _choose_dtype(dtype: Any, layout: dict[str, Any]) -> Any:
    if (precision := layout.get("precision")) in (None, FULL_PRECISION):
        return dtype
    if dtype not in (None, "auto", "float32", torch.float32):
        raise ValueError(
            f"precision={precision!r} keeps float32 weights, and dtype is {dtype}. "
            "Leave out one of them."
        )
    return torch.float32


def _check_quantization(
    config: dict[str, Any], options: dict[str, Any], backend: str, layout: dict[str, Any]
) -> bool:
    """Raise if a quantizer is not supported. Return whether layers will stay quantised."""
    stored, wanted = quantization.find_settings(config), options.get(quantization.FIELD)
    methods = [quantization.method_name(settings) for settings in (stored, wanted) if settings]
    are_float8 = all(method in quantization.FLOAT8_METHODS for method in methods)
    if are_float8 and (not wanted or (stored and quantization.as_fields(wanted).get("dequantize"))):
        return False
    for method in methods:
        if method not in _QUANTIZERS:
            raise NotImplementedError(
                f"{_ACTION} cannot load a model that is quantised with {method}. Use "
                f"{', '.join(_QUANTIZERS)}, the unquantised model, or a float8 folder with no "
                "quantization_config passed, which is dequantised."
            )
    # parallelize() refuses these too, but only after the weights have been read.
    sizes = [(axis, layout.get(axis, 1), 1) for axis in ("tp", "cp", "ep", "pp")]
    for name, value, usable in (*sizes, ("backend", backend, NATIVE_BACKEND)):
        if value != usable:
            raise NotImplementedError(
                f"A model that {methods[0]} has quantised cannot take {name}={value!r}. Use dp on "
                'the backend "hf".'
            )
    return True


def _find_class(config: dict[str, Any], options: dict[str, Any]) -> Any:
    """Return the class that saved the model, or the auto class that finds its remote code."""
    import transformers

    if not config.get("architectures"):
        return transformers.AutoModel
    name = str(config["architectures"][0])
    remote = config.get("auto_map", {}) if options.get("trust_remote_code") else {}
    name = next((auto for auto, path in remote.items() if str(path).endswith(f".{name}")), name)
    cls = getattr(transformers, name, None)
    is_model = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
    if cls is None or not (is_model or name.startswith("AutoModel")):
        raise ValueError(
            f"transformers has no model class {name!r}, which the config names. Pass model_class=, "
            "such as AutoModelForCausalLM, or trust_remote_code=True if the model brings its code."
        )
    return cls


def _to_device(model: nn.Module) -> nn.Module:
    """Move the tensors that have values already. ``to`` would fail on the others."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_meta and tensor.device != state.device():
            moved = tensor.detach().to(state.device())
            if isinstance(tensor, nn.Parameter):
                moved = nn.Parameter(moved, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, moved)
    return model
