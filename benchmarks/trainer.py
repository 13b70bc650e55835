"""A step of `Trainer` at dp=2, beside one of transformers' own with its FSDP2."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from ranks import DEVICE, DTYPE, can_time, launch, synchronize
from report import Row, report
from transformers.distributed import DistributedConfig

from backendmap.integrations.transformers import Trainer, from_pretrained

# Layers, width, sequences and tokens of a rank's batch, runs of each trainer, and the target.
SIZES = {"cpu": [(4, 128, 2, 64, 21, 1.05), (4, 512, 2, 128, 11, 1.02)]}.get(
    DEVICE, [(12, 768, 8, 1024, 11, 1.02), (16, 2048, 8, 1024, 7, 1.02)]
)
WORDS, STEPS = 2048, 6


class Clock(transformers.TrainerCallback):
    """Notes when each step ends, so that a step includes its loading and its logging."""

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        synchronize()
        self.ends.append(time.perf_counter())


def new_trainer(cls: Any, model: Any, folder: str, sequences: int, tokens: int) -> Any:
    args = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=sequences,
        save_strategy="no",
        report_to="none",
        use_cpu=DEVICE == "cpu",
        dataloader_pin_memory=DEVICE != "cpu",
    )
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(WORDS, (2 * sequences * STEPS, tokens), generator=generator)
    trainer = cls(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in ids])
    trainer.remove_callback(transformers.ProgressCallback)
    return trainer


def train(trainer: Any) -> tuple[float, float]:
    """Return a run's loss, and the mean time of its steps after the first."""
    trainer.add_callback(clock := Clock())
    loss = trainer.train().training_loss
    trainer.remove_callback(clock)
    return loss, (clock.ends[-1] - clock.ends[0]) / (STEPS - 1)


def on_each_rank(folder: str, sequences: int, tokens: int, runs: int) -> tuple[float, float]:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(fsdp_size=2)
    )
    pairs = (Trainer, from_pretrained(folder, dp=2)), (transformers.Trainer, stock)
    ours, theirs = (new_trainer(*pair, folder, sequences, tokens) for pair in pairs)
    tolerance = 1e-4 if DEVICE == "cpu" else 1e-2
    torch.testing.assert_close(train(ours)[0], train(theirs)[0], rtol=tolerance, atol=0)
    ratios, peer = [], []
    for run in range(runs):
        times = {each: train(each)[1] for each in (ours, theirs)[:: 1 if run % 2 else -1]}
        ratios.append(times[ours] / times[theirs])
        peer.append(1e3 * times[theirs])
    return statistics.median(peer) * statistics.median(ratios), statistics.median(peer)


def trainer() -> Iterator[Row]:
    for layers, width, sequences, tokens, runs, target in SIZES if can_time(2) else ():
        config = transformers.LlamaConfig(
            vocab_size=WORDS,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=layers,
            num_attention_heads=width // 64,
        )
        with tempfile.TemporaryDirectory() as folder:
            transformers.LlamaForCausalLM(config).to(DTYPE).save_pretrained(folder)
            ours, theirs = launch(on_each_rank, 2, args=(folder, sequences, tokens, runs))[0]
        label = f"{layers} layers of width {width}, {sequences * tokens} tokens a rank"
        yield f"{label} / Trainer with FSDP2", ours, theirs, "ms", target


if __name__ == "__main__":
    report(trainer)
