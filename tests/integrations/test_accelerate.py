"""`Accelerator` in a loop of one's own, beside plain torch in one process."""

import copy

import pytest
import torch
from accelerate import DataLoaderConfiguration, ParallelismConfig, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import backendmap as bm
from backendmap.integrations.accelerate import Accelerator
from tests.support.oracle import assert_same_state
from tests.support.planning import parallelize
from tests.support.trainers import collate, on_layouts, rows, tiny


def new_accelerator(accumulation=1, **loader_options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return Accelerator(
        cpu=bm.device().type == "cpu",
        gradient_accumulation_steps=accumulation,
        dataloader_config=DataLoaderConfiguration(**loader_options),
    )


def mlp(dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Dropout(dropout), nn.Linear(5, 11), nn.GELU(), nn.Linear(11, 5)
    return nn.Sequential(*layers).to(bm.device())


def samples(count):
    return TensorDataset(torch.randn(count, 5, generator=torch.Generator().manual_seed(1)))


def linear_schedule(optimizer, steps):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)


@on_layouts(["tp2-dp2", "bmt-dp2"], ["tp2", "dp2", "dp3"])
def test_a_loop_with_accumulation_clipping_and_a_schedule_matches_one_process(layout):
    dp, plain, data = layout.get("dp", 1), mlp(), samples(20)
    accelerator = new_accelerator(accumulation=2, even_batches=False)
    model = parallelize(copy.deepcopy(plain), **layout)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    loader = DataLoader(data, 6 // dp, shuffle=True, generator=torch.Generator().manual_seed(2))
    schedule = linear_schedule(optimizer, 4 * accelerator.num_processes)
    optimizer, loader, schedule, model = accelerator.prepare(optimizer, loader, schedule, model)
    norms = []
    for _ in range(2):
        for (x,) in loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(x) - x).square().mean())
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step(), schedule.step(), optimizer.zero_grad()

    optimizer, expected = torch.optim.AdamW(plain.parameters(), 0.1), []
    loader = DataLoader(data, 6, shuffle=True, generator=torch.Generator().manual_seed(2))
    schedule = linear_schedule(optimizer, 4)
    for _ in range(2):
        for index, (x,) in enumerate(loader):
            x = x.to(bm.device())
            ((plain(x) - x).square().mean() / 2).backward()
            if index % 2:
                expected.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
                optimizer.step(), schedule.step(), optimizer.zero_grad()
    assert_close(norms, expected)
    assert_same_state(model, plain)


@on_layouts(["tp2"])
def test_a_schedule_over_ten_steps_ends_at_step_ten(layout):
    accelerator, model = new_accelerator(), parallelize(mlp(), **layout)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    model, optimizer, schedule = accelerator.prepare(
        model, optimizer, linear_schedule(optimizer, 10)
    )
    rates = []
    for _ in range(10):
        optimizer.step(), schedule.step()
        rates += schedule.get_last_lr()
    assert rates == pytest.approx([(9 - step) / 10 for step in range(10)])


@on_layouts(["tp2-dp2"], ["bmt-dp2", "pp2-dp2"])
@pytest.mark.parametrize("count", [5, 7, 8])
@pytest.mark.parametrize("options", [{}, {"even_batches": False}, {"split_batches": True}], ids=str)
def test_metrics_see_each_row_once_and_in_order(layout, count, options):
    accelerator = new_accelerator(**options)
    size = 4 if "split_batches" in options else 2
    _, loader = accelerator.prepare(parallelize(mlp(), **layout), DataLoader(range(count), size))
    tensors, objects = [], []
    for batch in loader:
        tensors += accelerator.gather_for_metrics({"rows": batch})["rows"].tolist()
        objects += accelerator.gather_for_metrics([str(row) for row in batch.tolist()])
    assert tensors == list(range(count)) == list(map(int, objects))


@on_layouts([], ["cp2", "cp2-dp2"])
def test_logits_that_are_sharded_along_the_sequence_are_gathered(layout):
    accelerator, plain = new_accelerator(), tiny()
    loader = DataLoader(rows(3), 2, collate_fn=collate)
    model, loader = accelerator.prepare(parallelize(copy.deepcopy(plain), **layout), loader)
    found = [accelerator.gather_for_metrics(model(**batch).logits.detach()) for batch in loader]
    assert_close(torch.cat(found).cpu(), plain(**collate(rows(3))).logits)


class Buckets(torch.utils.data.BatchSampler):
    def __iter__(self):
        return iter([[0, 1], [2], [3], [4, 5], [6, 7]])

    def __len__(self):
        return 5


@on_layouts(["tp2-dp2"])
def test_short_batches_in_the_middle_of_an_epoch_are_not_padded(layout):
    accelerator = new_accelerator()
    loader = DataLoader(range(8), batch_sampler=Buckets(range(8), 2, drop_last=False))
    _, loader = accelerator.prepare(parallelize(mlp(), **layout), loader)
    assert torch.cat(list(map(accelerator.gather_for_metrics, loader))).tolist() == list(range(8))


