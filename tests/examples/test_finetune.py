"""The main job: the example script on real models, against one plain process."""

import json
import tempfile
from functools import cache
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers
from torch.nn.utils import parameters_to_vector

from backendmap import adapters
from tests.support import zoo
from tests.support.processes import ROOT, python_without, run
from tests.support.ranks import marks_on

STEPS, BATCH, LENGTH = 3, 4, 32
TEXT = topics["specialnames"]


@cache
def oracle(name, lora):
    """The losses of a plain training run, a further batch, and the trained model's loss on it."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, verbose=False).input_ids
    *batches, last = torch.tensor(ids[: (STEPS + 1) * BATCH * LENGTH]).view(-1, BATCH, LENGTH)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if lora:
        # PEFT trains it, from the same start.
        with tempfile.TemporaryDirectory() as folder:
            adapters.save(adapters.add_lora(model, r=lora, alpha=2 * lora, seed=0), folder)
            model = peft.PeftModel.from_pretrained(
                adapters.remove(model), folder, is_trainable=True
            )
    optimizer = torch.optim.AdamW(model.eval().parameters(), lr=1e-3 if lora else 1e-4)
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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=marks_on("bmt", "gpu"))])
@pytest.mark.parametrize(
    ("name", "backend", "lora"),
    [
        pytest.param("HuggingFaceTB/SmolLM2-135M", "bmt", 4, marks=pytest.mark.thorough),
        pytest.param("HuggingFaceTB/SmolLM2-135M", "bmt", 0, marks=pytest.mark.thorough),
        pytest.param("HuggingFaceTB/SmolLM2-135M", "hf", 0, marks=pytest.mark.thorough),
        pytest.param("distilbert/distilgpt2", "bmt", 0, marks=pytest.mark.thorough),
        pytest.param("distilbert/distilgpt2", "hf", 0, marks=pytest.mark.thorough),
    ],
)
def test_the_example_matches_one_process_and_its_result_loads_without_us(
    tmp_path, name, backend, lora, device
):
    losses, batch, trained = oracle(name, lora)
    # As Notepad saves it.
    (tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    options = {
        "backend": backend,
        "model": name,
        "device": device,
        "world-size": 2,
        "text": "text.txt",
        "steps": STEPS,
        "batch-size": BATCH,
        "length": LENGTH,
        **({"lora": lora, "lr": 1e-3} if lora else {}),
    }
    flags = [f"--{key}={value}" for key, value in options.items()]
    output = run(ROOT / "examples/finetune.py", *flags, cwd=tmp_path, fork=True).stdout
    assert f"{STEPS}/{STEPS}" in output
    found = json.loads((tmp_path / "finetuned/losses.json").read_text())
    print(
        "largest relative difference:",
        max(abs(a / b - 1) for a, b in zip(found, losses, strict=True)),
    )
    assert found == pytest.approx(losses, rel=1e-4)

    code = f"""
        import torch, transformers
        transformers.AutoTokenizer.from_pretrained("finetuned")
        if {lora}:
            from peft import AutoPeftModelForCausalLM as auto
        else:
            auto = transformers.AutoModelForCausalLM
        model = auto.from_pretrained("finetuned", dtype=torch.float32)
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        ids = torch.tensor({batch})
        print(model(ids, labels=ids).loss.item())
    """
    loaded = python_without(["bmtrain", "model_center", "backendmap"], tmp_path, code)
    assert float(loaded) == pytest.approx(trained, rel=1e-4)
    next(tmp_path.glob("finetuned/*.safetensors")).unlink()


def save_tiny_model(folder):
    """Return a saved model, and the first batch of the example's default text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    plain = zoo.build(zoo.ZOO["llama"], vocab_size=len(tokenizer), max_position_embeddings=64)
    for each in (tokenizer, plain):
        each.save_pretrained(folder / "tiny")
    text = "\n".join(topics[name] for name in sorted(topics))
    return plain, torch.tensor(tokenizer(text, verbose=False).input_ids[: 4 * 64]).view(4, 64)


def test_its_defaults_train_all_weights_in_processes_that_start_from_nothing(tmp_path):
    plain, ids = save_tiny_model(tmp_path)
    flags = ["--backend=bmt", "--model=tiny", "--steps=1", "--device=cpu"]
    run(ROOT / "examples/finetune.py", *flags, cwd=tmp_path)
    (loss := plain(ids, labels=ids).loss).backward()
    assert json.loads((tmp_path / "finetuned/losses.json").read_text()) == pytest.approx(
        [loss.item()]
    )
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.optim.AdamW(plain.parameters(), lr=1e-4).step()
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "finetuned")
    torch.testing.assert_close(trained.state_dict(), plain.state_dict())


@pytest.mark.thorough
@pytest.mark.parametrize(
    "flags",
    [
        "--tp=2 --cp=2",
        "--cp=2 --world-size=4 --backend=bmt",
        "--tp=2 --precision=bf16-mixed --backend=bmt",
        "--precision=fp16-mixed",
    ],
)
def test_it_trains_with_tensor_and_context_parallelism_and_in_mixed_precision(tmp_path, flags):
    plain, ids = save_tiny_model(tmp_path)
    common = ["--model=tiny", "--steps=1", "--device=cpu"]
    run(ROOT / "examples/finetune.py", *common, *flags.split(), cwd=tmp_path, fork=True)
    start = parameters_to_vector(plain.parameters()).detach()
    (loss := plain(ids, labels=ids).loss).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.optim.AdamW(plain.parameters(), lr=1e-4).step()
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "finetuned")
    found, expected = (parameters_to_vector(each.parameters()) for each in (trained, plain))
    error = (found - expected).norm() / (expected - start).norm()
    # Adam's first step is the gradient's sign, which rounding turns where that is near 0.
    assert 1e-3 < error < 0.1 if "precision" in flags else error < 1e-3
    losses = json.loads((tmp_path / "finetuned/losses.json").read_text())
    assert losses == pytest.approx([loss.item()], rel=1e-3 if "precision" in flags else 1e-6)


@pytest.mark.thorough
def test_sizes_that_do_not_fit_are_refused_before_a_model_is_loaded(tmp_path):
    result = run(ROOT / "examples/finetune.py", "--tp=2", "--world-size=3", check=False, fork=True)
    assert "--world-size must be a multiple of --tp times --cp" in result.stderr
