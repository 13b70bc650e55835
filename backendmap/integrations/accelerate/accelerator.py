"""Accelerate's ``Accelerator``, for a model that backendmap has sharded."""

from __future__ import annotations

import inspect
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import (
    DynamoBackend,
    gather_object,
    operations,
    parse_flag_from_env,
    recursively_apply,
)
from torch import nn

from backendmap._compat.dispatch import no_torch_function_subclass
from backendmap._compat.dtensor import is_dtensor
from backendmap.distributed import collectives, state
from backendmap.distributed.accelerator import accelerator_type
from backendmap.distributed.consensus import (
    CollectiveCall,
    all_reduce_max,
    compare_calls,
    hash_repr,
)
from backendmap.distributed.device_mesh import control_group
from backendmap.distributed.parallel_dims import ParallelDims
from backendmap.distributed.process_group import as_bytes
from backendmap.integrations.accelerate import checkpointing, integration
from backendmap.integrations.accelerate.data_loader import (
    BatchSizes,
    get_batch_sizes,
    prepare_data_loader,
)
from backendmap.model import module_state, traversal
from backendmap.model.containers import map_tensors
from backendmap.model.state_dict import full_state_dict
from backendmap.model.topology import parallel_dims
from backendmap.optim import grad_sync
from backendmap.optim.clip_grad import clip_grad_norm_
from backendmap.optim.optimizer import adopt_optimizer, find_model
from backendmap.optim.precision import get_precision, step_was_skipped
from backendmap.parallel.context.tensor import full_tensor
from backendmap.parallel.loss.logits import gather_logits
from backendmap.parallel.pipeline.pipeline import get_pipeline

# Each would shard the model a second time. The launcher turns them on by these variables.
_OTHER_PARALLELISM = {
    "deepspeed_plugin": "ACCELERATE_USE_DEEPSPEED",
    "deepspeed_plugins": "ACCELERATE_USE_DEEPSPEED",
    "fsdp_plugin": "ACCELERATE_USE_FSDP",
    "megatron_lm_plugin": "ACCELERATE_USE_MEGATRON_LM",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
    "torch_tp_plugin": "ACCELERATE_USE_TP",
}
_GATHER_HINT = "Gather on every rank, tensors that differ at most in their first dimension."


def is_placed(model: nn.Module) -> bool:
    """Whether `parallelize` or a backend has put the model where it must stay."""
    return any(map(module_state.get_dims, model.modules())) or bool(traversal.backends_in(model))


def _are_fsdp_shards(params: list[torch.Tensor], dims: ParallelDims | None) -> bool:
    """Whether FSDP2 alone shards them. It then leaves nothing to average, and torch can clip."""
    return (
        dims is not None
        and dims.size("pp", "tp") == dims.size("ep") == 1
        and all(map(is_dtensor, params))
    )


def _overlooks_cpu_ranks() -> bool:
    """Whether this is one of several ranks on CPUs, each of which Accelerate takes to be alone."""
    is_cpu = accelerator_type() is None if state.world() is None else state.device().type == "cpu"
    seen = {"num_processes": 1, "device": "cpu"} | PartialState._shared_state
    is_alone = (seen["num_processes"], str(seen["device"])) == (1, "cpu")
    return is_cpu and is_alone and int(os.environ.get("WORLD_SIZE", 1)) > 1


