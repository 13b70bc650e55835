"""Losses that TRL takes over one process's batch: each is the global batch's, or is named."""

import pytest

from tests.support.trainers import on_layouts
from tests.support.trl_runs import Run


@on_layouts([], ["dp2"])
def test_dpos_supervised_loss_is_a_mean_over_all_tokens(layout, tmp_path):
    """Short last batches leave a replica with one row, and with none."""
    config = {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.8, 1.5]}
    Run("DPO", config, train_rows=9).assert_matches_stock(tmp_path, layout)


@on_layouts([], ["dp2"])
def test_bnpo_is_a_mean_over_all_tokens(layout, tmp_path):
    Run("GRPO", {"loss_type": "bnpo"}, eval_rows=5).assert_matches_stock(tmp_path, layout)


@on_layouts([], ["dp2"])
@pytest.mark.parametrize(
    ("method", "config", "name"),
    [
        ("SFT", {}, "router_aux_loss_coef"),
        ("DPO", {"loss_type": ["aot"]}, "aot"),
        ("DPO", {"loss_type": ["sft"], "use_weighting": True}, "use_weighting"),
        ("GRPO", {"entropy_coef": 0.1}, "entropy_coef"),
        ("GRPO", {"steps_per_generation": 2}, "steps_per_generation"),
        ("GRPO", {"gradient_accumulation_steps": 2, "loss_type": "bnpo"}, "bnpo"),
        ("GRPO", {"gradient_accumulation_steps": 2, "top_entropy_quantile": 0.5}, "top_entropy"),
    ],
    ids=str,
)
def test_what_differs_from_one_process_is_named(layout, method, config, name, tmp_path):
    model = {"model_type": "mixtral"} if method == "SFT" else {}
    with pytest.warns(UserWarning, match=f"{name}.* with dp=2"):
        Run(method, config, model).trainer(tmp_path, layout)
