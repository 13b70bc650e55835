"""What `_compat` relies on in private torch. `test_private_names.py` keeps this complete."""

import inspect
import io
import re
import sys
import threading
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pkgutil import resolve_name

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import backendmap as bm
from backendmap._compat import (
    amp,
    attention,
    autograd,
    c10d,
    class_paths,
    custom_function,
    dispatch,
    dtensor,
    foreach,
    frames,
    fsdp,
    fsdp_group,
    graph,
    pipelining,
    pytree,
    threads,
)
from backendmap._compat import compile as compiler
from backendmap._compat import nn as modules
from tests.support.ranks import on_cpu_ranks


def test_python_calls_its_last_exit_hook_for_threads_before_it_stops_the_pools():
    hooks, calls = threading._threading_atexits, []
    threads.call_before_executors_stop(partial(calls.append, 1))
    hooks.pop()()
    assert calls == [1]
    assert "reversed(_threading_atexits)" in inspect.getsource(threading._shutdown)


def leaf(*shape):
    return torch.ones(shape or (2,), requires_grad=True)


def seen_by_override(call, observe):
    """Return `observe(name, frame)` for each function that `call` passes to an override."""
    seen = []

    class Observed(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with dispatch.no_torch_function_subclass():
                seen.append(observe(func.__name__, sys._getframe(1)))
                return func(*args, **kwargs or {})

    call(torch.ones(2, 2).as_subclass(Observed))
    return seen


def names_seen(call):
    return seen_by_override(call, lambda name, _: name)


class Functions(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


class Operators(dispatch.TorchDispatchMode):
    def __init__(self):
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, probe=None):
        if probe:
            probe()
        return 2 * x, x.double().sum()

    @staticmethod
    def backward(ctx, grad, _):
        return 2 * grad, None


def test_each_backward_pass_has_a_number_and_ends_with_its_callbacks():
    x, events = leaf(), []

    def hook(_):
        events.append((autograd.graph_task_id(), autograd.in_backward()))
        autograd.queue_callback(lambda: events.append(x.grad[0].item()))

    x.register_hook(hook)
    for _ in range(2):
        x.sum().backward()
    first = events[0][0]
    assert events == [(first, True), 1, (first + 1, True), 2]
    assert (autograd.graph_task_id(), autograd.in_backward()) == (-1, False)


def test_a_pass_for_some_tensors_is_told_from_a_full_one():
    x, seen = leaf(), []
    (y := x.sum()).grad_fn.register_prehook(lambda _: seen.append(autograd.is_partial_backward()))
    y.backward(retain_graph=True)
    y.backward(inputs=[x], retain_graph=True)
    torch.autograd.grad(y, x)
    assert seen == [False, True, True]


def test_the_inside_of_a_function_is_told_from_no_grad_and_inference():
    seen = []
    Double.apply(leaf(), lambda: seen.append(autograd.in_custom_function()))
    for mode in nullcontext, torch.no_grad, torch.inference_mode:
        with mode():
            seen.append(autograd.in_custom_function())
    assert seen == [True, False, False, False]


def test_nodes_are_numbered_in_order():
    x, first = leaf(), autograd.next_sequence_nr()
    outputs = x.sin(), Double.apply(x)[0]
    assert [autograd.sequence_nr(output.grad_fn) for output in outputs] == [first, first + 1]


def test_a_write_through_a_view_raises_the_version():
    x = torch.ones(4)
    before = autograd.version(x)
    x[:2].add_(1)
    assert autograd.version(x) == before + 1
    with autograd.preserving_version(x):
        x.add_(1)
    assert (autograd.version(x), x[0]) == (before + 1, 3)


def test_gradient_hooks_move_to_another_tensor():
    old, new, calls = torch.ones(2), leaf(), []
    with autograd.requiring_grad(old):
        old.register_hook(lambda grad: 3 * grad)
        old.register_post_accumulate_grad_hook(calls.append)
    assert not old.requires_grad
    autograd.set_grad_hooks(new, autograd.get_grad_hooks(old))
    new.sum().backward()
    autograd.clear_grad_hooks(new)
    new.sum().backward()
    assert (new.grad.tolist(), len(calls)) == ([4, 4], 1)


def test_the_innermost_saved_tensor_hooks_are_found_and_the_pack_hook_is_recognised():
    seen = []

    def pack(tensor):
        seen.append(frames.is_in_pack_hook(sys._getframe()))
        return tensor

    assert autograd.saved_tensors_hooks() is None
    with torch.autograd.graph.save_on_cpu(), torch.autograd.graph.saved_tensors_hooks(pack, abs):
        assert autograd.saved_tensors_hooks() == (pack, abs)
        leaf().sin()
        seen.append(frames.is_in_pack_hook(sys._getframe()))
    assert seen == [True, False]


def test_a_mean_over_classes_tells_its_number_of_targets():
    targets = torch.tensor([0, -100, 1])
    mean, total = (F.cross_entropy(leaf(3, 2), targets, reduction=r) for r in ("mean", "sum"))
    assert graph.saved_total_weight(mean.grad_fn) == 2
    assert graph.saved_total_weight(total.grad_fn) is None


def test_a_division_of_scalars_tells_its_divisor():
    x = leaf(3, 2)
    assert graph.saved_divisor((x.sum() / torch.tensor(5)).grad_fn) == 5
    assert graph.saved_divisor((x.sum() / 5).grad_fn) == 5
    assert graph.saved_divisor((x / 5).grad_fn) is None


def test_a_node_tells_its_outputs_and_its_function():
    outputs = Double.apply(leaf(2, 3))
    node = outputs[0].grad_fn
    assert isinstance(node, graph.CustomNode)
    assert custom_function.function_of(node) is Double
    assert (graph.num_outputs(node), graph.output_shape(node, 0)) == (2, [2, 3])
    make_ones = custom_function.grad_outputs_factory(node)
    del outputs
    assert_close(make_ones(), [torch.ones(2, 3), torch.ones(()).double()])
    assert graph.num_outputs(leaf(3).unbind()[0].grad_fn) == 3


def test_a_users_function_is_told_from_a_checkpoint_and_from_module_hooks():
    hooked = nn.Tanh()
    hooked.register_full_backward_hook(lambda *_: None)
    outputs = Double.apply(leaf())[0], checkpoint(abs, leaf(), use_reentrant=True), hooked(leaf())
    nodes = [output.grad_fn for output in outputs]
    assert [*map(custom_function.has_custom_backward, nodes)] == [True, False, True]
    assert [*map(custom_function.runs_module_hooks, nodes)] == [False, False, True]


def test_the_running_node_knows_which_leaves_get_a_gradient():
    a, b, seen = leaf(), leaf(), []
    node = (y := a * b).grad_fn

    def hook(*_):
        seen.append([graph.will_accumulate(each) for each, _ in node.next_functions])
        assert graph.current_node() is node

    node.register_hook(hook)
    y.sum().backward(inputs=[b], retain_graph=True)
    torch.autograd.grad(y.sum(), a)
    assert (seen, graph.current_node()) == ([[False, True], [False, False]], None)


def test_a_checkpoints_recomputation_can_be_replaced():
    calls = []

    def body(x):
        frame, y = graph.checkpoint_frame(), x.sin().cos()
        if not autograd.in_backward():
            assert len(frame.weak_holders) == 2
            original = frame.recompute_fn
            frame.recompute_fn = lambda *args: (calls.append(args), original(*args))
        return y

    checkpoint(body, x := leaf(), use_reentrant=False).sum().backward()
    assert [any(arg is x for arg in args) for args in calls] == [True]
    assert graph.checkpoint_frame() is None


def test_overrides_are_turned_off_with_or_without_the_modes():
    def call(context, x):
        with context():
            x.neg()

    for context, expected in [
        (nullcontext, (1, 1)),
        (dispatch.no_torch_function_subclass, (0, 1)),
        (dispatch.no_torch_function, (0, 0)),
    ]:
        x = torch.ones(1)
        with Functions() as mode:
            call(context, x)
        assert (len(names_seen(partial(call, context))), len(mode.seen)) == expected


def test_a_dispatch_mode_sees_operators_until_it_is_turned_off():
    x = torch.ones(1)
    with Operators() as mode:
        x.neg()
        with dispatch.no_dispatch():
            x.abs()
    assert mode.seen == [torch.ops.aten.neg.default]


def test_a_function_mode_is_removed_from_below_another():
    x, lower = torch.ones(1), Functions().__enter__()
    with Functions() as upper:
        assert dispatch.is_mode_active(lower)
        dispatch.remove_mode(lower)
        x.neg()
    assert (dispatch.is_mode_active(lower), lower.seen, len(upper.seen)) == (False, [], 1)


def test_a_function_mode_returns_to_its_place_below_another():
    x = torch.ones(1)
    with Functions() as lower:
        with Functions() as upper, dispatch.without_mode(lower):
            x.neg()
        x.abs()
    assert (len(lower.seen), len(upper.seen), dispatch.is_mode_active(upper)) == (1, 1, False)


def test_all_function_modes_are_set_aside_for_a_while():
    x = torch.ones(1)
    with Functions() as outer:
        with dispatch.without_modes(), Functions() as inner:
            x.neg()
        x.abs()
    assert (len(outer.seen), len(inner.seen), dispatch.is_mode_active(outer)) == (1, 1, False)


def test_redispatch_skips_one_override_and_keeps_the_defaults():
    def call(x):
        result = dispatch.redispatch_function(F.normalize, (type(x),), (x,), {"p": 1})
        assert result.tolist() == [[0.5, 0.5]] * 2

    seen = names_seen(call)
    assert "norm" in seen
    assert "normalize" not in seen


def test_a_wrapper_subclass_has_a_shape_and_gets_only_operators():
    class Lazy(torch.Tensor):
        __torch_function__ = dispatch.disabled_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.full(args[0].shape, 7)

    lazy = dispatch.make_wrapper_subclass(Lazy, (2, 3), dtype=torch.int64)
    assert type(lazy.neg()) is torch.Tensor
    assert_close(lazy.neg(), torch.full((2, 3), 7))


def test_a_wrapper_subclass_on_an_empty_storage_is_ordinary_once_that_is_filled():
    class Wrapper(torch.Tensor):
        __torch_function__ = dispatch.disabled_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            with dispatch.no_dispatch():
                return func(*args, **kwargs)

    wrapper, memory = dispatch.make_wrapper_subclass(Wrapper, (2, 3)), torch.empty(0)
    dispatch.share_storage(wrapper, memory)
    assert (wrapper.shape, wrapper.untyped_storage().nbytes()) == ((2, 3), 0)
    memory.resize_(6).fill_(2)
    assert type(wrapper.T) is torch.Tensor
    assert wrapper.sum() == 12


def test_autograds_own_operations_are_told_from_a_hooks():
    seen = []

    class Watch(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((func.__name__, frames.is_called_by_autograd(sys._getframe(1))))
            return func(*args, **(kwargs or {}))

    (y := leaf().neg()).register_hook(lambda gradient: gradient.abs())
    with Watch():
        y.backward(torch.ones_like(y))
    assert {("abs.default", False), ("neg.default", True)} <= set(seen)


def test_a_nodes_hooks_are_listed():
    node = leaf().neg().grad_fn
    assert graph.node_hooks(node) == []
    node.register_prehook(min)
    node.register_hook(max)
    assert graph.node_hooks(node) == [min, max]


def test_compiled_modules_are_told_from_others():
    layer = nn.Linear(1, 1)
    assert compiler.compiled_call(layer) is None
    assert not compiler.is_compiler(type(layer).__module__)
    assert compiler.is_compiler(type(torch.compile(layer, backend="eager")).__module__)
    layer.compile(backend="eager")
    assert callable(compiler.compiled_call(layer))


def test_backward_hooks_and_global_hooks_are_listed():
    layer, every = nn.Linear(1, 1), nn.modules.module
    layer.register_full_backward_pre_hook(min)
    layer.register_full_backward_hook(max)
    assert modules.backward_hooks(layer) == [min, max]
    with every.register_module_forward_pre_hook(min), every.register_module_forward_hook(max):
        assert modules.global_hooks() == [min, max]


def test_views_and_storage():
    x = torch.ones(4)
    assert (dispatch.view_base(x[1:]) is x, dispatch.view_base(x)) == (True, None)
    assert (compiler.is_view(x[1:]), compiler.is_view(x)) == (True, False)
    assert (dispatch.has_storage(x), dispatch.has_storage(x.to_sparse())) == (True, False)
    parameter = dispatch.make_subclass(nn.Parameter, x)
    assert type(parameter) is nn.Parameter
    assert [dispatch.shares_storage(x, y) for y in (parameter, x.clone())] == [True, False]


def test_an_operator_has_a_schema_and_may_decompose():
    aten, x = torch.ops.aten, torch.ones(2, 2)
    first = dispatch.op_schema(aten.add_.Tensor).arguments[0]
    assert (first.name, first.alias_info.is_write) == ("self", True)
    for operator, expected in (aten.matmul.default, True), (aten.mm.default, False):
        assert dispatch.has_composite_kernel(operator) is expected
        assert operator.has_kernel_for_dispatch_key(dispatch.COMPOSITE_KEY) is expected
    with torch.inference_mode(), Operators() as mode:
        dispatch.call_composite_kernel(aten.matmul.default, (x, x), {})
    assert mode.seen == [aten.mm.default]


def test_an_activation_is_pointwise_also_in_place():
    for name in ("celu", "elu", "gelu", "hardsigmoid", "hardtanh", "leaky_relu", "relu", "selu"):
        assert dispatch.is_pointwise(getattr(torch.ops.aten, name).default), name
    assert dispatch.is_pointwise(torch.ops.aten.leaky_relu_.default)
    assert not dispatch.is_pointwise(torch.ops.aten.cumsum_.default)


def test_a_registered_subclass_takes_the_foreach_paths():
    class Weight(torch.Tensor):
        pass

    dispatch.register_foreach_type(Weight)
    weight = torch.ones(2).as_subclass(Weight)
    with Operators() as mode:
        torch.nn.utils.get_total_norm([weight])
    assert torch.ops.aten._foreach_norm.Scalar in mode.seen
    assert Weight in sys.modules[torch.optim.Optimizer.__module__]._foreach_supported_types


def test_a_file_of_fake_tensors_has_holes_at_the_offsets():
    with dispatch.fake_tensor_mode():
        fake = torch.empty(3, dtype=torch.uint8)
    file = io.BytesIO()
    torch.save(torch.tensor([5, 6, 7], dtype=torch.uint8), file)
    opened = torch.load(io.BytesIO(file.getvalue()), map_location="meta")
    assert file.getvalue()[dispatch.checkpoint_offset(opened) :][:3] == bytes([5, 6, 7])
    assert (fake.device.type, fake.untyped_storage().device.type) == ("cpu", "meta")
    assert dispatch.checkpoint_offset(torch.empty(3, device="meta")) is None


def test_pytrees():
    tree = {"a": (1, [2.0]), "b": None}
    leaves, spec = pytree.tree_flatten(tree)
    assert leaves == pytree.tree_leaves(tree) == [1, 2.0, None]
    assert pytree.tree_unflatten("xyz", spec) == {"a": ("x", ["y"]), "b": "z"}
    assert pytree.tree_map(str, tree) == {"a": ("1", ["2.0"]), "b": "None"}
    assert pytree.tree_map_only(int, str, tree) == {"a": ("1", [2.0]), "b": None}
    paths = [pytree.keystr(path) for path, _ in pytree.tree_flatten_with_path(tree)[0]]
    assert paths == ["['a'][0]", "['a'][1][0]", "['b']"]


def test_the_stack_shows_who_called_a_function():
    def caller(_, frame):
        return next(frames.outer_frames(frame)).f_globals["__name__"]

    assert seen_by_override(lambda x: x.norm(), caller) == [__name__]
    with torch.device("cpu"):
        assert seen_by_override(lambda x: x.norm(), caller)[-1] == __name__
        scopes = seen_by_override(torch.neg, lambda _, frame: frames.skip_modes(frame).f_globals)
        assert scopes[-1] is globals()
    assert frames.VMAP_MODULE in seen_by_override(torch.vmap(torch.neg), caller)
    untraced = compiler.dynamo_disable(lambda: caller(None, sys._getframe(1)))
    assert untraced() == __name__
    weight = torch.ones(2, 2)
    loss = partial(F.l1_loss, target=weight, weight=weight)
    assert seen_by_override(loss, lambda *_: frames.l1_loss_weight() is weight) == [True]


def test_a_decorator_of_the_grad_mode_is_told_from_others():
    for decorator in torch.no_grad(), torch.inference_mode():
        assert frames.has_context_decorator(decorated := decorator(leaf))
        assert decorated.__wrapped__ is leaf
    assert not any(map(frames.has_context_decorator, (leaf, compiler.dynamo_disable(leaf), abs)))


def test_a_modules_hooks_are_told_from_its_forward():
    module = nn.Tanh()
    module.register_forward_pre_hook(lambda _, args: args[0].add_(0))
    module.register_forward_hook(lambda _, args, output: args[0].add_(0))
    for called, expected in (module, [True, False, True]), (nn.Tanh(), [False]):
        assert seen_by_override(called, lambda _, f: frames.is_in_module_hook(f)) == expected


def test_hooks_are_copied_listed_and_removed():
    def hook(*_):
        calls.append(1)

    source, target, calls = nn.Tanh(), nn.Tanh(), []
    source.register_forward_pre_hook(hook, with_kwargs=True)
    source.register_forward_hook(hook, always_call=True)
    source.register_load_state_dict_pre_hook(partial(hook))
    modules.copy_hooks(source, target)
    assert modules.forward_hooks(target) == [hook, hook]
    tables = (vars(target)[name] for name in modules.HOOK_TABLES)
    assert sum(list(table.values()).count(hook) for table in tables) == 2
    assert modules.hook_module(partial(hook)) == __name__
    for expected in 3, 3:
        target(leaf())
        target.load_state_dict({})
        assert len(calls) == expected
        modules.remove_hooks(target, (__name__,))
    modules.clear_forward_hooks(source)
    source(leaf())
    assert len(calls) == 3
    optimizer = torch.optim.SGD([leaf()])
    optimizer.register_step_pre_hook(hook)
    assert modules.step_pre_hooks(optimizer) == [hook]


def test_an_instance_can_replace_how_it_is_called_and_cast():
    module = nn.Tanh()
    module.compile(backend="eager")
    modules.uncompile(module)
    vars(module).update({modules.CALL_METHOD: lambda x: x + 1, modules.APPLY_METHOD: callable})
    assert (module(1), module.double()) == (2, True)
    vars(module)[modules.COMPILED_CALL] = lambda x: x + 2
    assert module(1) == 3


def test_a_compiled_function_can_be_made_to_run_as_it_is():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with compiler.running_eagerly():
        assert compiled(torch.zeros(())) == 0
    assert compiled(torch.zeros(())) == 1


def test_a_frame_that_the_compiler_skips_is_still_in_a_compiled_call():
    skipped = compiler.dynamo_skip(compiler.is_in_compiled_call)
    compiled = torch.compile(lambda x: x + skipped(), backend="eager")
    assert (compiled(torch.zeros(())), skipped()) == (1, False)


def test_a_modules_own_state_is_read_without_its_children_and_hooks():
    class Custom(nn.Module):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[f"{prefix}own"] = 1

    layer = nn.Linear(1, 1, bias=False)
    layer.child = Custom()
    assert [*map(modules.overrides_state_dict, (layer, layer.child))] == [False, True]
    layer.register_state_dict_post_hook(lambda _, state, *rest: state.update(added=2))
    assert [*map(modules.has_state_dict_hooks, (layer, layer.child))] == [True, False]
    own = modules.own_state_dict(layer)
    assert modules.run_state_dict_hooks(layer, own) == {"weight": layer.weight, "added": 2}
    assert own == {"weight": layer.weight}
    assert layer.state_dict()["child.own"] == 1


def test_every_dropout_has_one_base_class():
    found = {k for k, v in vars(nn).items() if modules.DropoutBase in getattr(v, "__mro__", ())}
    assert found == {name for name in vars(nn) if "Dropout" in name}


def test_the_paths_of_classes_name_torchs_wrappers():
    inner = nn.Tanh()
    wrappers = {
        class_paths.COMPILED_MODULE: torch.compile(inner, backend="eager"),
        class_paths.ACTIVATION_WRAPPER: checkpoint_wrapper(inner),
    }
    for path, child in class_paths.WRAPPED_CHILDREN.items():
        assert isinstance(wrappers[path], resolve_name(path))
        assert dict(wrappers[path].named_children()) == {child: inner}
    box = resolve_name(class_paths.SHARD_METADATA)([1], [2], "rank:0/cpu")
    assert (box.shard_offsets, box.shard_sizes, box.placement.rank()) == ([1], [2], 0)
    assert issubclass(resolve_name(class_paths.SHARDED_TENSOR), torch.Tensor)


def test_the_compiler_stays_out_of_a_function_or_of_its_frame_alone():
    def inner(x):
        return x + torch.compiler.is_compiling()

    @compiler.dynamo_disable
    def disabled(x):
        return inner(x + 2 * torch.compiler.is_compiling())

    @compiler.dynamo_skip
    def skipped(x):
        return inner(x + 2 * torch.compiler.is_compiling())

    both = torch.compile(lambda x: (disabled(x), skipped(x)), backend="eager")
    assert both(torch.zeros(1)) == (0, 1)


def test_tracing_tells_the_inside_of_a_checkpoint():
    def body(x):
        return x.sin() + compiler.is_in_subgraph()

    @torch.compile(backend="eager", fullgraph=True)
    def both(x):
        return body(x), checkpoint(body, x, use_reentrant=False)

    assert both(torch.zeros(1, requires_grad=True)) == (0, 1)


def test_an_ordered_operator_runs_though_unused_and_a_graphs_frames_are_recognised():
    seen = []

    @torch.library.custom_op("contracts::note", mutates_args=())
    def note(x: torch.Tensor, step: int) -> torch.Tensor:
        seen.append((step, compiler.is_in_compiled_graph(sys._getframe(1))))
        return x.clone()

    note.register_fake(lambda x, step: x.clone())
    compiler.mark_ordered(note)

    def run(x):
        note(x, 0)
        return note(x, 1)

    torch.compile(run, backend="aot_eager", fullgraph=True)(torch.ones(1))
    note(torch.ones(1), 2)
    assert seen == [(0, True), (1, True), (2, False)]


def plain_attention(q, k, v):
    """Return causal attention with two queries' heads to a key's, and the log-sum-exp."""
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    scores = 0.5 * q @ k.mT + q.new_full((5, 5), -torch.inf).triu(1)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def attention_inputs(**options):
    torch.manual_seed(0)
    return [torch.randn(1, heads, 5, 8, **options).requires_grad_() for heads in (4, 2, 2)]


def test_the_cpus_attention_gives_the_log_sum_exp():
    inputs = attention_inputs()
    out, lse = expected = plain_attention(*inputs)
    assert_close(attention.flash_cpu(*inputs, 0.0, True, scale=0.5), expected)
    grad = torch.randn_like(out)
    found = attention.flash_cpu_backward(grad, *inputs, out, lse, 0.0, True, scale=0.5)
    assert_close(found, torch.autograd.grad(out, inputs, grad))


@pytest.mark.parametrize(
    "device", ["meta", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.cuda])]
)
def test_cudas_attention_gives_the_log_sum_exp(device):
    """On the meta device, only the arguments and the shapes are checked."""
    inputs = attention_inputs(device=device, dtype=torch.float16)
    out, lse = attention.flash(*inputs, 0.0, True, scale=0.5)[:2]
    state, grad = torch.empty(2, dtype=torch.uint64, device=device), torch.ones_like(out)
    options = None, None, 5, 5, 0.0, True, state, state[0]
    grads = attention.flash_backward(grad, *inputs, out, lse.contiguous(), *options, scale=0.5)
    expected = plain_attention(*(each.float() for each in inputs))
    expected += torch.autograd.grad(expected[0].sum(), inputs)
    # Half precision has 11 bits, and the gradients reach 8.
    assert_close((out, lse, *grads), expected, check_dtype=False, atol=2e-2, rtol=0)


