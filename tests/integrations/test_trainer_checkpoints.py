"""What `Trainer` saves, and how it resumes."""

import random
import shutil

import numpy
import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.integrations.transformers import Trainer
from tests.integrations.test_trainer import Noise, assert_trains_alike
from tests.support.models import on_device
from tests.support.planning import parallelize
from tests.support.trainers import (
    alone,
    arguments,
    collate,
    on_layouts,
    outcome,
    rows,
    tiny,
    tokenizer,
)


def noisy_collate(samples):
    """Draws from every generator, as a collator that masks tokens does."""
    batch = collate(samples)
    drawn = [random.randrange(2, 50), int(numpy.random.randint(2, 50)), torch.randint(2, 50, ())]
    batch["input_ids"][:, :3] = torch.tensor(drawn)
    return batch


def run(folder, model, data, resume=None, collator=collate, batch=4, **options):
    dp = bm.parallel_dims(model).size("dp")
    options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 1} | options
    args = arguments(transformers.TrainingArguments, folder, dp, batch, **options)
    trainer = Trainer(model, args, collator, data, processing_class=tokenizer())
    trainer.train(resume and str(resume))
    return trainer


def assert_resumed(resumed, unbroken, tolerance):
    found, expected = outcome(resumed), outcome(unbroken)
    for log, expected_log in zip(found.logs[:-1], expected.logs[:-1], strict=True):
        assert log == pytest.approx(expected_log, rel=tolerance, abs=tolerance)
    assert_close(found.weights, expected.weights, rtol=tolerance, atol=tolerance)


DATA = {
    "rows": lambda: (rows(13), {}),
    "workers": lambda: (rows(13), {"dataloader_num_workers": 2}),
    "by length": lambda: (rows(13), {"train_sampling_strategy": "group_by_length"}),
    "stream": lambda: (Noise(is_seeded=True), {"gradient_accumulation_steps": 2}),
    "stream with workers": lambda: (Noise(is_seeded=True), {"dataloader_num_workers": 2}),
}


@on_layouts(["dp2"], ["tp2-dp2", "cp2", "bmt-dp2"])
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.thorough] * (k != "rows")) for k in DATA]
)
def test_a_run_resumes_bit_for_bit_with_dropout_and_shuffling(layout, kind, tmp_path):
    def train(folder, resume=None):
        data, options = DATA[kind]()
        model = parallelize(tiny(attention_dropout=0.1), **layout)
        return run(tmp_path / folder, model, data, resume, noisy_collate, **options)

    unbroken = train("unbroken")
    for step in (3, 4, 5):  # An epoch of the rows ends at step 4.
        assert_resumed(train("resumed", tmp_path / f"unbroken/checkpoint-{step}"), unbroken, 0)


def with_adapter(kind, model):
    if kind == "ours":
        return adapters.add_lora(model, r=2, seed=0)
    torch.manual_seed(0)
    return (
        peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")) if kind else model
    )


@on_layouts(["dp2"], ["bmt-dp2"])
@pytest.mark.parametrize(
    "adapter", [None, pytest.param("ours", marks=pytest.mark.thorough), "peft"]
)
def test_a_run_resumes_on_another_layout_with_the_same_samples(layout, adapter, tmp_path):
    def train(folder, layout, resume=None, **options):
        model = with_adapter(adapter, parallelize(tiny(), **layout))
        return run(tmp_path / folder, model, rows(13), resume, **options)

    unbroken = train("unbroken", layout)
    other = {"cp" if bm.parallel_dims(unbroken.model).backend == "bmt" else "tp": 2}
    saved = tmp_path / "unbroken/checkpoint-2"
    resumed = train("resumed", other, saved, batch=2, gradient_accumulation_steps=2)
    assert_close(outcome(resumed).weights, outcome(unbroken).weights, rtol=1e-5, atol=1e-5)
    stored = bm.checkpoint.read(saved / "backendmap")
    assert all("lora" in name for name in stored) == bool(adapter), list(stored)


@on_layouts(["dp2"], devices=["cpu"])
def test_resuming_passes_over_a_checkpoint_that_was_cut_off(layout, tmp_path):
    unbroken = run(tmp_path, parallelize(tiny(), **layout), rows(13), max_steps=3)
    if bm.rank() == 0:
        (tmp_path / "checkpoint-3/trainer_state.json").unlink()
        shutil.rmtree(tmp_path / "checkpoint-3/backendmap")
    torch.distributed.barrier()
    args = unbroken.args
    resumed = Trainer(parallelize(tiny(), **layout), args, collate, rows(13))
    resumed.train(resume_from_checkpoint=True)
    assert_resumed(resumed, unbroken, 0)


@on_layouts(["dp2"], devices=["cpu"])
def test_what_cannot_resume_rightly_is_refused(layout, tmp_path):
    model = parallelize(tiny(), **layout)
    before = outcome(run(tmp_path, model, rows(13), max_steps=2)).weights
    with pytest.raises(ValueError, match="global batch of 4, and this run has 6"):
        run(tmp_path, model, rows(13), tmp_path / "checkpoint-1", batch=6)
    folder = tmp_path / f"stock{bm.rank()}"
    with alone():
        options = {"max_steps": 1, "save_strategy": "steps"}
        args = arguments(transformers.TrainingArguments, folder, **options)
        transformers.Trainer(tiny(), args, collate, rows(4)).train()
    with pytest.raises(NotImplementedError, match=r"optimizer\.pt"):
        run(tmp_path, model, rows(13), folder / "checkpoint-1")
    assert_close(bm.full_state_dict(model), before, check_device=False)


@on_layouts(["dp2"], ["tp2-dp2", "bmt-dp2"])
def test_the_best_model_is_loaded_and_old_checkpoints_are_removed(layout, tmp_path):
    options = {
        "max_steps": 4,
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "save_steps": 1,
        "save_total_limit": 2,
        "load_best_model_at_end": True,
        "metric_for_best_model": "rank",
        "greater_is_better": False,
    }
    steps = iter([3, 1, 2, 4] * 2)
    data = {"train_dataset": rows(24), "eval_dataset": rows(5, 1)}
    ours, _ = assert_trains_alike(
        tmp_path, layout, tiny(), options, compute_metrics=lambda _: {"rank": next(steps)}, **data
    )
    assert ours.state.best_global_step == 2
    folders = sorted(path.name for path in (tmp_path / "ours").glob("checkpoint-*"))
    assert folders == ["checkpoint-2", "checkpoint-4"]


@on_layouts(["tp2"], ["dp2", "cp2", "bmt-dp2"])
@pytest.mark.parametrize("adapter", [None, "ours", "peft"])
def test_save_model_writes_what_one_process_loads(layout, adapter, tmp_path):
    model = with_adapter(adapter, parallelize(tiny(), **layout))
    options = {"eval_strategy": "no", "max_steps": 2}
    trainer = run(tmp_path / "run", model, rows(8), **options)
    trainer.save_model(tmp_path / "saved")
    batch = on_device(collate(rows(2)))
    del batch["labels"]
    logits = model.eval()(**batch).logits.detach().cpu()
    with alone():
        if adapter:
            loaded = peft.PeftModel.from_pretrained(tiny(), tmp_path / "saved")
        else:
            loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
        words = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert words("w7 w9").input_ids == [7, 9]
    assert_close(loaded(**collate(rows(2))).logits, logits)
    assert not torch.allclose(tiny()(**collate(rows(2))).logits, logits, atol=1e-3)

    trainer.train()
    trainer.state.best_model_checkpoint = str(tmp_path / "saved")
    trainer._load_best_model()
    assert_close(model.eval()(**batch).logits.cpu(), logits)
