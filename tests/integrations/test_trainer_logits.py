"""`Trainer` turns `loss_parallel` on by itself only where none of the user's code could tell."""

from functools import wraps
from unittest.mock import patch

import pytest
import torch
import transformers

import backendmap as bm
from backendmap.integrations.transformers import Trainer
from backendmap.parallel.loss.logits import LazyLogits
from tests.integrations.test_trainer import assert_trains_alike
from tests.integrations.test_trainer_options import DATA, SMOOTHED
from tests.support.models import on_device
from tests.support.planning import parallelize
from tests.support.trainers import arguments, collate, on_layouts, rows, tiny
from tests.support.trl_runs import Run


def counting_lazy_logits():
    return patch.object(LazyLogits, "of", wraps=LazyLogits.of)


@on_layouts(["tp2"], ["bmt-tp2-dp2", "tp2-cp2"])
def test_the_trainers_own_loss_uses_loss_parallel_by_itself(layout, tmp_path):
    plain = tiny()
    plain.model.norm.register_forward_hook(lambda *_: None)
    with counting_lazy_logits() as made:
        ours, _ = assert_trains_alike(tmp_path, layout, plain, SMOOTHED, **DATA)
        assert made.called
        made.reset_mock()
        ours.model(**on_device(collate(rows(4))))
        assert not made.called


@on_layouts([], ["tp2"])
@pytest.mark.parametrize("lora", [False, True])
def test_so_does_sft_and_with_autocast_and_peft(layout, lora, tmp_path):
    import peft

    with counting_lazy_logits() as made:
        if lora:
            model = peft.get_peft_model(tiny(), peft.LoraConfig(task_type="CAUSAL_LM"))
            make_trainer(parallelize(model, **layout), tmp_path, bf16=True).train()
        else:
            Run("SFT", {"label_smoothing_factor": 0.1}).assert_matches_stock(tmp_path, layout)
    assert made.called


def make_trainer(model, folder, cls=Trainer, **options):
    dp = bm.parallel_dims(model).size("dp")
    args = arguments(transformers.TrainingArguments, folder, dp, max_steps=1, **options)
    return cls(model, args, collate, rows(4))


def hook_the_model(trainer, read):
    trainer.model.register_forward_hook(lambda *call: read(call[2].logits))


def hook_the_head(trainer, read):
    trainer.model.lm_head.register_forward_hook(lambda *call: read(call[2]))


def hook_its_backward_pass(trainer, read):
    trainer.model.lm_head.register_full_backward_hook(lambda *call: read(call[2][0]))


def wrap_forward(trainer, read):
    @wraps(forward := trainer.model.forward)
    def wrapper(*args, **kwargs):
        read((output := forward(*args, **kwargs)).logits)
        return output

    trainer.model.forward = wrapper


def set_the_loss_function(trainer, read):
    def loss(logits, **kwargs):
        read(logits)
        return original(logits, **kwargs)

    original, trainer.model.loss_function = trainer.model.loss_function, loss


def set_compute_loss(trainer, read):
    def compute_loss(*args, **kwargs):
        loss, output = Trainer.compute_loss(trainer, *args, **kwargs, return_outputs=True)
        read(output.logits)
        return loss

    trainer.compute_loss = compute_loss


@on_layouts([], ["tp2", "bmt-tp2-dp2"])
def test_the_users_code_may_read_the_logits_on_one_rank(layout, tmp_path):
    def train(change):
        trainer, seen = make_trainer(parallelize(tiny(), **layout), tmp_path), []
        if change and not bm.rank():
            change(trainer, lambda logits: seen.append((type(logits), logits.max().item())))
        loss = trainer.train().training_loss
        assert [kind for kind, _ in seen] == [torch.Tensor] * bool(change and not bm.rank())
        return loss

    expected = train(None)
    hooks = hook_the_model, hook_the_head, hook_its_backward_pass
    for change in (*hooks, wrap_forward, set_the_loss_function, set_compute_loss):
        assert train(change) == pytest.approx(expected), change


@on_layouts([], ["tp2"])
def test_a_subclass_and_a_compiled_model_keep_their_full_logits(layout, tmp_path):
    class Mine(Trainer):
        def _prepare_inputs(self, inputs):
            return super()._prepare_inputs(inputs)

    with counting_lazy_logits() as made:
        make_trainer(parallelize(tiny(), **layout), tmp_path, Mine).train()
        model = parallelize(tiny(), **layout)
        model.lm_head.compile(backend="eager")
        make_trainer(model, tmp_path).train()
    assert not made.called
