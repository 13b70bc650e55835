"""Models, batches and comparisons for pipelines and `forward_backward`."""

import copy

import torch
from torch.testing import assert_close

import backendmap as bm
from backendmap.model import module_state, traversal
from backendmap.model.piece import same_views
from backendmap.parallel import parallelize
from tests.support.models import on_device
from tests.support.placements import local
from tests.support.trainers import VOCABULARY, tiny

ROWS = 5


def llama(layers=3, **settings):
    """In float64, with its embedding tied to its head."""
    settings = {"num_hidden_layers": layers, "tie_word_embeddings": True} | settings
    return tiny(**settings).to(bm.device(), torch.float64).train()


def sharded(plain, layout, **options):
    return parallelize(copy.deepcopy(plain), **layout, **options)


def lm_batch(seed=0, length=8, rows=ROWS, replicas=1):
    """Padded rows of all replicas, which differ in their number of labels."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (rows * replicas, length), generator=generator)
    lengths = torch.randint(3, length + 1, (len(ids), 1), generator=generator)
    mask = (torch.arange(length) < lengths).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return on_device(batch)


def own_rows(model, batch):
    dims = bm.parallel_dims(model)
    return {k: v.tensor_split(dims.size("dp"))[dims.rank("dp")] for k, v in batch.items()}


def loss_of(output):
    return output if torch.is_tensor(output) else output.loss


def assert_same_grads(model, plain, **tolerance):
    """Each weight that this rank holds has the plain model's gradient, and no other has one."""
    expected_grads = {n: p.grad for n, p in plain.named_parameters(remove_duplicate=False)}
    for ref in traversal.parameter_refs(model):
        piece, expected = ref.piece(), expected_grads[ref.path]
        boxes, gradient = (*piece.parts, *piece._copies), piece.tensor.grad
        if not boxes:
            assert gradient is None or not local(gradient).numel(), ref.path
            continue
        assert (gradient is None) == (expected is None), ref.path
        if expected is not None:
            views = (view for _, view in boxes)
            found = same_views(views, local(piece.tensor).detach(), local(gradient).detach())
            for (box, _), part in zip(boxes, found, strict=True):
                message = lambda text, name=ref.path: f"{name}: {text}"  # noqa: E731
                assert_close(part, expected[box.index], msg=message, **tolerance)


# transformers takes its norms and its loss in float32, whatever the model's dtype.
FLOAT32 = {"rtol": 1e-4, "atol": 1e-6}


def assert_step_alike(model, plain, batch, microbatches=2, tolerance=FLOAT32, **options):
    """`forward_backward` on this replica's rows does what one pass over the whole batch does."""
    loss_fn = options.get("loss_fn")
    inputs = {k: v for k, v in batch.items() if loss_fn is None or k != "labels"}
    expected = loss_fn(plain(**inputs), batch) if loss_fn else loss_of(plain(**inputs))
    expected.backward()
    found = bm.forward_backward(model, own_rows(model, batch), microbatches, **options)
    assert_close(found, expected.detach(), check_dtype=False, **tolerance)
    assert_same_grads(model, plain, **tolerance)


def train(model, optimizers, seeds, clip=None):
    """Take a step for each seed, on 4 rows in all. A plain model runs as in one process."""
    for seed in seeds:
        batch = lm_batch(seed, rows=4 if bm.world_size() < 8 else 8)
        if module_state.get_dims(model) is None:
            loss_of(model(**batch)).backward()
        else:
            bm.forward_backward(model, own_rows(model, batch), 2)
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
