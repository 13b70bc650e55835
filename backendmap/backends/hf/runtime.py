"""The runtime of the ``hf`` backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from backendmap import ParallelDims, parallel_dims, torch_mesh, world_size
from backendmap._compat import features
from backendmap._compat import nn as nn_compat
from backendmap._compat.c10d import ddp_parameters, ddp_reduced_count
from backendmap._compat.class_paths import COMPOSABLE_DDP
from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.dtensor import is_dtensor
from backendmap._compat.fsdp import data_parallel_ndim, is_managed, true_mesh
from backendmap.backends.hf import fsdp
from backendmap.layout import Mesh
from backendmap.plugin import (
    Group,
    Runtime,
    isinstance_by_name,
    named_wrapper_chains,
    parameter_refs,
    tensor_refs,
)


class TorchRuntime(Runtime):
    """Runs native PyTorch on torch.distributed: replicated, or under DDP, FSDP2 or DTensor."""

    supports_parallelize = _has_units = True

    def check_adopt(self, model: nn.Module, **options: Any) -> None:
        if options:
            raise TypeError(f"This backend takes no options, found {', '.join(options)}.")

    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        world = self.world()
        if world is None or world.device.type == "cpu":
            return model
        return model if any(p.is_meta for p in model.parameters()) else model.to(world.device)

    def check_release(self, name: str, module: nn.Module) -> None:
        if nn_compat.hook_module(vars(module).get("forward")).startswith(
            "transformers.distributed"
        ):
            cause = "transformers' tensor parallelism"
        elif isinstance_by_name(module, COMPOSABLE_DDP):
            cause = "torch's replicate()"
        else:
            return
        raise NotImplementedError(
            f"{name or 'The model'} was changed by {cause}, which cannot be undone. "
            "Load full_state_dict(model) into a fresh model."
        )

    def release(self, module: nn.Module) -> None:
        fsdp.remove_fsdp(module)
        nn_compat.remove_hooks(module, ("torch.distributed.",))

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        ranks = world_size()
        replica_groups: dict[int, tuple[Group, ...]] = {}
        for ref in parameter_refs(model):
            fsdp.reshard(ref.layer, ref.name)
            if is_dtensor(raw := ref.raw):
                from backendmap.backends.hf import dtensor

                group, _ = fsdp.find_param(ref.layer, ref.name) or (None, raw)
                replica_groups[id(raw)] = dtensor.replica_groups(
                    ref.path, raw, true_mesh(group, raw), ranks, managed=group is not None
                )
        for _, chain in named_wrapper_chains(model):
            for wrapper in chain[:-1]:
                if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                    replica_groups |= dict.fromkeys(_ids_averaged_by_ddp(wrapper, ranks), ())
        return replica_groups

    def check_edit(self, model: nn.Module) -> None:
        wrappers = (wrapper for _, chain in named_wrapper_chains(model) for wrapper in chain[:-1])
        if any(isinstance(wrapper, nn.parallel.DistributedDataParallel) for wrapper in wrappers):
            raise NotImplementedError(
                "DDP cannot follow a change of the parameters. Change the model inside it, "
                "model.module, and wrap that anew."
            )

    def finish_edit(self, model: nn.Module) -> None:
        fsdp.after_params_change(model)

    def tensor_parallel_size(self, model: nn.Module) -> int:
        sizes = set()
        for ref in parameter_refs(model):
            group, tensor = fsdp.find_param(ref.layer, ref.name) or (None, ref.raw)
            if is_dtensor(tensor):
                from backendmap.backends.hf import dtensor

                outer = data_parallel_ndim(group) if group else 0
                sizes.add(dtensor.tensor_parallel_size(ref.path, tensor, outer))
        if len(sizes - {1}) > 1:
            raise NotImplementedError(
                f"The model's DTensors are sharded over groups of {sorted(sizes - {1})} ranks. "
                "Take the data-parallel rank from your own DeviceMesh."
            )
        return max(sizes, default=1)

    def check_parallelize(self, model: nn.Module, dims: ParallelDims) -> None:
        if dims.size("dp") > 1 and dims.backend == self.backend:
            for feature in (features.DTENSOR, features.FSDP, features.DATA_PARALLEL):
                features.require(feature)
        # The mean that DDP and FSDP2 take over all ranks is just what context parallelism needs.
        is_allowed = dims.size("pp", "tp") == dims.size("ep") == 1 < dims.size("cp")
        stored = ((ref.layer, *ref.backend_and_piece()) for ref in tensor_refs(model))
        sharded = {layer for layer, backend, piece in stored if piece and backend == self.backend}
        for name, chain in named_wrapper_chains(model):
            is_wrapped = any(isinstance(w, nn.parallel.DistributedDataParallel) for w in chain)
            is_sharded = chain[-1] in sharded
            is_dtensor_only = is_sharded and not is_managed(chain[-1])
            if is_dtensor_only or ((is_wrapped or is_sharded) and not is_allowed):
                raise NotImplementedError(
                    f"{name or 'The model'} is already distributed by DDP, FSDP2 or "
                    "DTensor. Call parallelize() on the unsharded model, with dp= for data "
                    "parallelism."
                )

    def new_groups(self, dims: ParallelDims) -> dict[tuple[str, ...], Group]:
        groups = super().new_groups(dims)
        # The weights' own mesh must have this group, or its ranks would pass for replicas.
        for axis in ("tp", "pp") if dims.size("pp") > 1 else ("tp",):
            groups[axis,] = Group.of(_device_mesh(dims).get_group(axis), dims.device)
        return groups

    def apply_data_parallel(self, model: nn.Module, dims: ParallelDims) -> nn.Module:
        model = self.adopt(model)
        if dims.size("dp") > 1:
            if dims.size("ep") > 1 and dims._count_expert_shards() > 1:
                fsdp.shard_experts(model, _expert_mesh(dims), dims.size("dp", "cp"))
            fsdp.apply_fsdp(model, _fsdp_axes(_device_mesh(dims)))
        return model

    def _make_units(self, model: nn.Module) -> Sequence[Any]:
        if not is_managed(model):
            return ()
        from backendmap.backends.hf import fsdp_unit

        return fsdp_unit.make_units(model, has_tp_or_pp=parallel_dims(model).size("pp", "tp") > 1)

    def finish_backward(self, model: nn.Module) -> None:
        # A penalty may leave a gradient replicated, which clipping would take for a shard. And
        # each operation of the optimizer would reduce a Partial gradient again.
        with no_torch_function_subclass():
            misplaced = [
                (parameter, gradient)
                for parameter in _find_dtensors(model)
                if is_dtensor(gradient := parameter.grad)
                and gradient.placements != parameter.placements
            ]
        for parameter, gradient in misplaced:
            parameter.grad = gradient.redistribute(placements=parameter.placements)


def _find_dtensors(model: nn.Module) -> list[Any]:
    """Return each parameter that is a DTensor, faster than by a walk under the logical names."""
    found: dict[int, Any] = {}
    modules, seen = [model], {id(model)}
    for module in modules:
        found |= {id(param): param for param in module._parameters.values() if is_dtensor(param)}
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return list(found.values())


def _device_mesh(dims: ParallelDims) -> Any:
    """Collective the first time: return the mesh of FSDP2's one or two axes, and then "tp"."""
    copies, size = dims._dp_replicate, dims.size("dp", "cp")
    sizes = {"dp_replicate": copies, "dp_shard": size // copies} if copies > 1 else {"dp": size}
    return _mesh_of_stages(dims, sizes | {"tp": dims.size("tp")})


def _mesh_of_stages(dims: ParallelDims, sizes: dict[str, int]) -> Any:
    sizes = {"pp": dims.size("pp"), **sizes} if dims.size("pp") > 1 else sizes
    return torch_mesh(Mesh(tuple(sizes.values()), range(dims.size()), tuple(sizes)))


def _fsdp_axes(mesh: Any) -> Any:
    return mesh[tuple(name for name in mesh.mesh_dim_names[:-1] if name != "pp")]


def _expert_mesh(dims: ParallelDims) -> Any:
    """Collective the first time: return FSDP2's mesh of the ranks that have this rank's experts."""
    shards, ep = dims._count_expert_shards(), dims.size("ep")
    copies = dims.size("dp", "cp", "tp") // (shards * ep)
    sizes = {"expert_replicate": copies} if copies > 1 else {}
    return _fsdp_axes(_mesh_of_stages(dims, sizes | {"expert_shard": shards, "ep": ep}))


def _ids_averaged_by_ddp(wrapper: nn.parallel.DistributedDataParallel, ranks: int) -> list[int]:
    """Return the ids of the parameters whose gradients DDP averages over all ranks."""
    trainable = [id(p) for p in ddp_parameters(wrapper) if p.requires_grad]
    # DDP does not notice a weight that is unfrozen after it was made.
    reduced = ddp_reduced_count(wrapper)
    complete = wrapper.process_group.size() == ranks and reduced == len(trainable)
    return trainable if complete else []
