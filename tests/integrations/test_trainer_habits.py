"""What scripts commonly do with `Trainer` and `Accelerator`, beside the same in one process."""

import copy
import itertools
import warnings

import datasets
import peft
import pytest
import torch
import transformers
from accelerate import skip_first_batches
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import backendmap as bm
from backendmap import adapters
from backendmap.integrations.accelerate import Accelerator
from backendmap.integrations.transformers import Trainer, TrainerMixin, from_pretrained
from backendmap.model.storage import to_local
from backendmap.parallel.context.tensor import full_tensor
from tests.integrations.test_accelerate import mlp, new_accelerator
from tests.integrations.test_trainer import Stream, accuracy, assert_trains_alike
from tests.integrations.test_trainer_checkpoints import assert_resumed, run
from tests.support.planning import parallelize
from tests.support.trainers import (
    alone,
    arguments,
    assert_same_outcome,
    collate,
    on_layouts,
    outcome,
    rows,
    tiny,
)


def on_cpus(*layouts):
    return on_layouts([], layouts, devices=["cpu"])


def assert_script_matches(script, folder, layout, **options):
    """`script(cls, args, shard)` returns a trainer, and gives the same with the stock class."""

    def args(name, dp):
        return arguments(transformers.TrainingArguments, folder / name, dp, **options)

    ours = script(Trainer, args("ours", layout.get("dp", 1)), lambda m: parallelize(m, **layout))
    found, name = outcome(ours), f"stock{bm.rank()}"
    with alone():
        stock = script(transformers.Trainer, args(name, 1), lambda model: model)
    assert_same_outcome(found, outcome(stock, plain=True))


@on_cpus("dp2", "tp2", "bmt-dp2")
def test_cpu_ranks_need_no_argument_that_says_so(layout, tmp_path):
    options = {"use_cpu": False, "max_steps": 2}
    assert_trains_alike(tmp_path, layout, tiny(), options, train_dataset=rows(12))
    AcceleratorState._reset_state(reset_partial_state=True)
    assert Accelerator().is_main_process == (bm.rank() == 0)


@on_cpus("dp2", "tp2", "bmt-dp2")
def test_a_script_may_evaluate_first_and_train_twice_with_its_own_optimizer(layout, tmp_path):
    def script(cls, args, shard):
        model = shard(tiny())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        optimizers = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        trainer = cls(model, args, collate, rows(7), rows(5, 1), optimizers=optimizers)
        before = trainer.evaluate()["eval_loss"]
        trainer.train(), trainer.train()
        trainer.log({"before": before})
        return trainer

    assert_script_matches(script, tmp_path, layout, num_train_epochs=1, save_strategy="epoch")


@on_cpus("dp2", "tp2", "bmt-dp2")
@pytest.mark.parametrize("adapter", [None, "peft", "ours"])
def test_a_model_from_model_init_stops_early_and_ends_as_the_best(layout, adapter, tmp_path):
    def script(cls, args, shard):
        def model_init():
            model = shard(tiny())
            torch.manual_seed(0)
            if adapter == "peft":
                return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
            return adapters.add_lora(model, r=2, seed=0) if adapter else model

        scores = itertools.count()
        trainer = cls(
            None,
            args,
            collate,
            rows(8),
            rows(3, 1),
            model_init=model_init,
            compute_metrics=lambda _: {"score": -abs(next(scores) - 1)},
            callbacks=[transformers.EarlyStoppingCallback()],
        )
        assert trainer.train().global_step == 3
        return trainer

    options = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    assert_script_matches(script, tmp_path, layout, **options)


@on_cpus("dp2", "tp2", "cp2")
@pytest.mark.parametrize(
    "options",
    [{"torch_compile_backend": "eager"}, {"label_smoothing_factor": 0.2}],
    ids=lambda options: next(iter(options)),
)
def test_compiling_and_smoothing_match(layout, options, tmp_path):
    options = options | {"max_steps": 2, "eval_strategy": "epoch"}
    plain = tiny(num_hidden_layers=1)
    assert_trains_alike(
        tmp_path, layout, plain, options, train_dataset=rows(12), eval_dataset=rows(6)
    )


@on_cpus("bmt-dp2")
def test_compiling_is_refused_by_name_on_bmt(layout, tmp_path):
    args = arguments(transformers.TrainingArguments, tmp_path, 2, torch_compile=True)
    with pytest.raises(NotImplementedError, match="torch_compile"):
        Trainer(parallelize(tiny(), **layout), args)


