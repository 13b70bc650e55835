"""Adapters on real ranks, against torch alone in one process."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.layout import device_mesh
from backendmap.parallel import verify
from tests.support import adapted, handwritten, models, saved
from tests.support.oracle import assert_descends_alike, assert_same_state, replica_share
from tests.support.pairs import of_all, same_batch
from tests.support.planning import parallelize
from tests.support.ranks import on_ranks

ADD = {"lora": adapted.add_lora, "bitfit": adapters.add_bitfit}
ORDERS = pytest.mark.parametrize("order", ["before", "after"])
KINDS = pytest.mark.parametrize("kind", ADD)


def made(reference, add, order, **sizes):
    model = copy.deepcopy(reference)
    return (
        parallelize(add(model), **sizes) if order == "before" else add(parallelize(model, **sizes))
    )


def assert_transformer_trains_alike(name, add, order, tp=1, cp=1, dp=1, make=adapted.by_torch):
    reference = models.transformer(name)
    model = made(reference, add, order, tp=tp, cp=cp, dp=dp)
    adapted.assert_trains_alike(
        model, reference, models.transformer_loss, replica_share(tp * cp), make
    )
    return model, reference


@on_ranks("hf", 3)
@ORDERS
@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "lora"), ("llama", "bitfit"), ("gpt2", "lora")]
)
def test_tensor_parallel_layers_take_adapters(name, kind, order):
    """The Llama's KV head is replicated and its LM head sharded. GPT-2 fuses and transposes."""
    add = {**ADD, "lora": lambda model: adapted.add_lora(model, ["linear", "embedding"])}[kind]
    assert_transformer_trains_alike(name, add, order, tp=3)


@on_ranks("hf", 2)
@pytest.mark.parametrize("block", ["latent", "grouped"])
def test_columns_that_feed_columns_take_adapters(block):
    reference = handwritten.model(block)
    model = made(
        reference, adapted.add_lora, "after", tp=2, example_inputs={"ids": models.batch(0)}
    )
    adapted.assert_trains_alike(model, reference, share=same_batch)


class Relative(nn.Module):
    """All heads look their distances up in one table."""

    def __init__(self):
        super().__init__()
        self.q, self.v, self.o = (nn.Linear(handwritten.WIDTH, handwritten.WIDTH) for _ in range(3))
        self.distances = nn.Embedding(3, 2)

    def forward(self, x):
        q, v = (layer(x).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (self.q, self.v))
        places = torch.arange(x.shape[1], device=x.device)
        table = self.distances((places[:, None] - places).sign() + 1)
        weights = torch.einsum("bhld,lrd->bhlr", q, table).softmax(-1)
        return self.o((weights @ v).transpose(1, 2).flatten(2))


@on_ranks("hf", 2)
@ORDERS
def test_an_adapter_that_the_heads_share_gets_the_gradient_of_all(order):
    def add(model):
        return adapted.add_lora(model, "distances")

    reference = handwritten.model(Relative)
    model = made(reference, add, order, tp=2, example_inputs={"ids": models.batch(0)})
    assert len(model.layers[0].q.weight) < handwritten.WIDTH
    adapted.assert_trains_alike(model, reference, share=same_batch)


@on_ranks("hf", 2)
def test_an_embedding_that_is_sharded_by_heads_takes_a_lora():
    def add(model):
        return adapted.add_lora(model, "relative_attention_bias")

    assert_transformer_trains_alike("t5", add, "after", tp=2)


@on_ranks("hf", 2)
def test_under_fsdp_an_adapter_may_differ_in_dtype_and_be_unfrozen_later():
    model = adapters.add_bitfit(adapted.add_lora(models.net().bfloat16(), "up"))
    model = parallelize(adapted.stirred(model).requires_grad_(False), dp=2).requires_grad_()
    models.net_loss(model, models.mine(models.batch(0))).backward()
    gradient = model.layers[0].up.lora_A.grad
    assert gradient.any()
    assert_close(*of_all(gradient), rtol=0, atol=0)
    models.net_loss(adapters.merge(model), models.batch(0)).backward()


@on_ranks("hf", 4)
@pytest.mark.parametrize(
    ("order", "sizes"),
    [("before", "tp dp"), ("after", "tp dp"), ("after", "tp cp"), ("after", "cp dp")],
)
def test_they_compose_with_data_and_context_parallelism(order, sizes):
    assert_transformer_trains_alike(
        "llama", adapted.add_lora, order, **dict.fromkeys(sizes.split(), 2)
    )