def test_the_other_accelerator_kernels_take_their_arguments_in_our_order():
    """tests/accelerator/test_attention.py has their numbers."""
    inputs, saved = "query key value attn_bias", "out logsumexp"
    seeds, lengths = "philox_seed philox_offset", "cum_seq_q cum_seq_k max_q max_k"
    for function, expected in {
        attention.efficient: f"{inputs} compute_log_sumexp dropout_p is_causal",
        attention.efficient_backward: (
            f"grad_out_ {inputs} {saved} {seeds} dropout_p grad_input_mask is_causal"
        ),
        attention.overrideable: f"{inputs} dropout_p is_causal return_debug_mask",
        attention.overrideable_backward: (
            f"grad_out {inputs} grad_input_mask {saved} {lengths} dropout_p is_causal {seeds}"
        ),
    }.items():
        schema = dispatch.op_schema(getattr(torch.ops.aten, function.__code__.co_names[1]).default)
        assert [argument.name for argument in schema.arguments] == [*expected.split(), "scale"]
        assert "backward" in schema.name or re.fullmatch("log_?sumexp", schema.returns[1].name)


@on_cpu_ranks("hf", 3)
def test_a_backend_is_made_and_used_without_a_default_group():
    def create(*args):
        if len(args) == 2:
            given = args[0]
            assert (given.group_id, given.global_ranks_in_group) == ("extended", [0, 1, 2])
            args = given.store, given.group_rank, given.group_size, given.timeout
        return dist.ProcessGroupGloo(*args)

    for name in "short", "extended":
        dist.Backend.register_backend(name, create, name == "extended", devices=["cpu"])
        store = dist.PrefixStore(f"contracts/{name}", dist.group.WORLD.get_group_store())
        group = c10d.new_backend(name, name, store, bm.rank(), (0, 1, 2), timedelta(seconds=60))
        full, shard = torch.empty(3), torch.empty(1)
        c10d.start_all_gather(group, full, torch.tensor([1.0 + bm.rank()])).wait()
        c10d.start_reduce_scatter(group, shard, full).wait()
        assert (full.tolist(), shard.item()) == ([1, 2, 3], 3 + 3 * bm.rank())


