"""Trainer's own choices of an optimizer that needs full matrices."""

import pytest
import transformers
from torch.testing import assert_close

import backendmap as bm
from backendmap.parallel import parallelize
from tests.support import trainers
from tests.support.eight_bit import bitsandbytes_optim


@trainers.on_layouts(thorough=["tp2", "dp2", "bmt-dp2"])
@pytest.mark.parametrize("optim", ["adafactor", "adamw_8bit"])
def test_a_resumed_trainer_equals_the_stock_one(layout, optim, tmp_path):
    from backendmap.integrations.transformers import Trainer

    manager = bitsandbytes_optim().GlobalOptimManager

    def tiny():
        # Large enough for 8 bits, which Trainer gives to the MLP and not to the embedding.
        return trainers.tiny(intermediate_size=171, vocab_size=171).double()

    def train(cls, model, folder, dp=1, resume=None):
        options = {"optim": optim, "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        args = trainers.arguments(transformers.TrainingArguments, folder, dp, **options)
        trainer = cls(model, args, trainers.collate, trainers.rows(12))
        try:
            trainer.train(resume)
        finally:
            manager.get_instance().initialize()
        return trainer

    own_folder = tmp_path / f"stock{bm.rank()}"
    with trainers.alone():
        stock = train(transformers.Trainer, tiny(), own_folder)
        expected = trainers.outcome(stock, plain=True)
    dp = layout.get("dp", 1)
    found = trainers.outcome(train(Trainer, parallelize(tiny(), **layout), tmp_path, dp))
    trainers.assert_same_outcome(found, expected)
    resumed = train(
        Trainer, parallelize(tiny(), **layout), tmp_path, dp, str(tmp_path / "checkpoint-2")
    )
    assert_close(trainers.outcome(resumed).weights, found.weights, rtol=0, atol=0)