class Accelerator(accelerate.Accelerator):
    """Accelerate's class, for a model from `parallelize` or `convert`, or a plain one.

    The ranks of one data-parallel replica count as one process in ``num_processes``,
    ``process_index``, data loaders, gathers, reductions and schedulers. ``is_main_process`` holds
    on rank 0 alone. A model's ``precision`` takes the place of ``mixed_precision``.

    Args:
        *args: as for ``accelerate.Accelerator``.
        **kwargs: the same.

    Raises:
        NotImplementedError: another kind of parallelism is turned on, or fp8.
    """

    flag_tensor: torch.Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        for name, variable in _OTHER_PARALLELISM.items():
            if given.get(name) is not None or parse_flag_from_env(variable):
                raise NotImplementedError(
                    f"{name} cannot be used, since parallelize() shards the model. Leave it out, "
                    f"also from the launcher's config, which sets {variable}."
                )
        if (given.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
            raise NotImplementedError(
                'mixed_precision="fp8" would replace the sharded layers. Use "bf16".'
            )
        self._chosen_dims: ParallelDims | None = None
        self._fixed_batch: tuple[BatchSizes, torch.Tensor | float] | None = None
        self._is_saving_state = False
        self._deferred: list[torch.Tensor] | None = None
        if _overlooks_cpu_ranks():
            # In place, so that TrainingArguments which have been made see the ranks too.
            AcceleratorState._reset_state(reset_partial_state=True)
            given["cpu"] = True
        super().__init__(**given)

    @property
    def _dims(self) -> ParallelDims:
        if self._chosen_dims is None:
            # A script may count the replicas before it prepares the model, which checks the guess.
            guess = None if self._models else integration.get_last_dims()
            self._use_dims(guess or parallel_dims(next(iter(self._models), nn.Module())))
        assert self._chosen_dims is not None
        return self._chosen_dims

    def _use_dims(self, dims: ParallelDims) -> None:
        """Count the replicas as ``dims`` does, or raise if they were counted otherwise."""
        found = self.state.num_processes, self.device.type
        if state.world() is not None and found != (dims.size(), dims.device.type):
            raise ValueError(
                f"The model is on {dims.size()} {dims.device.type} ranks, but Accelerate sees "
                f"{found[0]} {found[1]} processes. On CPUs, pass cpu=True to Accelerator, or "
                "use_cpu=True to TrainingArguments."
            )
        if dims.backend == "bmt" and self.state.dynamo_plugin.backend != DynamoBackend.NO:
            raise NotImplementedError(
                "torch_compile and dynamo_backend cannot be used: torch cannot trace BMTrain's "
                'gathers. Leave them out, or use the backend "hf".'
            )
        if self._chosen_dims is None:
            self._chosen_dims = dims
        elif self._chosen_dims.size("dp") != dims.size("dp"):
            raise ValueError(
                f"The model has dp={dims.size('dp')}, but this accelerator has counted "
                f"{self._chosen_dims.size('dp')} replicas already. Parallelize the model before "
                "you prepare a data loader or read num_processes, and give all models one dp."
            )

    @property
    def num_processes(self) -> int:
        return self._dims.size("dp")

    @property
    def process_index(self) -> int:
        return self._dims.rank("dp")

    @property
    def is_last_process(self) -> bool:
        return self.state.is_last_process

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        return PartialState.split_between_processes(self, inputs, apply_padding)

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "join_uneven_inputs() is for DDP. Leave it out: a prepared loader gives all replicas "
            "the same number of batches, also with even_batches=False."
        )

    def prepare(self, *args: Any, device_placement: list[bool | None] | None = None) -> Any:
        # Loaders and optimizers depend on the models, wherever those are listed.
        placements = device_placement or [None] * len(args)
        objects = [
            self.prepare_model(each, placement) if isinstance(each, nn.Module) else each
            for each, placement in zip(args, placements, strict=True)
        ]
        return super().prepare(*objects, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if is_placed(model):
            self._use_dims(parallel_dims(model))
            device_placement = False
        if get_precision(model) is not None:
            self.native_amp, self.scaler = False, None
        elif self.mixed_precision == "fp16" and not evaluation_mode and get_pipeline(model):
            raise NotImplementedError(
                'fp16=True and mixed_precision="fp16" cannot be used with pp: only the last stage '
                'would scale its loss. Pass precision="fp16-mixed" to parallelize().'
            )
        # Which leaves out DDP. The optimizer's hooks average what no backend does.
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_data_loader(
        self,
        data_loader: Any,
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Any = None,
    ) -> Any:
        if not getattr(data_loader, "_is_accelerate_prepared", False):
            moves = self.device_placement if device_placement is None else device_placement
            device = self.device if moves else None
            data_loader = prepare_data_loader(
                data_loader, self._dims, device, self.dataloader_config
            )
            data_loader._is_accelerate_prepared = True
        return super().prepare_data_loader(data_loader)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, AcceleratedOptimizer):
            model = find_model(optimizer, self._models)
            params = [param for group in optimizer.param_groups for param in group["params"]]
            if not _are_fsdp_shards(params, module_state.get_dims(model)):
                adopt_optimizer(model, optimizer)
            optimizer = _Optimizer(optimizer, device_placement=False, scaler=self.scaler)
            optimizer._is_accelerate_prepared = True
        return super().prepare_optimizer(optimizer)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if not isinstance(scheduler, AcceleratedScheduler):
            own = [each for each in self._optimizers if each.optimizer is scheduler.optimizer]
            with_optimizer = self.step_scheduler_with_optimizer
            scheduler = _Scheduler(scheduler, own or self._optimizers, with_optimizer, True)
            scheduler.steps = 1 if self.split_batches or not with_optimizer else self.num_processes
            scheduler._is_accelerate_prepared = True
        return super().prepare_scheduler(scheduler)

    @property
    def _batch_sizes(self) -> BatchSizes:
        if self._fixed_batch is not None:
            return self._fixed_batch[0]
        return get_batch_sizes(self.gradient_state.active_dataloader, self.num_processes)

    @contextmanager
    def _use_batch(self, sizes: BatchSizes, weight: torch.Tensor | float = 1.0) -> Iterator[None]:
        """Say which batch is in use, and the weight of its loss, for a loop that reads ahead."""
        earlier, self._fixed_batch = self._fixed_batch, (sizes, weight)
        try:
            yield
        finally:
            self._fixed_batch = earlier

    def _loss_weight(self, sizes: BatchSizes) -> float:
        """Return what turns the mean of the replicas' losses into the mean over the samples."""
        return 1.0 if sizes is None else sizes[self.process_index] * len(sizes) / sum(sizes)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if self._fixed_batch is not None:
            loss = loss * self._fixed_batch[1]
        elif not self.even_batches:
            loss = loss * self._loss_weight(self._batch_sizes)
        if self._deferred is None:
            super().backward(loss, **kwargs)
        elif kwargs:
            raise NotImplementedError(
                f"A pipeline's backward pass takes no {', '.join(kwargs)}. Use an optimizer that "
                "steps after that pass."
            )
        else:
            self._deferred.append(loss / self.gradient_accumulation_steps)

    @contextmanager
    def _deferring_backward(self) -> Iterator[list[torch.Tensor]]:
        """Have `backward` put its weighted loss in a list, for a pipeline's schedule to run."""
        self._deferred = []
        try:
            yield self._deferred
        finally:
            self._deferred = None

    def wait_for_everyone(self) -> None:
        if self._deferred is not None:
            raise NotImplementedError(
                "wait_for_everyone() cannot be called in compute_loss with pp: the stages are at "
                "different batches. Call it from a callback."
            )
        super().wait_for_everyone()

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        self.unscale_gradients()
        given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if len(self._models) == 1 and _are_fsdp_shards(given, module_state.get_dims(*self._models)):
            with no_torch_function_subclass():
                norm: Any = nn.utils.clip_grad_norm_(given, max_norm, norm_type)
            return norm.full_tensor() if is_dtensor(norm) else norm
        trained = {id(param) for param in given if param.requires_grad}
        for model in self._models:
            if trained == {id(param) for param in model.parameters() if param.requires_grad}:
                return clip_grad_norm_(model, max_norm, norm_type)
        self._sync_gradients()
        return nn.utils.clip_grad_norm_(given, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[torch.Tensor], clip_value: float) -> None:
        self._sync_gradients()
        super().clip_grad_value_(parameters, clip_value)

    def _sync_gradients(self) -> None:
        for model in self._models:
            grad_sync.sync_gradients(model, traversal.get_runtimes(model))

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(self._gather_tensor, tensor, error_on_other_type=True)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Collective: concatenate the replicas' tensors, which may have different lengths."""
        group, tensor = self._dims.group("dp"), full_tensor(gather_logits(tensor))
        if group.size == 1:
            return tensor
        tensor = torch.atleast_1d(tensor.detach())
        control = control_group(group, self._dims.ranks("dp"))
        call = CollectiveCall("gather()", (tensor.shape[1:], tensor.dtype))
        lengths = [len(tensor)] * group.size
        if not compare_calls([control], call, _GATHER_HINT, detail=hash_repr(len(tensor))):
            own = [len(tensor) * (rank == group.rank) for rank in range(group.size)]
            lengths = all_reduce_max([control], own)
        row_bytes = tensor.shape[1:].numel() * tensor.element_size()
        sent, counts = as_bytes(tensor).to(group.device), [n * row_bytes for n in lengths]
        parts = self._without_fillers(collectives.all_gather_uneven(sent, counts, group))
        rows = sum(self._without_fillers(lengths))
        return torch.cat(parts).view(tensor.dtype).view(rows, *tensor.shape[1:]).to(tensor.device)

    def _gather_objects(self, objects: Iterable[Any]) -> list[Any]:
        if self._dims.size("pp") > 1:
            # Within the stage, since a loss is computed on the last alone.
            group = self._dims._stage_control_group()
            sent = pickle.dumps(objects)
            by_rank = list(map(pickle.loads, collectives.all_gather_bytes(sent, group)))
        else:
            by_rank = gather_object([objects])
        by_replica = by_rank[:: len(by_rank) // self.num_processes]
        return list(chain.from_iterable(self._without_fillers(by_replica)))

    def _without_fillers(self, values: Iterable[Any]) -> list[Any]:
        """Leave out the values of replicas that had no sample left, and ran only to take part."""
        if self.even_batches or (sizes := self._batch_sizes) is None:
            return list(values)
        return [value for value, size in zip(values, sizes, strict=True) if size]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(torch.is_tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        rows = sum(self._batch_sizes or ()) or None
        if use_gather_object:
            return self._gather_objects(input_data)[:rows]

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            gathered = self._gather_tensor(tensor)
            return gathered[:rows] if tensor.dim() else gathered

        return recursively_apply(gather, input_data)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        # Accelerate gathers the shapes from all ranks, of which only a stage's may be here.
        by_stage = {"gather": self._gather_shapes} if self._dims.size("pp") > 1 else {}
        with module_state.replaced_attrs(operations, by_stage):
            return super().pad_across_processes(map_tensors(full_tensor, tensor), *args, **kwargs)

    def _gather_shapes(self, shape: torch.Tensor) -> torch.Tensor:
        with self._use_batch(None):
            return self._gather_tensor(shape)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduce(tensor: torch.Tensor) -> torch.Tensor:
            stacked = self._gather_tensor(full_tensor(tensor)[None])
            if reduction == "max":
                return stacked.amax(0)
            total = stacked.sum(0, dtype=tensor.dtype)
            return total / len(stacked) if reduction == "mean" else total

        return recursively_apply(reduce, tensor, error_on_other_type=True)

    def check_trigger(self) -> bool:
        is_set = self.flag_tensor is not None
        self.flag_tensor = None
        return bool(all_reduce_max(list(state.world_groups()), [is_set])[0])

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        if self._is_saving_state:
            return {}  # Each rank writes its own shards.
        return full_state_dict(model) if is_placed(model) else super().get_state_dict(model, unwrap)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        with checkpointing.intercept_save(self):
            return super().save_state(output_dir, *args, **kwargs)

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with checkpointing.intercept_load(self):
            super().load_state(input_dir, *args, **kwargs)


class _Optimizer(AcceleratedOptimizer):
    @property
    def step_was_skipped(self) -> bool:
        return super().step_was_skipped or step_was_skipped(self.optimizer)


class _Scheduler(AcceleratedScheduler):
    """Steps once for each replica, where Accelerate's steps once for each process."""

    steps = 1

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self.steps if self.gradient_state.sync_gradients else 1):
            # OneCycleLR raises past its end, which the last global batch may overshoot.
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)
