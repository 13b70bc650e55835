"""The trainers with `loss_parallel`, `sequence_parallel` and `ep`, beside the stock classes."""

import torch

from tests.integrations.test_trainer import accuracy, assert_trains_alike, summed_loss
from tests.support.logits import never_gathered
from tests.support.trainers import collate, on_layouts, rows, tiny
from tests.support.trl_runs import Run

DATA = {"train_dataset": rows(10), "eval_dataset": rows(7, 1)}
EPOCH = {"num_train_epochs": 1, "eval_strategy": "epoch"}
SMOOTHED = EPOCH | {"label_smoothing_factor": 0.1}


def guesses(prediction):
    return {"mean": prediction.predictions[prediction.label_ids >= 0].mean()}


@on_layouts(["tp2-lp"], ["tp2-dp2-lp", "tp2-cp2-lp", "bmt-tp2-lp", "dp2-lp"])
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
    logits = ours.model(**collate(rows(4))).logits.detach()
    assert type(ours.accelerator.gather(logits)) is torch.Tensor


@on_layouts(["tp2"], ["bmt-tp2-dp2"])
def test_the_trainers_own_loss_uses_loss_parallel_by_itself(layout, tmp_path):
    seen = set()
    plain = tiny()
    plain.lm_head.register_forward_hook(lambda *call: seen.add(type(call[2]).__name__))
    ours, _ = assert_trains_alike(tmp_path, layout, plain, SMOOTHED, **DATA)
    assert "LazyLogits" in seen
    assert type(ours.model(**collate(rows(4))).logits) is torch.Tensor
    seen.clear()
    assert_trains_alike(tmp_path, layout, plain, EPOCH, **DATA, compute_loss_func=summed_loss)
    assert seen == {"Tensor"}


@on_layouts([], ["tp2-lp"])
def test_sft_smooths_labels_without_the_full_logits(layout, tmp_path):
    with never_gathered():
        Run("SFT", {"label_smoothing_factor": 0.1}).assert_matches_stock(tmp_path, layout)
