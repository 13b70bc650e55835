"""Fine-tune a causal language model on any backend, and save it for transformers to load.

    python examples/finetune.py --backend hf
    python examples/finetune.py --backend bmt
    python examples/finetune.py --backend bmt --lora 8
    python examples/finetune.py --tp 2 --precision bf16-mixed

Nothing below depends on which backend it is. The default text is the Python language reference,
which comes with Python.
"""

import argparse
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from rich.progress import MofNCompleteColumn, Progress

import backendmap as bm
from backendmap import adapters
from backendmap.parallel import parallelize


def train(options: argparse.Namespace, batches: torch.Tensor) -> list[float]:
    """Run on each rank. ``batches`` holds token ids as (step, sequence, position)."""
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.train(options.dropout)
    if options.tp * options.cp > 1 or options.precision:
        sizes = {"tp": options.tp, "cp": options.cp, "dp": options.dp}
        model = parallelize(model, **sizes, precision=options.precision)
    else:
        model = bm.convert(model, to=options.backend)
    dims = bm.parallel_dims(model)
    if options.lora:
        adapters.add_lora(model, r=options.lora, alpha=2 * options.lora, seed=0)
    optimizer = bm.optimizer(model, torch.optim.AdamW, lr=options.lr)

    losses = []
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, disable=bm.rank() != 0) as progress:
        for batch in progress.track(batches, description="Training"):
            ids = batch[dims.rank("dp") :: dims.size("dp")].to(bm.device())
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            bm.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(bm.average(loss).item())
            if bm.rank() == 0:
                progress.print(f"step {len(losses)}: loss {losses[-1]:.6f}")

    if options.lora:
        adapters.save(model, options.output)
        return losses
    model = bm.convert(model, to="hf")
    if bm.rank() == 0:
        model.save_pretrained(options.output)
    return losses


def read_text(path: Path | None) -> str:
    """Return the text of a UTF-8 or UTF-16 file, or by default the Python language reference."""
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics))
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 ({error}). Save it as UTF-8.") from error


def make_batches(
    tokenizer: transformers.PreTrainedTokenizerBase, options: argparse.Namespace
) -> torch.Tensor:
    """Return the start of the text as token ids of shape (step, sequence, position)."""
    shape = torch.Size((options.steps, options.batch_size, options.length))
    ids = tokenizer(read_text(options.text), verbose=False).input_ids
    if len(ids) < shape.numel():
        raise ValueError(
            f"The text has {len(ids)} tokens, and this run needs {shape.numel()}. "
            "Lower --steps, --batch-size or --length."
        )
    return torch.tensor(ids[: shape.numel()]).view(shape)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=bm.backends(), default="hf")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="hub name or folder")
    parser.add_argument("--text", type=Path, help="a text file to train on")
    parser.add_argument("--output", type=Path, default=Path("finetuned"))
    parser.add_argument("--world-size", type=int, help="default: tp * cp, and at least 2")
    parser.add_argument("--tp", type=int, default=1, help="ranks that shard each weight")
    parser.add_argument("--cp", type=int, default=1, help="ranks that shard each sequence")
    parser.add_argument(
        "--precision", choices=["bf16-mixed", "fp16-mixed"], help="default: float32"
    )
    parser.add_argument("--device", help="cpu, cuda, xpu...; default: the accelerator, if enough")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=4, help="sequences a step, on all ranks")
    parser.add_argument("--length", type=int, default=64, help="tokens a sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only a LoRA, for PEFT")
    parser.add_argument("--dropout", action="store_true", help="losses then vary with the ranks")
    options = parser.parse_args()
    if min(options.tp, options.cp) < 1:
        parser.error("--tp and --cp must be at least 1")
    if options.world_size is None:
        options.world_size = max(2, options.tp * options.cp)
    if min(options.world_size, options.steps, options.batch_size, options.length - 1) < 1:
        parser.error("--world-size, --steps and --batch-size must be at least 1, --length 2")
    options.dp, left_over = divmod(options.world_size, options.tp * options.cp)
    if left_over:
        parser.error("--world-size must be a multiple of --tp times --cp")
    if options.batch_size % options.dp:
        parser.error("--batch-size must be a multiple of --world-size, divided by --tp and --cp")
    if options.device is None:
        is_enough = torch.accelerator.device_count() >= options.world_size
        options.device = torch.accelerator.current_accelerator().type if is_enough else "cpu"
    return options


def main() -> None:
    options = parse()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    batches = make_batches(tokenizer, options)
    options.output.mkdir(parents=True, exist_ok=True)
    print(f"{options.model} on {options.backend}, {options.world_size} ranks, {options.device}")
    results = bm.launch(
        train, options.world_size, options.backend, options.device, args=(options, batches)
    )
    tokenizer.save_pretrained(options.output)
    (options.output / "losses.json").write_text(json.dumps(results[0]))
    print(f"Saved to {options.output}")


if __name__ == "__main__":
    try:
        main()
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"Error: {error}")