def test_a_built_in_backend_gets_its_timeout_and_ranks(monkeypatch):
    """No accelerator's can be made on a CPU, but all have these options of their base class."""

    class Recorded(tuple):
        Options = dist.ProcessGroupGloo._Options

        def __new__(cls, *args):
            return super().__new__(cls, args)

    monkeypatch.setattr(dist, "ProcessGroupRECORDED", Recorded, raising=False)
    *rest, options = c10d.new_backend("recorded", "name", None, 1, (2, 5), timedelta(seconds=7))
    assert rest == [None, 1, 2]
    assert (options._timeout.seconds, options.global_ranks_in_group) == (7, [2, 5])


@on_cpu_ranks("hf", 4)
def test_a_sliced_mesh_knows_its_root_and_siblings():
    root = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    assert c10d.root_mesh(root["outer"]) is c10d.root_mesh(root) is root
    assert c10d.sibling_meshes(root["outer"]) == [[0, 2], [1, 3]]
    group = root.get_group("inner")
    held = sys.getrefcount(group)
    c10d.drop_mesh_groups(root)
    assert sys.getrefcount(group) == held - 1


@on_cpu_ranks("hf", 3)
def test_a_schedule_with_two_neighbouring_stages_on_one_rank_starts():
    from torch.distributed.pipelining import PipelineStage, ScheduleZBVZeroBubble

    x, cpu = torch.ones(1), torch.device("cpu")
    own = (bm.rank(), 5 - bm.rank())
    stages = [PipelineStage(nn.Tanh(), i, 6, cpu, input_args=x, output_args=x) for i in own]
    for stage in stages:
        pipelining.skip_sends_to_self(stage)
        stage.get_local_bwd_output = stage.set_local_bwd_input = lambda *_: None
    output = ScheduleZBVZeroBubble(stages, 1).step(*[x] * (bm.rank() == 0))
    if bm.rank() == 0:
        assert_close(output, nn.Sequential(*[nn.Tanh()] * 6)(x))


