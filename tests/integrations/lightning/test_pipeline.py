"""`BackendMapStrategy` with ``pp``, against stock Lightning alone."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import backendmap as bm
from backendmap.parallel import parallelize
from tests.integrations.lightning.test_strategy import (
    IDS,
    ROWS,
    BackendMapStrategy,
    L,
    LanguageModel,
    Regression,
    assert_continues,
    assert_near,
    every_step,
    mlp,
    trainer_for,
)
from tests.support import models
from tests.support.trainers import on_layouts


def backward(model, ids):
    """Return the loss, by plain torch for a model that is not sharded."""
    if bm.parallel_dims(model).size("pp", "tp") > 1:
        return bm.forward_backward(model, {"input_ids": ids, "labels": ids}, microbatches=2)
    (loss := model(input_ids=ids, labels=ids).loss).backward()
    return loss.detach()


class Manual(LanguageModel):
    def __init__(self, *, sync):
        super().__init__(sync=sync)
        self.automatic_optimization = False

    def training_step(self, ids):
        optimizer = self.optimizers()
        self.log("loss", backward(self.model, ids), sync_dist=True)
        self.clip_gradients(optimizer, 0.05, "norm")
        optimizer.step(), optimizer.zero_grad(), self.lr_schedulers().step()


@on_layouts(["pp2"], ["pp2-dp2", "pp2-tp2", "pp2-cp2"], devices=["cpu"])
def test_manual_optimization_equals_one_process(layout):
    def fit(strategy, dp=1):
        module, trainer = Manual(sync=strategy != "auto"), trainer_for(strategy, max_epochs=1)
        trainer.fit(module, DataLoader(IDS[:12], 4 // dp), DataLoader(IDS[12:19], 2))
        predicted = torch.cat(trainer.predict(module, DataLoader(IDS[:5], 2)))
        logged = module.history, trainer.test(module, DataLoader(IDS[19:], 2), verbose=False)
        return (logged, bm.full_state_dict(module)), predicted

    strategy, dp = BackendMapStrategy(**layout), layout.get("dp", 1)
    (found, predicted), (expected, predictions) = fit(strategy, dp), fit("auto")
    assert_near(found, expected)
    assert_near(predicted, predictions[strategy.parallel_dims.rank("dp") :: dp])


class ManualRegression(Regression):
    def __init__(self, model):
        super().__init__(model)
        self.automatic_optimization = False

    def training_step(self, rows):
        self.seen.append(self.all_gather(rows).flatten().sort().values)
        batch = {"input": rows + torch.rand_like(rows)}
        bm.forward_backward(self.model, batch, 2, loss_fn=lambda y, _: y.square().mean())
        self.optimizers().step(), self.optimizers().zero_grad()


@on_layouts([], ["pp2", "pp2-dp2"], devices=["cpu"])
def test_a_fit_with_random_inputs_resumes_bit_for_bit(layout, tmp_path):
    def fit(path=None, **options):
        module = ManualRegression(mlp(dropout=0.1))
        trainer = trainer_for(BackendMapStrategy(**layout), max_steps=6, **options)
        torch.manual_seed(bm.rank() + 10 * bool(path))
        trainer.fit(
            module, DataLoader(ROWS, 4 // layout.get("dp", 1), shuffle=True), ckpt_path=path
        )
        return module

    unbroken = fit(callbacks=every_step(tmp_path))
    assert_continues(fit(tmp_path / "step=3.ckpt"), unbroken, 3)


@on_layouts([], ["pp2", "pp2-dp2", "tp2"], devices=["cpu"])
def test_fabric_runs_forward_backward_and_saves_the_model(layout, tmp_path):
    def train(strategy, dp=1):
        fabric = L.Fabric(accelerator="cpu", strategy=strategy)
        fabric.launch()
        model, history = models.transformer("llama"), []
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
        for ids in fabric.setup_dataloaders(DataLoader(IDS[:12], 4 // dp)):
            loss, norm = backward(model, ids), fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step(), optimizer.zero_grad()
            history.append([loss, norm, fabric.all_gather(ids).sum()])
        if strategy != "auto":
            fabric.save(tmp_path, {"model": model, "optimizer": optimizer})
        return history, bm.full_state_dict(model.module)

    assert_near(found := train(BackendMapStrategy(**layout), layout.get("dp", 1)), train("auto"))
    bm.checkpoint.load(tmp_path, loaded := models.transformer("llama"))
    assert_close(dict(loaded.state_dict()), found[1])


@on_layouts([], ["pp2"], devices=["cpu"])
def test_automatic_optimization_is_refused_before_the_model_changes(layout):
    module = Regression(mlp())
    with pytest.raises(NotImplementedError, match="automatic_optimization = False"):
        trainer_for(BackendMapStrategy(**layout), max_steps=1).fit(module, DataLoader(ROWS, 4))
    assert_close(module.model.state_dict(), mlp().state_dict())
    module = ManualRegression(parallelize(mlp(), **layout))
    with pytest.raises(ValueError, match="schedule='GPipe' cannot be honoured"):
        trainer_for(BackendMapStrategy(schedule="gpipe")).fit(module, DataLoader(ROWS, 4))
