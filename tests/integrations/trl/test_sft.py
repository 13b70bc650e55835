"""`SFTTrainer` on real ranks, against TRL's own class in one process."""

import peft
import pytest
import torch
import transformers
import trl
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.integrations.transformers import TrainerMixin
from tests.support import trainers, trl_runs
from tests.support.trainers import on_layouts
from tests.support.trl_runs import Run

WINDOW = {"model_type": "mistral", "sliding_window": 4}
PACKED = {"packing": True, "completion_only_loss": False}


@on_layouts(["tp2-dp2"], ["tp2", "cp2", "dp2", "tp2-cp2", "cp2-dp2", "bmt-dp2", "bmt-tp2-cp2"])
def test_accumulation_with_uneven_label_counts_matches_one_process(layout, tmp_path):
    """Only completions have labels. The epoch's last batch, and the evaluation's, are short."""
    run = Run("SFT", {"gradient_accumulation_steps": 2}, train_rows=21)
    run.assert_matches_stock(tmp_path, layout)


@on_layouts(["tp2-cp2"], ["cp2-dp2"])
def test_packed_documents_stay_apart_under_a_sliding_window(layout, tmp_path):
    # TRL counts a packed batch's padding, and each replica pads its own.
    ignored = ("num_tokens", "eval_num_tokens") if "dp" in layout else ()
    Run("SFT", PACKED, WINDOW).assert_matches_stock(tmp_path, layout, ignored)


@on_layouts([], ["cp2-dp2"])
@pytest.mark.parametrize(
    "config",
    [
        PACKED | {"packing_strategy": "wrapped"},
        {"packing": True, "padding_free": True},
        {"padding_free": True, "max_length": None},
        {"loss_type": "dft"},
        {"label_smoothing_factor": 0.1},
        {"activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"activation_checkpointing_kwargs": {"selective": True}},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:`label_smoothing_factor`")
def test_other_batches_and_losses_match(layout, config, tmp_path):
    # On some GPUs each replica would pad to 128 tokens, which TRL counts.
    Run("SFT", config | {"pad_to_multiple_of": None}, WINDOW).assert_matches_stock(tmp_path, layout)


@on_layouts([], ["tp2-cp2"])
@pytest.mark.parametrize(
    "model",
    [
        {"model_type": "granite", "logits_scaling": 0.3},
        {"model_type": "gemma3_text", "final_logit_softcapping": 0.5, "head_dim": 8},
        {"model_type": "phi", "tie_word_embeddings": False},
        {"model_type": "mixtral", "router_aux_loss_coef": 0.5, "experts_implementation": "eager"},
    ],
    ids=lambda model: model["model_type"],
)
def test_logit_scales_soft_caps_biases_and_router_losses_match(layout, model, tmp_path):
    Run("SFT", model=model).assert_matches_stock(tmp_path, layout)


@on_layouts([], ["tp2-dp2", "bmt-dp2"])
@pytest.mark.parametrize("kind", ["ours", "peft", "peft with the head"])
def test_a_lora_trains_alike_and_peft_loads_it(layout, kind, tmp_path):
    saved = {"modules_to_save": ["lm_head"]} if kind == "peft with the head" else {}
    run = Run("SFT", model={"tie_word_embeddings": False})
    if kind == "ours":
        run.edit = trl_runs.add_lora
    else:
        run.options = lambda _: {"peft_config": trl_runs.peft_config(**saved)}
    trainer = run.assert_matches_stock(tmp_path, layout)
    trainer.save_model(tmp_path / "saved")
    loaded = peft.PeftModel.from_pretrained(trainers.tiny(**run.model), tmp_path / "saved")
    assert_same_logits(trainer.model, loaded)


def assert_same_logits(model, plain):
    ids = torch.arange(2, 11, device=bm.device())[None]
    with torch.no_grad():
        assert_close(model.eval()(ids).logits, plain.to(ids.device).eval()(ids).logits)


@on_layouts([], ["tp2-dp2", "bmt-dp2"])
def test_a_run_with_dropout_resumes_and_transformers_loads_its_model(layout, tmp_path):
    trainer = Run("SFT", model={"attention_dropout": 0.1}).assert_resumes(tmp_path, layout)
    trainer.save_model(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")("w7")["input_ids"] == [7]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_same_logits(trainer.model, loaded)


class Doubled(trl.SFTTrainer):
    def __init__(self, policy, *, args, **options):
        super().__init__(policy, args, **options)

    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


@on_layouts([], ["tp2-cp2", "cp2-dp2"])
def test_the_mixin_serves_a_subclass_of_trls(layout, tmp_path):
    class Mine(TrainerMixin, Doubled):
        pass

    Run("SFT").assert_matches_stock(tmp_path, layout, classes=(Mine, Doubled))


def test_the_mixin_refuses_trls_other_trainers():
    with pytest.raises(NotImplementedError, match="RewardTrainer"):
        type("Mine", (TrainerMixin, trl.RewardTrainer), {})


@on_layouts(["tp2-dp2"])
def test_what_cannot_be_honoured_is_refused_by_name(layout, tmp_path):
    refused = {
        "SFT": {"activation_offloading": True, "use_liger_kernel": True, "chat_template_path": "a"},
        "GRPO": dict.fromkeys(
            ("use_vllm", "use_transformers_continuous_batching", "cast_lm_head_to_fp32"), True
        ),
    }
    layout = {"dp": 4}  # It needs no plan.
    for method, settings in refused.items():
        for name, value in settings.items():
            with pytest.raises(NotImplementedError, match=name):
                Run(method, {name: value, "batch": 4}).trainer(tmp_path, layout)
    with pytest.raises(NotImplementedError, match="head has an adapter"):
        Run("SFT", edit=lambda m: adapters.add_lora(m, "lm_head")).trainer(tmp_path, layout)


@on_layouts([], ["cp2-dp2"])
def test_a_stream_of_texts_matches(layout, tmp_path):
    stream = trl_runs.dataset(["text"], 24).to_iterable_dataset()
    Run("SFT", options=lambda _: {"train_dataset": stream}).assert_matches_stock(tmp_path, layout)
