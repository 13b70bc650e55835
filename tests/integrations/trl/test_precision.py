"""TRL's default configs, which turn on bf16 and activation checkpointing."""

import pytest
import torch
import transformers

import backendmap as bm
from backendmap.integrations.transformers import from_pretrained
from tests.support import trl_runs
from tests.support.saved import on_first_rank
from tests.support.trainers import on_layouts, tiny
from tests.support.trl_runs import Run


def distance(first, second):
    return torch.cat([(first.weights[n] - w).flatten() for n, w in second.weights.items()]).norm()


def watch_dtypes(trainer):
    dtypes = set()
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        layer = model.get_submodule("model.layers.0.mlp.down_proj")
        layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    return dtypes


@on_layouts([], ["tp2-cp2", "tp2-dp2"])
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
def test_bf16_is_as_near_to_float32_as_in_one_process(layout, method, precision, tmp_path):
    run = Run(method, {"bf16": None, "eval_strategy": "no", "optim": "sgd"})
    found = run.outcome(tmp_path, layout | {"precision": precision})
    if bm.rank() == 0:
        exact, alone = run.stock_outcome(tmp_path, bf16=False), run.stock_outcome(tmp_path)
        assert 0.1 < distance(found, exact) / distance(alone, exact) <= 1.5


@on_layouts([], ["tp2-dp2", "bmt-dp2"])
@pytest.mark.parametrize(
    ("precision", "dtype"), [(None, torch.bfloat16), ("fp16-mixed", torch.float16)]
)
def test_the_models_precision_wins(layout, precision, dtype, tmp_path):
    trainer = Run("DPO", {"bf16": None}).trainer(tmp_path, layout | {"precision": precision})
    dtypes = watch_dtypes(trainer)
    trainer.train()
    assert dtypes == {dtype}
    assert trainer.model.is_gradient_checkpointing


@on_layouts([], ["dp2"])
@pytest.mark.parametrize(("method", "whose"), [("SFT", "peft"), ("DPO", "ours")])
def test_a_lora_on_four_bits_keeps_its_master_weights(layout, method, whose, tmp_path):
    on_first_rank(
        lambda: tiny(hidden_size=48, intermediate_size=32).save_pretrained(tmp_path / "base")
    )
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = from_pretrained(
        tmp_path / "base", quantization_config=bits, precision="bf16-mixed", **layout
    )
    run = Run(method, {"bf16": None}, edit=lambda _: trl_runs.add_lora(model))
    if whose == "peft":
        run.edit, run.options = lambda _: model, lambda _: {"peft_config": trl_runs.peft_config()}
    weights = run.outcome(tmp_path, layout).weights
    factors = [weight for name, weight in weights.items() if "lora_B" in name]
    assert {(weight.dtype, bool(weight.any())) for weight in factors} == {(torch.float32, True)}
