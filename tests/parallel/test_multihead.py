"""`nn.MultiheadAttention` and torch's Transformer layers under tensor parallelism."""

import copy
from itertools import product

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as recompute

import backendmap as bm
from backendmap import adapters, checkpoint
from backendmap.parallel import CPInput, ParallelPlan, ParamId, infer_plan, parallelize, verify
from tests.support.habits import assert_steps_alike, on_layouts
from tests.support.oracle import assert_same_gradients, assert_same_state
from tests.support.ranks import on_cpu_ranks, on_ranks
from tests.support.sequences import values

STYLE = "multihead_attention"


def randomized(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.to(bm.device(), torch.float64)


def attention(**options):
    torch.manual_seed(0)
    return randomized(nn.MultiheadAttention(10, 5, **options))


def masks(batch):
    """Each kind for 4 queries and 6 keys. No row is masked entirely."""
    by_head = values(5 * (batch or 1), 4, 6, seed=3)
    padding = values(*[batch] * bool(batch), 6, seed=4)
    causal = torch.ones(4, 6, dtype=torch.bool, device=bm.device()).triu(1)
    return [
        {},
        {"attn_mask": by_head[0]},
        {"attn_mask": by_head, "key_padding_mask": padding},
        {"attn_mask": (by_head > 0) & causal},
        {"attn_mask": causal, "is_causal": True},
        {"attn_mask": causal, "is_causal": True, "key_padding_mask": (padding > 0) & causal[0]},
    ]


def run(layer, inputs, given, **options):
    """The outputs, and the gradients of the inputs and of the masks."""
    leaves = {id(x): x.clone().requires_grad_() for x in inputs}
    given = {k: v.clone().requires_grad_() if is_float(v) else v for k, v in given.items()}
    outputs = layer(*(leaves[id(x)] for x in inputs), **given, **options)
    sum(each.sin().sum() for each in outputs if each is not None).backward()
    return outputs, [x.grad for x in (*leaves.values(), *filter(is_float, given.values()))]


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


LAYERS = [
    {},
    {"batch_first": True, "bias": False, "add_zero_attn": True},
    {"kdim": 7, "vdim": 3, "add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
]
WEIGHTS = [{"need_weights": False}, {}, {"average_attn_weights": False}]


@on_ranks("hf", 2, 3)
@pytest.mark.parametrize("options", LAYERS, ids=["packed", "batch first", "separate"])
def test_each_option_and_mask_gives_torchs_outputs_and_gradients(options):
    plain = attention(**options)
    model = parallelize(copy.deepcopy(plain), tp=bm.world_size(), plan={"": STYLE})
    assert model.out_proj.weight.shape[1] < 10
    for batch in (3, None):

        def tokens(length, width, seed, batch=batch):
            sizes = [batch, length] if plain.batch_first else [length, batch]
            return values(*filter(None, sizes), width, seed=seed)

        query, key = tokens(4, 10, 0), tokens(6, plain.kdim, 1)
        value = key if "vdim" not in options else tokens(6, 3, 2)
        cases = [((query, key, value), *case) for case in product(masks(batch), WEIGHTS)]
        cases += [((query,) * 3, {}, {})] * ("vdim" not in options)
        for inputs, given, weights in cases:
            assert_close(run(model, inputs, given, **weights), run(plain, inputs, given, **weights))
    assert_same_gradients(model, plain)


@on_cpu_ranks("hf", 2)
def test_each_head_has_its_own_dropout_which_a_checkpoint_repeats():
    torch.manual_seed(0)
    model = parallelize(nn.MultiheadAttention(8, 2, dropout=0.5), tp=2)
    x = torch.randn(9, 2, 8, requires_grad=True)
    _, weights = model(x, x, x, average_attn_weights=False)
    kept = weights != 0
    assert 0.35 < kept.float().mean() < 0.65
    assert 0.35 < (kept[:, 0] == kept[:, 1]).float().mean() < 0.65
    assert not kept.equal(model(x, x, x, average_attn_weights=False)[1] != 0)
    gradients = []
    for call in (model, lambda *inputs: recompute(model, *inputs, use_reentrant=False)):
        torch.manual_seed(1)
        gradients += torch.autograd.grad(call(x, x, x)[0].square().sum(), x)
    assert_close(*gradients)
    assert_close(bm.average(number := torch.rand(())), number)


class Translator(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(13, 12), nn.Linear(12, 13)
        self.core = nn.Transformer(12, 6, 2, 1, 7, dropout=0.0, batch_first=True, **options)
        randomized(self)

    def forward(self, ids):
        x, padding = self.embed(ids), torch.arange(5, device=ids.device) > ids[:, :1] % 4 + 1
        causal = torch.ones(5, 5, dtype=torch.bool, device=ids.device).triu(1)
        # Without memory_key_padding_mask, the decoder reads the padded positions too.
        return self.head(self.core(x, x.flip(1), tgt_mask=causal, src_key_padding_mask=padding))


def translation_loss(model, ids, _):
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


IDS = torch.arange(15).view(3, 5) % 13


@on_layouts("tp", {"tp": 2, "dp": 2})
def test_a_transformer_trains_evaluates_and_converts_back(layout, tmp_path):
    plain, ids = Translator(), IDS.to(bm.device())
    model = parallelize(copy.deepcopy(plain), example_inputs={"ids": ids}, **layout)
    assert_steps_alike(model, plain, translation_loss)
    # Where torch takes its fused kernels, and leaves zeros at the padded positions.
    with torch.no_grad():
        assert_close(model.eval()(ids), plain.eval()(ids))
    assert_close(model(ids), plain(ids))
    checkpoint.save(tmp_path / "saved", model)
    checkpoint.load(tmp_path / "saved", other := Translator())
    assert_same_state(other, plain)
    empty = parallelize(Translator().to("meta"), example_inputs={"ids": ids}, **layout)
    checkpoint.load(tmp_path / "saved", empty)
    with torch.no_grad():
        assert_close(copy.deepcopy(empty).eval()(ids), plain(ids))
    with torch.no_grad():
        assert_close(bm.convert(model, to="hf")(ids), plain(ids), rtol=0, atol=1e-12)


class Pooling(nn.TransformerEncoder):
    def forward(self, x, padding):
        return super().forward(x * 2, src_key_padding_mask=padding).mean(1)


class Looping(nn.TransformerEncoder):
    def forward(self, x, padding):
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        return x.mean(1)


@pytest.mark.thorough
@on_ranks("hf", 2)
@pytest.mark.parametrize("cls", [Pooling, Looping])
def test_a_subclass_of_the_encoder_has_zeros_only_where_torch_leaves_them(cls):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(12, 4, 7, batch_first=True)
    plain = randomized(cls(layer, 2, nn.LayerNorm(12))).eval()
    inputs = {"x": values(3, 5, 12), "padding": (IDS % 5 > IDS // 5 + 1).to(bm.device())}
    model = parallelize(copy.deepcopy(plain), tp=2, example_inputs=inputs)
    assert model.layers[0].self_attn.in_proj_weight.numel() < 3 * 12 * 12
    with torch.no_grad():
        assert_close(model(**inputs), plain(**inputs))
    assert_close(model(**inputs), plain(**inputs))


@on_layouts("tp", backends=["hf"])
def test_a_transformer_trains_with_sequence_and_loss_parallelism(layout):
    plain, options = Translator(), {"sequence_parallel": True, "loss_parallel": True}
    model = parallelize(copy.deepcopy(plain), example_inputs={"ids": IDS}, **layout, **options)
    assert_steps_alike(model, plain, translation_loss)


@pytest.mark.thorough
@on_layouts("tp")
def test_adapters_and_mixed_precision_follow_the_heads(layout):
    plain = adapters.add_lora(
        Translator(), [], r=2, target_parameters=["multihead_attn.in_proj_weight"], seed=0
    )
    model = parallelize(copy.deepcopy(plain), example_inputs={"ids": IDS}, **layout)
    assert_steps_alike(model, plain, translation_loss)

    plain, ids, options = Translator().float(), IDS.to(bm.device()), {"precision": "bf16-mixed"}
    model = parallelize(copy.deepcopy(plain), example_inputs={"ids": ids}, **layout, **options)
    exact = plain(ids)
    with torch.autocast(bm.device().type, torch.bfloat16):
        alone = plain(ids)
    found = model(ids)
    assert 0 < (found - exact).norm() < 2 * (alone - exact).norm()
    found.sum().backward()


@pytest.mark.thorough
@on_cpu_ranks("hf", 2)
def test_a_compiled_layer_gives_the_same_gradients():
    plain, x = attention(batch_first=True), values(3, 4, 10)
    model = parallelize(copy.deepcopy(plain), tp=2)
    model.compile(backend="aot_eager")
    given = {"attn_mask": values(15, 4, 4)}
    assert_close(run(model, (x,) * 3, given), run(plain, (x,) * 3, given))
    assert_same_gradients(model, plain)


@on_layouts({"tp": 2, "cp": 2}, backends=["hf"])
def test_an_encoder_layer_runs_on_shards_of_the_sequence(layout):
    torch.manual_seed(0)
    plain = randomized(nn.TransformerEncoderLayer(12, 3, 7, dropout=0.0, batch_first=True))
    plan = ParallelPlan(cp_plan={"": {ParamId("src"): CPInput(1)}})
    model, x = parallelize(copy.deepcopy(plain), plan=plan, **layout), values(2, 9, 12)
    assert_close(*(run(lambda x, m=each: [m(x)], [x], {}) for each in (model, plain)))
    assert_same_gradients(model, plain)


def test_an_inferred_plan_names_the_layers_and_is_verified(tmp_path):
    model = Translator().cpu()
    plan = infer_plan(model, {"ids": IDS})
    assert {name for name, style in plan.tp_plan.items() if style == STYLE} == {
        "core.encoder.layers.*.self_attn",
        "core.decoder.layers.0.self_attn",
        "core.decoder.layers.0.multihead_attn",
    }
    assert not plan.replicated
    plan.save(tmp_path / "plan.json")
    report = verify(model, {"ids": IDS}, tp=4, plan=tmp_path / "plan.json")
    assert report.ok, report
    assert report.sharded_share > 0.9


class Scaled(nn.MultiheadAttention):
    def forward(self, query, key, value):
        return super().forward(query, key, value)[0] * self.in_proj_weight.norm()


class Holder(nn.Module):
    def __init__(self, layer, use=lambda _: 0):
        super().__init__()
        self.layer, self.use = layer, use

    def forward(self, x):
        return self.layer(x, x, x)[0] + self.use(self.layer)


def test_a_layer_that_cannot_be_sharded_stays_whole_for_a_reason():
    models = {
        "forward pass is not that of": Holder(Scaled(8, 2)),
        "used outside": Holder(nn.MultiheadAttention(8, 2), lambda m: m.in_proj_bias[:8]),
        "1 heads, which is too few": Holder(nn.MultiheadAttention(8, 1)),
    }
    for reason, model in models.items():
        assert reason in infer_plan(model).replicated["layer"]
        report = verify(model, plan={"layer": STYLE})
        assert report.ok if "too few" in reason else reason in report.cause
    with pytest.raises(ValueError, match=f'found a MultiheadAttention. Use "{STYLE}"'):
        verify(model, plan={"layer": "column"})


@on_cpu_ranks("hf", 2)
def test_a_wrong_mask_is_refused_by_name():
    model, x = parallelize(attention(), tp=2), values(4, 3, 10)
    with pytest.raises(RuntimeError, match=r"attn_mask of shape \(4, 4\) or \(15, 4, 4\)"):
        model(x, x, x, attn_mask=values(3, 4, 4))
    with pytest.raises(RuntimeError, match=r"key_padding_mask of shape \(3, 4\)"):
        model(x, x, x, key_padding_mask=values(1, 4))
    with pytest.raises(RuntimeError, match="Pass attn_mask too"):
        model(x, x, x, is_causal=True)


@pytest.mark.thorough
@on_layouts("tp", backends=["hf"])
@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_adapters_of_peft_follow_the_heads(layout, is_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=2,
            target_modules=["self_attn"],
            modules_to_save=["multihead_attn"],
            init_lora_weights=False,
        )
        return peft.get_peft_model(model, config)

    def shard(model):
        return parallelize(model, example_inputs={"ids": IDS}, **layout)

    plain = adapt(Translator())
    model = shard(adapt(Translator())) if is_first else adapt(shard(Translator()))
    ids = IDS.to(bm.device())
    assert_close(loss := translation_loss(model, ids, 0), translation_loss(plain, ids, 0))
    loss.backward()
    # By differences, since PEFT's own backward pass reads out_proj's weight after unmerging it.
    for name in ("self_attn.lora_A", "self_attn.base_layer.out_proj.lora_B"):
        path = f"base_model.model.core.encoder.layers.0.{name}.default.weight"
        weight, losses = plain.get_parameter(path).detach(), []
        for step in (1e-6, -2e-6, 1e-6):
            weight[1, 1] += step
            losses.append(translation_loss(plain, ids, 0).detach())
        assert_close(model.get_parameter(path).grad[1, 1], (losses[0] - losses[1]) / 2e-6)
    assert_same_state(merged := model.merge_and_unload(), plain := plain.merge_and_unload())
    assert_close(merged(ids), plain(ids))
