"""Code between tensor-parallel blocks sees the values of one process, whatever it does."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap.parallel import ParallelStyle, parallelize, register_style
from backendmap.parallel.sequence.tensor import is_sharded
from backendmap.parallel.tensor.styles import STYLES
from tests.support.oracle import assert_same_gradients
from tests.support.ranks import on_ranks

ROWS, LENGTH, WIDTH = 3, 5, 4
PLAN = {"*.up": "column", "*.down": "row"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.scale = nn.Parameter(torch.randn(WIDTH))
        self.positions = nn.Parameter(torch.randn(1, LENGTH, WIDTH))
        self.per_row = nn.Parameter(torch.randn(ROWS, 1, WIDTH))
        self.per_token = nn.Parameter(torch.randn(ROWS, LENGTH, WIDTH))
        self.between = lambda net, h: net.norm(h)

    def forward(self, x):
        return self.second(self.between(self, x + self.first(x)))


def pair(plan=PLAN):
    torch.manual_seed(0)
    plain = Net().to(bm.device(), torch.float64)
    options = {"plan": plan, "example_inputs": {"x": inputs()}, "sequence_parallel": True}
    return parallelize(copy.deepcopy(plain), tp=bm.world_size(), **options), plain


def inputs():
    values = torch.arange(ROWS * LENGTH * WIDTH, dtype=torch.float64, device=bm.device())
    return values.sin().view(ROWS, LENGTH, WIDTH)


def assert_passes_alike(model, plain):
    results = []
    for each in (model, plain):
        each.zero_grad()
        torch.manual_seed(1)
        x = inputs().requires_grad_()
        output = each(x)
        output.sin().sum().backward()
        results.append((output.detach(), x.grad, torch.rand(1, device=bm.device())))
        with torch.inference_mode():
            results[-1] += (each(inputs()),)
    assert_close(*results)
    assert all(type(each) is torch.Tensor for each in results[0])
    assert model.per_token.grad is None or type(model.per_token.grad) is torch.Tensor
    assert_same_gradients(model, plain)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


def write_first_token(net, h):
    alias = h.view(-1, WIDTH)
    h[:, 0] += net.scale
    return alias.view_as(h)


def route(net, h):
    weights, chosen = net.linear(h.flatten(0, 1)).softmax(-1).topk(2)
    return h * torch.zeros_like(h).view(-1, WIDTH).scatter_(1, chosen, weights).view_as(h)


def hook_sums_gradient(net, h):
    h = h * net.scale
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient + gradient.sum((0, 1)))
    return h


def clip(gradient):
    return gradient.clamp(-0.01, 0.01)


def hook_on_a_view(net, h):
    result = h * (view := net.scale[None])
    if result.requires_grad:
        view.register_hook(clip)
    return result


def hook_on_a_node(net, h):
    h = h * net.scale
    if h.requires_grad:
        h.grad_fn.register_hook(lambda gradients, _: tuple(map(clip, gradients)))
    return h


def write_from_first_token(net, h):
    h[..., :2] += h[:, :1, 2:]
    return h


def assign_data(net, h):
    h.data = h.data.round()
    return h


def square(net, h):
    scores = h.flatten(0, 1) @ net.per_token.flatten(0, 1).T
    return (scores @ scores)[:, :WIDTH].reshape_as(h)


def write_after_entry(net, h):
    with torch.no_grad():
        before = net.second(h)
        h.mul_(2)
    return before + net.second(h)


def reentrant(net, h):
    return checkpoint(net.norm, h, use_reentrant=True) if h.requires_grad else net.norm(h)


TOKENWISE = {
    "layer norm": lambda net, h: net.norm(h),
    "rms norm": lambda net, h: functional.rms_norm(h, [WIDTH], 1 + net.scale),
    "replicated linear": lambda net, h: functional.gelu(net.linear(h)),
    "positions": lambda net, h: h + net.positions,
    "counted positions": lambda net, h: h * torch.arange(h.shape[1], device=h.device)[:, None],
    "a factor for each row": lambda net, h: h * net.per_row,
    "a weight for each token": lambda net, h: h + net.per_token,
    "the length": lambda net, h: h / h.size(1) + h.numel(),
    "dropout": lambda net, h: functional.dropout(h, 0.5),
    "fused dropout": lambda net, h: torch.native_dropout(h, 0.5, True)[0],
    "noise": lambda net, h: h + torch.randn_like(h),
    "in place": lambda net, h: h.add_(net.scale).relu_(),
    "halves": lambda net, h: torch.cat(h.chunk(2, -1)[::-1], -1),
    "router": route,
    "custom function": lambda net, h: Scale.apply(h, net.scale),
    "a hook on the gradient": hook_sums_gradient,
    "a hook on a view of a weight": hook_on_a_view,
    "a hook on a node": hook_on_a_node,
    "a stack of features": lambda net, h: torch.stack([h, h.sin()], -1).sum(-1),
    "a sum over all tokens": lambda net, h: h - h.sum((0, 1)) * net.scale,
    "checkpoint": lambda net, h: checkpoint(net.norm, h, use_reentrant=False),
    "reentrant checkpoint": reentrant,
    "a write after a block has read it": write_after_entry,
}
MIXING = {
    "convolution": lambda net, h: net.conv(h.mT).mT,
    "cumulative sum": lambda net, h: h.cumsum(1),
    "softmax over tokens": lambda net, h: h.softmax(1),
    "shift": lambda net, h: functional.pad(h, (0, 0, 1, -1)),
    "roll": lambda net, h: h.roll(1),
    "pooling": lambda net, h: h.mean(1, keepdim=True),
    "last token": lambda net, h: h[:, -1] * 2,
    "attention": lambda net, h: functional.scaled_dot_product_attention(h, h, h),
    "sequence first": lambda net, h: net.norm(h.transpose(0, 1)),
    "a write to one token": write_first_token,
    "a write from one token": write_from_first_token,
    "an assignment to data": assign_data,
    "a stack before the tokens": lambda net, h: torch.stack([h, h.sin()]).sum(0),
    "a matrix times itself": square,
    "random slopes": lambda net, h: functional.rrelu(h, training=True),
    "a write to a whole tensor": lambda net, h: net.per_token.clone().add_(h),
    "a change of shape in place": lambda net, h: h.transpose_(0, 1),
    "a number": lambda net, h: h * h.max().item() + h.tolist()[2][4][0],
    "pickling": lambda net, h: pickle.loads(pickle.dumps(h.detach())) + h,
    "a mask": lambda net, h: h[h[..., 0] > 0],
    "a first row": lambda net, h: h.gather(2, h.new_zeros(1, 1, WIDTH).long()),
}


@on_ranks("hf", 2, 3)
@pytest.mark.filterwarnings("ignore:sequence_parallel saves little")
def test_each_operation_gives_the_values_of_one_process_and_shards_if_tokenwise():
    model, plain = pair()
    for name, function in (TOKENWISE | MIXING).items():
        seen = []

        def between(net, h, function=function, seen=seen):
            result = function(net, h)
            seen.append(is_sharded(result))
            return result

        model.between, plain.between = between, function
        try:
            assert_passes_alike(model, plain)
            assert seen == [name in TOKENWISE] * 2
        except Exception as error:
            raise AssertionError(name) from error


@on_ranks("hf", 2)
def test_second_derivatives_and_autograd_grad_equal_one_process():
    results = []
    for each in (models := pair()):
        x = inputs().requires_grad_()
        wrt = x, each.norm.weight, each.first.down.bias
        results.append(torch.autograd.grad(each(x).sin().sum(), wrt))
        gradients = torch.autograd.grad(each(x).sin().sum(), wrt, create_graph=True)
        sum(gradient.square().sum() for gradient in gradients).backward()
    assert_close(*results)
    assert_same_gradients(*models)


class SumOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        group.all_reduce(total := x.clone())
        return total

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@on_ranks("hf", 2)
def test_a_style_with_its_own_collective_gets_all_tokens_in_both_passes():
    @register_style("own_row")
    class OwnRow(ParallelStyle):
        shard_dim = 1

        def forward(self, x):
            partial_sum = functional.linear(self.scatter_to_region(x), self.weight)
            return SumOutput.apply(partial_sum, self.group) + self.bias

    try:
        model, plain = pair(PLAN | {"linear": "own_row"})
    finally:
        del STYLES["own_row"]
    model.between = plain.between = lambda net, h: net.first(h) + net.linear(h)
    assert_passes_alike(model, plain)


@on_ranks("hf", 2)
def test_hooks_on_one_rank_alone_see_whole_tensors():
    (model, plain), logs = pair(), ([], [])

    def watch(net, log):
        def hook(module, args, output):
            log.append((args[0].tolist(), output.mean(1).detach()))
            if output.requires_grad:
                output.register_hook(lambda gradient: log.append(gradient.sum(1)))

        net.norm.register_forward_hook(hook)
        net.first.down.bias.register_hook(lambda gradient: log.append(gradient.clone()))

    if bm.rank() == 1:
        watch(model, logs[0])
        watch(plain, logs[1])
    assert_passes_alike(model, plain)
    assert len(logs[0]) == 4 * bm.rank()
    assert_close(*logs)


@on_ranks("hf", 2)
@pytest.mark.parametrize("where", ["node", "parameter"])
def test_a_step_in_the_backward_pass_gets_the_gradient_of_all_tokens(where):
    def step(weight, *_):
        weight.data -= 0.1 * weight.grad.sign()
        weight.grad = None

    results = []
    for net in pair():
        weights = net.norm.weight, net.norm.bias, net.first.down.bias
        nodes = [torch.autograd.graph.get_gradient_edge(weight).node for weight in weights]
        for weight, node in zip(weights, nodes, strict=True):
            if where == "node":
                node.register_hook(partial(step, weight))
            else:
                weight.register_post_accumulate_grad_hook(step)
        for _ in range(2):
            net(inputs()).sin().sum().backward()
        results.append(weights)
    assert_close(*results)


@on_ranks("hf", 2)
def test_a_backward_pass_that_raises_can_be_repeated():
    def fail(_):
        raise MemoryError

    for net in (models := pair()):
        x = inputs().requires_grad_()
        loss = net(x).sin().sum()
        with x.register_hook(fail), pytest.raises(MemoryError):
            loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(*models)


@on_ranks("hf", 2)
@pytest.mark.parametrize("use", [torch.sum, torch.std, "gradient"])
def test_a_use_on_one_rank_alone_raises_on_all_and_printing_does_not(use):
    def between(net, h):
        if bm.rank() == 0:
            assert "shape=(3, 5, 4)" in f"{h}"
            h.register_hook(
                lambda gradient: gradient.std() * gradient
            ) if use == "gradient" else use(h)
        return h

    model, plain = pair()
    model.between = between
    with pytest.raises(ValueError, match=r"sequence parallelism has sharded.*Run it on every rank"):
        model(inputs()).sum().backward()
    model.between = plain.between
    assert_passes_alike(model, plain)


@on_ranks("hf", 2)
def test_a_layer_that_is_sharded_by_hand_raises_unless_it_has_a_hook():
    def forward(h):
        own = slice(2 * bm.rank(), 2 * bm.rank() + 2)
        partial_sum = functional.linear(h[..., own], model.linear.weight[:, own])
        return SumOutput.apply(partial_sum, bm.parallel_dims(model).group("tp")) + model.linear.bias

    model, plain = pair()
    model.between = plain.between = lambda net, h: net.linear(h)
    model.linear.forward = forward
    with pytest.raises(ValueError, match="mm mixes an activation with values that differ"):
        model(inputs())
    model.linear.register_forward_hook(lambda *_: None)
    assert_close(model(inputs()), plain(inputs()))


@on_ranks("hf", 2)
def test_a_backward_hook_turns_the_option_off_and_says_so():
    (model, plain), logs = pair(), ([], [])
    for net, log in zip((model, plain), logs, strict=True) if bm.rank() == 0 else ():
        net.norm.register_full_backward_hook(lambda _, x, y, log=log: log.append(x[0].sum(1)))
    with pytest.warns(UserWarning, match="sequence_parallel is off"):
        assert_passes_alike(model, plain)
    assert_close(*logs)


@on_ranks("hf", 2)
def test_a_kept_activation_is_gathered_later_and_one_rank_alone_gets_an_error():
    model, plain = pair()
    for net in (model, plain):
        net.between = lambda net, h: vars(net).update(kept=h, also=h * 2) or h
        net(inputs())
    assert_close(model.kept * 2, plain.kept * 2)
    with pytest.raises(ValueError, match="an activation that sequence parallelism has sharded"):
        model.also.sum() if bm.rank() else model(inputs())


@on_ranks("hf", 2)
def test_a_returned_hidden_state_is_whole_and_on_the_path_to_the_loss():
    results = []
    for net in pair():
        net.forward = lambda x, net=net: (h := net.first(x), net.second(net.norm(h)))
        hidden, output = net(inputs())
        hidden.retain_grad()
        output.sin().sum().backward()
        if bm.rank() == 1:
            results.append((hidden.tolist(), hidden.grad, hidden.detach().cpu().numpy()))
    assert_close(results[:1], results[1:])


@on_ranks("hf", 2)
def test_a_model_that_gathers_before_each_block_says_so_once():
    model, _ = pair()
    model.between = MIXING["cumulative sum"]
    with pytest.warns(UserWarning, match="saves little memory.*aten.cumsum"):
        model(inputs())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(inputs())


class Remembering(Net):
    def forward(self, x):
        h = x + self.first(x)
        self.last.data = h.data * 2
        return self.second(h + self.last.roll(1))


@on_ranks("hf", 2)
@pytest.mark.filterwarnings("ignore:sequence_parallel saves little")
def test_an_ordinary_tensor_gets_all_tokens_by_an_assignment_to_its_data():
    torch.manual_seed(0)
    plain = Remembering().to(bm.device(), torch.float64)
    plain.last = inputs()
    options = {"plan": PLAN, "example_inputs": {"x": inputs()}, "sequence_parallel": True}
    model = parallelize(copy.deepcopy(plain), tp=bm.world_size(), **options)
    assert_passes_alike(model, plain)
    assert_close(model.last, plain.last)
