"""Fine-tune a model with TRL's SFTTrainer on packed sequences, and save it for transformers.

    python examples/sft.py --cp 2    # kill it whenever you like
    python examples/sft.py --tp 2    # goes on from the last checkpoint, with the same samples

The text is the Python language reference, which comes with Python.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig

import backendmap as bm
from backendmap.integrations.transformers import from_pretrained
from backendmap.integrations.trl import SFTTrainer


def train(options: argparse.Namespace) -> None:
    """Run on each rank."""
    model = from_pretrained(
        options.model,
        dtype=torch.float32,
        tp=options.tp,
        cp=options.cp,
        precision=options.precision,
    )
    paragraphs = [text for name in sorted(topics) for text in topics[name].split("\n\n")]
    config = SFTConfig(
        options.output,
        packing=True,
        max_length=options.length,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size // options.dp,
        learning_rate=1e-4,
        bf16=False,
        logging_steps=1,
        save_steps=options.save_steps,
        save_total_limit=1,
        use_cpu=options.device == "cpu",
    )
    trainer = SFTTrainer(
        model=model,
        args=config,
        train_dataset=Dataset.from_dict({"text": paragraphs}),
        processing_class=AutoTokenizer.from_pretrained(options.model),
    )
    has_checkpoint = any(Path(options.output).glob("checkpoint-*/trainer_state.json"))
    trainer.train(resume_from_checkpoint=has_checkpoint)
    trainer.save_model()
    trainer.save_state()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="hub name or folder")
    parser.add_argument("--output", default="finetuned")
    for axis, kind in {"tp": "tensor", "cp": "context", "dp": "data"}.items():
        parser.add_argument(f"--{axis}", type=int, default=1, help=f"{kind}-parallel size")
    parser.add_argument("--precision", choices=["bf16-mixed", "fp16-mixed"])
    parser.add_argument("--device", help="cpu, cuda, xpu...; default: the accelerator, if enough")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--save-steps", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=2, help="sequences a step, on all ranks")
    parser.add_argument("--length", type=int, default=128, help="tokens a packed sequence")
    options = parser.parse_args()
    if min(value for value in vars(options).values() if isinstance(value, int)) < 1:
        parser.error("sizes and numbers of steps must be at least 1")
    if options.batch_size % options.dp:
        parser.error("--batch-size must be a multiple of --dp")
    return options


def main() -> None:
    options = parse()
    ranks = options.tp * options.cp * options.dp
    if options.device is None:
        is_enough = torch.accelerator.device_count() >= ranks
        options.device = torch.accelerator.current_accelerator().type if is_enough else "cpu"
    bm.launch(train, ranks, device=options.device, args=(options,))
    print(f"Saved to {options.output}")


if __name__ == "__main__":
    try:
        main()
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"Error: {error}")
