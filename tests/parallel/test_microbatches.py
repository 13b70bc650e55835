"""`forward_backward` gives the whole batch's loss and gradients, however the loss is normalised."""

import copy
import warnings
from functools import reduce
from operator import add

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import backendmap as bm
from tests.support.oracle import assert_same_state
from tests.support.pipelines import (
    FLOAT32,
    assert_same_grads,
    assert_step_alike,
    llama,
    lm_batch,
    own_rows,
    sharded,
)
from tests.support.ranks import on_ranks
from tests.support.trainers import VOCABULARY, on_layouts

pytestmark = pytest.mark.filterwarnings("error:The micro-batches' losses do not add up")


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 5), nn.Linear(5, VOCABULARY)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.embed(input_ids))


def bigram():
    torch.manual_seed(0)
    return Bigram().to(bm.device(), torch.float64)


def cross_entropy(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def by_hand(logits, batch):
    mask = batch["attention_mask"][:, 1:]
    picked = logits[:, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])
    return -(picked.squeeze(-1) * mask).sum() / mask.sum()


def weighted(logits, batch):
    weight = torch.linspace(0.1, 3, VOCABULARY, dtype=logits.dtype, device=logits.device)
    return nn.CrossEntropyLoss(weight)(logits.mT, batch["labels"])


def selected(logits, batch):
    mask = batch["labels"] != -100
    return cross_entropy(logits[mask], batch["input_ids"][mask])


def binary_cross_entropy(logits):
    return functional.binary_cross_entropy_with_logits(logits, torch.zeros_like(logits))


def divergence(logits):
    return functional.kl_div(logits.log_softmax(-1), torch.ones_like(logits), reduction="batchmean")


def normalised(mask):
    return mask / mask.double().sum()