@on_cpus("tp2", "cp2", "bmt-dp2")
def test_neftune_adds_noise_of_the_size_for_the_entire_sequence(layout, tmp_path):
    model, noise, dp = parallelize(tiny(), **layout), [], layout.get("dp", 1)
    options = {"max_steps": 1, "neftune_noise_alpha": 1e4}
    args = arguments(transformers.TrainingArguments, tmp_path, dp, **options)
    model.model.layers[0].register_forward_pre_hook(
        lambda _, inputs: noise.append(full_tensor(inputs[0]).abs().max().item())
    )
    Trainer(model, args, collate, rows(4)).train()
    assert noise == pytest.approx([1e4 / (12 * 24) ** 0.5], rel=0.02)


@on_cpus("dp2", "tp2")
def test_a_shuffled_stream_from_datasets_matches(layout, tmp_path):
    def stream(count):
        return datasets.Dataset.from_list(rows(count)).to_iterable_dataset(2).shuffle(0)

    options = {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 5}
    data = {"train_dataset": stream(13), "eval_dataset": stream(7), "compute_metrics": accuracy}
    assert_trains_alike(tmp_path, layout, tiny(), options, **data)


class Generating(TrainerMixin, transformers.Seq2SeqTrainer):
    pass


@on_cpus("dp2", "tp2", "bmt-dp2")
def test_seq2seq_generates_each_row_once_and_weighs_a_short_batch_alike(layout, tmp_path):
    def predict(cls, model, dp):
        options = {"predict_with_generate": True, "generation_max_length": 5}
        args = arguments(transformers.Seq2SeqTrainingArguments, tmp_path, dp, **options)
        return cls(model, args, collate).predict(rows(5))

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 9, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    plain = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=53, decoder_start_token_id=0, dropout_rate=0.0, **sizes)
    )
    found = predict(Generating, parallelize(copy.deepcopy(plain), **layout), layout.get("dp", 1))
    with alone():
        expected = predict(transformers.Seq2SeqTrainer, plain, 1)
    assert_close(found[:2], expected[:2])
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


@on_cpus("dp2")
@pytest.mark.parametrize("event", ["on_log", "on_evaluate", "on_save"])
def test_all_ranks_stop_if_one_decides_so_after_the_step(layout, event, tmp_path):
    def stop(self, args, state, control, **kwargs):
        control.should_training_stop = bm.rank() == 0
        control.should_save |= bm.rank() == 0 and event == "on_evaluate"

    options = {"eval_strategy": "steps", "save_strategy": "steps"}
    options["save_steps"] = 1 if event == "on_save" else 5
    args = arguments(transformers.TrainingArguments, tmp_path, 2, **options)
    callbacks = [type("Stops", (transformers.TrainerCallback,), {event: stop})]
    model = parallelize(tiny(), **layout)
    trainer = Trainer(model, args, collate, rows(20), rows(4), callbacks=callbacks)
    assert trainer.train().global_step == 1
    assert (tmp_path / "checkpoint-1").exists() == (event != "on_log")


