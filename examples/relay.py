"""Resume one training run on backend after backend, and compare it with an uninterrupted run.

    python examples/relay.py

A tied Llama trains with AdamW on BMTrain, then tensor-parallel, then under FSDP2, and last in
this process. Each leg knows nothing but the checkpoint of the one before.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

import backendmap as bm
from backendmap import checkpoint
from backendmap.parallel import parallelize

STEPS_PER_LEG = 2
# For each leg: the backend, and the tensor-parallel and data-parallel sizes.
LEGS = {"bmt on 2 ranks": ("bmt", 1, 2), "tp=3": ("hf", 3, 1), "FSDP2 on 2 ranks": ("hf", 1, 2)}


def build() -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"vocab_size": 203, "hidden_size": 48, "intermediate_size": 71, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def train(folder: Path, steps: int, tp: int = 1, dp: int = 1) -> list[float]:
    """Run on each rank. Resume from the checkpoint in ``folder``, if there is one."""
    model = parallelize(build(), tp=tp, dp=dp)
    optimizer = bm.optimizer(model, torch.optim.AdamW, lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    first = 0
    if folder.exists():
        extra = checkpoint.load(folder, model, optimizer)
        first = extra["step"]
        scheduler.load_state_dict(extra["scheduler"])

    dp_rank = bm.parallel_dims(model).rank("dp")
    losses = []
    for step in range(first, first + steps):
        batch = torch.randint(20, (4, 16), generator=torch.Generator().manual_seed(step))
        ids = batch.chunk(dp)[dp_rank].to(bm.device())
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(bm.average(loss).item())

    extra = {"step": first + steps, "scheduler": scheduler.state_dict()}
    checkpoint.save(folder, model, optimizer, extra=extra)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as root:
        folder, found = Path(root, "relay"), []
        for name, (backend, tp, dp) in LEGS.items():
            results = bm.launch(train, tp * dp, backend, device, (folder, STEPS_PER_LEG, tp, dp))
            found += [(name, loss) for loss in results[0]]
        found += [("one process", loss) for loss in train(folder, STEPS_PER_LEG)]
        expected = train(Path(root, "alone"), len(found))
    for step, ((name, loss), reference) in enumerate(zip(found, expected, strict=True)):
        print(f"step {step}, {name}: loss {loss:.7f}, without a stop {reference:.7f}")


if __name__ == "__main__":
    main()