class FusedLoss(torch.autograd.Function):
    """As in Liger, its kernel divides each token's loss, and Python adds them."""

    @staticmethod
    def forward(ctx, logits, labels):
        weights = (labels != -100).to(logits)[..., None]
        ctx.gradient = 2 * logits * weights / weights.sum().clamp(min=1)
        return torch.sum(ctx.gradient * logits / 2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gradient, None


LOSSES = {
    "unshifted": lambda y, b: cross_entropy(y, b["labels"]),
    "shifted": lambda y, b: cross_entropy(y[:, :-1], b["labels"][:, 1:]),
    "another ignore_index": lambda y, b: cross_entropy(y, b["input_ids"], ignore_index=9),
    "the sequence first": lambda y, b: cross_entropy(y.transpose(0, 1), b["labels"].T),
    "class weights": weighted,
    "nll": lambda y, b: functional.nll_loss(y.log_softmax(-1).mT, b["labels"]),
    "a sum": lambda y, b: cross_entropy(y, b["labels"], reduction="sum"),
    "a sum, divided": lambda y, b: (
        cross_entropy(y, b["labels"], reduction="sum") / (b["labels"] != -100).sum()
    ),
    "a sum, by rows": lambda y, b: cross_entropy(y, b["labels"], reduction="sum") / len(y),
    "a mean with the ignored": lambda y, b: cross_entropy(y, b["labels"], reduction="none").mean(),
    "a sum, by positions": lambda y, b: y.square().sum() / b["labels"].numel(),
    "a mask, by hand": by_hand,
    "one label a row": lambda y, b: cross_entropy(y.mean(1), b["labels"][:, 2]),
    "after a prompt": lambda y, b: cross_entropy(y[:, 1:-1], b["labels"][:, 2:]),
    "two heads": lambda y, b: cross_entropy(torch.cat([y, -y]), b["labels"].repeat(2, 1)),
    "squares": lambda y, b: y.square().mean(),
    "squares, scaled up": lambda y, b: 10 * y.square().mean(),
    "two means, scaled up": lambda y, b: (y.square().mean() + y.exp().mean()) * 3,
    "one minus a mean": lambda y, b: 1 - 0.1 * y.tanh().mean(),
    "a named mean, scaled up": lambda y, b: 4 * binary_cross_entropy(y),
    "a mean over rows, scaled up": lambda y, b: 4 * divergence(y),
    "a mean of one element": lambda y, b: 10 * y.square().flatten().mean(0, keepdim=True)[0],
    "a sum of one element": lambda y, b: y.square().view(-1, 1).sum(0)[0],
    "a mean of each row's sum": lambda y, b: torch.stack([row.exp().sum() for row in y]).mean(),
    "a root for each row": lambda y, b: torch.stack([row.exp().sum().sqrt() for row in y]).mean(),
    "weighted means": lambda y, b: y.new_tensor([1, 2]) @ torch.stack([y.mean(), y.exp().mean()]),
    "a vector of losses": lambda y, b: (torch.stack([main(y, b), main(-y, b)]) / 2 + 1).sum(),
    "under vmap": lambda y, b: torch.vmap(lambda row: row.exp().sum())(y).mean(),
    "keywords": lambda y, b: torch.div(torch.sum(input=y.exp()), other=len(y)),
    "a running mean": lambda y, b: reduce(lambda m, _: m + (y.exp().mean() - m) / 2, range(40), 0),
    "a sum, scaled down": lambda y, b: 0.01 * y.square().sum(),
    "a mask, scaled up": lambda y, b: 10 * by_hand(y, b),
    "selected targets": selected,
    "selected squares": lambda y, b: y[b["labels"] != -100].square().mean(),
    "two sums": lambda y, b: y.square().sum() - 0.5 * y.exp().sum(),
    "a sum, times a reciprocal": lambda y, b: y.square().sum() * (1 / b["labels"].numel()),
    "a mask, and then a number": lambda y, b: by_hand(y, b) / 2,
    "a clamped count": lambda y, b: (
        cross_entropy(y, b["labels"], reduction="sum") / (b["labels"] != -100).sum().clamp(min=1)
    ),
    "divided terms": lambda y, b: (
        (y.square() / (b["labels"] != -100).sum()).sum(-1)[b["labels"] != -100].sum()
    ),
    "normalised weights": lambda y, b: (y.square().sum(-1) * normalised(b["labels"] != -100)).sum(),
    "fused": lambda y, b: FusedLoss.apply(y, b["labels"]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_microbatches_add_up_to_the_whole_batch(name):
    plain = bigram()
    model = copy.deepcopy(plain)
    full = lm_batch() | {"attention_mask": torch.ones(5, 8).long()}
    full["labels"] = full["input_ids"].clone()
    # The first batch has no padding, so it leaves open what some of these losses count.
    for batch in (full, lm_batch(1), lm_batch(2, 6)):
        batch["input_ids"][1, 1] = 9
        batch["labels"][3:, 0] = -100 if batch is not full else 7
        assert_step_alike(model, plain, batch, 3, tolerance={}, loss_fn=LOSSES[name])


@pytest.mark.parametrize("rows", [slice(2), slice(2, 4)])
@pytest.mark.parametrize("name", [name for name in LOSSES if name != "one label a row"])
def test_a_microbatch_without_labels_gives_no_nan_and_no_loss(name, rows):
    plain, batch = bigram(), lm_batch()
    model = copy.deepcopy(plain)
    batch["labels"][rows], batch["attention_mask"][rows] = -100, 0
    for _ in range(2):
        assert_step_alike(model, plain, batch, 3, tolerance={}, loss_fn=LOSSES[name])


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda y, _: y.relu().sum() * (1 / (y > 0).sum()),
        # As masked image modelling does, with as many channels as the micro-batch has rows.
        lambda y, _: y.relu().sum() / (y > 0).sum() / 3,
    ],
)
def test_a_sum_that_is_divided_by_a_count_of_its_own_needs_that_count(loss_fn):
    with pytest.raises(ValueError, match="divided by a number that counts nothing"):
        bm.forward_backward(bigram(), lm_batch(), 2, loss_fn=loss_fn)


def test_a_mean_over_a_selection_that_is_not_in_the_batch_needs_a_count():
    with pytest.raises(ValueError, match="none of the batch's masks selects"):
        bm.forward_backward(bigram(), lm_batch(), 2, loss_fn=lambda y, _: y[y > 0].mean())


@pytest.mark.parametrize("name", ["squares", "shifted", "one label a row", "a mask, by hand"])
def test_microbatches_of_different_lengths_count_by_their_items(name):
    plain, parts = bigram(), [lm_batch(0, 4, 2), lm_batch(1, 9, 3)]
    model = copy.deepcopy(plain)
    labels = [(part["labels"][:, 1:] != -100).sum() for part in parts]
    counts = {"squares": [2 * 4, 3 * 9], "one label a row": [2, 3]}.get(name, labels)
    losses = [LOSSES[name](plain(part["input_ids"]), part) for part in parts]
    (sum(n * loss for n, loss in zip(counts, losses, strict=True)) / sum(counts)).backward()
    bm.forward_backward(model, parts, loss_fn=LOSSES[name])
    assert_same_grads(model, plain)


def test_a_count_that_only_a_later_microbatch_shows_to_be_wrong_raises_once():
    plain, batch = bigram(), lm_batch()
    model = copy.deepcopy(plain)
    # In the first micro-batch the labels are as many as the mask's ones, by which the loss divides.
    batch["labels"][3:, 1] = -100
    with pytest.raises(ValueError, match="got a wrong weight"):
        bm.forward_backward(model, batch, 2, loss_fn=by_hand)
    model.zero_grad()
    assert_step_alike(model, plain, batch, tolerance={}, loss_fn=by_hand)


@pytest.mark.parametrize(("is_by_hand", "factor"), [(False, 1), (True, 1), (True, 10)])
def test_targets_that_are_not_in_the_batch_need_a_count(is_by_hand, factor):
    plain, batch = bigram(), lm_batch()
    model = copy.deepcopy(plain)

    def odd(batch):
        return batch["labels"].masked_fill(batch["labels"] % 2 == 0, -100)

    def loss_fn(y, b):
        total = cross_entropy(y, odd(b), reduction="sum" if is_by_hand else "mean")
        return factor * (total / (odd(b) != -100).sum() if is_by_hand else total)

    options = {"loss_fn": loss_fn}
    with pytest.raises(ValueError, match="pass num_items"):
        bm.forward_backward(model, batch, 2, **options)
    assert model.head.weight.grad is None
    options["num_items"] = lambda b: (odd(b) != -100).sum()
    assert_step_alike(model, plain, batch, tolerance={}, **options)


@on_ranks("hf", 2, devices=["cpu"])
@pytest.mark.parametrize("is_first", [False, True])
def test_targets_that_one_replica_s_loss_masks_by_itself_raise_on_all(is_first):
    model, ids = sharded(bigram(), {"dp": 2}), lm_batch()["input_ids"]

    def loss_fn(logits, batch):
        return cross_entropy(logits, batch["labels"].masked_fill(batch["labels"] == 0, -100))

    if not is_first:
        bm.forward_backward(model, {"input_ids": ids, "labels": ids}, 2, loss_fn=loss_fn)
    ids[0, -3:] *= bm.rank()
    with pytest.raises(ValueError, match="ass num_items"):
        bm.forward_backward(model, {"input_ids": ids, "labels": ids}, 2, loss_fn=loss_fn)


# Each leaves out the positions of a pad id, which no mask in the batch shows.
UNPADDED_MEANS = {
    "divided": lambda losses, mask: (losses * mask).sum() / mask.sum(),
    "clamped": lambda losses, mask: (losses * mask).sum() / mask.sum().clamp(min=1),
    "with an epsilon": lambda losses, mask: (losses * mask).sum() / (mask.sum() + 1e-5),
    "by a number": lambda losses, mask: (losses * mask).sum() / max(mask.sum().item(), 1),
    "selected": lambda losses, mask: losses[mask].mean(),
    "selected for a loss": lambda losses, mask: functional.l1_loss(losses[mask], 0 * losses[mask]),
}
WATCHED_MEANS = {
    "a reciprocal": lambda losses, mask: (losses * mask).sum() * (1 / mask.double().sum()),
    "divided terms": lambda losses, mask: (losses * mask / mask.sum()).sum(),
    "normalised weights": lambda losses, mask: (losses * normalised(mask)).sum(),
    "far from the end": lambda losses, mask: reduce(
        add, [0] * 9, (losses * mask).sum() / mask.sum()
    ),
}


def without_padding(name):
    def loss_fn(logits, batch):
        losses = functional.cross_entropy(logits.mT, batch["labels"], reduction="none")
        return (UNPADDED_MEANS | WATCHED_MEANS)[name](losses, batch["labels"] != 0)

    return {"loss_fn": loss_fn}


@pytest.mark.parametrize("name", UNPADDED_MEANS)
def test_padding_that_only_a_later_microbatch_has_needs_a_count(name):
    plain, ids = bigram(), lm_batch()["input_ids"].clamp(min=1)
    model, options = copy.deepcopy(plain), without_padding(name)
    for length in (8, 2):
        batch = {"input_ids": ids[:, :length], "labels": ids[:, :length]}
        assert_step_alike(model, plain, batch, 3, tolerance={"atol": 1e-4, "rtol": 0}, **options)
    ids[-1, -1] = 0
    with pytest.raises(ValueError, match="has left out targets"):
        bm.forward_backward(model, {"input_ids": ids, "labels": ids}, 3, **options)


@pytest.mark.parametrize("name", WATCHED_MEANS)
def test_a_count_that_autograd_does_not_show_is_checked_too(name):
    plain, ids = bigram(), lm_batch()["input_ids"].clamp(min=1)
    model, options = copy.deepcopy(plain), without_padding(name)
    assert_step_alike(model, plain, {"input_ids": ids, "labels": ids}, 3, tolerance={}, **options)
    ids[-1, -1] = 0
    with pytest.raises(ValueError, match="num_items"):
        bm.forward_backward(model, {"input_ids": ids, "labels": ids}, 3, **options)


@pytest.mark.parametrize("name", ["divided", "clamped", "with an epsilon", "selected"])
def test_a_first_microbatch_of_nothing_but_padding_needs_a_count(name):
    ids = lm_batch()["input_ids"].clamp(min=1)
    ids[:2] = 0
    with pytest.raises(ValueError, match="pass num_items"):
        bm.forward_backward(bigram(), {"input_ids": ids, "labels": ids}, 3, **without_padding(name))


def test_a_constant_that_is_as_many_as_the_first_microbatch_s_rows_is_no_count():
    plain, options = bigram(), {"loss_fn": lambda y, _: y.square().mean() / 3}
    assert_step_alike(copy.deepcopy(plain), plain, lm_batch(), 2, tolerance={}, **options)


def z_loss(logits):
    return logits.logsumexp(-1).square()


def add_in_place(loss, term):
    loss += term
    return loss


def labelled(batch):
    return (batch["labels"] != -100).double()


def masked_mean(values, batch):
    return (values * labelled(batch)).sum() / labelled(batch).sum()


main, main_sum = LOSSES["unshifted"], LOSSES["a sum"]
# Each takes the logits, the batch and a parameter.
UNLIKE_TERMS = {
    "a z-loss": lambda y, b, _: main(y, b) + 1e-2 * z_loss(y).mean(),
    "in place": lambda y, b, _: add_in_place(main(y, b), z_loss(y).mean().double() / 50),
    "stacked": lambda y, b, _: torch.stack([main(y, b), z_loss(y).mean()]).sum(),
    "a tensor's factor": lambda y, b, _: main(y, b) + y.new_tensor(0.3) * z_loss(y).mean(),
    "a head for rows": lambda y, b, _: main(y, b) + LOSSES["one label a row"](y, b),
    "other labels": lambda y, b, _: main(y, b) - LOSSES["after a prompt"](y, b),
    "beside a fused loss": lambda y, b, _: LOSSES["fused"](y, b) + 1e-3 * z_loss(y).mean(),
    "the sequence first": lambda y, b, _: main(y, b) + z_loss(y).T.mean(),
    "distillation": lambda y, b, _: main(y, b) + divergence(y),
    "a weighted stack": lambda y, b, _: (2 * torch.stack([y.mean(), y.exp().mean()])).sum(),
    "a root": lambda y, b, _: y.square().mean().sqrt(),
    "a norm": lambda y, b, _: y.norm(p=1),
    "a ratio of means": lambda y, b, _: (z_loss(y) * labelled(b)).mean() / labelled(b).mean(),
    "a sum beside a mean": lambda y, b, _: main(y, b) + 1e-3 * z_loss(y).sum(),
    "a mean beside a sum": lambda y, b, _: main_sum(y, b) + z_loss(y).mean(),
    "a penalty beside a sum": lambda y, b, w: main_sum(y, b) + 0.1 * w.square().sum(),
}
LIKE_TERMS = {
    "a masked z-loss": lambda y, b, _: main(y, b) + 1e-2 * masked_mean(z_loss(y), b),
    "a selected z-loss": lambda y, b, _: main(y, b) + z_loss(y)[b["labels"] != -100].mean(),
    "a reciprocal": lambda y, b, _: main(y, b) + main_sum(-y, b) * (1 / labelled(b).sum()),
    "divided terms": lambda y, b, _: main(y, b) + LOSSES["normalised weights"](y, b),
    "two heads": lambda y, b, _: (main(y, b) + main(-y, b)) / 2,
    "rows and positions": lambda y, b, _: LOSSES["one label a row"](y, b) + z_loss(y).mean(),
    "a metric": lambda y, b, _: (main(y, b) + main(-y, b), z_loss(y).mean())[0],
    "a term that is off": lambda y, b, _: main(y, b) + 0 * y.sum(),
    "a constant's maximum": lambda y, b, _: y.new_ones(9).max() * main(y, b),
    "masked features": lambda y, b, _: (
        main(y, b) + (y.exp() * labelled(b)[..., None]).sum() / (labelled(b).sum() * VOCABULARY)
    ),
    "a guard": lambda y, b, _: torch.nan_to_num(10 * y.square().mean()),
    "a large penalty": lambda y, b, w: y.square().mean() + w.norm(),
    "a penalty of the batch's shape": lambda y, b, w: main(y, b) + w[:2].square().mean(),
}


def build_loss(name, model):
    weight = model.head.weight
    return lambda logits, batch: (UNLIKE_TERMS | LIKE_TERMS)[name](logits, batch, weight)


def has_warned(caught):
    return any("do not add up" in str(each.message) for each in caught)


def compare_with_whole_batch(name, model, plain, batch, microbatches):
    """Return whether the loss is the whole batch's, and whether there was a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):  # An accelerator's counts are read in a following call.
            found = bm.forward_backward(
                model, own_rows(model, batch), microbatches, loss_fn=build_loss(name, model)
            ).item()
    expected = build_loss(name, plain)(plain(batch["input_ids"]), batch).item()
    return found == pytest.approx(expected, rel=1e-12), has_warned(caught)


@pytest.mark.parametrize("name", UNLIKE_TERMS | LIKE_TERMS)
def test_a_loss_is_the_whole_batch_s_or_warns(name):
    found = compare_with_whole_batch(name, bigram(), bigram(), lm_batch(), 3)
    assert found == (name in LIKE_TERMS, name in UNLIKE_TERMS)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda y, _: (y[:, -1] @ y.new_ones(VOCABULARY, 1)).square().mean(),
        lambda y, _: (y[:, -1] @ y.new_ones(VOCABULARY, 1)).squeeze().square().mean(),
        LOSSES["a mean of each row's sum"],
    ],
)
def test_the_value_of_a_lone_row_is_no_sum_of_the_batch(loss_fn):
    assert_step_alike(bigram(), bigram(), lm_batch(), 5, tolerance={}, loss_fn=loss_fn)


@on_ranks("hf", 2)
def test_a_z_loss_warns_once_the_replicas_differ_in_their_padding():
    plain, batch = bigram(), lm_batch(rows=4)
    model, unpadded = sharded(plain, {"dp": 2}), batch | {"labels": batch["input_ids"]}
    assert compare_with_whole_batch("a z-loss", model, plain, unpadded, 1) == (True, False)
    assert compare_with_whole_batch("a z-loss", model, plain, batch, 1) == (False, True)


def test_a_given_count_is_the_weight_of_all_terms():
    plain, parts = bigram(), [lm_batch(0, 4, 2), lm_batch(1, 9, 3)]
    model = copy.deepcopy(plain)
    first, second = (build_loss("a z-loss", plain)(plain(p["input_ids"]), p) for p in parts)
    ((2 * first + 3 * second) / 5).backward()
    options = {"loss_fn": build_loss("a z-loss", model), "num_items": lambda b: len(b["labels"])}
    bm.forward_backward(model, parts, **options)
    assert_same_grads(model, plain)


@pytest.mark.parametrize("name", ["unshifted", "a sum", "a clamped count", "squares"])
def test_the_model_s_own_loss_does_not_weight_one_that_takes_its_place(name):
    def loss_fn(output, batch):
        return LOSSES[name](output.logits, batch)

    assert_step_alike(llama(1), llama(1), lm_batch(), 3, loss_fn=loss_fn)


def test_a_list_of_microbatches_and_a_given_number_of_items_are_taken_as_they_are():
    plain, batch = llama(1), lm_batch()
    model = copy.deepcopy(plain)
    (expected := plain(**batch).loss).backward()
    parts = [{k: v[rows] for k, v in batch.items()} for rows in (slice(1), slice(1, 5))]
    total = {"num_items_in_batch": (batch["labels"][:, 1:] != -100).sum()}
    for given in (parts, [part | total for part in parts]):
        model.zero_grad()
        assert_close(bm.forward_backward(model, given), expected.detach().double(), **FLOAT32)
        assert_same_grads(model, plain, **FLOAT32)


@pytest.mark.parametrize(
    ("batch", "count", "error", "message"),
    [
        (torch.zeros(2, 3), 1, TypeError, "a dict of keyword inputs"),
        ({}, 1, TypeError, "a dict of keyword inputs"),
        (lm_batch(), 6, ValueError, "5 rows cannot be split into 6"),
        (lm_batch(), 0, ValueError, "microbatches as an integer, 1 or more"),
        ([lm_batch()], 2, ValueError, "a list of 1 micro-batches"),
    ],
)
def test_a_bad_batch_is_named(batch, count, error, message):
    with pytest.raises(error, match=message):
        bm.forward_backward(bigram(), batch, count)


def assert_steps_alike(model, plain):
    optimizers = [
        bm.optimizer(model, torch.optim.SGD, lr=0.1),
        torch.optim.SGD(plain.parameters(), 0.1),
    ]
    for seed in range(2):
        batch = lm_batch(seed, replicas=bm.parallel_dims(model).size("dp"))
        batch["labels"][:5] = -100 if len(batch["labels"]) > 5 else batch["labels"][:5]
        (expected := plain(**batch).loss).backward()
        found = bm.forward_backward(model, own_rows(model, batch), microbatches=2)
        assert_close(found, expected.detach(), check_dtype=False, **FLOAT32)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, plain, **FLOAT32)


@on_ranks("hf", 2)
@pytest.mark.parametrize("name", ["a sum", "a clamped count", "selected squares", "unshifted"])
def test_a_replica_without_labels_agrees_with_one_that_has_more_rows(name):
    plain, batch = bigram(), lm_batch()
    model = sharded(plain, {"dp": 2})
    batch["labels"][3:] = -100
    assert_step_alike(model, plain, batch, 2, tolerance={}, loss_fn=LOSSES[name])


@on_layouts(["dp2", "cp2", "tp2-lp"], ["tp2-sp", "bmt-dp2", "bmt-tp2", "dp2-cp2", "dp2-tp2-lp"])
def test_each_layout_steps_as_one_process_also_if_a_replica_has_no_label(layout):
    plain = llama(2)
    assert_steps_alike(sharded(plain, layout), plain)


@on_layouts(["cp2"], ["tp2-lp", "tp2-sp", "pp2", "pp2-cp2", "dp2-cp2"])
def test_each_layout_tells_a_masked_z_loss_from_one_over_the_padding(layout):
    def loss_fn(output, batch, mean=masked_mean):
        batch = {"labels": batch["targets"]}
        return main(output.logits, batch) + 0.1 * mean(z_loss(output.logits), batch)

    def over_the_padding(output, batch):
        return loss_fn(output, batch, lambda values, _: values.mean())

    plain = llama(2)
    model = sharded(plain, layout)
    dims = bm.parallel_dims(model)
    batch = lm_batch(replicas=dims.size("dp"))
    batch["targets"] = batch.pop("labels")  # Given labels, a model leaves its logits sharded.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_step_alike(model, plain, batch, loss_fn=loss_fn)
        assert not has_warned(caught)
        for _ in range(2):
            bm.forward_backward(model, own_rows(model, batch), 2, loss_fn=over_the_padding).item()
    assert has_warned(caught) == (dims.rank("pp") == dims.size("pp") - 1)


@on_ranks("hf", 2)
@pytest.mark.parametrize("wrap", [copy.deepcopy, nn.parallel.DistributedDataParallel])
def test_a_model_that_is_not_parallelized_has_a_replica_on_each_rank(wrap):
    plain = llama(2)
    assert_steps_alike(wrap(copy.deepcopy(plain)), plain)
