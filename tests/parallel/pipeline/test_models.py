"""Models that were written with no thought of pipelines: each is exact, or is refused."""

import copy
import random
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap.parallel import CPInput, CPOutput, parallelize
from tests.support.oracle import assert_same_state
from tests.support.pipelines import assert_same_grads, assert_step_alike, sharded
from tests.support.ranks import on_ranks
from tests.support.trainers import on_layouts

WIDTH = 6
COLLECTED = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 9), nn.Linear(9, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Stack(nn.Module):
    """`run` is what a model does between its embedding and its head."""

    block = Block

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, WIDTH)
        self.blocks = nn.ModuleList(self.block() for _ in range(4))
        self.head = nn.Linear(WIDTH, 11)

    def run(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, ids, labels=None):
        logits = self.head(self.run(self.embed(ids)))
        return logits if labels is None else functional.cross_entropy(logits.mT, labels)


class ResidualOutside(Stack):
    def run(self, x):
        for block in self.blocks:
            x = x + 0.5 * block(x)
        return x


class InPlace(Stack):
    def run(self, x):
        first = x
        first *= 2
        for block in self.blocks:
            x = block(x).clone()  # FSDP2 cannot follow a write to a layer's own view.
            x += first
            x[:, 0] = 1
        return x


class LongSkips(Stack):
    def run(self, x):
        skips = [x := block(x) for block in self.blocks[:2]]
        for block in self.blocks[2:]:
            x = block(x + skips.pop().sin())
        return x


