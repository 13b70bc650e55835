"""Plain PyTorch on torch.distributed."""

from __future__ import annotations

from typing import Any

from torch import nn

from backendmap.backends.hf import fsdp
from backendmap.backends.hf.storage import is_dtensor
from backendmap.core.paths import is_a
from backendmap.distributed import session
from backendmap.distributed.grid import Grid
from backendmap.distributed.meshes import torch_mesh
from backendmap.layout.mesh import Mesh
from backendmap.model import tree
from backendmap.plugin import Group, Runtime, hooks
from backendmap.plugin.runtime import refuse


class PlainRuntime(Runtime):
    def check_adopt(self, model: nn.Module, **options: Any) -> None:
        refuse(options)

    def adopt(self, model: nn.Module, **options: Any) -> nn.Module:
        world = self.world()
        if world is None or world.device.type == "cpu":
            return model
        return model if any(p.is_meta for p in model.parameters()) else model.to(world.device)

    def check_release(self, name: str, module: nn.Module) -> None:
        if hooks.origin(vars(module).get("forward")).startswith("transformers.distributed"):
            cause = "transformers' tensor parallelism"
        elif is_a(module, "torch.distributed._composable.replicate.DDP"):
            cause = "torch's replicate()"
        else:
            return
        raise NotImplementedError(
            f"{name or 'The model'} was changed by {cause}, which cannot be undone. "
            "Load full_state_dict(model) into a fresh model."
        )

    def release(self, module: nn.Module) -> None:
        fsdp.release(module)
        hooks.remove(module, ("torch.distributed.",))

    def prepare(self, model: nn.Module) -> dict[int, tuple[Group, ...]]:
        world_size = session.world_size()
        copies: dict[int, tuple[Group, ...]] = {}
        for slot in tree.parameters(model):
            fsdp.reshard(slot.layer, slot.name)
            if is_dtensor(raw := slot.raw):
                from backendmap.backends.hf import dtensor

                managed = fsdp.lookup(slot.layer, slot.name) is not None
                copies[id(raw)] = dtensor.copies(slot.path, raw, world_size, managed=managed)
        for _, chain in tree.nodes(model):
            for wrapper in chain[:-1]:
                if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                    copies |= dict.fromkeys(_averaged_by(wrapper, world_size), ())
        return copies

    def check_edit(self, model: nn.Module) -> None:
        wrappers = (wrapper for _, chain in tree.nodes(model) for wrapper in chain[:-1])
        if any(isinstance(wrapper, nn.parallel.DistributedDataParallel) for wrapper in wrappers):
            raise NotImplementedError(
                "DDP cannot follow a change of the parameters. Change the model inside it, "
                "model.module, and wrap that anew."
            )

    def finish_edit(self, model: nn.Module) -> None:
        fsdp.finish_edit(model)

    def _check_grid(self, tp: int) -> None:
        pass

    def _grid(self, tp: int) -> Grid:
        from backendmap.backends.hf import dtensor

        mesh = _mesh(tp)
        return Grid(self.backend, dtensor.axis(mesh, "tp"), dtensor.axis(mesh, "dp"))

    def _is_spread(self, model: nn.Module, *, allowed: bool) -> bool:
        found = False
        for name, chain in tree.nodes(model):
            kept = (slot.kept() for slot in tree.own_tensors(name, chain[-1]))
            sharded = any(keeper == self.backend and piece for keeper, piece in kept)
            if sharded or any(isinstance(w, nn.parallel.DistributedDataParallel) for w in chain):
                found = True
                if not allowed or (sharded and not fsdp.manages(chain[-1])):
                    raise NotImplementedError(
                        f"{name or 'The model'} is already spread over ranks by DDP, FSDP2 or "
                        "DTensor. Call parallelize() on the plain model, with dp= for data "
                        "parallelism."
                    )
        return found

    def _spread(self, model: nn.Module, grid: Grid) -> nn.Module:
        model = self.adopt(model)
        if grid.replicas > 1:
            fsdp.shard(model, _mesh(grid.tp.size)["dp"])
        return model

    def finish_backward(self, model: nn.Module) -> None:
        for parameter in (slot.raw for slot in tree.parameters(model)):
            gradient = parameter.grad
            # A pending sum would be completed again by each operation of the optimizer.
            if (
                is_dtensor(parameter)
                and is_dtensor(gradient)
                and gradient.placements != parameter.placements
            ):
                parameter.grad = gradient.redistribute(placements=parameter.placements)


def _mesh(tp: int) -> Any:
    ranks = session.world_size()
    return torch_mesh(Mesh((ranks // tp, tp), range(ranks), ("dp", "tp")))


def _averaged_by(wrapper: nn.parallel.DistributedDataParallel, world_size: int) -> list[int]:
    """Return the ids of the parameters whose gradients DDP averages over all ranks."""
    trainable = [id(p) for p in wrapper._module_parameters if p.requires_grad]
    # DDP does not notice a weight that is unfrozen after it was made.
    reduced = wrapper._get_ddp_logging_data().get("num_parameter_tensors")
    complete = wrapper.process_group.size() == world_size and reduced == len(trainable)
    return trainable if complete else []