@on_layouts(["tp2-dp2"])
def test_the_ranks_of_a_replica_count_as_one_process(layout):
    accelerator = new_accelerator()
    accelerator.prepare(parallelize(mlp(), **layout))
    index = bm.rank() // 2
    assert (accelerator.num_processes, accelerator.process_index) == (2, index)
    assert accelerator.is_main_process == (bm.rank() == 0)
    value = torch.tensor(index + 1, device=bm.device())
    assert accelerator.gather(value).tolist() == [1, 2]
    assert accelerator.gather(value.repeat(index + 1)).tolist() == [1, 2, 2]
    assert [accelerator.reduce(value, how) for how in ("sum", "mean", "max")] == [3, 1.5, 2]
    with accelerator.split_between_processes([1, 2, 3]) as mine:
        assert mine == [[1, 2], [3]][index]
    if bm.rank() == 3:
        accelerator.set_trigger()
    assert [accelerator.check_trigger(), accelerator.check_trigger()] == [True, False]


@on_layouts(["tp2"], devices=["cpu"])
def test_a_loop_that_breaks_off_gets_another_order(layout):
    accelerator = new_accelerator()
    loader = DataLoader(range(100), 8, shuffle=True)
    _, loader = accelerator.prepare(parallelize(mlp(), **layout), loader)
    assert not torch.equal(next(iter(loader)), next(iter(loader)))


@on_layouts(["dp2"], ["tp2-dp2", "bmt-dp2", "pp2-dp2"])
@pytest.mark.parametrize("is_stateful", [False, True])
def test_load_state_goes_on_bit_for_bit(layout, is_stateful, tmp_path):
    def train(resume):
        accelerator = new_accelerator(use_stateful_dataloader=is_stateful)
        model = parallelize(mlp(dropout=0.1), **layout)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        generator = torch.Generator().manual_seed(resume) if is_stateful else None
        torch.manual_seed(resume)
        loader = DataLoader(samples(15), 2, shuffle=True, generator=generator)
        schedule = linear_schedule(optimizer, 30)
        model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
        step = 6 * resume
        if resume:
            accelerator.load_state(tmp_path)
        for epoch in range(resume, 3):
            loader.set_epoch(epoch)
            skips = resume and epoch == 1 and not is_stateful
            for (x,) in skip_first_batches(loader, 2) if skips else loader:
                if "pp" in layout:
                    bm.forward_backward(model, {"input": x}, 2, loss_fn=squared_error)
                else:
                    accelerator.backward((model(x) - x).square().mean())
                optimizer.step(), schedule.step(), optimizer.zero_grad()
                if (step := step + 1) == 6:
                    accelerator.save_state(tmp_path)
        assert step == 12
        return accelerator.get_state_dict(model)

    unbroken = train(0)
    assert_close(train(1), unbroken, rtol=0, atol=0)


@on_layouts(["tp2"], devices=["cpu"])
def test_what_would_go_wrong_is_refused(layout):
    with pytest.raises(NotImplementedError, match="parallelism_config"):
        Accelerator(parallelism_config=ParallelismConfig(tp_size=2))
    accelerator = new_accelerator()
    accelerator.prepare(mlp(), DataLoader(range(4)))
    model = parallelize(mlp(), **layout)
    with pytest.raises(ValueError, match="dp=1, but this accelerator has counted 2"):
        accelerator.prepare(model)
    with pytest.raises(ValueError, match="Pass its model with it"):
        accelerator.prepare(torch.optim.SGD(model.parameters()))


def squared_error(output, batch):
    return (output - batch["input"]).square().mean()


@on_layouts([], ["pp2", "pp2-dp2", "dp2"])
@pytest.mark.parametrize("first", [0, 1], ids=["all clipped", "some clipped"])
def test_a_loop_with_forward_backward_matches_one_process(layout, first):
    dp, plain, data = layout.get("dp", 1), mlp(), samples(18)
    accelerator, model = new_accelerator(), parallelize(copy.deepcopy(plain), **layout)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 6 // dp))
    found, expected = [], []
    for (x,) in loader:
        loss = bm.forward_backward(model, {"input": x}, 2, loss_fn=squared_error)
        found.append((loss, accelerator.clip_grad_norm_([*model.parameters()][first:], 0.5)))
        optimizer.step(), optimizer.zero_grad()
    with torch.no_grad():
        outputs = [accelerator.gather_for_metrics(model(x)) for (x,) in loader]

    optimizer, rows = torch.optim.AdamW(plain.parameters(), 0.1), data.tensors[0].to(bm.device())
    for x in rows.split(6):
        (loss := squared_error(plain(x), {"input": x})).backward()
        expected.append((loss, nn.utils.clip_grad_norm_([*plain.parameters()][first:], 0.5)))
        optimizer.step(), optimizer.zero_grad()
    assert_close(found, expected)
    assert_close(torch.cat(outputs), plain(rows))
    assert_same_state(model, plain)


@on_layouts([], ["pp2"], devices=["cpu"])
def test_a_loss_scale_that_only_one_stage_would_have_is_refused(layout):
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        with pytest.raises(NotImplementedError, match='precision="fp16-mixed"'):
            Accelerator(cpu=True, mixed_precision="fp16").prepare(parallelize(mlp(), **layout))
    finally:
        new_accelerator()
