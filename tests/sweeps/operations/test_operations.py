"""torch's own samples of each operation, with one operand at a time sharded or a pending sum.

An operation may raise, if it does so on every rank. It may never give another value or gradient.
"""

import logging
import random
from functools import cache
from itertools import islice

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import backendmap as bm
from tests.support.kernels import assert_same_outcome, in_one_process, in_the_global_view
from tests.support.placements import TERMS
from tests.support.ranks import on_ranks

SAMPLES, TRIALS = 8, 24
# Their results are not defined by the values of their operands alone.
UNDEFINED = ("empty", "as_strided", "resize", "sparse", "jiterator")


@cache
def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    found = {}
    for op in op_db:
        if any(word in op.name for word in UNDEFINED):
            continue
        if torch.int64 in op.supported_dtypes("cpu"):
            found[f"integer:{op.full_name}"] = op, op.op, torch.int64
        if torch.float64 in op.supported_dtypes("cpu"):
            found[f"float:{op.full_name}"] = op, op.op, torch.float64
            found[f"inference:{op.full_name}"] = op, op.op, torch.float64
            if op.inplace_variant:
                found[f"inplace:{op.full_name}"] = op, on_a_copy(op.inplace_variant), torch.float64
    return found


def on_a_copy(change):
    def call(first, *args, **kwargs):
        change(copy := first.clone(), *args, **kwargs)
        return copy

    return call


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", operations())


def cases(op, function, dtype):
    """Yield a kernel, its tensors, and what it gives in one process."""
    torch.manual_seed(0)
    samples = list(islice(op.sample_inputs(bm.device().type, dtype), 10 * SAMPLES))
    for sample in samples[:: max(1, len(samples) // SAMPLES)]:
        tree = sample.input, sample.args, sample.kwargs
        tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
        if not tensors or any(t.layout != torch.strided or t.numel() > 20_000 for t in tensors):
            continue

        def kernel(*given, tree=tree):
            rest = iter(given)
            first, args, kwargs = tree_map_only(torch.Tensor, lambda _: next(rest), tree)
            return function(first, *args, **kwargs)

        # With a gradient for as many of the operands as can have one.
        for count in (2, 1, 0) if torch.is_grad_enabled() else (0,):
            leaves = [
                t.contiguous().clone().requires_grad_(at < count and t.is_floating_point())
                for at, t in enumerate(tensors)
            ]
            try:
                expected = in_one_process(kernel, leaves)
            except Exception:
                continue
            yield kernel, leaves, expected
            break


def placements_of(tensors):
    for at, tensor in enumerate(tensors[:2]):
        summable = tensor.dtype != torch.bool and bool(tensor.isfinite().all())
        for placement in [*(f"S[{dim}]" for dim in range(tensor.ndim)), *["P"] * summable]:
            yield [placement if other == at else "R" for other in range(len(tensors))]


@on_ranks("hf", 3)
def test_no_operation_is_wrong_in_silence(name):
    # In inference mode, DTensor gets composite operations whole, and has other rules for them.
    with torch.inference_mode(name.startswith("inference:")):
        try_samples(name)


def try_samples(name):
    logging.disable(logging.WARNING)
    # These terms have an exact sum in any order, so ties stay ties.
    TERMS[3] = [-1, 1, 1]
    refused = set()
    trials = [
        (case, placements)
        for case in cases(*operations()[name])
        for placements in placements_of(case[1])
    ]
    chosen = random.Random(0).sample(trials, min(len(trials), TRIALS))
    for (kernel, tensors, expected), placements in chosen:
        try:
            found = in_the_global_view(kernel, tensors, placements)
        except Exception as error:
            found = None
            refused.add(str(error)[:80])
        assert bm.average(found is None).item() in (0, 1), refused
        if found is not None:
            assert_same_outcome(found, expected, placements)
    if refused and bm.rank() == 0:
        print(f"\n{name} raised: {refused}", flush=True)
