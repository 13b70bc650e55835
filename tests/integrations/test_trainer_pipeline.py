"""`Trainer` with a pipelined model, beside transformers' own in one process."""

from collections import defaultdict

import numpy
import pytest
import torch
import transformers
from torch.testing import assert_close

import backendmap as bm
from backendmap.integrations.transformers import Trainer, TrainerMixin, from_pretrained
from backendmap.parallel.context.tensor import full_tensor
from tests.integrations.test_trainer import (
    KINDS_OF_LOSS,
    Penalized,
    Stream,
    accuracy,
    assert_trains_alike,
)
from tests.integrations.test_trainer_checkpoints import (
    assert_resumed,
    noisy_collate,
    run,
    with_adapter,
)
from tests.support.planning import parallelize
from tests.support.trainers import (
    alone,
    arguments,
    assert_same_outcome,
    collate,
    on_layouts,
    outcome,
    rows,
    tiny,
)

ACCUMULATED = {"gradient_accumulation_steps": 2, "num_train_epochs": 1, "eval_strategy": "epoch"}


def trainer_for(folder, model, cls=Trainer, count=16, **options):
    dp = bm.parallel_dims(model).size("dp")
    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 1} | options
    args = arguments(transformers.TrainingArguments, folder, dp, **options)
    return cls(model, args, collate, rows(count))


@on_layouts(["pp2-dp2"], ["pp2", "pp3", "pp2-tp2", "pp2-tp2-sp-lp", "pp2-cp2"])
def test_losses_norms_metrics_and_weights_match_one_process(layout, tmp_path):
    # The last step has fewer batches, and one of them leaves a replica without a row.
    options = ACCUMULATED | {
        "gradient_accumulation_steps": 3,
        "include_num_input_tokens_seen": "non_padding",
    }
    data = {"train_dataset": rows(26), "eval_dataset": rows(7, 1), "compute_metrics": accuracy}
    ours, _ = assert_trains_alike(tmp_path, layout, tiny(), options, **data)
    assert ours.state.log_history[-2]["eval_rows"] == 7


@on_layouts([], ["pp2-dp2", "pp2-tp2"])
@pytest.mark.parametrize("kind", KINDS_OF_LOSS)
def test_each_kind_of_loss_is_that_of_the_global_batch(layout, kind, tmp_path):
    plain, options, given = KINDS_OF_LOSS[kind]()
    data = {"train_dataset": rows(16), "eval_dataset": rows(7, 1)} | given
    assert_trains_alike(tmp_path, layout, plain, options | ACCUMULATED, **data)


@on_layouts([], ["pp2"])
@pytest.mark.parametrize("schedule", ["GPipe", "Interleaved1F1B", "ZBVZeroBubble"])
def test_a_schedule_runs_any_number_of_batches(layout, schedule, tmp_path):
    options = ACCUMULATED | {"gradient_accumulation_steps": 5, "activation_checkpointing": True}
    data = {"train_dataset": rows(12), "eval_dataset": rows(3, 1), "batch": 2}
    plain = tiny(num_hidden_layers=4)
    assert_trains_alike(tmp_path, layout | {"schedule": schedule}, plain, options, **data)


@on_layouts([], ["pp2-dp2"])
def test_a_stream_matches_one_process(layout, tmp_path):
    options = ACCUMULATED | {"max_steps": 3, "eval_use_gather_object": True}
    data = {"train_dataset": Stream(16), "eval_dataset": Stream(11, 1), "compute_metrics": accuracy}
    assert_trains_alike(tmp_path, layout, tiny(), options, **data)


