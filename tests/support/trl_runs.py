"""Data for TRL's trainers, and one run of a trainer beside its stock class in one process."""

import os
import random
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import datasets
import peft
import torch
import transformers
import trl

import backendmap as bm
from backendmap import adapters
from backendmap.integrations import trl as ours
from tests.support import trainers
from tests.support.planning import parallelize

GENERATIONS = 2


def words(draw, least, most):
    ids = draw.choices(range(2, trainers.VOCABULARY), k=draw.randint(least, most))
    return "".join(f"w{each} " for each in ids)


def dataset(columns, count, seed=0):
    draw = random.Random(seed)
    return datasets.Dataset.from_list(
        [{name: words(draw, 1, 7) for name in columns} for _ in range(count)]
    )


def fixed_rollout(prompts, trainer):
    """Completions that depend only on the prompt, and on the row's place in the global batch."""
    args = trainer.args
    share = args.per_device_train_batch_size * args.steps_per_generation
    first = trainer.accelerator.process_index * (
        share if trainer.model.training else args.per_device_eval_batch_size
    )
    texts = [
        words(random.Random(f"{prompt}{row % GENERATIONS}"), 1, 6) + "<eos>"
        for row, prompt in enumerate(prompts, first)
    ]
    prompt_ids, ids = (trainer.processing_class(each)["input_ids"] for each in (prompts, texts))
    return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": None}


def mean_id(completion_ids, log_metric, log_extra, **_):
    log_extra("length", [len(ids) for ids in completion_ids])
    for ids in completion_ids:
        log_metric("first_id", ids[0])
    return [sum(ids) / len(ids) / 10 for ids in completion_ids]


def add_lora(model):
    return adapters.add_lora(model, r=2, alpha=4, seed=0)


def peft_config(**options):
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options)


_COLUMNS = {
    "SFT": ("prompt", "completion"),
    "DPO": ("prompt", "chosen", "rejected"),
    "GRPO": ("prompt",),
}
_CONFIGS = {
    "SFT": {"max_length": 24},
    "DPO": {"beta": 0.5},
    "GRPO": {"batch": 6, "num_generations": GENERATIONS, "beta": 0.3, "temperature": 0.7},
}


@dataclass
class Run:
    """Three steps and two evaluations, of which the last batch is short.

    Attributes:
        method: "SFT", "DPO" or "GRPO".
        config: arguments for its config, and `model` those for the tiny model.
        edit: what is done to the model after it is sharded.
        options: gives further arguments for the trainer, from what shards a model.
    """

    method: str
    config: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    edit: Any = lambda model: model
    options: Any = lambda _: {}
    train_rows: int = 24
    eval_rows: int = 7

    def trainer(self, folder, layout=None, cls=None, **config):
        """Our trainer on a sharded model; without a layout, TRL's own on a plain one."""
        cls = cls or getattr(trl if layout is None else ours, f"{self.method}Trainer")
        shard = (lambda model: model) if layout is None else partial(parallelize, **layout)
        model = trainers.tiny(**self.model)
        if layout is None:  # TRL loads the reference model from there.
            model.save_pretrained(folder / "base")
            model.config.name_or_path = str(folder / "base")
        steps = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
        args = trainers.arguments(
            getattr(trl, f"{self.method}Config"),
            folder,
            (layout or {}).get("dp", 1),
            **steps | _CONFIGS[self.method] | self.config | config,
        )
        options = {
            "train_dataset": dataset(_COLUMNS[self.method], self.train_rows),
            "eval_dataset": dataset(_COLUMNS[self.method], self.eval_rows, seed=1),
            "processing_class": trainers.tokenizer(),
        }
        if self.method == "GRPO":
            options |= {"reward_funcs": mean_id, "rollout_func": fixed_rollout}
        model, options = self.edit(shard(model)), options | self.options(shard)
        datasets.disable_progress_bars()
        # With CI set, TRL sends no telemetry.
        with patch.dict(os.environ, CI="1", TRL_EXPERIMENTAL_SILENCE="1"):
            trainer = cls(model, args=args, **options)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def outcome(self, folder, layout=None, cls=None, **config):
        trainer = self.trainer(folder, layout, cls, **config)
        trainer.train()
        return trainers.outcome(trainer)

    def stock_outcome(self, folder, cls=None, **config):
        with trainers.alone():
            trainer = self.trainer(folder / "stock", None, cls, **config)
            trainer.train()
            return trainers.outcome(trainer, plain=True)

    def assert_matches_stock(self, folder, layout, ignored=(), classes=(None, None)):
        """Only rank 0 runs the stock class. `ignored` names logs to leave out."""
        trainer = self.trainer(folder, layout, classes[0])
        trainer.train()
        found = trainers.outcome(trainer)
        if bm.rank() == 0:
            expected = self.stock_outcome(folder, classes[1])
            for log in (*found.logs, *expected.logs):
                for name in ignored:
                    log.pop(name, None)
            assert all(log["grad_norm"] > 0 for log in expected.logs if "grad_norm" in log)
            trainers.assert_same_outcome(found, expected)
        return trainer

    def assert_resumes(self, folder, layout):
        """From the checkpoint of step 2, the rest of the run has the same bits."""
        saving = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        unbroken = self.outcome(folder / "unbroken", layout, **saving)
        trainer = self.trainer(folder / "resumed", layout, **saving)
        trainer.train(str(folder / "unbroken" / "checkpoint-2"))
        resumed = trainers.outcome(trainer)
        losses = [[log["loss"] for log in run.logs if "loss" in log] for run in (resumed, unbroken)]
        assert losses[0] == losses[1]
        torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
        return trainer