@on_cpu_ranks("hf", 3)
def test_ddp_tells_what_it_reduces_and_when_it_runs():
    from torch.distributed._composable import replicate

    model, seen = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(4))), []
    weights = [layer.weight for layer in model]
    weights[1].requires_grad_(False)
    ddp = nn.parallel.DistributedDataParallel(
        model,
        delay_all_reduce_named_params=[("0.weight", weights[0])],
        param_to_hook_all_reduce=weights[2],
    )
    assert [*map(id, c10d.ddp_delayed_parameters(ddp))] == [id(weights[0])]
    assert [*map(id, c10d.ddp_parameters(ddp))] == [*map(id, weights[1:])]
    assert c10d.ddp_reduced_count(ddp) == 2
    model.register_forward_hook(lambda *_: seen.append(c10d.active_ddp()))
    ddp(torch.ones(1))
    assert [*seen, c10d.active_ddp()] == [ddp, None]
    assert isinstance(replicate(nn.Linear(1, 1)), resolve_name(class_paths.COMPOSABLE_DDP))


@on_cpu_ranks("hf", 3)
def test_a_dtensor_is_its_local_tensor_and_a_spec():
    mesh, full = init_device_mesh("cpu", (3,)), torch.arange(4.0)
    shards = dtensor.split_tensor(Shard(0), full, 3)
    assert [shard.tolist() for shard in shards] == [[0, 1], [2, 3], []]
    assert [*map(dtensor.is_sharding, (Shard(0), Replicate(), Partial()))] == [True, False, False]
    sharded = distribute_tensor(full, mesh, [Shard(0)])
    assert (dtensor.is_dtensor(sharded), dtensor.is_dtensor(full)) == (True, False)
    assert_close(dtensor.local_tensor(sharded), shards[bm.rank()])
    spec = dtensor.make_dtensor_spec(mesh, (Shard(0),), (4,), (1,), full.dtype)
    assert dtensor.dtensor_spec(sharded) == spec
    assert_close(DTensor(shards[bm.rank()], spec, requires_grad=False).full_tensor(), full)


