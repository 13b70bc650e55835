"""Plain PyTorch on torch.distributed."""

from __future__ import annotations

from typing import Any

from torch import nn

from backendmap.backends.hf import fsdp
from backendmap.backends.hf.storage import is_dtensor
from backendmap.core.imports import isinstance_by_name
from backendmap.distributed import state
from backendmap.distributed.device_mesh import torch_mesh
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.layout.mesh import Mesh
from backendmap.model import traversal
from backendmap.plugin import Group, Runtime, hooks
from backendmap.plugin.runtime import refuse_options


class TorchRuntime(Runtime):
    def check_adopt(self, model: nn.Module, **options: Any) -> None:
        refuse_options(options)

    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        world = self.world()
        if world is None or world.device.type == "cpu":
            return model
        return model if any(p.is_meta for p in model.parameters()) else model.to(world.device)

    def check_release(self, name: str, module: nn.Module) -> None:
        if hooks.hook_module(vars(module).get("forward")).startswith("transformers.distributed"):
            cause = "transformers' tensor parallelism"
        elif isinstance_by_name(module, "torch.distributed._composable.replicate.DDP"):
            cause = "torch's replicate()"
        else:
            return
        raise NotImplementedError(
            f"{name or 'The model'} was changed by {cause}, which cannot be undone. "
            "Load full_state_dict(model) into a fresh model."
        )

    def release(self, module: nn.Module) -> None:
        fsdp.remove_fsdp(module)
        hooks.remove_hooks(module, ("torch.distributed.",))

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        world_size = state.world_size()
        copies: dict[int, tuple[Group, ...]] = {}
        for slot in traversal.parameter_refs(model):
            fsdp.reshard(slot.layer, slot.name)
            if is_dtensor(raw := slot.raw):
                from backendmap.backends.hf import dtensor

                managed = fsdp.find_param(slot.layer, slot.name) is not None
                copies[id(raw)] = dtensor.replica_groups(
                    slot.path, raw, world_size, managed=managed
                )
        for _, chain in traversal.named_wrapper_chains(model):
            for wrapper in chain[:-1]:
                if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                    copies |= dict.fromkeys(_averaged_by(wrapper, world_size), ())
        return copies

    def check_edit(self, model: nn.Module) -> None:
        wrappers = (
            wrapper for _, chain in traversal.named_wrapper_chains(model) for wrapper in chain[:-1]
        )
        if any(isinstance(wrapper, nn.parallel.DistributedDataParallel) for wrapper in wrappers):
            raise NotImplementedError(
                "DDP cannot follow a change of the parameters. Change the model inside it, "
                "model.module, and wrap that anew."
            )

    def finish_edit(self, model: nn.Module) -> None:
        fsdp.after_params_change(model)

    def _check_grid(self, tp: int) -> None:
        pass

    def _grid(self, tp: int) -> ParallelDims:
        from backendmap.backends.hf import dtensor

        mesh = _mesh(tp)
        return ParallelDims(
            self.backend, dtensor.mesh_dim_group(mesh, "tp"), dtensor.mesh_dim_group(mesh, "dp")
        )

    def _is_spread(self, model: nn.Module, *, allowed: bool) -> bool:
        found = False
        for name, chain in traversal.named_wrapper_chains(model):
            kept = (slot.kept() for slot in traversal.own_tensors(name, chain[-1]))
            sharded = any(keeper == self.backend and piece for keeper, piece in kept)
            if sharded or any(isinstance(w, nn.parallel.DistributedDataParallel) for w in chain):
                found = True
                if not allowed or (sharded and not fsdp.is_managed(chain[-1])):
                    raise NotImplementedError(
                        f"{name or 'The model'} is already spread over ranks by DDP, FSDP2 or "
                        "DTensor. Call parallelize() on the plain model, with dp= for data "
                        "parallelism."
                    )
        return found

    def _spread(self, model: nn.Module, grid: ParallelDims) -> nn.Module:
        model = self.adopt(model)
        if grid.replicas > 1:
            fsdp.apply_fsdp(model, _mesh(grid.tp.size)["dp"])
        return model

    def finish_backward(self, model: nn.Module) -> None:
        for parameter in (slot.raw for slot in traversal.parameter_refs(model)):
            gradient = parameter.grad
            # A pending sum would be completed again by each operation of the optimizer.
            if (
                is_dtensor(parameter)
                and is_dtensor(gradient)
                and gradient.placements != parameter.placements
            ):
                parameter.grad = gradient.redistribute(placements=parameter.placements)


def _mesh(tp: int) -> Any:
    ranks = state.world_size()
    return torch_mesh(Mesh((ranks // tp, tp), range(ranks), ("dp", "tp")))


def _averaged_by(wrapper: nn.parallel.DistributedDataParallel, world_size: int) -> list[int]:
    """Return the ids of the parameters whose gradients DDP averages over all ranks."""
    trainable = [id(p) for p in wrapper._module_parameters if p.requires_grad]
    # DDP does not notice a weight that is unfrozen after it was made.
    reduced = wrapper._get_ddp_logging_data().get("num_parameter_tensors")
    complete = wrapper.process_group.size() == world_size and reduced == len(trainable)
    return trainable if complete else []
