"""A split model beside the plain one."""

import copy
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import backendmap as bm
from backendmap.parallel import verify
from tests.support.oracle import assert_same_gradients, assert_same_state
from tests.support.planning import parallelize


def pair(plain, tp=None, **options):
    tp = tp or bm.world_size()
    return parallelize(copy.deepcopy(plain), tp=tp, dp=bm.world_size() // tp, **options), plain


def assert_parallel_alike(plain, inputs, plan=None, *, tp=1, cp=1, tolerance=1e-12, **options):
    """Outputs and all gradients on these ranks are plain torch's, and `verify` says so too."""
    plain.zero_grad()
    model = parallelize(copy.deepcopy(plain), tp, cp, 1, plan, inputs, **options)
    found, expected = (_outputs_and_input_gradients(each, inputs) for each in (model, plain))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, **_within(tolerance, [theirs]))
    gradients = [parameter.grad for parameter in plain.parameters()]
    assert_same_gradients(model, plain, **_within(tolerance, gradients))
    if bm.rank() == 0:
        report = verify(plain, inputs, tp, plan, cp=cp, tolerance=tolerance, **options)
        assert report.ok, report
    return model


def _within(tolerance, tensors):
    sizes = [t.abs().max().item() for t in tensors if t is not None and t.numel()]
    return {"rtol": 0, "atol": tolerance * max(sizes, default=0)}


def _outputs_and_input_gradients(model, inputs):
    leaves = {
        name: value.clone().requires_grad_()
        for name, value in inputs.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }
    result = model(**inputs | {name: leaf.clone() for name, leaf in leaves.items()})
    result = vars(result) if isinstance(result, SimpleNamespace) else result
    outputs = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
    assert outputs
    torch.manual_seed(0)
    ends = [torch.view_as_real(out) if out.is_complex() else out for out in outputs]
    sum((end * torch.randn(end.shape).to(end)).sum() for end in ends).backward()
    return [*outputs, *(leaf.grad for leaf in leaves.values())]


def held_share(model, plain):
    """The share of the parameters that this rank holds."""
    held, full = (sum(p.numel() for p in each.parameters()) for each in (model, plain))
    return held / full


def of_all(tensor):
    found = [torch.empty_like(tensor) for _ in range(bm.world_size())]
    dist.all_gather(found, tensor.detach().contiguous())
    return found


def same_batch(rows):
    return rows


def assert_replicas_generate_alike(plain, tp):
    """The first replica ends its sequence at once, and the others go on."""
    model = pair(plain, tp)[0]
    replica = bm.rank() // tp
    ids = torch.arange(5, 12, device=bm.device())[None] + replica
    options = {"max_new_tokens": 5, "pad_token_id": 0, "eos_token_id": None}
    if replica == 0:
        options["eos_token_id"] = int(plain.generate(ids, **options)[0, -5])
    for way in ({}, {"num_beams": 2}):
        assert torch.equal(*(each.generate(ids, **options, **way) for each in (model, plain)))
    for each in (model, plain):
        each(ids, labels=ids).loss.backward()
    assert_same_state(model, plain)