@on_cpu_ranks("hf", 3)
def test_the_strategies_of_a_decomposed_operator_pass_through_our_order():
    mesh, seen = init_device_mesh("cpu", (3,)), []
    first, second = (distribute_tensor(torch.ones(n), mesh, [Shard(0)]) for n in (6, 9))
    restore = dtensor.sort_decomposition_strategies(lambda each: seen.append(each) or repr(each))
    try:
        torch.ops.aten.mish_backward(first, first)
    finally:
        restore()
    assert {each[0] for each in seen} >= {Shard(0), Replicate()}
    seen.clear()
    torch.ops.aten.mish_backward(second, second)
    assert not seen


@on_cpu_ranks("hf", 3)
def test_dtensor_hands_an_operator_to_our_handler():
    mesh, full = init_device_mesh("cpu", (3,)), torch.arange(4.0)
    tensors = [distribute_tensor(full.clone(), mesh, [Shard(0)]), full.clone()]
    foreach.allow_mixed_lists(tensors)
    foreach.allow_masked_fill(tensors)
    torch._foreach_add_(tensors, torch._foreach_mul(tensors, 2))
    for tensor in tensors:
        tensor[tensor > 7] = -1
    assert [tensors[0].full_tensor().tolist(), tensors[1].tolist()] == [[0, 3, 6, -1]] * 2


