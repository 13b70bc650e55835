"""LoRA on a mixture's experts under `SFTTrainer`, against TRL's own class in one process."""

import peft
import pytest

from backendmap import adapters
from tests.adapters.test_experts import EXPERTS
from tests.integrations.trl.test_sft import assert_same_logits
from tests.support import trainers, trl_runs
from tests.support.trainers import on_layouts
from tests.support.trl_runs import Run

MIXTRAL = {"model_type": "mixtral", "num_local_experts": 5, "experts_implementation": "eager"}


@on_layouts([], ["tp2", "dp2-ep2"])
@pytest.mark.parametrize("whose", ["ours", "peft"])
def test_the_experts_adapter_trains_alike_and_peft_loads_it(layout, whose, tmp_path):
    run = Run("SFT", {"router_aux_loss_coef": 0.0}, MIXTRAL | {"router_aux_loss_coef": 0.0})
    if whose == "ours":
        run.edit = lambda model: adapters.add_lora(model, r=2, seed=0, target_parameters=EXPERTS)
    else:
        run.options = lambda _: {"peft_config": trl_runs.peft_config()}
    trainer = run.assert_matches_stock(tmp_path, layout)
    trainer.save_model(tmp_path / "saved")
    loaded = peft.PeftModel.from_pretrained(trainers.tiny(**run.model), tmp_path / "saved")
    assert any(p.any() for name, p in loaded.named_parameters() if "experts.lora_B" in name)
    assert_same_logits(trainer.model, loaded)
