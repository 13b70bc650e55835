"""`Trainer` on each layout, beside transformers' own in one process at the same global batch."""

import copy
import random

import numpy
import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.data import IterableDataset

import backendmap as bm
from backendmap.integrations.transformers import Trainer, TrainerMixin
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

PAIRS = ["tp2", "cp2", "dp2", "dp3", "tp2-cp2", "cp2-dp2", "bmt-tp2-dp2", "bmt-cp2"]


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1].argmax(-1), prediction.label_ids[:, 1:]
    by_row = ((guesses == labels) & (labels >= 0)).sum(-1) + labels.clip(0).sum(-1) / 1000
    return {"rows": len(labels), "in_order": (by_row * numpy.arange(len(labels))).sum()}


def assert_trains_alike(
    folder, layout, plain, options, classes=(transformers.Trainer, Trainer), batch=6, **given
):
    def run(cls, model, name, dp=1):
        args = arguments(transformers.TrainingArguments, folder / name, dp, batch, **options)
        trainer = cls(model=model, args=args, **{"data_collator": collate} | given)
        trainer.train()
        return trainer

    ours = run(classes[1], parallelize(copy.deepcopy(plain), **layout), "ours", layout.get("dp", 1))
    found, rank = outcome(ours), bm.rank()
    with alone():
        stock = run(classes[0], plain, f"stock{rank}")
    assert_same_outcome(found, outcome(stock, plain=True))
    return ours, stock


@on_layouts(["tp2-dp2", "bmt-dp2"], PAIRS)
def test_losses_norms_metrics_and_weights_match_one_process(layout, tmp_path):
    # Each epoch ends in a short batch, which leaves a replica without a row.
    options = {
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "eval_strategy": "epoch",
        "lr_scheduler_type": "cosine",
        "warmup_steps": 1,
        "include_num_input_tokens_seen": "non_padding",
    }
    data = {"train_dataset": rows(20), "eval_dataset": rows(7, 1), "compute_metrics": accuracy}
    ours, _ = assert_trains_alike(tmp_path, layout, tiny(), options, **data)
    assert ours.state.log_history[-2]["eval_rows"] == 7


def classes(count):
    return [row | {"labels": row["input_ids"][0] % 3} for row in rows(count, count)]


def collate_classes(samples):
    batch = collate([sample | {"labels": []} for sample in samples])
    return batch | {"labels": torch.tensor([sample["labels"] for sample in samples])}


NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
KINDS_OF_LOSS = {
    "mean over labels": lambda: (tiny("bert", "MaskedLM", **NO_DROPOUT), {}, {}),
    "mean over rows": lambda: (
        tiny("bert", "SequenceClassification", num_labels=3, **NO_DROPOUT),
        {},
        {
            "train_dataset": classes(10),
            "eval_dataset": classes(7),
            "data_collator": collate_classes,
        },
    ),
    "smoothed": lambda: (tiny(), {"label_smoothing_factor": 0.1}, {}),
    "a function": lambda: (tiny(), {}, {"compute_loss_func": summed_loss}),
}


