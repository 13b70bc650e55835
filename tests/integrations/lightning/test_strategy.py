"""`BackendMapStrategy` under Lightning's Trainer and Fabric, against stock Lightning alone."""

import random
from functools import cache

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import backendmap as bm
from backendmap import checkpoint
from backendmap.parallel import parallelize
from tests.support import models
from tests.support.habits import on_layouts
from tests.support.mixtures import mixture
from tests.support.processes import ROOT, run
from tests.support.ranks import on_cpu_ranks

L = pytest.importorskip("lightning")

from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: E402
from torchmetrics import MeanMetric, SumMetric  # noqa: E402

from backendmap.integrations.lightning import BackendMapStrategy  # noqa: E402

CALLBACKS = L.pytorch.callbacks
IDS = torch.randint(53, (24, 6), generator=torch.Generator().manual_seed(0))
ROWS = torch.linspace(-1, 1, 64).view(16, 4)
PAIRS = {"tp": 2, "dp": 2}, {"cp": 2, "dp": 2}, {"tp": 2, "cp": 2}
thorough = pytest.mark.thorough


def on_cpu_layouts(*layouts):
    return on_layouts(*layouts, backends=("hf",), devices=("cpu",))


def trainer_for(strategy, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    saves = any(isinstance(c, CALLBACKS.ModelCheckpoint) for c in options.get("callbacks", ()))
    options = ({"devices": 1} if strategy == "auto" else {}) | options
    return L.Trainer(
        accelerator=bm.device().type,
        strategy=strategy,
        enable_checkpointing=saves,
        **quiet | options,
    )


def assert_near(found, expected):
    assert_close(found, expected, rtol=0, atol=1e-4)


class LanguageModel(L.LightningModule):
    def __init__(self, *, sync):
        super().__init__()
        self.model, self.history = models.transformer("llama").train(), []
        self.total, self.mean = SumMetric(sync_on_compute=sync), MeanMetric(sync_on_compute=sync)

    def training_step(self, ids):
        loss = self.model(input_ids=ids, labels=ids).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", nn.utils.get_total_norm([p.grad for p in self.parameters()]))

    def on_train_batch_end(self, *_):
        self.history.append({k: v.item() for k, v in self.trainer.callback_metrics.items()})

    def predict_step(self, ids):
        return self.model(input_ids=ids).logits.square().mean((1, 2))

    def validation_step(self, ids):
        scores = self.predict_step(ids)
        self.total.update(scores)
        self.mean.update(scores)
        self.log_dict({"total": self.total, "mean": self.mean})
        self.log("score", scores.mean(), sync_dist=True, batch_size=len(ids))
        self.log("rows", float(len(ids)), sync_dist=True, reduce_fx="sum")

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=4)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit_and_evaluate(strategy, dp, algorithm):
    module = LanguageModel(sync=strategy != "auto")
    clipping = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
    trainer = trainer_for(strategy, max_epochs=2, accumulate_grad_batches=2, **clipping)
    trainer.fit(module, DataLoader(IDS[:12], 4 // dp), DataLoader(IDS[12:19], 2))
    tested = trainer.test(module, DataLoader(IDS[19:], 2), verbose=False)
    predicted = torch.cat(trainer.predict(module, DataLoader(IDS[:5], 2)))
    return (module.history, tested, bm.full_state_dict(module)), predicted


stock = cache(lambda algorithm: fit_and_evaluate("auto", 1, algorithm))


def check_trainer(layout, algorithm):
    strategy, dp = BackendMapStrategy(**layout), layout.get("dp", 1)
    (found, predicted), (expected, predictions) = (
        fit_and_evaluate(strategy, dp, algorithm),
        stock(algorithm),
    )
    assert_near(found, expected)
    assert (found[0][-1]["rows"], found[1][0]["rows"]) == (7, 5)
    assert_near(predicted, predictions[strategy.parallel_dims.rank("dp") :: dp])


@on_layouts("tp", "dp", backends=("hf",))
def test_the_trainer_equals_one_process(layout):
    check_trainer(layout, "norm")


@thorough
@on_cpu_layouts("cp", *PAIRS)
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_the_trainer_equals_one_process_in_more_layouts(layout, algorithm):
    check_trainer(layout, algorithm)


@thorough
@on_cpu_ranks("hf", 2)
def test_the_strategy_takes_sequence_and_loss_parallelism():
    options = {"sequence_parallel": True, "loss_parallel": True}
    check_trainer({"tp": 2, **options}, "norm")
    for name in options:
        module = Regression(parallelize(mlp(), tp=2))
        with pytest.raises(ValueError, match=f"{name}=True cannot be honoured"):
            trainer_for(BackendMapStrategy(**{name: True})).fit(module, DataLoader(ROWS, 4))


@thorough
@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize("layout", [{"dp": 2, "ep": 2}, {"tp": 2}], ids=["ep", "tp"])
def test_a_mixture_trains_and_resumes_as_in_one_process(tmp_path, layout):
    def train(strategy, dp=1, path=None, **options):
        module = LanguageModel(sync=strategy != "auto")
        module.model = mixture(dtype=torch.float32).train()
        trainer = trainer_for(strategy, max_epochs=1, gradient_clip_val=0.05, **options)
        trainer.fit(module, DataLoader(IDS[:12], 4 // dp), ckpt_path=path)
        return module.history[-1], bm.full_state_dict(module)

    strategy, dp = BackendMapStrategy(**layout), layout.get("dp", 1)
    assert_near(found := train(strategy, dp, callbacks=every_step(tmp_path)), train("auto"))
    assert strategy.parallel_dims.size("ep") == layout.get("ep", 1)
    resumed = train(BackendMapStrategy(**layout), dp, tmp_path / "step=1.ckpt")
    assert_close(resumed, found, rtol=0, atol=0)


def mlp(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.GELU(), nn.Dropout(dropout), nn.Linear(7, 4))


class Regression(L.LightningModule):
    def __init__(self, model, unused=None):
        super().__init__()
        self.save_hyperparameters("unused")
        self.model, self.seen = model, []

    def training_step(self, rows):
        self.seen.append(self.all_gather(rows).flatten().sort().values)
        return self.model(rows).square().mean()

    def validation_step(self, rows):
        self.log("error", self.model(rows).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Noise(IterableDataset):
    def __iter__(self):
        return (torch.rand(4) + random.random() for _ in range(8))


def fit(layout, steps, path=None, dropout=0.1, data=None, **options):
    module = Regression(mlp(dropout), unused=object())
    trainer = trainer_for(BackendMapStrategy(**layout), max_steps=steps, **options)
    torch.manual_seed(bm.rank() + 10 * bool(path))
    if data is None:
        data = DataLoader(ROWS, 4 // layout.get("dp", 1), shuffle=True)
    trainer.fit(module, data, DataLoader(ROWS, 8), ckpt_path=path)
    return trainer, module


def assert_continues(resumed, unbroken, step, **tolerances):
    assert_close(resumed.seen, unbroken.seen[step:], rtol=0, atol=0)
    weights = map(bm.full_state_dict, (resumed, unbroken))
    assert_close(*weights, **tolerances or {"rtol": 0, "atol": 0})


def every_step(folder):
    return [CALLBACKS.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)]


@on_cpu_layouts("dp")
def test_a_fit_resumes_bit_for_bit(tmp_path, layout):
    _, unbroken = fit(layout, 6, callbacks=every_step(tmp_path))
    assert not torch.equal(unbroken.seen[0], unbroken.seen[4])
    for step in (3, 4):
        assert_continues(fit(layout, 6, tmp_path / f"step={step}.ckpt")[1], unbroken, step)


@thorough
@on_cpu_layouts("dp", "tp")
@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.parametrize("at_epoch_end", [True, False, None])
def test_a_fit_that_was_stopped_resumes_bit_for_bit(tmp_path, layout, step, at_epoch_end):
    saver = CALLBACKS.ModelCheckpoint(tmp_path, "a", save_on_train_epoch_end=at_epoch_end)
    trainer, _ = fit(layout, step, callbacks=[] if at_epoch_end is None else [saver])
    if not (tmp_path / "a.ckpt").exists():
        trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert_continues(fit(layout, 9, tmp_path / "a.ckpt")[1], fit(layout, 9)[1], step)


@thorough
@on_cpu_ranks("hf", 2)
def test_a_fit_resumes_on_another_layout_with_the_same_samples(tmp_path):
    _, unbroken = fit({"dp": 2}, 6, dropout=0, callbacks=every_step(tmp_path))
    _, resumed = fit({"tp": 2}, 6, tmp_path / "step=3.ckpt", dropout=0)
    assert_continues(resumed, unbroken, 3, rtol=0, atol=1e-5)
    with pytest.raises(ValueError, match="would be repeated or skipped"):
        fit({"tp": 2}, 6, tmp_path / "step=3.ckpt", data=DataLoader(ROWS, 2))


@thorough
@on_cpu_ranks("hf", 2)
def test_a_checkpoint_from_inside_a_step_repeats_the_batches_of_that_step(tmp_path):
    class Saver(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if len(module.seen) == 3:
                trainer.save_checkpoint(tmp_path / "a")

    options = {"dropout": 0, "accumulate_grad_batches": 2}
    _, unbroken = fit({"dp": 2}, 3, callbacks=[Saver()], **options)
    assert_continues(fit({"dp": 2}, 3, tmp_path / "a", **options)[1], unbroken, 2)


@thorough
@on_cpu_layouts("tp", "dp")
@pytest.mark.parametrize("workers", [0, 2])
def test_random_iterable_data_is_drawn_by_replica_and_resumes(tmp_path, layout, workers):
    data = DataLoader(Noise(), 2, num_workers=workers)
    # With tp, the model itself raises if its ranks get different batches.
    _, unbroken = fit(layout, 6, data=data, callbacks=every_step(tmp_path))
    assert all(len(each.unique()) == 8 * layout.get("dp", 1) for each in unbroken.seen)
    for step in (3, 4):
        assert_continues(
            fit(layout, 6, tmp_path / f"step={step}.ckpt", data=data)[1], unbroken, step
        )
    with pytest.raises(NotImplementedError, match="position of an iterable dataset"):
        fit({"dp" if "tp" in layout else "tp": 2}, 6, tmp_path / "step=3.ckpt", data=data)


@thorough
@on_cpu_ranks("hf", 2)
def test_the_best_checkpoints_are_kept_and_load_anywhere(tmp_path):
    saver = CALLBACKS.ModelCheckpoint(tmp_path, "{epoch}", "error", save_top_k=2, save_last=True)
    trainer, module = fit({"tp": 2}, 12, callbacks=[saver])
    trainer.strategy.barrier()
    assert {path.stem for path in tmp_path.iterdir()} == {"epoch=1", "epoch=2", "last"}
    assert_close(dict(checkpoint.read(saver.best_model_path)), bm.full_state_dict(module))
    other = trainer_for(BackendMapStrategy(dp=2))
    (result,) = other.validate(Regression(mlp()), DataLoader(ROWS, 4), saver.best_model_path)
    assert_near(result["error"], saver.best_model_score.item())


class Adversaries(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker, self.critic = mlp(), mlp()

    def training_step(self, rows):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(sign * self.critic(self.maker(rows)).square().mean())
                self.clip_gradients(optimizer, 0.05, "norm")
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), 0.5, 0.9) for each in (self.maker, self.critic)]


class OwnLayers(Regression):
    def __init__(self):
        super().__init__(mlp())
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, rows):
        return self.model(rows) * self.gain

    def training_step(self, rows):
        return self(rows).square().mean()


class WithHead(Regression):
    def __init__(self):
        super().__init__(mlp())
        self.head = nn.Linear(4, 3)

    def configure_model(self):
        if isinstance(self.trainer.strategy, BackendMapStrategy):
            sizes = {axis: self.trainer.strategy.parallel_dims.size(axis) for axis in ("tp", "dp")}
            self.model = parallelize(self.model, **sizes)

    def training_step(self, rows):
        return self.head(self.model(rows)).square().mean()


@thorough
@on_cpu_layouts("tp", "dp")
@pytest.mark.parametrize("build", [Adversaries, OwnLayers, WithHead])
def test_any_shape_of_module_trains_and_resumes_as_in_one_process(tmp_path, layout, build):
    clipping = {} if build is Adversaries else {"gradient_clip_val": 0.05}
    trainer_for("auto", max_epochs=2, **clipping).fit(expected := build(), DataLoader(ROWS, 4))
    for epochs, path in enumerate([None, tmp_path], 1):
        trainer = trainer_for(BackendMapStrategy(**layout), max_epochs=epochs, **clipping)
        trainer.fit(module := build(), DataLoader(ROWS, 4 // layout.get("dp", 1)), ckpt_path=path)
        trainer.save_checkpoint(tmp_path)
    assert_near(bm.full_state_dict(module), expected.state_dict())


@thorough
@on_cpu_ranks("hf", 2)
@pytest.mark.parametrize(
    ("ours", "lightnings", "dtype"),
    [(None, "bf16-mixed", torch.bfloat16), ("fp16-mixed", None, torch.float16)],
)
def test_a_mixed_precision_is_the_models(ours, lightnings, dtype):
    module, dtypes = Regression(mlp()), set()
    module.model[1].register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
    trainer = trainer_for(BackendMapStrategy(precision=ours), max_epochs=1, precision=lightnings)
    trainer.fit(module, DataLoader(ROWS, 2))
    trainer_for("auto", max_epochs=1).fit(expected := Regression(mlp()), DataLoader(ROWS, 4))
    assert dtypes == {dtype}
    assert_close(bm.full_state_dict(module), expected.state_dict(), rtol=0, atol=5e-3)


@on_cpu_ranks("hf", 2)
def test_what_cannot_be_honoured_is_refused_by_name():
    sharded = parallelize(mlp(), tp=2)

    def attempt(model, strategy, sampler=None, **options):
        trainer = trainer_for(strategy, max_steps=1, **options)
        trainer.fit(Regression(model), DataLoader(ROWS, 4, sampler=sampler))

    for message, options in {
        "sync_batchnorm": {"sync_batchnorm": True},
        "callback WeightAveraging": {"callbacks": [CALLBACKS.WeightAveraging()]},
        "devices=3": {"devices": 3},
        "precision='bf16-mixed' cannot be honoured": {"precision": "bf16-mixed"},
        "has 2 replicas, and the model has 1": {"sampler": DistributedSampler(ROWS)},
    }.items():
        with pytest.raises((NotImplementedError, ValueError), match=message):
            attempt(sharded, BackendMapStrategy(), **options)
    with pytest.raises(ValueError, match="dp=2 cannot be honoured"):
        attempt(sharded, BackendMapStrategy(dp=2))
    with pytest.raises(ValueError, match="import BackendMapStrategy"):
        attempt(sharded, "auto")
    with pytest.raises(ValueError, match="import BackendMapStrategy"):
        L.Fabric(accelerator="cpu").setup(sharded)


def fabric_loop(strategy, dp):
    fabric = L.Fabric(accelerator="cpu", strategy=strategy)
    fabric.launch()
    model = models.transformer("llama")
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    total, history = SumMetric(sync_on_compute=strategy != "auto"), []
    for ids in fabric.setup_dataloaders(DataLoader(IDS[:12], 4 // dp)):
        fabric.backward(loss := model(input_ids=ids, labels=ids).loss)
        norm = fabric.clip_gradients(model, optimizer, max_norm=0.5)
        fabric.clip_gradients(model, optimizer, clip_val=0.01)
        optimizer.step()
        optimizer.zero_grad()
        total.update(ids.sum())
        sums = fabric.all_gather(ids).sum(), fabric.all_reduce(ids.sum(), reduce_op="sum")
        history.append([each.item() for each in (fabric.all_reduce(loss.detach()), norm, *sums)])
    return history, total.compute(), bm.full_state_dict(model.module)


@on_cpu_layouts("tp")
def test_fabric_equals_one_process(layout):
    assert_near(fabric_loop(BackendMapStrategy(**layout), 1), fabric_loop("auto", 1))


@thorough
@on_cpu_layouts("dp", "cp", *PAIRS)
def test_fabric_equals_one_process_in_more_layouts(layout):
    found = fabric_loop(BackendMapStrategy(**layout), layout.get("dp", 1))
    assert_near(found, fabric_loop("auto", 1))


@thorough
@on_cpu_layouts("dp", "tp")
@pytest.mark.parametrize("stop", [4, 5])
def test_fabric_resumes_bit_for_bit(tmp_path, layout, stop):
    def train(steps, path=None):
        fabric = L.Fabric(accelerator="cpu", strategy=BackendMapStrategy())
        fabric.launch()
        model = fabric.setup_module(parallelize(mlp(0.1), **layout))
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
        loader = StatefulDataLoader(ROWS, 4 // layout.get("dp", 1), shuffle=True)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
        state["loader"] = fabric.setup_dataloaders(loader)
        if path:
            assert fabric.load(path, state) == {}
        while state["step"] < steps:
            for rows in state["loader"]:
                fabric.backward(model(rows).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                state["step"] += 1
                if state["step"] == stop:
                    fabric.save(tmp_path, state)
        return bm.full_state_dict(model.module)

    assert_close(train(12), train(12, tmp_path), rtol=0, atol=0)


@thorough
@on_cpu_ranks("hf", 2)
def test_fabric_saves_several_models_and_loads_some(tmp_path):
    def set_up(**layout):
        fabric = L.Fabric(accelerator="cpu", strategy=BackendMapStrategy(**layout))
        fabric.launch()
        return fabric, fabric.setup(mlp()), fabric.setup(mlp())

    fabric, first, second = set_up(tp=2)
    bm.write(second.module, "0.bias", torch.arange(7.0))
    for _ in range(2):
        fabric.save(tmp_path, {"first": first, "second": second, "step": 3})
    assert len(list(tmp_path.glob("part*"))) == 1
    fabric, model, _ = set_up(dp=2)
    assert fabric.load(tmp_path, {"second": model}) == {"step": 3}
    assert_close(bm.read(model.module, "0.bias"), torch.arange(7.0))
    with pytest.raises(KeyError, match="has no 'third'"):
        fabric.load(tmp_path, {"third": model})


SCRIPT = """
import torch
import backendmap as bm
from tests.integrations.lightning import test_strategy as own

module = own.Regression(own.mlp())
trainer = own.trainer_for(own.BackendMapStrategy(tp=2), devices=2, max_epochs=1)
trainer.fit(module, own.DataLoader(own.ROWS, 4))
weights = bm.full_state_dict(module)
if trainer.is_global_zero:
    torch.save((module.model[3].weight.shape[1], weights), "result.pt")
"""


@thorough
@pytest.mark.parametrize(
    "launcher", ["", "-m torch.distributed.run --standalone --nproc-per-node 2"]
)
def test_lightning_or_torchrun_starts_the_ranks(tmp_path, launcher):
    (tmp_path / "script.py").write_text(SCRIPT)
    run(*launcher.split(), "script.py", path=[ROOT], cwd=tmp_path)
    trainer_for("auto", max_epochs=1).fit(expected := Regression(mlp()), DataLoader(ROWS, 4))
    assert_near(torch.load(tmp_path / "result.pt"), (4, expected.state_dict()))