class CheckpointedResidual(Stack):
    def run(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x


class Repeated(Stack):
    def run(self, x):
        return super().run(super().run(x))


class BareWeights(Stack):
    """Has a parameter of its own, reads another stage's shape, and ties its head by hand."""

    def __init__(self):
        super().__init__()
        self.position, self.scale = (
            nn.Parameter(torch.randn(9, WIDTH)),
            nn.Parameter(torch.ones(())),
        )

    def forward(self, ids, labels=None):
        x = self.run(self.embed(ids) + self.position[: ids.shape[1]] / len(self.head.weight))
        logits = self.scale * x @ self.embed.weight.T + self.head.bias
        return logits if labels is None else functional.cross_entropy(logits.mT, labels)


class ReadsValues(Stack):
    def run(self, x):
        for block in self.blocks:
            x = block(x)
            if x.abs().max() > 1e6:
                x = x.clamp(-1, 1)
        return x


class Pair(NamedTuple):
    hidden: torch.Tensor
    order: torch.Tensor


@dataclass
class State:
    pair: Pair
    depth: int


class StateBlock(Block):
    def forward(self, state, penalties):
        x = super().forward(state.pair.hidden.gather(-1, state.pair.order)) / state.depth
        penalties.append(x.square().mean(-1, keepdim=True))
        self.last = x.sum(-1, keepdim=True)
        return State(Pair(x, x.argsort(-1)), state.depth + 1)


class Structured(Stack):
    """Its blocks pass a dataclass, fill a list, and leave a tensor in an attribute."""

    block = StateBlock

    def run(self, x):
        state, penalties = State(Pair(x, x.argsort(-1)), 1), []
        for block in self.blocks:
            state = block(state, penalties)
        return state.pair.hidden + sum(penalties) + self.blocks[0].last


class Unlisted(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Embedding(11, WIDTH),
            *(nn.Linear(WIDTH, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.GELU()),
            nn.Linear(8, 11),
        )

    def forward(self, ids, labels=None):
        return (
            self.net(ids) if labels is None else functional.cross_entropy(self.net(ids).mT, labels)
        )


def build(cls):
    torch.manual_seed(0)
    return cls().to(bm.device(), torch.float64)


def batch(rows=5, length=4):
    ids = torch.randint(11, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"ids": ids.to(bm.device()), "labels": ids.masked_fill(ids < 3, -100).to(bm.device())}


@on_layouts(["pp3"], ["pp2-tp2", "pp2-dp2"])
@pytest.mark.parametrize("schedule", ["1F1B", "ZBVZeroBubble"])
@pytest.mark.parametrize(
    "cls",
    [
        *(ResidualOutside, InPlace, LongSkips, CheckpointedResidual, Repeated, BareWeights),
        *(ReadsValues, Structured, Unlisted),
    ],
)
def test_the_gradients_are_those_of_one_process(layout, schedule, cls):
    if cls in (Unlisted, BareWeights) and "dp" not in layout and schedule != "1F1B":
        schedule = "GPipe"  # They have too few layers for two stages on each rank.
    plain = build(cls)
    model = sharded(plain, layout, schedule=schedule)
    for length in (4, 7):
        assert_step_alike(model, plain, batch(5 * layout.get("dp", 1), length), 4, tolerance={})


class Gathering(Stack):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Identity(), nn.Identity()
        self.head = nn.Linear(WIDTH, 400)

    def run(self, x):
        return self.leave(super().run(self.enter(x)))


@on_layouts(["pp2-cp2"])
def test_a_stage_may_begin_after_the_sequence_has_been_gathered(layout):
    plain, plan = build(Gathering), {"enter": {"input": CPInput(1)}, "leave": CPOutput(1)}
    model = sharded(plain, layout, plan=plan)
    assert bool(model.blocks[3].up.weight.numel()) == (bm.parallel_dims(model).rank("pp") == 0)
    assert_step_alike(model, plain, batch(length=7), tolerance={})


class Noisy(Stack):
    """Its target is noise that the first stage adds, and it drops layers at random."""

    def forward(self, ids):
        x = functional.dropout(self.embed(ids), 0.3)
        noise = torch.randn_like(x)
        x = x + noise
        for block in self.blocks:
            if not self.training or (torch.rand(()) > 0.3 and random.random() > 0.2):
                x = functional.dropout(block(x), 0.3)
        return self.head(x).square().mean() + noise.sum()


class DropsBlock(Block):
    def forward(self, x):
        return functional.dropout(super().forward(x), 0.5)


@on_ranks("hf", 3)
def test_all_stages_see_the_random_numbers_of_one_process():
    Noisy.block = DropsBlock
    plain, ids = build(Noisy), batch()["ids"]
    model, states = sharded(plain, {"pp": 3}), []
    device = torch.get_device_module(bm.device()) if bm.device().type != "cpu" else torch
    model.register_forward_pre_hook(
        lambda *_: states.append((torch.get_rng_state(), device.get_rng_state(), random.getstate()))
    )
    losses = set()
    for _ in range(6):
        losses.add(found := bm.forward_backward(model, {"ids": ids}))
        for restore, state in zip(
            (torch.set_rng_state, device.set_rng_state, random.setstate), states.pop(), strict=True
        ):
            restore(state)
        (expected := plain(ids)).backward()
        assert_close(found, expected.detach())
        assert_same_grads(model, plain)
    assert len({loss.item() for loss in losses}) == 6


class AuxiliaryBlock(Block):
    def forward(self, x):
        x = super().forward(x)
        self.penalty = x.square().mean()
        return x


class WithAuxiliaryLosses(Stack):
    block = AuxiliaryBlock


@on_ranks("hf", 3)
def test_a_loss_function_reads_the_scalars_that_any_stage_s_layers_have_kept():
    plain, given = build(WithAuxiliaryLosses), {"ids": batch(4)["ids"]}
    model = sharded(plain, {"pp": 3})

    def loss_of(owner):
        return lambda output, _: output.mean() + sum(block.penalty for block in owner.blocks)

    loss_of(plain)(plain(**given), given).backward()
    bm.forward_backward(model, given, 2, loss_fn=loss_of(model))
    assert_same_grads(model, plain)


class WithStatistics(Stack):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm1d(4, affine=False) for _ in self.blocks)
        self.register_buffer("total", torch.zeros(()))

    def run(self, x):
        for block, norm in zip(self.blocks, self.norms, strict=True):
            x = norm(block(x))
        self.total += x.detach().abs().sum()
        return x


@on_ranks("hf", 3)
def test_buffers_end_as_in_one_process_with_the_same_microbatches():
    plain, given = build(WithStatistics), batch(6)
    model = sharded(plain, {"pp": 3}, example_inputs=batch(2))
    for rows in (slice(3), slice(3, 6)):
        plain(**{name: value[rows] for name, value in given.items()})
    bm.forward_backward(model, given, microbatches=2)
    assert_same_state(model, plain)


class GlobalBlock(Block):
    def forward(self, x):
        COLLECTED.append(x.sin() * self.down.bias)
        return super().forward(x)


class ThroughGlobal(Stack):
    block = GlobalBlock

    def run(self, x):
        x = super().run(x) + sum(COLLECTED)
        COLLECTED.clear()
        return x


class ThroughGlobalToTheEnd(Stack):
    block = GlobalBlock

    def forward(self, ids):
        output = super().forward(ids) + sum(COLLECTED).sum()
        COLLECTED.clear()
        return output


@on_ranks("hf", 3, devices=["cpu"])
def test_layers_that_cannot_be_parted_share_a_stage_with_a_warning():
    plain = build(ThroughGlobal)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = sharded(plain, {"pp": 3})
    assert any("A tensor leaves blocks.0" in str(w.message) for w in caught) == (bm.rank() == 0)
    assert_step_alike(model, plain, batch(), tolerance={})


class Counter:
    depth = 0


class CountingBlock(Block):
    def forward(self, x, counter):
        counter.depth += 1
        return super().forward(x) / counter.depth


class ThroughObject(Stack):
    block = CountingBlock

    def run(self, x):
        counter = Counter()
        for block in self.blocks:
            x = block(x, counter)
        return x


class WideCountingBlock(nn.Module):
    """Its weight is too large for the proxy to compute with."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2100), nn.Linear(2100, WIDTH)
        self.wide = nn.Linear(2100, 2100, device="meta")

    def forward(self, x, counter):
        counter.depth += 1
        return self.down(self.wide(self.up(x) / counter.depth))


class WideThroughObject(ThroughObject):
    block = WideCountingBlock


class WithMemory(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(WIDTH))

    def forward(self, ids):
        logits = self.head(self.run(self.embed(ids) + self.memory))
        self.memory = logits.detach().mean((0, 1))[:WIDTH]
        return logits


class WithMemories(Stack):
    """As in Transformer-XL, each block reads what it has given in the call before."""

    def __init__(self):
        super().__init__()
        self.memories = [0] * 4

    def forward(self, ids):
        x = self.embed(ids)
        for index, block in enumerate(self.blocks):
            x = block(x + self.memories[index])
            self.memories[index] = x.detach().mean((0, 1))
        return self.head(x)


class CountsLast(Stack):
    calls = 0

    def forward(self, ids):
        logits = self.head(self.run(self.embed(ids) * (1 + self.calls)))
        self.calls += 1
        return logits


class CountsFirst(Stack):
    """Also caches a table, and collects in a list that it empties: neither is state."""

    calls, table = 0, None

    def __init__(self):
        super().__init__()
        self.outputs = []

    def run(self, x):
        self.calls += 1
        self.outputs.clear()
        for index, block in enumerate(self.blocks):
            if self.table is None and index == 3:
                self.table = torch.arange(WIDTH, device=x.device)
            self.outputs.append(x := block(x))
        return sum(self.outputs) * self.table / self.calls


@on_ranks("hf", 3, devices=["cpu"])
def test_a_counter_that_all_stages_advance_is_served_with_one_stage_on_a_rank():
    plain = build(CountsFirst)
    with pytest.raises(NotImplementedError, match="Each call changes calls"):
        sharded(plain, {"pp": 3}, schedule="interleaved")
    model = sharded(plain, {"pp": 3})
    for _ in range(2):
        assert_step_alike(model, plain, batch(), 1, tolerance={})


def two_blocks():
    return nn.Sequential(Block(), Block())


@on_ranks("hf", 3, devices=["cpu"])
@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (ThroughGlobalToTheEnd, r"at most 2.*A tensor leaves blocks\.0 through a hook, a global"),
        (ThroughObject, "the output is not the model's. The layers share state"),
        (WideThroughObject, "a layer's input is not the model's"),
        (WithMemory, "The buffer memory is read before"),
        (WithMemories, r"at most 2.*The attribute memories is read before blocks\.0"),
        (CountsLast, "The attribute calls is read before"),
        (two_blocks, r"3 pipeline stages.*at most 2: it makes 2"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_unchanged(cls, message):
    model = cls()
    shapes = [param.shape for param in model.parameters()]
    with pytest.raises(NotImplementedError, match=message):
        parallelize(model, pp=3)
    assert [param.shape for param in model.parameters()] == shapes
    assert bm.parallel_dims(model).size("pp") == 1
    assert not COLLECTED


class Switched(Stack):
    skips, reentrant = False, False

    def run(self, x):
        first = x = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = checkpoint(block, x, use_reentrant=True) if self.reentrant else block(x)
        return x + first if self.skips else x


@on_ranks("hf", 3)
@pytest.mark.parametrize(
    ("switch", "message"),
    [
        ("skips", r"head needs the output of blocks\.0, which is on another pipeline stage"),
        ("reentrant", "use_reentrant=False"),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_path_that_was_not_planned_raises_on_all_ranks_and_the_next_step_works(switch, message):
    plain = build(Switched)
    model = sharded(plain, {"pp": 3})
    setattr(model, switch, True)
    with pytest.raises(NotImplementedError, match=message):
        bm.forward_backward(model, batch(), 4)
    setattr(model, switch, False)
    model.zero_grad()
    assert_step_alike(model, plain, batch(), 4, tolerance={})


class Optional(Stack):
    def forward(self, ids, labels=None, deep=False):
        first = self.blocks[0](self.embed(ids))
        x = self.blocks[3](self.blocks[2](self.blocks[1](first)))
        logits = self.head(x + first if deep else x)
        return logits if labels is None else functional.cross_entropy(logits.mT, labels)


@on_ranks("hf", 3)
def test_a_new_argument_that_sends_more_between_the_stages_is_served():
    plain = build(Optional)
    model, given = sharded(plain, {"pp": 3}), batch()
    plain(**given, deep=True).backward()
    bm.forward_backward(model, given | {"deep": True}, 2)
    assert_same_grads(model, plain)


class WithImages(Stack):
    """An image's channels may be as many as the batch's rows, and must not be cut with those."""

    def __init__(self):
        super().__init__()
        self.vision = nn.Conv1d(5, WIDTH, 1)

    def forward(self, ids, labels=None, images=None):
        seen = 0 if images is None else self.vision(images).mT
        logits = self.head(self.run(self.embed(ids) + seen) + seen)
        return logits if labels is None else functional.cross_entropy(logits.mT, labels)


@on_ranks("hf", 3)
def test_a_new_input_that_cannot_be_cut_to_the_example_s_sizes_is_served():
    plain, given = build(WithImages), batch(10)
    model = sharded(plain, {"pp": 3}, example_inputs=batch(2))
    given["images"] = torch.linspace(-1, 1, 200).view(10, 5, 4).to(plain.head.weight)
    assert_step_alike(model, plain, given, 2, tolerance={})


@on_ranks("hf", 3, devices=["cpu"])
def test_a_large_embedding_and_head_leave_their_stages_fewer_layers():
    plain = Stack()
    plain.blocks = nn.ModuleList(Block() for _ in range(9))
    plain.embed, plain.head = nn.Embedding(80, WIDTH), nn.Linear(WIDTH, 80, bias=False)
    model = parallelize(copy.deepcopy(plain), pp=3)
    # A block has 123 weights, and 108 in products. The embedding and the head have 480.
    assert sum(bool(block.up.weight.numel()) for block in model.blocks) == [3, 5, 1][bm.rank()]