def tied_layers():
    """Return a model, and its first layer. Its two weights are one."""
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4, bias=False))
    layer[2].weight = layer[0].weight
    return nn.Sequential(layer), layer


@on_cpu_ranks("hf", 3)
def test_fully_shards_state_is_found_and_removed():
    mesh, (model, layer) = init_device_mesh("cpu", (3,)), tied_layers()
    fully_shard(layer, mesh=mesh)
    assert [*map(fsdp.is_managed, (model, layer, layer[0]))] == [False, True, True]
    found = {(m, name): rest for m, name, *rest in fsdp.iter_params() if m in layer}
    group, index = found[layer[2], "weight"]
    assert found == {
        (layer[0], "weight"): [group, 0],
        (layer[0], "bias"): [group, 1],
        (layer[2], "weight"): [group, 0],
    }
    assert fsdp.param_groups(fully_shard.state(layer)) == [group]
    assert fsdp.sharded_param(group, index) is layer[0].weight
    assert fsdp.data_parallel_ndim(group) == 1
    assert fsdp.true_mesh(group, layer[0].weight) == layer[0].weight.device_mesh
    fsdp.detach_param(group, 1)
    bias = layer[0].bias = nn.Parameter(torch.ones(4))
    layer.unshard()
    assert (layer[0].bias is bias, type(layer[0].weight)) == (True, nn.Parameter)
    for module in layer.modules():
        fsdp.remove_state(module)
    assert type(layer) is nn.Sequential
    assert not any("fsdp" in key or "composable" in key for key in vars(layer))
    assert isinstance(fully_shard(layer, mesh=mesh), FSDPModule)


