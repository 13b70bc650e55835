"""The old module paths that users' pickles name.

A pickle stores a class or a function as its module and its name. When one that a release could
pickle moves, add it to ``MOVED``. ``import backendmap`` installs a finder that asks ``find_spec``,
and unpickling imports the package before any of its modules.
"""

from __future__ import annotations

from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")

_PREFIX = "backendmap."

# Where a release had each name, and where it is now. Both are relative to the package.
MOVED = {
    "adapters.adding.add_bitfit": "adapters.inject.add_bitfit",
    "adapters.adding.add_lora": "adapters.inject.add_lora",
    "adapters.ending.merge": "adapters.unload.merge",
    "adapters.ending.remove": "adapters.unload.remove",
    "adapters.resizing.resize": "integrations.transformers.resizing.resize",
    "adapters.storing.load": "adapters.save_and_load.load",
    "adapters.storing.save": "adapters.save_and_load.save",
    "adapters.terms.Bias": "adapters.layers.Bias",
    "adapters.terms.Lora": "adapters.layers.Lora",
    "backends.bmt.plain.LayerStack": "backends.bmt.torch_layers.LayerStack",
    "backends.bmt.plain.ProjectingEmbedding": "backends.bmt.torch_layers.ProjectingEmbedding",
    "backends.bmt.plain.ScaledLinear": "backends.bmt.torch_layers.ScaledLinear",
    "backends.bmt.twins.new_twin": "backends.bmt.class_rebase.new_rebased_instance",
    "core.ownership.kind_of": "core.dispatch.kind_of",
    "layers.additions.Record": "model.adapter_state.AdapterState",
    "layers.conversion.convert": "model.convert.convert",
    "layers.description.Description": "model.description.Description",
    "layers.description.describe": "model.description.describe",
    "layers.piece.Codec": "model.piece.Codec",
    "layers.piece.Piece": "model.piece.Piece",
    "layers.state.full_state_dict": "model.state_dict.full_state_dict",
    "layers.state.load_full_state_dict": "model.state_dict.load_full_state_dict",
    "layers.state.read": "model.state_dict.read",
    "layers.state.write": "model.state_dict.write",
    "layers.storage.Storage": "model.storage.Storage",
    "layers.tree.detect": "model.traversal.detect",
    "layers.tree.find": "model.traversal.find",
    "layers.whereabouts.layout_of": "model.state_dict.layout_of",
    "layout.splitting.shards_of": "layout.chunking.shards_of",
    "parallel.context.attention.choice.AttentionConfig": (
        "parallel.context.attention.registry.AttentionConfig"
    ),
    "parallel.context.attention.choice.AttentionRegistry": (
        "parallel.context.attention.registry.AttentionRegistry"
    ),
    "parallel.entry.infer_plan": "parallel.api.infer_plan",
    "parallel.entry.parallelize": "parallel.api.parallelize",
    "parallel.metadata.TransformerMetadata": "parallel.plan.TransformerMetadata",
    "parallel.metadata.TransformerRegistry": "parallel.plan.TransformerRegistry",
    "parallel.verification.Report": "parallel.verification.api.Report",
    "parallel.verification.verify": "parallel.verification.api.verify",
    "runtime.group.Group": "distributed.process_group.Group",
    "runtime.launcher.launch": "distributed.launcher.launch",
    "runtime.meshes.torch_mesh": "distributed.device_mesh.torch_mesh",
    "runtime.session.average": "distributed.state.average",
    "runtime.session.device": "distributed.state.device",
    "runtime.session.init": "distributed.state.init",
    "runtime.session.rank": "distributed.state.rank",
    "runtime.session.world_size": "distributed.state.world_size",
    "sharding.checks.check_across_ranks": "spmd.checks.check_across_ranks",
    "sharding.checks.checked": "spmd.checks.checked",
    "sharding.global_view.call_global_view": "spmd.global_view.call_global_view",
    "sharding.local_view.call_local_view": "spmd.local_view.call_local_view",
    "sharding.operations.annotate_sharding": "spmd.operations.annotate_sharding",
    "sharding.operations.const": "spmd.operations.const",
    "sharding.operations.redistribute": "spmd.operations.redistribute",
    "sharding.operations.redistribute_replica_to_shard": (
        "spmd.operations.redistribute_replica_to_shard"
    ),
    "sharding.values.type_of": "spmd.spec.type_of",
    "training.clipping.clip_grad_norm_": "optim.clip_grad.clip_grad_norm_",
    "training.stepping.optimizer": "optim.optimizer.optimizer",
}


def find_spec(name: str) -> ModuleSpec | None:
    """Return the spec of a module or package that is gone, if ``MOVED`` has names from it."""
    return ModuleSpec(name, _MovedModuleLoader(), is_package=True) if _moved_from(name) else None


class _MovedModuleLoader(Loader):
    """Imports a module that is gone as one that has only its names in ``MOVED``."""

    def exec_module(self, module: ModuleType) -> None:
        for name, path in _moved_from(module.__name__).items():
            if "." not in name:
                home, _, new_name = f"{_PREFIX}{path}".rpartition(".")
                setattr(module, name, getattr(import_module(home), new_name))


def _moved_from(module: str) -> dict[str, str]:
    """Return the entries of ``MOVED`` under an old module or package, relative to that."""
    start = f"{module.removeprefix(_PREFIX)}."
    return {old.removeprefix(start): new for old, new in MOVED.items() if old.startswith(start)}


def safe_under_old_path(cls: type[T]) -> type[T]:
    """Decorator for a moved class of plain data: let ``torch.load(weights_only=True)`` read it.

    torch compares paths as text, so a user's ``safe_globals([cls])`` allows only the new one.
    """
    from torch.serialization import add_safe_globals

    path = f"{cls.__module__}.{cls.__qualname__}".removeprefix(_PREFIX)
    add_safe_globals([(cls, f"{_PREFIX}{old}") for old, new in MOVED.items() if new == path])
    return cls