class OwnMean(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


class OwnSum(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss


@on_cpus("dp2")
def test_a_loss_that_each_replica_takes_alone_is_named(layout, tmp_path):
    args = arguments(transformers.TrainingArguments, tmp_path, 2)
    with pytest.warns(UserWarning, match="OwnMean.compute_loss .* num_items_in_batch"):
        OwnMean(tiny(), args)
    with pytest.warns(UserWarning, match="router_aux_loss_coef"):
        Trainer(tiny("mixtral", output_router_logits=True), args)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*each replica's")
        OwnSum(tiny("mixtral"), args)
        OwnMean(parallelize(tiny(), tp=2), args)


@on_cpus("dp2")
def test_split_batches_resume_on_one_replica(layout, tmp_path):
    split = {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 4}
    unbroken = run(tmp_path / "a", parallelize(tiny(), **layout), rows(12), max_steps=2, **split)
    start = tmp_path / "a/checkpoint-1"
    resumed = run(tmp_path / "b", parallelize(tiny(), tp=2), rows(12), start, max_steps=2, **split)
    assert_resumed(resumed, unbroken, 1e-4)


@on_cpus("dp2")
def test_plain_replication_matches(layout, tmp_path):
    options = {"max_steps": 3, "gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    layout = {"dp": 2, "dp_replicate": 2}
    assert_trains_alike(tmp_path, layout, tiny(), options, train_dataset=rows(15))


@on_cpus("dp2")
@pytest.mark.parametrize("whose", ["ours", "peft"])
def test_a_lora_on_four_bits_resumes_without_its_base(layout, whose, tmp_path):
    def model():
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = from_pretrained(tmp_path / "base", quantization_config=bits, **layout)
        if whose == "ours":
            return adapters.add_lora(base, r=2, seed=0)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

    accelerator = new_accelerator()
    plain = tiny(hidden_size=48, intermediate_size=32)
    plain.save_pretrained(tmp_path / "base", is_main_process=accelerator.is_main_process)
    accelerator.wait_for_everyone()
    unbroken = run(tmp_path / "a", model(), rows(12), max_steps=3)
    resumed = run(tmp_path / "b", model(), rows(12), tmp_path / "a/checkpoint-1", max_steps=3)
    assert_resumed(resumed, unbroken, 0)


@on_cpus("dp2", "tp2", "bmt-dp2")
def test_an_overflow_on_one_rank_holds_the_schedule_on_all(layout, tmp_path):
    class Overflows(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step == 1 and bm.rank() == 1:
                weight = next(p for n, p in model.named_parameters() if "mlp" in n and p.numel())
                to_local(weight, weight.grad).view(-1)[0] = torch.inf

    model = parallelize(tiny(), **layout, precision="fp16-mixed")
    args = arguments(transformers.TrainingArguments, tmp_path, layout.get("dp", 1), max_steps=4)
    trainer = Trainer(model, args, collate, rows(16), callbacks=[Overflows])
    trainer.train()
    rates = [log["learning_rate"] for log in trainer.state.log_history[:-1]]
    assert rates[1] == rates[2] > rates[3]
    assert all(weight.isfinite().all() for weight in outcome(trainer).weights.values())


@on_cpus("dp2", "tp2", "bmt-dp2")
@pytest.mark.parametrize("clip", ["clip_grad_value_", "clip_grad_norm_"])
def test_a_sharded_and_a_plain_model_are_clipped_together_and_saved(layout, clip, tmp_path):
    def step(models, x, prepare, backward, clipper):
        parameters = [*models[0].parameters(), *models[1].parameters()]
        optimizer = prepare(torch.optim.SGD(parameters, 0.5))
        backward((models[1](models[0](x)) - x).square().mean())
        getattr(clipper, clip)(parameters, 0.02)
        optimizer.step()

    accelerator, plain = new_accelerator(), [mlp(), mlp()]
    x = torch.randn(4, 5)
    models = accelerator.prepare(parallelize(mlp(), **layout), mlp())
    own = x.chunk(accelerator.num_processes)[accelerator.process_index]
    step(models, own, accelerator.prepare, accelerator.backward, accelerator)
    step(plain, x, lambda optimizer: optimizer, torch.Tensor.backward, nn.utils)
    for index, model in enumerate(models):
        accelerator.save_model(model, tmp_path / str(index))
        accelerator.wait_for_everyone()
        saved = load_file(tmp_path / f"{index}/model.safetensors")
        assert_close(saved, dict(plain[index].state_dict()))


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


@on_cpus("dp2")
@pytest.mark.parametrize("data", [rows, SizedStream])
def test_a_prepared_loader_counts_batches_and_its_dataset_samples(layout, data):
    loader = DataLoader(data(9), 2, collate_fn=collate)
    _, loader = new_accelerator().prepare(parallelize(mlp(), **layout), loader)
    assert (len(loader), len(list(loader))) == (3, 3)
    assert (len(loader.dataset), loader.total_batch_size) == (9, 4)


class ShuffledStream(Stream):
    def __iter__(self):
        return iter(torch.randperm(12))


@on_cpus("dp2")
@pytest.mark.parametrize("is_stream", [False, True])
def test_the_epochs_after_skipped_batches_need_no_set_epoch(layout, is_stream, tmp_path):
    def start(resume=None):
        accelerator = new_accelerator()
        loader = DataLoader(ShuffledStream(0) if is_stream else range(12), 2, not is_stream)
        _, loader = accelerator.prepare(parallelize(mlp(), **layout), loader)
        if resume:
            accelerator.load_state(tmp_path / resume)
        return accelerator, loader

    accelerator, loader = start()
    first = []
    for batch in loader:
        if len(first := [*first, batch]) == 1:
            accelerator.save_state(tmp_path / "inside")
    second, third = list(loader), list(loader)
    accelerator, loader = start("inside")
    assert_close([*skip_first_batches(loader, 1), *loader], first[1:] + second)
    accelerator, loader = start("inside")
    list(skip_first_batches(loader, 1))
    accelerator.save_state(tmp_path / "after")
    assert_close([*loader, *loader], second + third)
    accelerator, loader = start("after")
    assert_close(list(loader), second)
