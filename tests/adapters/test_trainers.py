"""DoRA, tokens, copies and named adapters under the trainers of transformers and TRL."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.integrations.trl.reference import AdapterDisabled, make_reference
from tests.adapters import with_peft
from tests.adapters.test_sharded_options import by_peft
from tests.adapters.with_peft import CASES, LINEARS, TOKENS, llama
from tests.support import adapted, trainers
from tests.support.trainers import on_layouts
from tests.support.trl_runs import Run

ON_HEAD = {case: CASES[case] for case in ("tokens", "untied", "tied_copy")}


def with_pefts_head(model, folder):
    model = with_peft.load(model, folder).train()
    model.get_output_embeddings().bias = None  # TRL reads it, and PEFT's tokens have none.
    return model


@on_layouts([], ["dp1", "tp2", "dp2", "cp2", "pp2", "tp2-lp", "bmt-dp2"])
@pytest.mark.parametrize("case", ON_HEAD)
def test_the_fused_head_reads_copies_and_tokens(layout, case, tmp_path):
    by_peft(trainers.tiny(), own := tmp_path / "theirs", **ON_HEAD[case])
    run = Run("SFT", edit=lambda model: adapters.load(model, own, "a"))
    found = run.outcome(tmp_path, layout)
    if bm.rank() == 0:
        stock = Run("SFT", edit=partial(with_pefts_head, folder=own))
        losses = [
            [log.get("loss", log.get("eval_loss")) for log in outcome.logs[:-1]]
            for outcome in (found, stock.stock_outcome(tmp_path))
        ]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def add_three(model):
    adapted.add_lora(model, LINEARS, use_dora=True, trainable_token_indices=TOKENS)
    adapted.add_lora(model, LINEARS, also_train=["lm_head", "norm"], adapter_name="b")
    return adapted.add_lora(model, "embed_tokens", ensure_weight_tying=True, adapter_name="c")


@pytest.mark.parametrize("name", ["default", "b", "c"])
def test_a_new_adapter_needs_no_copy_of_the_model_for_a_reference(name):
    model = adapters.set_adapter(add_three(llama()), name)
    assert isinstance(make_reference(model, is_updated=False), AdapterDisabled)
    before = with_peft.logits(model)
    for layer in (model.lm_head, model.model.layers[0].self_attn.q_proj):
        for parameter in (p for p in layer.parameters() if p.requires_grad):
            kept, parameter.data = parameter.data, parameter.data + 0.01
            has_changed = not with_peft.logits(model).equal(before)
            assert (
                isinstance(make_reference(model, is_updated=False), AdapterDisabled) != has_changed
            )
            parameter.data = kept


@on_layouts([], ["tp2", "dp2"])
@pytest.mark.parametrize("name", ["default", "b"])
def test_dpo_resumes_and_its_reference_is_the_base(layout, name, tmp_path):
    run = Run("DPO", edit=lambda model: adapters.set_adapter(add_three(model), name))
    trainer = run.assert_resumes(tmp_path, layout)
    first, *_, last = (log for log in trainer.state.log_history if "loss" in log)
    assert first["rewards/chosen"] == pytest.approx(0, abs=1e-5)
    assert last["rewards/chosen"] != pytest.approx(0, abs=1e-3)


@on_layouts([], ["dp2"])
def test_a_trainer_saves_each_adapter_and_loads_it_under_its_own_name(layout, tmp_path):
    trainer = Run("SFT", edit=lambda m: adapted.stirred(add_three(m))).trainer(tmp_path, layout)
    trainer.save_model(trainer.args.output_dir)
    saved = bm.full_state_dict(model := trainer.model)
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter += 1
    adapters.set_adapter(model, "b")
    trainer.state.best_model_checkpoint = trainer.args.output_dir
    trainer._load_best_model()
    assert_close(bm.full_state_dict(model), saved, rtol=0, atol=0)
