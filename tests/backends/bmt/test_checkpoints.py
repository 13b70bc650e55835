"""Checkpoints on BMTrain, and the relay from it."""

import re
import runpy
from functools import partial

import bmtrain as bmt
import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

import backendmap as bm
from backendmap import checkpoint
from backendmap.cli import app
from backendmap.parallel import parallelize
from tests.support import handwritten, models, saved
from tests.support.oracle import assert_same_state, replica_share
from tests.support.processes import ROOT, run
from tests.support.ranks import on_ranks


@on_ranks("bmt", 2, 3)
@pytest.mark.parametrize("blocks", [False, True])
def test_training_resumes(tmp_path, blocks):
    """In a Block, some ranks hold nothing of some weights."""
    saved.assert_resumes(tmp_path, models.net, partial(bm.convert, to="bmt", blocks=blocks))


@on_ranks("bmt", 4, tp_size=2)
def test_training_resumes_on_flat_ranges_of_tp_shards(tmp_path):
    shard = partial(parallelize, tp=2, dp=2, example_inputs={"ids": models.batch(0)})
    build = partial(handwritten.model, "grouped")
    saved.assert_resumes(tmp_path, build, shard, share=replica_share(2))


@on_ranks("bmt", 2)
def test_an_asynchronous_save_runs_beside_training(tmp_path):
    model, optimizer = saved.with_adam(bm.convert(models.net(), "bmt"))
    future = checkpoint.save(tmp_path, model, optimizer, asynchronous=True)
    saved.take_steps(model, optimizer, range(2), share=models.mine)
    future.result()
    assert_close(dict(checkpoint.read(tmp_path)), models.net().cpu().state_dict())


@on_ranks("bmt", 2)
def test_bmtrains_own_files_convert_both_ways(tmp_path):
    def convert(source, target):
        result = CliRunner().invoke(
            app, ["convert", f"{tmp_path}/{source}", f"{tmp_path}/{target}"]
        )
        assert result.exit_code == 0, result.output

    plain = models.transformer("llama")
    model = bm.convert(models.transformer("llama"), "bmt")
    bmt.save(model, str(tmp_path / "a.pt"))
    saved.on_first_rank(lambda: (convert("a.pt", "b"), convert("b", "c.pt")))
    checkpoint.load(tmp_path / "b", other := saved.scrambled(models.transformer("llama")))
    assert_same_state(other, plain, rtol=0, atol=0)
    model = bm.convert(saved.scrambled(other), "bmt")
    bmt.load(model, str(tmp_path / "c.pt"))
    assert_same_state(model, plain, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_relay_has_the_losses_of_a_run_that_never_stopped(device):
    lines = run(ROOT / "examples/relay.py", "--device", device, fork=True).stdout
    legs = re.findall(r"step \d, (.*): loss ([\d.]+),", lines)
    names = ["bmt on 2 ranks", "tp=3", "FSDP2 on 2 ranks", "one process"]
    assert [name for name, _ in legs] == [name for name in names for _ in range(2)]

    model, expected = runpy.run_path(ROOT / "examples/relay.py")["build"](), []
    assert model.lm_head.weight is model.model.embed_tokens.weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for step in range(8):
        ids = torch.randint(20, (4, 16), generator=torch.Generator().manual_seed(step))
        (loss := model(ids, labels=ids).loss).backward()
        expected.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    found = [float(loss) for _, loss in legs]
    print(
        "largest relative difference:",
        max(abs(a / b - 1) for a, b in zip(found, expected, strict=True)),
    )
    assert found == pytest.approx(expected, rel=1e-4)