@on_cpu_ranks("hf", 3)
def test_fully_shard_queries_a_parameter_before_it_cuts_it():
    def shard(x):
        layer = nn.Linear(2, 2, bias=False)
        layer._parameters["weight"] = x
        fully_shard(layer, mesh=init_device_mesh("cpu", (3,)))

    for mode in (nullcontext(), torch.device("cpu")):
        with mode:
            seen = seen_by_override(shard, lambda name, f: (name, fsdp.is_sharding_param(f)))
        assert seen.index((fsdp.FIRST_QUERY, True)) < seen.index(("chunk", False))


class Recorder(fsdp_group.Observer):
    communicating = nullcontext

    def __init__(self):
        self.events = []

    def request_all_gather(self):
        self.events.append("gather")

    def request_reduce(self, used):
        self.events.append(used)
        return [True] * len(used)

    def after_unshard(self):
        self.events.append("gathered")

    def before_reshard(self):
        self.events.append("reshard")


def observed_layers():
    mesh, (model, layer), recorder = init_device_mesh("cpu", (3,)), tied_layers(), Recorder()
    group, root = (
        fsdp_group.ObservedGroup.install(fully_shard(each, mesh=mesh), recorder)
        for each in (layer, model)
    )
    root.init_root()
    return model, group, root, recorder.events


