"""The example of SFTTrainer, killed under cp=2 and resumed under tp=2, beside TRL alone."""

import json
import os
import shutil
import time
from pydoc_data.topics import topics

import pytest
import torch
import transformers
import trl
from datasets import Dataset

from tests.support import forkserver, zoo
from tests.support.processes import ROOT, run
from tests.support.trainers import alone

SMOL = "HuggingFaceTB/SmolLM2-135M"
STEPS, LENGTH = 4, 48


def train_alone(name, folder):
    config = trl.SFTConfig(
        folder,
        packing=True,
        max_length=LENGTH,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    paragraphs = [text for name in sorted(topics) for text in topics[name].split("\n\n")]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    trainer = trl.SFTTrainer(model, config, train_dataset=Dataset.from_dict({"text": paragraphs}))
    trainer.train()
    return trainer.state.log_history, model


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["tiny", SMOL])
def test_a_run_that_is_killed_goes_on_in_another_layout_and_matches_one_process(tmp_path, name):
    if name == "tiny":
        name, tokenizer = str(tmp_path / name), transformers.AutoTokenizer.from_pretrained(SMOL)
        for each in (tokenizer, zoo.build(zoo.ZOO["llama"], vocab_size=len(tokenizer))):
            each.save_pretrained(name)
    script, output = str(ROOT / "examples/sft.py"), tmp_path / "finetuned"
    flags = [f"--model={name}", f"--steps={STEPS}", f"--length={LENGTH}", "--device=cpu"]

    first = forkserver.Forked([script, *flags, "--cp=2"], dict(os.environ), tmp_path)
    while not any(output.glob("checkpoint-2/trainer_state.json")) and first.poll() is None:
        time.sleep(0.005)
    time.sleep(0.01)
    forkserver.kill(first.pid)
    assert first.wait(60) < 0
    assert not (output / "model.safetensors").exists()
    before = json.loads((output / "checkpoint-2/trainer_state.json").read_text())["log_history"]

    run(script, *flags, "--tp=2", cwd=tmp_path, fork=True)
    logs = json.loads((output / "trainer_state.json").read_text())["log_history"]
    assert logs[:2] == before
    with alone():
        expected, plain = train_alone(name, str(tmp_path / "alone"))
    for key in ("loss", "grad_norm"):
        found = [log[key] for log in logs[:STEPS]]
        assert found == pytest.approx([log[key] for log in expected[:STEPS]], rel=1e-4)
    ids = transformers.AutoTokenizer.from_pretrained(output)(topics["pass"], return_tensors="pt")
    exported = transformers.AutoModelForCausalLM.from_pretrained(output)
    losses = [model.eval()(**ids, labels=ids.input_ids).loss for model in (exported, plain)]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    shutil.rmtree(output)
