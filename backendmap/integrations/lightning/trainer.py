"""The strategy as Lightning's Trainer uses it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from backendmap.checkpoint import serialization
from backendmap.checkpoint.io import atomic
from backendmap.checkpoint.rank_state import load_rng_state
from backendmap.core.paths import as_path
from backendmap.distributed import state
from backendmap.distributed.consensus import all_reduce_max
from backendmap.integrations.lightning import checkpointing, metrics, modules, progress
from backendmap.integrations.lightning.data import EpochState, ReplicaLoader
from backendmap.integrations.lightning.ranks import ReplicaStrategy
from backendmap.model.containers import map_tensors
from backendmap.optim.optimizer import adopt_optimizer
from backendmap.parallel.loss.logits import gather_logits

# They keep or edit full weights, and would take a rank's shards for those.
_REFUSED_CALLBACKS = ("ModelPruning", "StochasticWeightAveraging", "WeightAveraging")


class TrainerStrategy(ReplicaStrategy, ParallelStrategy):
    """Parallelizes the LightningModule, feeds each replica its batches, and saves and resumes."""

    is_distributed = True
    _epochs: EpochState
    _adds_sampler: bool | None = None
    # The checkpoint to resume from, with its position in the epoch and its loaders' state.
    _resume: tuple[Any, int, list[Any]] | None = None
    _steps_left, _extra_steps = 0, 0

    def _configure_launcher(self) -> None:
        self.precision_plugin: Any = self._parallel.take_precision(self.precision_plugin, Precision)
        self._place_rank(_SubprocessScriptLauncher)

    def setup_environment(self) -> None:
        self._start_backend()
        self._check_settings(self.lightning_module.trainer)
        self._parallel.adopt(self.lightning_module)

    def _check_settings(self, trainer: Any) -> None:
        refused = {
            "sync_batchnorm=True": self._layer_sync is not None,
            "a CheckpointIO plugin": trainer._accelerator_connector.checkpoint_io is not None,
        }
        for name in _REFUSED_CALLBACKS:
            cls = getattr(callbacks, name)
            refused[f"the callback {name}"] = any(isinstance(c, cls) for c in trainer.callbacks)
        if found := [name for name, is_set in refused.items() if is_set]:
            raise NotImplementedError(f"BackendMapStrategy cannot honour {found[0]}. Leave it out.")
        for callback in trainer.checkpoint_callbacks:
            as_path(getattr(callback, "dirpath", None) or trainer.default_root_dir)

    def setup(self, trainer: Any) -> None:
        module = self.lightning_module
        self.accelerator.setup(trainer)
        self._parallel.adopt(module)
        has_stages = self.parallel_dims.size("pp") > 1
        if has_stages and trainer.state.fn == "fit" and module.automatic_optimization:
            raise NotImplementedError(
                "Automatic optimization cannot be used with pp: only the last stage would finish "
                "training_step. Set self.automatic_optimization = False, and in training_step "
                "call backendmap.forward_backward(model, batch, microbatches=...), then step."
            )
        # A plan is inferred on a deep copy, which would take in the Trainer and its data.
        module.trainer = None
        try:
            self._parallel.apply(self.precision_plugin.convert_module(module))
        finally:
            module.trainer = trainer
        self.model_to_device()
        self._resolve_group(None)
        metrics.gather_over(self._resolve_group, module.modules())
        epochs, self._resume = trainer.fit_loop.epoch_progress, None
        if not hasattr(self, "_epochs"):
            self._epochs = EpochState(self._gather_seeds(), lambda: epochs.current.processed)
        connector = trainer._accelerator_connector
        if self._adds_sampler is None:
            self._adds_sampler = connector.use_distributed_sampler
        # Lightning's own sampler shuffles any training data, and evaluates some rows twice.
        connector.use_distributed_sampler = self._adds_sampler and trainer.state.fn == "predict"
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            # FSDP2 cannot gather weights in inference mode.
            loop.inference_mode = False
        if trainer.state.fn == "fit":
            self._reset_optimizers_and_schedulers()
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                adopt_optimizer(module, optimizer)
        self.setup_precision_plugin()

    def _gather_seeds(self) -> list[int]:
        """Collective: return each replica's seed."""
        dims = self.parallel_dims
        seeds = [0] * dims.size("dp")
        seeds[dims.rank("dp")] = torch.initial_seed() % (1 << 63)
        return all_reduce_max(list(state.world_groups()), seeds)

    def model_to_device(self) -> None:
        modules.move_to_device(self.lightning_module, self.root_device)

    def teardown(self) -> None:
        # Unlike Lightning's, it leaves the shards on their device.
        metrics.gather_over_all_ranks()
        self.accelerator.teardown()

    def process_dataloader(self, dataloader: Any) -> Any:
        if isinstance(dataloader, ReplicaLoader):
            return dataloader
        trainer, generator = self.lightning_module.trainer, getattr(dataloader, "generator", None)
        return ReplicaLoader(
            dataloader,
            self.parallel_dims,
            self._epochs,
            self.broadcast(generator.initial_seed()) if generator else None,
            shard=bool(self._adds_sampler) and not trainer.predicting,
            is_evaluation=trainer.evaluating,
        )

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, args, kwargs)

    def _evaluate(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        module = self.lightning_module
        loop = module.trainer._evaluation_loop
        is_padding = self._epochs.is_padding and loop._combined_loader._mode == "sequential"
        discard = metrics.discard_updates(lambda: [*module.modules(), *loop._results.values()])
        with discard if is_padding else nullcontext():
            return step(*args, **kwargs)

    def on_predict_start(self) -> None:
        count = sum(self.lightning_module.trainer.num_predict_batches)
        self._steps_left = 0 if math.isinf(count) else count
        (most,) = all_reduce_max(list(state.world_groups()), [self._steps_left])
        self._extra_steps = most - self._steps_left

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        # Predictions are kept, and often written by one rank.
        output = map_tensors(gather_logits, super().predict_step(*args, **kwargs))
        self._steps_left -= 1
        # The replicas that have more batches need this one's shards.
        for _ in range(0 if self._steps_left else self._extra_steps):
            super().predict_step(*args, **kwargs)
        return output

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Do nothing: ``load_checkpoint`` has filled the model."""

    def _objects(self, *, optimizers: bool) -> dict[str, Any]:
        named = {f"optimizer{index}": each for index, each in enumerate(self.optimizers)}
        return {"model": self.lightning_module} | (named if optimizers else {})

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None or checkpoint.get("state_dict"):
            raise NotImplementedError(
                'BackendMapStrategy cannot honour storage_options, or an edit of "state_dict" in '
                "on_save_checkpoint(). Put further values under another key."
            )
        accumulation = self.lightning_module.trainer.accumulate_grad_batches
        position = progress.normalize_progress(checkpoint["loops"]["fit_loop"], accumulation)
        values: dict[str, Any] = {
            **checkpoint,
            "position": position,
            "data_seeds": self._epochs.seeds,
        }
        for key in {"hyper_parameters", "datamodule_hyper_parameters"} & values.keys():
            values[key] = {name: _as_plain(value) for name, value in values[key].items()}
        values.pop("hparams_type", None)
        values.pop("datamodule_hparams_type", None)
        path, token = self.broadcast((filepath, atomic.unique_token()))
        objects = self._objects(optimizers="optimizer_states" in checkpoint)
        checkpointing.save(path, token, objects, values)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        module, path = self.lightning_module, self.broadcast(checkpoint_path)
        values, names = checkpointing.read_values(path)
        is_fit = module.trainer.state.fn == "fit"
        objects = self._objects(optimizers=is_fit)
        if "loops" not in values or (is_fit and objects.keys() != names.keys()):
            raise ValueError(
                f"{path} has {list(names)}, and this Trainer needs {list(objects)} and its own "
                "state. To start from its weights, use backendmap.checkpoint.load()."
            )
        checkpointing.load(path, names, objects, strict=module.strict_loading)
        if is_fit:
            seeds = self._epochs.seeds
            seeds[: len(values["data_seeds"])] = values["data_seeds"][: len(seeds)]
            loaders = values["loops"]["fit_loop"]["state_dict"].pop("combined_loader", [])
            self._resume = path, values["position"], loaders
        return values

    def on_train_start(self) -> None:
        if self._resume is not None:
            (path, position, loaders), self._resume = self._resume, None
            fit_loop = self.lightning_module.trainer.fit_loop
            fit_loop._combined_loader._load_state_dicts(loaders if position else [])
            progress.seek(fit_loop, position)
            load_rng_state(path, self.lightning_module)


def _as_plain(hyperparameter: Any) -> Any:
    """Return a value that a checkpoint can hold. A resumed run reads no hyperparameter."""
    try:
        serialization.encode(hyperparameter, "")
    except (TypeError, ValueError):
        return repr(hyperparameter)
    return hyperparameter
