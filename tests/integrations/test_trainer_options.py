"""The trainers with `loss_parallel`, `sequence_parallel` and `ep`, beside the stock classes."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import backendmap as bm
from backendmap.integrations.accelerate import Accelerator
from backendmap.integrations.transformers import Trainer
from tests.integrations.test_trainer import accuracy, assert_trains_alike, summed_loss
from tests.support import models
from tests.support.logits import never_gathered
from tests.support.oracle import assert_same_state
from tests.support.planning import parallelize
from tests.support.trainers import arguments, collate, on_layouts, rows, tiny
from tests.support.trl_runs import Run

DATA = {"train_dataset": rows(10), "eval_dataset": rows(7, 1)}
EPOCH = {"num_train_epochs": 1, "eval_strategy": "epoch"}
SMOOTHED = EPOCH | {"label_smoothing_factor": 0.1}


def guesses(prediction):
    return {"mean": prediction.predictions[prediction.label_ids >= 0].mean()}


@on_layouts([], ["tp2-lp", "tp2-dp2-lp", "tp2-cp2-lp", "bmt-tp2-lp", "dp2-lp"])
def test_smoothing_a_users_loss_and_metrics_need_no_full_logits(layout, tmp_path):
    metrics = {
        "compute_metrics": guesses,
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
    }
    with never_gathered():
        assert_trains_alike(tmp_path, layout, tiny(), SMOOTHED, **DATA, **metrics)
        assert_trains_alike(tmp_path, layout, tiny(), EPOCH, **DATA, compute_loss_func=summed_loss)


@on_layouts([], ["tp2-lp", "tp2-dp2-lp"])
def test_metrics_get_the_full_logits_with_loss_parallel(layout, tmp_path):
    options = EPOCH | {"gradient_checkpointing": True}
    ours, _ = assert_trains_alike(
        tmp_path, layout, tiny(), options, **DATA, compute_metrics=accuracy
    )
    batch = models.on_device(collate(rows(4)))
    logits = ours.model(**batch).logits.detach()
    assert type(ours.accelerator.gather(logits)) is torch.Tensor


@on_layouts([], ["tp2-lp"])
def test_sft_smooths_labels_without_the_full_logits(layout, tmp_path):
    with never_gathered():
        Run("SFT", {"label_smoothing_factor": 0.1}).assert_matches_stock(tmp_path, layout)


BOTH = ["tp2-dp2-sp-lp", "bmt-tp2-sp-lp", "tp2-cp2-sp-lp"]


@on_layouts([], ["tp2-sp-lp", "tp2-sp", *BOTH])
def test_trainer_takes_both_options(layout, tmp_path):
    options = SMOOTHED | {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}
    assert_trains_alike(tmp_path, layout, tiny(), options, **DATA, compute_metrics=accuracy)


@on_layouts([], ["tp2-sp-lp"])
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_trl_takes_both_options(layout, method, tmp_path):
    Run(method).assert_matches_stock(tmp_path, layout)


MIXTURE = {"model_type": "mixtral", "num_local_experts": 3, "intermediate_size": 28}


@on_layouts([], ["dp2-ep2", "tp2", "bmt-dp2-ep2", "tp2-ep2-sp-lp"])
def test_a_mixture_trains_saves_and_resumes_as_in_one_process(layout, tmp_path):
    options = EPOCH | {"save_strategy": "steps", "save_steps": 1}
    ours, stock = assert_trains_alike(tmp_path, layout, tiny(**MIXTURE), options, **DATA)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours" / "checkpoint-2")
    expected = {name: weight.cpu() for name, weight in stock.model.state_dict().items()}
    assert_close(saved.state_dict(), expected, rtol=1e-4, atol=1e-4)

    other = {"dp": 2} if bm.parallel_dims(ours.model).backend == "hf" else layout
    for each in (layout, other) if other != layout else (layout,):
        args = arguments(
            transformers.TrainingArguments, tmp_path / "on", each.get("dp", 1), 6, **EPOCH
        )
        model = parallelize(tiny(**MIXTURE), **each)
        resumed = Trainer(model, args, collate, **DATA)
        resumed.train(str(tmp_path / "ours" / "checkpoint-1"))
        tolerance = 0 if each == layout else 1e-4
        found, unbroken = bm.full_state_dict(model), bm.full_state_dict(ours.model)
        assert_close(found, unbroken, rtol=tolerance, atol=tolerance)


@on_layouts([], ["dp2-ep2", "tp2"])
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_trl_trains_a_mixture(layout, method, tmp_path):
    # With dp, the router's loss is each replica's own.
    config = {"router_aux_loss_coef": 0.0 if "dp" in layout else 0.1}
    run = Run(method, config, MIXTURE)
    run.assert_matches_stock(tmp_path, layout)
    if method == "SFT":
        run.assert_resumes(tmp_path, layout)


@on_layouts([], ["dp2-ep2", "tp2-sp-lp"])
def test_accelerator_trains_and_restores_a_mixture(layout, tmp_path):
    def prepare():
        accelerator = Accelerator(cpu=bm.device().type == "cpu")
        model = parallelize(tiny(**MIXTURE), **layout)
        return accelerator, *accelerator.prepare(model, adam(model))

    def adam(model):
        return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)

    plain = tiny(**MIXTURE).to(bm.device())
    (accelerator, model, optimizer), reference = prepare(), adam(plain)
    for step in range(3):
        ids = models.batch(step, 53)
        own = ids.chunk(accelerator.num_processes)[accelerator.process_index]
        accelerator.backward(model(own, labels=own).loss)
        plain(ids, labels=ids).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        assert_close(accelerator.clip_grad_norm_(model.parameters(), 0.1), norm)
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        if step == 1:
            accelerator.save_state(tmp_path / "state")
            accelerator, model, optimizer = prepare()
            accelerator.load_state(tmp_path / "state")
    assert_same_state(model, plain, rtol=1e-4, atol=1e-4)
