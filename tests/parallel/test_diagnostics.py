"""The warning of weights that stay whole. The shares are worked out from the layers' sizes."""

import re
import warnings

import torch
from torch import nn

import backendmap as bm
from backendmap import adapters
from backendmap.parallel import parallelize
from tests.adapters.test_experts import mixture
from tests.support.ranks import on_cpu_ranks


class Net(nn.Module):
    """An MLP of 400 weights, which is sharded, beside a table and a convolution."""

    def __init__(self, rows, kernel=0):
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, 10))
        self.again = self.table
        self.conv = (
            nn.Conv1d(10, 10, kernel, padding="same", bias=False) if kernel else nn.Identity()
        )
        self.up, self.down = nn.Linear(10, 20, bias=False), nn.Linear(20, 10, bias=False)

    def forward(self, x):
        x = self.conv(x.mT).mT + self.table.sum(0) + self.again[0]
        return self.down(self.up(x).tanh())


def said_by(model, **options):
    """The warnings, all of which come from rank 0 and name the caller's line."""
    inputs = {"example_inputs": {"x": torch.randn(2, 3, 10)}} if isinstance(model, Net) else {}
    with warnings.catch_warnings(record=True, action="always") as said:
        parallelize(model, **options, **inputs)
    said = [each for each in said if re.search("whole|replicated", str(each.message))]
    assert all(each.filename == __file__ and bm.rank() == 0 for each in said)
    return [str(each.message) for each in said]


def on_rank_0(*messages):
    return list(messages) * (bm.rank() == 0)


@on_cpu_ranks("hf", 2)
def test_more_than_a_fifth_is_warned_of_once_with_each_cause():
    assert said_by(Net(rows=10, kernel=3), tp=2) == on_rank_0(
        "50% of the weights stay whole on every rank. 38% in conv: convolutions are not sharded. "
        "12% in table: it belongs to no linear, embedding or expert."
    )


@on_cpu_ranks("hf", 2)
def test_a_fifth_is_not_warned_of_counting_tied_weights_once_and_no_adapter():
    assert not said_by(adapters.add_lora(Net(rows=10), r=50), tp=2)
    assert len(said_by(Net(rows=11), tp=2)) == (bm.rank() == 0)


@on_cpu_ranks("hf", 2)
def test_a_plan_that_leaves_the_experts_out_names_them():
    plan = {"lm_head": "head"}
    said = said_by(mixture(), tp=2, plan=plan)
    named = r"in .*model\.layers\.\*\.mlp\.experts\.gate_up_proj.*: the plan leaves it out"
    assert [bool(re.search(named, each)) for each in said] == on_rank_0(True)
    assert not said_by(mixture(), tp=2)


@on_cpu_ranks("hf", 2)
def test_ep_warns_of_the_other_weights_unless_dp_shards_them():
    model = mixture()
    experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    share = f"{1 - experts / model.num_parameters():.0%} of the weights stay whole"
    said = said_by(model, dp=2, dp_replicate=2, ep=2)
    assert [share in each and "ep places only experts" in each for each in said] == on_rank_0(True)
    assert not said_by(mixture(), dp=2, ep=2)