def assert_gradients_are(share, group):
    plain = tied_layers()[0]
    plain(leaf(4)).sum().backward()
    found = [param.grad.full_tensor() for param in group.sharded_params()]
    assert_close(found, [share * param.grad for param in plain.parameters()])


@on_cpu_ranks("hf", 3)
def test_an_observed_group_announces_each_collective_and_an_idle_rank_joins_it():
    model, group, root, events = observed_layers()
    assert (group.count(), root.count()) == (2, 0)
    assert list(group.iter_names(0)) == [(model[0][0], "weight"), (model[0][2], "weight")]
    if bm.rank() < 2:
        model(leaf(4)).sum().backward()
        assert events == [
            "gather",
            "gathered",
            "reshard",
            "gather",
            "gathered",
            [True] * 2,
            "reshard",
        ]
    else:
        group.join_all_gather()
        group.join_all_gather()
        group.join_reduce([True, True])
        assert (events, group.is_unsharded) == ([], False)
    assert_gradients_are(2 / 3, group)


@on_cpu_ranks("hf", 3)
def test_an_observed_group_is_gathered_and_reduced_by_hand():
    model, group, _, events = observed_layers()
    with torch.inference_mode():
        group.unshard()
        group.wait_for_unshard()
    weight, bias = group.unsharded_params()
    assert_close(weight, tied_layers()[1][0].weight)
    for rows, shard in group.iter_own_rows():
        assert_close(rows, shard)
    (3 * weight).sum().backward()
    group.post_backward()
    group.finalize_backward()
    assert events[-2:] == [[True, False], "reshard"]
    found = [param.grad.full_tensor() for param in model.parameters()]
    assert_close(found, [torch.full_like(weight, 3), torch.zeros_like(bias)])


@on_cpu_ranks("hf", 3)
def test_a_failed_pass_is_forgotten_and_earlier_gradients_stay():
    model, group, root, _ = observed_layers()

    def fail(*_):
        raise KeyError

    root.run(model[0], [leaf(4)], {}).sum().backward()
    with pytest.raises(KeyError):
        root.run(group.run, [fail, (), {}], {})
    assert group.is_unsharded
    root.reset_root()
    assert not group.is_unsharded
    model(leaf(4)).sum().backward()
    assert_gradients_are(2, group)

    (x := leaf(4)).register_hook(lambda _: (group.start_backward(), fail()))
    with pytest.raises(KeyError):
        x.sum().backward()
    assert group.is_unsharded
    group.drop_grads()
    root.reset_root()
    model(leaf(4)).sum().backward()
    assert_gradients_are(1, group)


@on_cpu_ranks("hf", 3)
def test_an_observed_group_gathers_in_other_dtypes_and_reduces_in_the_stored_one():
    model, group, _, _ = observed_layers()
    group.gather_in([torch.bfloat16, torch.float32])
    assert group.shard_lengths() == [2 * 4, 2]
    with torch.autocast("cpu", torch.bfloat16):
        model(leaf(4)).sum().backward()
    assert [param.dtype for param in group.unsharded_params()] == [torch.bfloat16, torch.float32]
    assert [param.grad.to_local().dtype for param in group.sharded_params()] == [torch.float32] * 2


def test_the_stack_shows_where_a_backward_pass_started():
    x, seen = leaf(), []
    x.register_hook(lambda _: seen.append(frames.backward_roots()))
    first, second = x.sum(), x.mean()
    first.backward()
    torch.autograd.grad([first, torch.autograd.graph.get_gradient_edge(second)], x, [first] * 2)
    assert seen == [[first.grad_fn], [first.grad_fn, second.grad_fn]]


def test_an_overflow_is_found_without_a_change_and_moves_the_scale():
    values, found = torch.tensor([1.0, 2.0]), torch.zeros(())
    scale, tracker = torch.tensor(8.0), torch.zeros((), dtype=torch.int32)
    amp.check_finite([values], found)
    assert (found, autograd.version(values), values.tolist()) == (0, 0, [1, 2])
    amp.update_scale(scale, tracker, found, 2.0, 0.25, 1)
    assert scale == 16
    amp.check_finite([values, values / 0], found)
    amp.update_scale(scale, tracker, found, 2.0, 0.25, 1)
    assert (found, scale) == (1, 4)


def test_a_schedule_tells_the_order_of_each_ranks_passes():
    first, _ = pipelining.list_actions("LoopedBFS", [0, 1, 0, 1], 2)
    assert first == [(0, "F")] * 2 + [(2, "F")] * 2 + [(2, "B")] * 2 + [(0, "B")] * 2
    for order in pipelining.list_actions("DualPipeV", [0, 1, 1, 0], 4):
        letters = [letter for _, letter in order]
        assert letters.count("F") == letters.count("B") + letters.count("I") == 2 * 4
        assert letters.count("I") == letters.count("W") > 0
    with pytest.raises(ValueError, match="microbatches"):
        pipelining.list_actions("DualPipeV", [0, 1, 1, 0], 3)
