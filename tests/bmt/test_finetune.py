"""The main job: the example script on real models, against one plain process."""

import json
from functools import cache
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from tests.support.processes import ROOT, python_without, run

STEPS, BATCH, LENGTH = 3, 4, 32
TEXT = topics["specialnames"]


@cache
def oracle(name):
    """The losses of a plain training run, a further batch, and the trained model's loss on it."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, verbose=False).input_ids
    *batches, last = torch.tensor(ids[: (STEPS + 1) * BATCH * LENGTH]).view(-1, BATCH, LENGTH)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    with torch.no_grad():
        untrained = model(last, labels=last).loss.item()
    for batch in batches:
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    trained = model(last, labels=last).loss.item()
    assert trained != pytest.approx(untrained, rel=1e-3)
    return losses, last.tolist(), trained


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "bmt"),
        pytest.param("HuggingFaceTB/SmolLM2-135M", "hf", marks=pytest.mark.thorough),
        pytest.param("distilbert/distilgpt2", "bmt", marks=pytest.mark.thorough),
        ("distilbert/distilgpt2", "hf"),
    ],
)
def test_the_example_matches_one_process_and_saves_a_plain_model(tmp_path, name, backend, device):
    losses, batch, trained = oracle(name)
    # As Notepad saves it.
    (tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    options = {
        "backend": backend,
        "model": name,
        "device": device,
        "world-size": 1 if device == "cuda" and torch.cuda.device_count() == 1 else 2,
        "text": "text.txt",
        "steps": STEPS,
        "batch-size": BATCH,
        "length": LENGTH,
    }
    flags = [f"--{key}={value}" for key, value in options.items()]
    assert f"{STEPS}/{STEPS}" in run(ROOT / "examples/finetune.py", *flags, cwd=tmp_path).stdout
    found = json.loads((tmp_path / "finetuned/losses.json").read_text())
    print(
        "largest relative difference:",
        max(abs(a / b - 1) for a, b in zip(found, losses, strict=True)),
    )
    assert found == pytest.approx(losses, rel=1e-4)

    code = f"""
        import torch, transformers
        transformers.AutoTokenizer.from_pretrained("finetuned")
        model = transformers.AutoModelForCausalLM.from_pretrained("finetuned")
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        ids = torch.tensor({batch})
        print(model(ids, labels=ids).loss.item())
    """
    loaded = python_without(["bmtrain", "model_center", "backendmap"], tmp_path, code)
    assert float(loaded) == pytest.approx(trained, rel=1e-4)
    (tmp_path / "finetuned/model.safetensors").unlink()
