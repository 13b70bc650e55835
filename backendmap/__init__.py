"""Write sharding, adapter and checkpoint code once, for every PyTorch training backend.

The names in ``__all__``, here and in ``adapters``, ``checkpoint``, ``layout``, ``registry``,
``parallel``, ``plugin`` and ``testing``, are the public interface. Each is imported on first use,
so importing this package imports no framework.
"""

__version__ = "0.1.0"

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
    from backendmap.core.errors import (
        BackendImportError,
        BackendNotInstalledError,
        LaunchError,
        LossyWriteWarning,
        PluginError,
    )
    from backendmap.core.mapping import BackendMapping
    from backendmap.core.ownership import kind_of
    from backendmap.layers.conversion import convert
    from backendmap.layers.description import Description, describe
    from backendmap.layers.state import full_state_dict, load_full_state_dict, read, write
    from backendmap.layers.tree import detect, find
    from backendmap.layers.whereabouts import layout_of
    from backendmap.runtime.launcher import launch
    from backendmap.runtime.meshes import torch_mesh
    from backendmap.runtime.session import average, device, init, rank, world_size
    from backendmap.sharding.checks import check_across_ranks, checked
    from backendmap.sharding.global_view import call_global_view
    from backendmap.sharding.local_view import call_local_view
    from backendmap.sharding.operations import (
        annotate_sharding,
        const,
        redistribute,
        redistribute_replica_to_shard,
    )
    from backendmap.sharding.values import type_of
    from backendmap.training.clipping import clip_grad_norm_
    from backendmap.training.stepping import optimizer

__all__ = [
    "Backend",
    "BackendImportError",
    "BackendMapping",
    "BackendNotInstalledError",
    "Description",
    "LaunchError",
    "LossyWriteWarning",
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
    "full_state_dict",
    "init",
    "kind_of",
    "launch",
    "layout_of",
    "load_full_state_dict",
    "optimizer",
    "rank",
    "read",
    "redistribute",
    "redistribute_replica_to_shard",
    "torch_mesh",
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
    "core.ownership": ("kind_of",),
    "layers.conversion": ("convert",),
    "layers.description": ("Description", "describe"),
    "layers.state": ("full_state_dict", "load_full_state_dict", "read", "write"),
    "layers.tree": ("detect", "find"),
    "layers.whereabouts": ("layout_of",),
    "runtime.launcher": ("launch",),
    "runtime.meshes": ("torch_mesh",),
    "runtime.session": ("average", "device", "init", "rank", "world_size"),
    "sharding.checks": ("check_across_ranks", "checked"),
    "sharding.global_view": ("call_global_view",),
    "sharding.local_view": ("call_local_view",),
    "sharding.operations": (
        "annotate_sharding",
        "const",
        "redistribute",
        "redistribute_replica_to_shard",
    ),
    "sharding.values": ("type_of",),
    "training.clipping": ("clip_grad_norm_",),
    "training.stepping": ("optimizer",),
}

if not TYPE_CHECKING:
    # Python binds a subpackage to its parent when it is first imported, which would later hide
    # the function `backends`. Have that happen now, and undo it.
    __import__(f"{__name__}.backends")
    globals().pop("backends", None)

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
            return __import__(f"{__name__}.{name}", fromlist=["__all__"])
        for home, names in _HOMES.items():
            if name in names:
                module = __import__(f"{__name__}.{home}", fromlist=[name])
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