class Watching(transformers.Trainer):
    """Keeps and logs what it finds after the model's call, as the last stage alone can."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.peaks, self.total = defaultdict(lambda: defaultdict(list)), 0.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        self.keep(outputs.logits.detach().amax((1, 2)))
        if model.training and self.accelerator.sync_gradients:
            self.log({"total": self.total, "scale": numpy.float32(0.5)})
        loss = loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss

    def keep(self, peaks):
        peaks = self.accelerator.pad_across_processes(peaks)
        self.peaks["all"]["rows"].append(self.accelerator.gather_for_metrics(peaks).mean())
        self.total += sum(self.accelerator.gather_for_metrics(peaks.tolist()))

    def log(self, logs, *args):
        peaks = self.peaks["all"]["rows"]
        if "loss" in logs:
            logs["peak"] = torch.stack(peaks).mean().item()
            peaks.clear()
        super().log(logs, *args)


class ShardedWatching(TrainerMixin, Watching):
    pass


@on_layouts(["pp2"], ["pp2-dp2", "pp2-tp2"])
def test_every_stage_logs_what_a_subclass_finds_in_its_loss(layout, tmp_path):
    classes, options = (Watching, ShardedWatching), ACCUMULATED | {"eval_strategy": "no"}
    ours, _ = assert_trains_alike(
        tmp_path, layout, tiny(), options, classes, train_dataset=rows(24)
    )
    assert [len({"total", "peak"} & log.keys()) for log in ours.state.log_history[:4]] == [1] * 4


class LoggingAnObject(Trainer):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self.log({"rows": range(3)})
        return loss


@on_layouts([], ["pp2"])
def test_an_object_that_is_logged_in_the_loss_is_refused_on_every_stage(layout, tmp_path):
    with pytest.raises(TypeError, match=r"With pp, log\(\).*'rows'\] is a builtins.range"):
        trainer_for(tmp_path, parallelize(tiny(), **layout), LoggingAnObject).train()


class Halving(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs = inputs | {"input_ids": inputs["input_ids"].flip(1)}
        loss = super().training_step(model, inputs, num_items_in_batch)
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= 2
        return loss


@on_layouts([], ["pp2", "pp2-dp2"])
def test_a_training_step_of_a_subclass_gets_each_batchs_gradients(layout, tmp_path):
    classes = Halving, type("Sharded", (TrainerMixin, Halving), {})
    data = {"train_dataset": rows(20), "eval_dataset": rows(3, 1)}
    with pytest.warns(UserWarning, match="one at a time"):
        assert_trains_alike(tmp_path, layout, tiny(), ACCUMULATED, classes, **data)


@on_layouts([], ["pp2", "pp2-cp2"])
def test_neftune_adds_new_noise_to_each_batch(layout, tmp_path):
    model, noise = parallelize(tiny(), **layout), []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, inputs: noise.append(full_tensor(inputs[0]).abs().max().item())
    )
    trainer_for(tmp_path, model, count=8, neftune_noise_alpha=1e4).train()
    if bm.parallel_dims(model).rank("pp") == 0:
        assert noise == pytest.approx([1e4 / (12 * 24) ** 0.5] * 2, rel=0.02)
        assert noise[0] != noise[1]


@on_layouts([], ["pp2"])
@pytest.mark.parametrize(("precision", "dtype"), [(None, "bfloat16"), ("fp16-mixed", "float16")])
def test_each_stage_computes_in_the_precision_asked_for(layout, precision, dtype, tmp_path):
    model, seen = parallelize(tiny(), **layout, precision=precision), set()
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *call: seen.add(call[-1].dtype))
    found = trainer_for(tmp_path, model, bf16=True).train().training_loss
    assert seen == {getattr(torch, dtype)}
    with alone():
        args = arguments(
            transformers.TrainingArguments, tmp_path, **ACCUMULATED | {"eval_strategy": "no"}
        )
        expected = transformers.Trainer(tiny(), args, collate, rows(16)).train().training_loss
    assert found == pytest.approx(expected, rel=1e-2)


@on_layouts([], ["pp2", "pp2-dp2"])
@pytest.mark.parametrize("adapter", ["ours", "peft"])
def test_a_lora_trains_as_in_one_process(layout, adapter, tmp_path):
    ours = trainer_for(tmp_path, with_adapter(adapter, parallelize(tiny(), **layout)))
    ours.train()
    found = outcome(ours)
    with alone():
        args = arguments(
            transformers.TrainingArguments, tmp_path, **ACCUMULATED | {"eval_strategy": "no"}
        )
        stock = transformers.Trainer(with_adapter(adapter, tiny()), args, collate, rows(16))
        stock.train()
    assert_same_outcome(found, outcome(stock, plain=True))


@on_layouts([], ["pp2", "pp2-dp2"])
@pytest.mark.parametrize("adapter", [None, "ours", "peft"])
def test_a_run_with_dropout_resumes_bit_for_bit(layout, adapter, tmp_path):
    def train(folder, resume=None):
        model = with_adapter(adapter, parallelize(tiny(attention_dropout=0.1), **layout))
        options = {"gradient_accumulation_steps": 2, "max_steps": 4, "neftune_noise_alpha": 1.0}
        return run(tmp_path / folder, model, rows(21), resume, noisy_collate, **options)

    unbroken = train("unbroken")
    assert_resumed(train("resumed", tmp_path / "unbroken/checkpoint-2"), unbroken, 0)


@on_layouts([], ["pp2"])
def test_a_run_resumes_without_a_pipeline_and_transformers_loads_its_model(layout, tmp_path):
    def train(folder, layout, resume=None):
        options = {"gradient_accumulation_steps": 2, "max_steps": 3}
        return run(tmp_path / folder, parallelize(tiny(), **layout), rows(24), resume, **options)

    unbroken = train("unbroken", layout)
    assert_resumed(train("resumed", {"dp": 2}, tmp_path / "unbroken/checkpoint-1"), unbroken, 1e-4)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "unbroken/checkpoint-3")
    assert_close(loaded.state_dict(), outcome(unbroken).weights)


@on_layouts([], ["pp2"])
def test_a_pretrained_model_trains_and_its_best_weights_are_loaded_at_the_end(layout, tmp_path):
    def train(cls, model, folder):
        options = {"save_strategy": "epoch", "load_best_model_at_end": True}
        # So that the best is not the last.
        options |= {"metric_for_best_model": "train_steps", "greater_is_better": False}
        options |= ACCUMULATED | {"num_train_epochs": 2}
        args = arguments(transformers.TrainingArguments, tmp_path / folder, **options)
        trainer = cls(model, args, collate, rows(16), rows(3, 1))
        trainer.compute_metrics = lambda _: {"train_steps": trainer.state.global_step}
        trainer.train()
        assert trainer.state.best_global_step == 2
        return trainer

    with alone():
        expected = outcome(train(transformers.Trainer, tiny(), f"stock{bm.rank()}"), plain=True)
    if bm.rank() == 0:
        tiny().save_pretrained(tmp_path / "base")
    torch.distributed.barrier()
    found = outcome(train(Trainer, from_pretrained(tmp_path / "base", **layout), "ours"))
    assert_same_outcome(found, expected)


class Waiting(Trainer):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self.accelerator.wait_for_everyone()
        return loss


class Distilling(transformers.Trainer):
    teacher = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(**inputs).logits
        with torch.no_grad():
            targets = self.teacher(**inputs).logits
        return (logits - targets).square().mean()


@on_layouts([], ["pp2"], devices=["cpu"])
def test_a_plain_teacher_serves_the_last_stage_and_a_pipelined_one_raises(layout, tmp_path):
    stock = type("Stock", (Distilling,), {"teacher": tiny("phi")})
    classes = stock, type("Sharded", (TrainerMixin, stock), {})
    options, data = ACCUMULATED | {"eval_strategy": "no"}, {"train_dataset": rows(24)}
    ours, _ = assert_trains_alike(tmp_path, layout, tiny(), options, classes, **data)
    ours.teacher = parallelize(tiny(), **layout)
    with pytest.raises(NotImplementedError, match="inside another's step"):
        ours.train()


@on_layouts([], ["pp2"])
@pytest.mark.filterwarnings("ignore:.*one at a time")
def test_what_a_pipeline_cannot_run_raises_on_every_stage(layout, tmp_path):
    model = parallelize(tiny(), **layout)
    args = arguments(transformers.Seq2SeqTrainingArguments, tmp_path, predict_with_generate=True)
    with pytest.raises(NotImplementedError, match="predict_with_generate"):
        Trainer(model, args)
    with pytest.raises(NotImplementedError, match="wait_for_everyone"):
        trainer_for(tmp_path, model, Waiting).train()
    with pytest.raises(NotImplementedError, match="forward_backward"):
        trainer_for(tmp_path, model, type("Sharded", (TrainerMixin, Penalized), {})).train()
    assert_close(bm.full_state_dict(model), dict(tiny().state_dict()), check_device=False)
    model = parallelize(tiny(num_hidden_layers=4), **layout, schedule="DualPipeV")
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        trainer_for(tmp_path, model).train()