@on_ranks("hf", 2)
@ORDERS
@KINDS
def test_under_fsdp_they_train_with_torchs_optimizer_save_in_full_and_unload(tmp_path, kind, order):
    model = made(reference := models.net(), ADD[kind], order, dp=2)
    adapted.assert_trains_alike(model, reference, make=adapted.by_torch)
    adapters.save(model, tmp_path)
    assert all(
        value.numel() for value in load_file(tmp_path / "adapter_model.safetensors").values()
    )
    expected = reference(models.batch(0))
    assert_close(adapters.load(models.net(), tmp_path)(models.batch(0)), expected)
    with torch.no_grad():  # The root stays gathered after this.
        model(models.batch(0))
    assert_descends_alike(adapters.remove(model), base := models.net())
    adapted.assert_trains_alike(ADD[kind](model), base)


@on_ranks("hf", 2)
@ORDERS
@pytest.mark.filterwarnings("ignore:.*architecture lacks")
def test_a_merged_model_is_the_same_model_and_trains_on(order):
    def add(model):
        return adapters.add_bitfit(adapted.add_lora(model, "all-linear"))

    model = adapted.stirred(made(reference := models.transformer("llama"), add, order, tp=2))
    expected = model(models.batch(0)).logits
    assert_close(adapters.merge(model)(models.batch(0)).logits, expected)
    adapted.follow(model, reference)
    assert_descends_alike(model, reference, models.transformer_loss, share=same_batch)
    assert_close(*(each(models.batch(0)).logits for each in (bm.convert(model, "hf"), reference)))


@on_ranks("hf", 2, 3)
def test_a_seed_gives_one_adapter_at_any_world_size():
    torch.manual_seed(5)
    expected = adapters.add_lora(copy.deepcopy(reference := models.net()), "up", seed=5)
    model = adapters.add_lora(parallelize(reference, dp=bm.world_size()), "up", seed=5)
    assert_same_state(model, expected, rtol=0, atol=0)
    assert not torch.equal(expected.layers[0].up.lora_A, expected.layers[1].up.lora_A)
    # Without a seed, rank 0's generator counts.
    alone, sharded = models.net(), parallelize(models.net(), dp=bm.world_size())
    for each, seed in ((alone, 0), (sharded, bm.rank())):
        torch.manual_seed(seed)
        adapters.add_lora(each, "up")
    assert_same_state(sharded, alone, rtol=0, atol=0)


@on_ranks("hf", 3)
def test_dropout_keeps_the_ranks_in_step():
    """They hold 10, 10 and 9 of the MLP's features."""
    reference = adapted.stirred(adapted.add_lora(models.transformer("llama"), dropout=0.5))
    model = parallelize(copy.deepcopy(reference), tp=3).train()
    losses = [models.transformer_loss(model, models.batch(0)) for _ in range(2)]
    losses[0].backward()
    assert losses[0] != losses[1]
    for value in (torch.stack(losses), *(p.grad for p in model.parameters() if p.requires_grad)):
        assert_close(*of_all(value)[::2], rtol=0, atol=0)
    assert_close(*(models.transformer_loss(m, models.batch(0)) for m in (model.eval(), reference)))


def test_verify_runs_the_adapters():
    model = adapted.stirred(adapters.add_bitfit(adapted.add_lora(models.transformer("llama"))))
    report = verify(model, {"input_ids": models.batch(0)}, tp=2)
    assert report.ok, report


@on_ranks("hf", 2)
def test_a_checkpoint_resumes_an_adapter(tmp_path):
    def build():
        return adapted.stirred(adapted.add_lora(models.net()))

    saved.assert_resumes(tmp_path, build, lambda model: parallelize(model, dp=2))


@on_ranks("hf", 2)
def test_what_cannot_follow_is_refused():
    with pytest.raises(NotImplementedError, match=r"DDP cannot follow.*model\.module"):
        adapted.add_lora(nn.parallel.DistributedDataParallel(models.net()))
    mesh = bm.torch_mesh(device_mesh((2,)))
    with pytest.raises(ValueError, match="sharded with DTensor"):
        adapted.add_lora(parallelize_module(nn.Linear(2, 2), mesh, ColwiseParallel()))
    model = parallelize(models.net(), dp=2)
    with pytest.raises(ValueError, match="'uo' matches no layer"):
        adapted.add_lora(model, ["up", "uo"][bm.rank()])
    assert_descends_alike(model, models.net())
