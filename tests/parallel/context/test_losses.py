"""torch's losses on a sharded sequence, with targets for the full one."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.ranks import on_cpu_ranks
from tests.support.sequences import Call, assert_computes_alike, split, splitting, values

X, Y, Z = (values(2, 13, 6, seed=seed) for seed in range(3))
ROWS, SIGNS, WEIGHTS = Y.flatten(0, 1), Y.sign(), Z[0, 0].abs()
CLASSES = torch.arange(26).view(2, 13) % 6
LABELS = CLASSES.masked_fill(torch.arange(13) < 9, -100)

# Each gives the arguments of a loss, and its keywords.
CALLS = {
    "binary_cross_entropy": lambda x: (x.sigmoid(), Y.sigmoid(), Z.abs()),
    "binary_cross_entropy_with_logits": lambda x: (x, Y.sigmoid(), {"pos_weight": WEIGHTS}),
    "cosine_embedding_loss": lambda x: (x.flatten(0, 1), ROWS, SIGNS[..., 0].flatten()),
    "cross_entropy": lambda x: (x.mT, LABELS, WEIGHTS, {"label_smoothing": 0.2}),
    "gaussian_nll_loss": lambda x: (x, Y, x.square() + 1),
    "hinge_embedding_loss": lambda x: (x, SIGNS),
    "huber_loss": lambda x: (x, Y, {"weight": Z.abs()}),
    "kl_div": lambda x: (x.log_softmax(-1), Y.softmax(-1)),
    "l1_loss": lambda x: (x, Y, {"weight": Z.abs()}),
    "linear_cross_entropy": lambda x: (x.flatten(0, 1), Y[0, :6], LABELS.flatten()),
    "margin_ranking_loss": lambda x: (Z, x, SIGNS),
    "mse_loss": lambda x: (Y, x, {"weight": Z.abs()}),
    "multi_margin_loss": lambda x: (x.flatten(0, 1), CLASSES.flatten(), {"weight": WEIGHTS}),
    "multilabel_margin_loss": lambda x: (x.flatten(0, 1), ROWS.argsort() - 1),
    "multilabel_soft_margin_loss": lambda x: (x.flatten(0, 1), (ROWS > 0).double(), WEIGHTS),
    "nll_loss": lambda x: (x.log_softmax(-1).flatten(0, 1), LABELS.flatten(), WEIGHTS),
    "poisson_nll_loss": lambda x: (x, Y.abs(), {"full": True}),
    "smooth_l1_loss": lambda x: (x, Y),
    "soft_margin_loss": lambda x: (x, SIGNS),
    "triplet_margin_loss": lambda x: (x, Y, Z),
    "triplet_margin_with_distance_loss": lambda x: (x, Y, Z),
}
if not hasattr(F, "linear_cross_entropy"):  # From torch 2.13.
    del CALLS["linear_cross_entropy"]


def check(function):
    plain = Call(function, 6)
    assert_computes_alike(split(plain, splitting(x=1)), plain, X)


def test_each_loss_of_torch_has_a_case():
    losses = {
        name
        for name, function in inspect.getmembers(F, inspect.isfunction)
        if "reduction" in inspect.signature(function).parameters and not name.startswith("_")
    }
    assert losses - CALLS.keys() == {"ctc_loss"}


@on_cpu_ranks("hf", 2, 3)
@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("name", CALLS)
def test_a_loss_takes_the_targets_of_the_full_sequence(name):
    def loss(x):
        *args, last = CALLS[name](x)
        args, options = (args, last) if isinstance(last, dict) else ((*args, last), {})
        reductions = "none", "sum", "batchmean" if name == "kl_div" else "mean"
        if name == "triplet_margin_with_distance_loss":  # torch writes it out with torch.sum.
            reductions = "none", "mean"
        found = (getattr(F, name)(*args, **options, reduction=each) for each in reductions)
        return sum(found, getattr(F, name)(*args, **options))

    check(loss)


@on_cpu_ranks("hf", 2, 3)
def test_the_modules_of_the_losses_do_too():
    check(lambda x: nn.L1Loss()(x, Y) + nn.NLLLoss()(x.log_softmax(-1).mT, LABELS))


@on_cpu_ranks("hf", 2)
def test_a_loss_that_aligns_the_tokens_is_refused():
    def loss(x):
        return F.ctc_loss(x.log_softmax(-1).transpose(0, 1), CLASSES[:, 1:4], [13, 13], [3, 3])

    with pytest.raises(NotImplementedError, match=r"ctc_loss.*gather the sequence"):
        split(Call(loss, 6), splitting(x=1))(X)