def summed_loss(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


@on_layouts(["dp2"], ["tp2-dp2", "bmt-dp2"])
@pytest.mark.parametrize("kind", KINDS_OF_LOSS)
def test_each_kind_of_loss_is_that_of_the_global_batch(layout, kind, tmp_path):
    plain, options, given = KINDS_OF_LOSS[kind]()
    data = {"train_dataset": rows(10), "eval_dataset": rows(7, 1)} | given
    options |= {"num_train_epochs": 1, "eval_strategy": "epoch"}
    assert_trains_alike(tmp_path, layout, plain, options, **data)


class Penalized(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(
            model.train(), self._prepare_inputs(inputs), False, num_items_in_batch
        )
        self.accelerator.backward(loss)
        return loss.detach()

    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        self.has_saved = True


class MixinFirst(TrainerMixin, Penalized):
    pass


class MixinLast(Penalized, TrainerMixin):
    pass


@on_layouts(["dp2"], ["tp2-dp2"])
@pytest.mark.parametrize("cls", [MixinFirst, MixinLast])
def test_the_mixin_serves_a_subclass_with_a_loss_and_a_step_of_its_own(layout, cls, tmp_path):
    options = {"num_train_epochs": 1}
    classes = Penalized, cls
    ours, _ = assert_trains_alike(
        tmp_path, layout, tiny(), options, classes, train_dataset=rows(10)
    )
    ours.save_model()
    assert ours.has_saved
    assert (tmp_path / "ours/model.safetensors").exists()


class Stream(IterableDataset):
    def __init__(self, count, seed=0):
        self.rows = rows(count, seed)

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if worker else self.rows)


@on_layouts(["dp2"], ["tp2-dp2", "bmt-dp2"])
@pytest.mark.parametrize(("workers", "dispatch"), [(0, None), (2, False)])
def test_iterable_datasets_match_one_process(layout, workers, dispatch, tmp_path):
    options = {
        "max_steps": 5,
        "eval_strategy": "steps",
        "eval_steps": 5,
        "dataloader_num_workers": workers,
        "accelerator_config": {"dispatch_batches": dispatch},
    }
    # The stock class counts a worker's short batch as a full one in the evaluation's loss.
    count = 12 if workers else 11
    data = {
        "train_dataset": Stream(16),
        "eval_dataset": Stream(count, 1),
        "compute_metrics": accuracy,
    }
    ours, _ = assert_trains_alike(tmp_path, layout, tiny(), options, **data)
    assert ours.state.log_history[-2]["eval_rows"] == count


class Noise(IterableDataset):
    """Draws from every generator, and also from one that nobody has seeded."""

    def __init__(self, is_seeded):
        self.is_seeded = is_seeded

    def __iter__(self):
        while True:
            own = 2 if self.is_seeded else int(numpy.random.default_rng().integers(2, 50))
            ids = [random.randrange(2, 50), int(numpy.random.randint(2, 50)), own]
            ids += torch.randint(2, 50, (6,)).tolist()
            yield {"input_ids": ids, "labels": ids}


@on_layouts(["tp2"], ["tp2-dp2"])
@pytest.mark.parametrize("dispatch", [None, False])
def test_a_replicas_ranks_get_the_same_batches_from_workers_that_draw(layout, dispatch, tmp_path):
    dp, model = layout.get("dp", 1), parallelize(tiny(), **layout)
    options = {"dataloader_num_workers": 2, "accelerator_config": {"dispatch_batches": dispatch}}
    args = arguments(transformers.TrainingArguments, tmp_path, dp, max_steps=4, **options)
    trainer = Trainer(model, args, collate, Noise(is_seeded=dispatch is False))
    random.seed(bm.rank()), numpy.random.seed(bm.rank()), torch.manual_seed(bm.rank())
    batches = zip(range(4), trainer.get_train_dataloader(), strict=False)
    seen = torch.stack([batch["input_ids"] for _, batch in batches]).cpu()
    by_rank = [None] * bm.world_size()
    torch.distributed.all_gather_object(by_rank, seen)
    assert all(torch.equal(a, b) for a, b in zip(by_rank[::2], by_rank[1::2], strict=True))
    assert len(torch.cat(by_rank[::2]).flatten(0, 1).unique(dim=0)) == 16


@on_layouts([], ["tp2-dp2", "cp2", "bmt-dp2"])
@pytest.mark.parametrize(
    "options",
    [
        {"activation_checkpointing": True},
        {"optim": "adafactor"},
        {"optim": "sgd", "max_grad_norm": 0},
        {"dataloader_drop_last": True},
        {"eval_use_gather_object": True, "eval_accumulation_steps": 1},
        {"train_sampling_strategy": "sequential", "eval_on_start": True},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_arguments_match_one_process(layout, options, tmp_path):
    options = options | {"num_train_epochs": 2, "eval_strategy": "epoch"}
    data = {"train_dataset": rows(10), "eval_dataset": rows(7, 1)}
    assert_trains_alike(tmp_path, layout, tiny(), options, **data)


@on_layouts([], ["tp2-dp2"])
def test_batches_that_are_rebalanced_by_length_train_alike(layout, tmp_path):
    options = {"train_sampling_strategy": "batch_rebalance", "num_train_epochs": 2}
    assert_trains_alike(tmp_path, layout, tiny(), options, train_dataset=rows(12))


@on_layouts(["dp2"], ["bmt-dp2"])
def test_a_model_that_is_not_parallelized_trains_on_all_ranks(layout, tmp_path):
    plain = tiny()
    backend = bm.parallel_dims(plain).backend

    def run(cls, model, dp):
        args = arguments(transformers.TrainingArguments, tmp_path, dp, num_train_epochs=1)
        trainer = cls(model, args, collate, rows(9))
        trainer.train()
        return outcome(trainer, plain=dp == 1)

    found = run(Trainer, bm.convert(copy.deepcopy(plain), to=backend), layout["dp"])
    with alone():
        assert_same_outcome(found, run(transformers.Trainer, plain, 1))


@on_layouts(["dp2"], ["tp2-dp2"])
def test_predict_gives_each_row_once_and_in_order(layout, tmp_path):
    plain, data = tiny().eval(), rows(7)
    args = arguments(transformers.TrainingArguments, tmp_path, layout["dp"])
    found = Trainer(parallelize(copy.deepcopy(plain), **layout), args, collate).predict(data)
    assert_close(torch.from_numpy(found.predictions), plain(**collate(data)).logits)


class StopsOnRankOne(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = bm.rank() == 1 and state.global_step == 2


@on_layouts(["dp2"])
def test_all_ranks_follow_a_callback_that_decides_on_one(layout, tmp_path):
    args = arguments(transformers.TrainingArguments, tmp_path, layout["dp"])
    model = parallelize(tiny(), **layout)
    trainer = Trainer(model, args, collate, rows(20), callbacks=[StopsOnRankOne()])
    assert trainer.train().global_step == 2


@on_layouts(["dp2"], ["tp2"])
@pytest.mark.parametrize(("precision", "dtype"), [(None, "bfloat16"), ("fp16-mixed", "float16")])
def test_the_models_precision_wins_over_the_arguments(layout, precision, dtype, tmp_path):
    model, seen = parallelize(tiny(), **layout, precision=precision), set()
    model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.add(call[-1].dtype))
    dp = layout.get("dp", 1)
    args = arguments(transformers.TrainingArguments, tmp_path, dp, bf16=True, max_steps=2)
    trainer = Trainer(model, args, collate, rows(8))
    trainer.train()
    assert seen == {getattr(torch, dtype)}
    assert {weight.dtype for weight in outcome(trainer).weights.values()} == {torch.float32}


@on_layouts(["dp2"], devices=["cpu"])
@pytest.mark.parametrize("name", ["auto_find_batch_size", "bf16_full_eval", "save_on_each_node"])
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(layout, name, tmp_path):
    args = arguments(transformers.TrainingArguments, tmp_path, **{name: True})
    with pytest.raises(NotImplementedError, match=name):
        Trainer(parallelize(tiny(), **layout), args)


@on_layouts(["dp2", "tp2", "cp2"], ["bmt-dp2"])
def test_the_stock_trainer_says_which_import_to_use(layout, tmp_path):
    plain = tiny()
    model = parallelize(copy.deepcopy(plain), **layout)
    args = arguments(transformers.TrainingArguments, tmp_path)
    with pytest.raises(
        (RuntimeError, ValueError), match=r"Trainer from backendmap\.integrations\.transformers"
    ):
        transformers.Trainer(model, args, collate, rows(16)).train()
    assert_close(bm.full_state_dict(model), dict(plain.state_dict()), check_device=False)
