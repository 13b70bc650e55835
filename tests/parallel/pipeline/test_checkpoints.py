"""A pipeline's checkpoints and Hugging Face folders, beside one process."""

import copy
import json
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import backendmap as bm
from backendmap import checkpoint
from backendmap.checkpoint.io.reader import FileReader
from backendmap.integrations.transformers import from_pretrained
from backendmap.parallel import parallelize
from tests.support.mixtures import mixture
from tests.support.oracle import assert_same_state
from tests.support.pipelines import FLOAT32, assert_step_alike, llama, lm_batch, sharded, train
from tests.support.placements import local
from tests.support.saved import on_first_rank
from tests.support.trainers import on_layouts

EXACT = {"rtol": 0, "atol": 0}
ADAM = {"lr": 0.01, "eps": 1e-3}


@on_layouts(
    ["pp2"],
    ["pp4", "pp2-tp2", "pp2-dp2", "pp2-cp2", "pp2-dp2-dp_replicate2", "pp2-dp2-ep2", "pp2-dp4-ep2"],
)
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (torch.optim.AdamW, ADAM),
        pytest.param(torch.optim.Adafactor, {}, marks=pytest.mark.thorough),
    ],
)
def test_a_run_moves_from_one_process_over_pipelines_and_back(layout, cls, options, tmp_path):
    tied = {"num_hidden_layers": 4, "tie_word_embeddings": True}
    plain = mixture(**tied) if "ep" in layout else llama(4)
    start, theirs = copy.deepcopy(plain), cls(plain.parameters(), **options)
    train(plain, [theirs], [0])
    checkpoint.save(tmp_path, plain, theirs)
    others = [{"pp": 2, "dp": bm.world_size() // 2, "schedule": "interleaved"}, {"dp": 2}]
    for seed, each in enumerate([layout, *others[: 1 + (bm.world_size() == 2)]], 1):
        with torch.device("meta"):
            model = type(plain)(copy.deepcopy(plain.config)).double()
        model = parallelize(model, **each)
        checkpoint.load(tmp_path, model)
        ours = bm.optimizer(model, cls, **options)
        checkpoint.load(tmp_path, model, ours)
        train(model, [ours], [seed])
        train(plain, [theirs], [seed])
        assert_same_state(model, plain, **FLOAT32)
        checkpoint.save(tmp_path, model, ours, asynchronous=True).result()
    ours = cls(start.parameters(), **options)
    checkpoint.load(tmp_path, start, ours)
    assert_close(start.state_dict(), plain.state_dict(), **FLOAT32)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], **FLOAT32)


@on_layouts(["pp2-dp2"], ["pp2", "pp2-tp2"])
def test_a_resumed_run_has_the_same_samples_and_random_numbers(layout, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = lm_batch(rows=24)["input_ids"].cpu()

    def start(layout):
        model = sharded(llama(attention_dropout=0.3), layout)
        sampler = bm.DistributedSampler(rows, model)
        size = 4 // sampler.num_replicas
        loader = StatefulDataLoader(rows, size, sampler=sampler)
        return model, torch.optim.AdamW(model.parameters()), loader

    def step(model, optimizer, batches):
        ids = next(batches).to(bm.device())
        loss = bm.forward_backward(model, {"input_ids": ids, "labels": ids})
        optimizer.step()
        optimizer.zero_grad()
        return ids, loss, torch.rand(())

    model, optimizer, loader = start(layout)
    torch.manual_seed(bm.rank())
    step(model, optimizer, batches := iter(loader))
    checkpoint.save(tmp_path, model, optimizer, loader=loader)
    expected, weights = step(model, optimizer, batches), bm.full_state_dict(model)
    model, optimizer, loader = start(layout)
    checkpoint.load(tmp_path, model, optimizer, loader=loader, rng=True)
    assert_close(step(model, optimizer, iter(loader)), expected, **EXACT)
    assert_close(bm.full_state_dict(model), weights, **EXACT)

    # With one replica, the next batch is that of all the saved ones.
    model, optimizer, loader = start({"pp": bm.world_size()})
    checkpoint.load(tmp_path, model, optimizer, loader=loader, rng=True)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    assert_close(step(model, optimizer, iter(loader))[0].cpu(), rows[order[4:8]])


@on_layouts(thorough=["pp2", "pp2-dp2"])
def test_the_loss_scale_is_saved_although_the_first_stage_trains_nothing(layout, tmp_path):
    plain = llama(tie_word_embeddings=False).float().requires_grad_(False)
    plain.lm_head.requires_grad_()
    model = sharded(plain, layout, precision="fp16-mixed")
    optimizer = torch.optim.AdamW(model.parameters())
    for factor in (1e9, 1e9, 1e-3):
        bm.forward_backward(model, lm_batch(), loss_fn=lambda out, _, f=factor: f * out.loss)
        optimizer.step()
        optimizer.zero_grad()
    checkpoint.save(tmp_path, model, optimizer)
    saved = json.loads((tmp_path / "index.json").read_text())["loss_scale"]
    assert saved == {"scale": 2.0**14, "growth_tracker": 1}


@on_layouts(["pp2"], ["pp3", "pp2-tp2", "pp2-dp2"])
@pytest.mark.parametrize(
    "schedule", [None, pytest.param("interleaved", marks=pytest.mark.thorough)]
)
def test_from_pretrained_reads_and_holds_only_its_own_stages(layout, schedule, tmp_path):
    plain = llama(6, hidden_size=96, intermediate_size=128)
    on_first_rank(lambda: plain.save_pretrained(tmp_path / "theirs"))
    sizes = {axis: size for axis, size in layout.items() if axis != "dp"}
    with (
        patch.object(
            FileReader, "read_into", autospec=True, side_effect=FileReader.read_into
        ) as reads,
        patch.object(
            FileReader, "map_window", autospec=True, side_effect=FileReader.map_window
        ) as maps,
    ):
        model = from_pretrained(tmp_path / "theirs", **sizes, schedule=schedule)
    assert bm.parallel_dims(model).size("dp") == layout.get("dp", 1)
    held = sum(local(param).untyped_storage().nbytes() for param in model.parameters())
    assert held < 0.6 * sum(param.nbytes for param in plain.parameters())
    if "tp" not in layout:  # A shard of columns is read from the rows that have it.
        read = sum(len(call.args[1]) for call in reads.call_args_list)
        read += sum(call.args[2] for call in maps.call_args_list)
        assert read < held + 16_000  # The header, and a sample of each tensor.
    assert_step_alike(model, plain, lm_batch(replicas=layout.get("dp", 1)), layout["pp"])
    model.save_pretrained(tmp_path / "ours")
    files = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    assert_close(*files, **EXACT)


@on_layouts(thorough=["pp2", "pp2-tp2", "pp2-dp2"])
def test_a_head_that_the_files_lack_is_initialized_as_in_one_process(layout, tmp_path):
    on_first_rank(lambda: llama().save_pretrained(tmp_path))
    cls = transformers.AutoModelForSequenceClassification
    torch.manual_seed(0)
    plain = cls.from_pretrained(tmp_path)
    torch.manual_seed(bm.rank())
    model = from_pretrained(tmp_path, model_class=cls, **layout)
    assert_same_state(model, plain, **EXACT)
    if bm.parallel_dims(model).rank("pp") == 0:
        assert not local(model.score.weight).untyped_storage().nbytes()
