"""TRL's trainers with a pipelined model."""

import pytest

from tests.integrations.test_trainer import accuracy, summed_loss
from tests.support import trl_runs
from tests.support.trainers import on_layouts
from tests.support.trl_runs import Run

ACCUMULATED = {"gradient_accumulation_steps": 2}
# So large a head is the last stage's only layer.
LARGE_HEAD = {"vocab_size": 2000}


@on_layouts(["pp2"], ["pp2-dp2", "pp2-tp2", "pp2-tp2-sp", "pp2-cp2"])
@pytest.mark.parametrize(
    "model",
    [
        pytest.param({}, id="small head"),
        pytest.param(LARGE_HEAD, id="large head", marks=pytest.mark.thorough),
    ],
)
def test_sft_matches_one_process(layout, model, tmp_path):
    run = Run("SFT", ACCUMULATED, model, train_rows=21)
    trainer = run.assert_matches_stock(tmp_path, layout)
    assert trainer.state.log_history[0]["num_tokens"] > 0


@on_layouts([], ["pp3"])
def test_a_stage_may_begin_at_the_fused_head(layout, tmp_path):
    Run("SFT", ACCUMULATED, LARGE_HEAD).assert_matches_stock(tmp_path, layout)


@on_layouts([], ["pp2-dp2", "pp2-tp2", "pp2-cp2"])
@pytest.mark.parametrize("kind", ["smoothed", "a function"])
@pytest.mark.filterwarnings("ignore:`label_smoothing_factor`", "ignore:`compute_loss_func`")
def test_a_loss_of_the_logits_logs_the_same_metrics(layout, kind, tmp_path):
    run = Run("SFT", ACCUMULATED | {"label_smoothing_factor": 0.1 * (kind == "smoothed")})
    if kind == "a function":
        run.config["eval_strategy"] = "no"
        run.options = lambda _: {"compute_loss_func": summed_loss}
    run.assert_matches_stock(tmp_path, layout)


SETTINGS = {
    "packed": {"config": {"packing": True, "completion_only_loss": False}},
    "metrics": {"config": {"loss_type": "dft"}, "options": lambda _: {"compute_metrics": accuracy}},
    "router": {"model": {"model_type": "mixtral", "experts_implementation": "eager"}},
    "lora": {"edit": trl_runs.add_lora},
    "peft": {"options": lambda _: {"peft_config": trl_runs.peft_config()}},
    "peft with the head": {
        "model": LARGE_HEAD | {"tie_word_embeddings": False},
        "options": lambda _: {"peft_config": trl_runs.peft_config(modules_to_save=["lm_head"])},
    },
}


@on_layouts([], ["pp2"])
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_other_settings_match(layout, name, tmp_path):
    run = Run("SFT", **SETTINGS[name])
    run.config = run.config | ACCUMULATED
    run.assert_matches_stock(tmp_path, layout)


@on_layouts([], ["pp2"])
def test_sft_with_dropout_resumes(layout, tmp_path):
    Run("SFT", ACCUMULATED, {"attention_dropout": 0.1}).assert_resumes(tmp_path, layout)


@on_layouts([], ["pp2"])
@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_the_other_trainers_refuse_a_pipeline_by_name(layout, method, tmp_path):
    with pytest.raises(NotImplementedError, match=f"{method}Trainer cannot train a model with pp"):
        Run(method).trainer(tmp_path, layout)
