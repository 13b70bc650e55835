"""Write sharding, adapter and checkpoint code once, for every PyTorch training backend.

The names in ``__all__``, here and in ``adapters``, ``checkpoint``, ``layout``, ``registry``,
``parallel``, ``plugin``, ``testing`` and the packages of ``integrations``, are the public
interface. Each is imported on first use, so importing this package imports no framework.
"""

import sys as _sys

__version__ = "0.1.0"


class _MovedModuleFinder:
    """Finds the old modules that pickles name. Their table is imported only when one is missed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if not name.startswith(f"{__name__}."):
            return None
        from backendmap._compat import pickles

        return pickles.find_spec(name)


# Last, so that it is asked only about modules that do not exist.
_sys.meta_path.append(_MovedModuleFinder())  # type: ignore[arg-type]

# Importing `typing` would take longer than everything else here.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from backendmap import adapters as adapters
    from backendmap import checkpoint as checkpoint
    from backendmap import layout as layout
    from backendmap import parallel as parallel
    from backendmap import plugin as plugin
    from backendmap import registry as registry
    from backendmap import testing as testing
    from backendmap.core.backend import Backend
    from backendmap.core.discovery import backends
    from backendmap.core.dispatch import kind_of
    from backendmap.core.errors import (
        BackendImportError,
        BackendNotInstalledError,
        LaunchError,
        LossyWriteWarning,
        PluginError,
    )
    from backendmap.core.mapping import BackendMapping
    from backendmap.distributed.device_mesh import torch_mesh
    from backendmap.distributed.launcher import launch
    from backendmap.distributed.parallel_dims import ParallelDims
    from backendmap.distributed.state import average, device, init, rank, world_size
    from backendmap.model.convert import convert
    from backendmap.model.description import Description, describe
    from backendmap.model.sampler import DistributedSampler
    from backendmap.model.state_dict import (
        full_state_dict,
        layout_of,
        load_full_state_dict,
        read,
        write,
    )
    from backendmap.model.topology import parallel_dims
    from backendmap.model.traversal import detect, find
    from backendmap.optim.clip_grad import clip_grad_norm_
    from backendmap.optim.optimizer import optimizer
    from backendmap.parallel.microbatches import forward_backward
    from backendmap.spmd.checks import check_across_ranks, checked
    from backendmap.spmd.global_view import call_global_view
    from backendmap.spmd.local_view import call_local_view
    from backendmap.spmd.operations import (
        annotate_sharding,
        const,
        redistribute,
        redistribute_replica_to_shard,
    )
    from backendmap.spmd.spec import type_of
    from backendmap.weight_sync.export import iter_state_dict
    from backendmap.weight_sync.transfer import transfer

__all__ = [
    "Backend",
    "BackendImportError",
    "BackendMapping",
    "BackendNotInstalledError",
    "Description",
    "DistributedSampler",
    "LaunchError",
    "LossyWriteWarning",
    "ParallelDims",
    "PluginError",
    "annotate_sharding",
    "average",
    "backends",
    "call_global_view",
    "call_local_view",
    "check_across_ranks",
    "checked",
    "clip_grad_norm_",
    "const",
    "convert",
    "describe",
    "detect",
    "device",
    "find",
    "forward_backward",
    "full_state_dict",
    "init",
    "iter_state_dict",
    "kind_of",
    "launch",
    "layout_of",
    "load_full_state_dict",
    "optimizer",
    "parallel_dims",
    "rank",
    "read",
    "redistribute",
    "redistribute_replica_to_shard",
    "torch_mesh",
    "transfer",
    "type_of",
    "world_size",
    "write",
]

_HOMES = {
    "core.backend": ("Backend",),
    "core.discovery": ("backends",),
    "core.errors": (
        "BackendImportError",
        "BackendNotInstalledError",
        "LaunchError",
        "LossyWriteWarning",
        "PluginError",
    ),
    "core.mapping": ("BackendMapping",),
    "core.dispatch": ("kind_of",),
    "model.convert": ("convert",),
    "model.description": ("Description", "describe"),
    "model.state_dict": ("full_state_dict", "layout_of", "load_full_state_dict", "read", "write"),
    "distributed.parallel_dims": ("ParallelDims",),
    "model.sampler": ("DistributedSampler",),
    "model.topology": ("parallel_dims",),
    "model.traversal": ("detect", "find"),
    "distributed.launcher": ("launch",),
    "distributed.device_mesh": ("torch_mesh",),
    "distributed.state": ("average", "device", "init", "rank", "world_size"),
    "spmd.checks": ("check_across_ranks", "checked"),
    "spmd.global_view": ("call_global_view",),
    "spmd.local_view": ("call_local_view",),
    "spmd.operations": (
        "annotate_sharding",
        "const",
        "redistribute",
        "redistribute_replica_to_shard",
    ),
    "spmd.spec": ("type_of",),
    "optim.clip_grad": ("clip_grad_norm_",),
    "optim.optimizer": ("optimizer",),
    "parallel.microbatches": ("forward_backward",),
    "weight_sync.export": ("iter_state_dict",),
    "weight_sync.transfer": ("transfer",),
}

if not TYPE_CHECKING:
    # Python binds a subpackage to its parent when it is first imported, which would later hide
    # the function `backends`. Have that happen now, and undo it.
    __import__(f"{__name__}.backends")
    globals().pop("backends", None)

    def _import(module: str) -> object:
        try:
            return __import__(f"{__name__}.{module}", fromlist=["__all__"])
        except ImportError as error:
            from backendmap.core.errors import BackendImportError
            from backendmap.core.nccl import explain_import_error

            if isinstance(error, BackendImportError) or not (hint := explain_import_error(error)):
                raise
            raise BackendImportError(
                f"torch is installed but failed to import: {error}{hint}", name="torch"
            ) from error

    def __getattr__(name: str) -> object:
        if name in (
            "adapters",
            "checkpoint",
            "layout",
            "parallel",
            "plugin",
            "registry",
            "testing",
        ):
            return _import(name)
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(_import(home), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
