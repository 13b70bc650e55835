"""`DPOTrainer` on real ranks, against TRL's own class in one process."""

import peft
import pytest
import torch

from tests.support import adapted, trainers, trl_runs
from tests.support.trainers import on_layouts
from tests.support.trl_runs import Run

SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3}


def local_size(model):
    return sum(getattr(p, "to_local", lambda p=p: p)().numel() for p in model.parameters())


@on_layouts(["tp2-dp2"], ["tp2", "cp2", "dp2", "tp2-cp2", "cp2-dp2", "bmt-dp2"])
def test_a_run_matches_one_process_with_a_reference_that_is_sharded_alike(layout, tmp_path):
    run = Run("DPO", {"gradient_accumulation_steps": 2, "use_weighting": True}, train_rows=21)
    trainer = run.assert_matches_stock(tmp_path, layout)
    assert local_size(trainer.ref_model) == local_size(trainer.model)


@on_layouts([], ["tp2-dp2", "cp2"])
def test_our_lora_is_disabled_for_the_reference(layout, tmp_path):
    trainer = Run("DPO", edit=trl_runs.add_lora).assert_matches_stock(tmp_path, layout)
    assert not list(trainer.ref_model.parameters())


@on_layouts([], ["tp2-dp2"])
def test_a_lora_that_has_been_trained_is_part_of_the_reference(layout, tmp_path):
    run = Run("DPO", edit=lambda model: adapted.stirred(trl_runs.add_lora(model)))
    assert_leaves_its_reference(run.outcome(tmp_path, layout))


def assert_leaves_its_reference(outcome):
    first, *_, last = (log for log in outcome.logs if "loss" in log)
    assert first["rewards/chosen"] == pytest.approx(0, abs=1e-6)
    assert last["rewards/chosen"] != pytest.approx(0, abs=1e-3)


@on_layouts([], ["tp2-dp2"])
@pytest.mark.parametrize("given", ["config", "model"])
def test_pefts_lora_matches(layout, given, tmp_path):

    run = Run("DPO", options=lambda _: {"peft_config": trl_runs.peft_config()})
    if given == "model":

        def edit(model):
            torch.manual_seed(0)
            return peft.get_peft_model(model, trl_runs.peft_config(init_lora_weights=False))

        run = Run("DPO", edit=edit)
    run.assert_matches_stock(tmp_path, layout)


def other_model():
    model = trainers.tiny()
    model.model.norm.weight.data *= 1.5
    return model


@on_layouts([], ["tp2-dp2"])
@pytest.mark.parametrize("reference", ["plain", "parallelized", "copied"])
def test_any_reference_follows_the_policy(layout, reference, tmp_path):
    options = {
        "plain": lambda _: {"ref_model": other_model()},
        "parallelized": lambda shard: {"ref_model": shard(other_model())},
        "copied": lambda _: {},
    }
    Run("DPO", SYNCED, options=options[reference]).assert_matches_stock(tmp_path, layout)


@on_layouts([], ["tp2-dp2", "cp2"])
def test_precomputed_log_probabilities_match(layout, tmp_path):
    run = Run("DPO", {"precompute_ref_log_probs": True}, train_rows=21)
    assert run.assert_matches_stock(tmp_path, layout).ref_model is None


@on_layouts([], ["tp2-dp2"])
def test_a_reference_that_follows_the_policy_resumes(layout, tmp_path):
    Run("DPO", SYNCED).assert_resumes(tmp_path, layout)


@on_layouts([], ["tp2-dp2"])
def test_a_model_from_the_sft_trainer_is_its_own_reference(layout, tmp_path):
    def fine_tune(model):
        Run("SFT", edit=lambda _: model).trainer(tmp_path / "sft", layout).train()
        return model

    assert_leaves_its_reference(Run("DPO", edit=fine_tune).outcome(tmp_path, layout))
