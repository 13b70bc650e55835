"""Under `ep` each rank stores its own experts, and all else sees the logical model."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import backendmap as bm
from backendmap import checkpoint
from backendmap.checkpoint.io.reader import FileReader
from backendmap.model.storage import to_local
from backendmap.optim.precision import find_scaler, step_was_skipped
from backendmap.parallel import parallelize
from backendmap.parallel.expert.layer import ExpertLayer
from backendmap.parallel.expert.placement import check_placement
from tests.integrations.test_pretrained import EXACT, assert_saves_alike, load, rewrite
from tests.support import mixtures, models, precision
from tests.support.habits import assert_steps_alike, backward_alike, lm_loss, sgd, sharded
from tests.support.oracle import assert_layouts_are_true, assert_same_state
from tests.support.placements import local
from tests.support.ranks import on_ranks
from tests.support.saved import on_first_rank

# The experts are sharded over two replicas; have one each; and are whole on two.
SHARDED, SINGLE, COPIED = "dp=4 ep=2", "dp=4 ep=4", "dp=4 ep=2 dp_replicate=2"
WITH_TP, TP_ALONE = "tp=2 dp=2 ep=2", "tp=4 ep=2"
WITH_CP, CP_ALONE = "cp=2 dp=2 ep=2", "cp=2 tp=2 ep=4"
# The four replicas of an expert hold two copies of it, and the three hold one.
HYBRID, ODD_REPLICAS = "dp=8 ep=2 dp_replicate=2", "dp=6 ep=2 dp_replicate=2"
FUSED, LISTED = "model.layers.0.mlp.experts.down_proj", "model.layers.1.mlp.experts.2.up.weight"


def on_layouts(hf=(), bmt=(), quick=()):
    """Run a test with these layouts. Only the first of a `quick` backend is not thorough."""
    cases = {"hf": [f"hf {each}" for each in hf], "bmt": [f"bmt {each}" for each in bmt]}
    default = [cases[backend].pop(0) for backend in quick]
    return mixtures.on_ep(*default, thorough=[*cases["hf"], *cases["bmt"]])


class Expert(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 5), nn.Linear(5, width)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Listed(nn.Module):
    """A list of four experts, of which the last is never chosen."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 3)
        self.experts = nn.ModuleList(Expert(width) for _ in range(4))

    def forward(self, hidden):
        x = hidden.flatten(0, 1)
        weights, chosen = self.router(x).softmax(-1).topk(2)
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            if len(tokens):
                served = expert(x[tokens]) * weights[tokens, slots, None]
                output = output.index_add(0, tokens, served.to(x.dtype))
        return output.view_as(hidden)


def mixtral(experts=5, layers=1, dtype=torch.float64, **settings):
    sizes = {"num_local_experts": experts, "num_hidden_layers": layers, "intermediate_size": 7}
    return mixtures.mixture(dtype=dtype, **sizes | settings)


def mixture(layout=()):
    """Its layers have 5 fused experts, a list of 4, and 2 fused ones. Under cp there is no list."""
    model = mixtral(layers=3)
    model.model.layers[2].mlp = mixtral(experts=2).model.layers[0].mlp
    if "cp" not in layout:
        model.model.layers[1].mlp = Listed(16).to(bm.device(), torch.float64)
    return model


def torchs_clipping(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)


def both(model, plain, cls, **options):
    return [bm.optimizer(model, cls, **options), cls(plain.parameters(), **options)]


@on_layouts(
    [SHARDED, SINGLE, COPIED, WITH_TP, TP_ALONE, WITH_CP, CP_ALONE],
    [SHARDED, SINGLE, COPIED, WITH_TP, WITH_CP],
    quick=["hf", "bmt"],
)
def test_uneven_and_empty_shares_train_as_one_process(layout):
    model = sharded(plain := mixture(layout), **layout)
    assert_layouts_are_true(model, plain)
    backward_alike(model, plain, 2)  # It accumulates into the first step.
    assert_close(bm.clip_grad_norm_(model, 0.5), nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
    assert_steps_alike(model, plain, before_step=torchs_clipping, steps=1)
    optimizers = both(model, plain, torch.optim.AdamW, foreach=True)
    assert_steps_alike(model, plain, optimizers=optimizers, steps=1)
    assert_same_state(bm.convert(model, to="hf"), plain)
    assert_close(model(models.batch(0)).logits, plain(models.batch(0)).logits)


@on_layouts([SHARDED, COPIED], [SHARDED], quick=["hf"])
def test_a_rank_stores_its_own_experts_and_reads_and_writes_all(layout):
    model, ep = sharded(plain := mixture(), **layout), layout["ep"]
    stored = {name: local(param).numel() for name, param in model.named_parameters()}
    copies = layout.get("dp_replicate", 1)
    assert bm.average(stored[FUSED]) * 4 == copies * 5 * 16 * 7
    assert stored[LISTED] == (5 * 16 if bm.rank() % ep == ep // 2 else 0)
    assert bm.describe(model.model.layers[1].mlp.experts[2].up).shapes["weight"] == (5, 16)
    for name in (FUSED, LISTED):
        values = torch.rand_like(plain.get_parameter(name))
        bm.write(model, name, values)
        assert_close(bm.read(model, name), values)
    is_native = bm.detect(model) == "hf"
    (nn.Module.load_state_dict if is_native else bm.load_full_state_dict)(model, plain.state_dict())
    assert_same_state(model, plain)


@on_layouts([HYBRID, ODD_REPLICAS], [HYBRID])
def test_each_copy_of_the_experts_is_sharded_over_its_own_replicas(layout):
    model = sharded(plain := mixtral(), **layout)
    stored = bm.average(local(dict(model.named_parameters())[FUSED]).numel()) * layout["dp"]
    assert round(float(stored)) == {8: 2, 6: 1}[layout["dp"]] * 5 * 16 * 7
    optimizers = sgd(model, plain)
    for step in range(2):
        ids = models.batch(step)[: layout["dp"]]
        lm_loss(model, ids[bm.rank(), None]).backward()
        lm_loss(plain, ids).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert_same_state(model, plain)


@on_layouts(["tp=3 ep=3"], quick=["hf"])
def test_a_checkpoint_takes_the_next_step_under_another_layout(layout, tmp_path):
    theirs = torch.optim.AdamW((plain := mixture()).parameters())
    for step, sizes in enumerate([layout, {"tp": 3}]):
        model = sharded(mixture(), **sizes)
        ours = bm.optimizer(model, torch.optim.AdamW)
        if step:
            checkpoint.load(tmp_path, model, ours)
        assert_steps_alike(model, plain, optimizers=[ours, theirs], steps=1)
        checkpoint.save(tmp_path, model, ours)


def take_a_step(folder, layout, steps_before):
    theirs = torch.optim.AdamW((plain := mixture()).parameters())
    model = parallelize(mixture(), **layout)
    ours = bm.optimizer(model, torch.optim.AdamW)
    for _ in range(steps_before):
        lm_loss(plain, models.batch(0)).backward()
        theirs.step()
        theirs.zero_grad()
    if steps_before:
        checkpoint.load(folder, model, ours)
    assert_steps_alike(model, plain, optimizers=[ours, theirs], steps=1)
    checkpoint.save(folder, model, ours)


@pytest.mark.thorough
def test_a_checkpoint_moves_between_backends_and_numbers_of_ranks(tmp_path):
    runs = [("hf", 2, {"dp": 2, "ep": 2}), ("hf", 3, {"tp": 3})]
    runs += [(backend, 4, {"dp": 4, "ep": 2}) for backend in ("bmt", "hf")]
    for step, (backend, size, layout) in enumerate(runs):
        bm.launch(take_a_step, size, args=(tmp_path, layout, step), backend=backend, device="cpu")
        files = map(load_file, tmp_path.glob("*.safetensors"))
        weights = (t for file in files for key, t in file.items() if key.startswith("model/"))
        assert sum(map(torch.numel, weights)) == mixture().num_parameters()


@on_layouts([SHARDED, TP_ALONE], [SHARDED])
def test_a_deep_copy_trains_on_its_own(layout):
    model = sharded(plain := mixture(), **layout)
    assert_steps_alike(copy.deepcopy(model), copy.deepcopy(plain))
    assert_steps_alike(model, plain, optimizers=both(model, plain, torch.optim.AdamW, fused=True))


@on_layouts([SHARDED], [SHARDED])
def test_optimizers_that_need_full_tensors_get_them(layout, tmp_path):
    model = sharded(plain := mixture(), **layout)
    optimizers = both(model, plain, torch.optim.Adafactor)
    assert_steps_alike(model, plain, optimizers=optimizers, steps=1)
    checkpoint.save(tmp_path, model, optimizers[0])
    optimizers[0] = bm.optimizer(model, torch.optim.Adafactor)
    checkpoint.load(tmp_path, model, optimizers[0])
    assert_steps_alike(model, plain, optimizers=optimizers, steps=1)
    ours, theirs = ([dict(each.named_parameters())[LISTED]] for each in (model, plain))
    muons = [bm.optimizer(model, torch.optim.Muon, params=ours), torch.optim.Muon(theirs)]
    assert_steps_alike(model, plain, optimizers=muons, steps=1)
    with pytest.raises(ValueError, match="LBFGS may depend on a weight's shape"):
        bm.optimizer(model, torch.optim.LBFGS, params=ours)


@on_layouts([SHARDED, TP_ALONE], [SHARDED])
def test_an_optimizer_and_hooks_follow_the_experts(layout):
    model, plain = mixture(), mixture()
    optimizers = sgd(model, plain)
    for each in (model, plain):
        for name in (FUSED, LISTED):
            each.get_parameter(name).register_hook(lambda grad: grad / grad.norm())
    model = parallelize(model, **layout)
    for each in (model, plain):
        late = dict(each.named_parameters())[LISTED.replace("up", "down")]
        late.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    backward_alike(model, plain, 2)
    assert_steps_alike(model, plain, optimizers=optimizers)


@on_layouts([SHARDED, TP_ALONE], [SHARDED])
@pytest.mark.parametrize("has_late_hook", [False, True])
def test_one_experts_hooks_run_in_order_on_the_gradient_of_each_pass(layout, has_late_hook):
    model, plain = mixture(), mixture()
    for each in (model, plain):
        each.get_parameter(LISTED).register_hook(lambda grad: grad / grad.norm())
    model = parallelize(model, **layout)
    for each in (model, plain) if has_late_hook else ():
        dict(each.named_parameters())[LISTED].register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    backward_alike(model, plain, 2)
    assert_steps_alike(model, plain, steps=1)


@on_layouts([SHARDED, TP_ALONE])
def test_a_penalty_on_the_experts_has_the_full_value_and_gradient(layout):
    def penalty(model, _, replica):
        params = dict(model.named_parameters())
        return (1 + replica) * (params[FUSED].square().sum() + params[LISTED].norm()) / 100

    def loss(model, ids, replica):
        return lm_loss(model, ids) + penalty(model, ids, replica)

    model = sharded(plain := mixture(), **layout)
    assert_steps_alike(model, plain, penalty, steps=1)
    assert_steps_alike(model, plain, loss, steps=1)


@on_layouts(["cp=2 ep=2", "cp=4 ep=2", TP_ALONE, COPIED])
@pytest.mark.parametrize("case", ["no hook", "hook", "hook and reentrant checkpoints"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_late_hook_gets_the_whole_gradient_of_a_penalty_on_an_idle_expert(layout, case):
    def loss(model, ids, replica):
        weights = [p for name, p in model.named_parameters() if ".experts." in name]
        return lm_loss(model, ids[:1, :2]) + sum(p.square().sum() for p in weights) / 100

    model = sharded(plain := mixture().train(), **layout)
    if "reentrant" in case:  # The plain model would run a hook on each part of the gradient.
        model.gradient_checkpointing_enable({"use_reentrant": True})
    for each in (model, plain) if case != "no hook" else ():
        for name, param in each.named_parameters():
            if ".experts." in name:
                param.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    assert_steps_alike(model, plain, loss)


@on_layouts([SHARDED])
def test_a_penalty_on_frozen_experts_names_them_and_the_cure(layout):
    params = dict(sharded(mixture(), **layout).named_parameters())
    trained = params["lm_head.weight"].square().sum()
    for name in (FUSED, LISTED):
        frozen = params[name].requires_grad_(False).square().sum()
        for terms in ([trained, frozen], [frozen, trained]):
            with pytest.raises(NotImplementedError, match=f"{name} is sharded.*leave out frozen"):
                sum(terms)


@on_layouts([SHARDED], [SHARDED])
def test_replicas_on_different_paths_around_the_experts_train_as_one_process(layout):
    def loss(model, ids, replica):
        hidden = model.model(ids).last_hidden_state
        return model.heads[replica % 2](hidden).square().mean()

    plain = mixture()
    plain.heads = nn.ModuleList([Expert(16), Expert(16)]).to(bm.device(), torch.float64)
    model = sharded(plain, **layout, find_unused_parameters=True)
    backward_alike(model, plain, 2, loss)
    assert_steps_alike(model, plain, loss)


@on_layouts([SHARDED, TP_ALONE], [SHARDED])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_keep_the_gradients(layout, reentrant):
    plain = mixture().train()
    plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_steps_alike(sharded(plain, **layout), plain)


@on_layouts([SHARDED], [SHARDED])
def test_experts_that_get_no_token_move_as_in_one_process(layout):
    plain = mixtures.prefer_first_expert(mixtures.toy("stacked", top_k=1))
    model = sharded(plain, **layout, example_inputs=mixtures.toy_inputs())
    optimizers = both(model, plain, torch.optim.AdamW, weight_decay=0.5)
    assert_steps_alike(model, plain, mixtures.toy_loss, optimizers)


@on_layouts([SHARDED, TP_ALONE])
def test_a_model_may_change_its_experts_output_in_place(layout):
    class Scaled(mixtures.Sparse):
        def forward(self, x):
            gates, chosen = self.router(x).softmax(-1).topk(2)
            return self.experts(gates, x, chosen).mul_(2)

    def loss(model, ids, _):
        return model(torch.eye(53, 6).to(bm.device(), torch.float64)[ids.flatten() % 6]).mean()

    torch.manual_seed(0)
    plain = nn.Sequential(Scaled("stacked", 5, 2, 0.0)).to(bm.device(), torch.float64)
    inputs = {"input": torch.randn(24, 6).to(bm.device(), torch.float64)}
    assert_steps_alike(sharded(plain, **layout, example_inputs=inputs), plain, loss)


@on_layouts([SHARDED, COPIED], [SHARDED])
@pytest.mark.parametrize("name", precision.DTYPES)
def test_mixed_precision_is_as_close_to_float32(layout, name):
    def round_as_gathered(_, __, rows):
        """dp gathers an embedding in half precision. Autocast would not round it."""
        is_mixed = torch.is_autocast_enabled(rows.device.type)
        return rows.to(precision.DTYPES[name]).float() if is_mixed else rows

    # Each token goes to both experts, so that rounding changes no route.
    model = sharded(plain := mixtral(2, dtype=torch.float32), **layout, precision=name)
    plain.model.embed_tokens.register_forward_hook(round_as_gathered)
    precision.assert_as_close_as_autocast(model, plain, name)


@on_layouts([SHARDED, SINGLE, TP_ALONE], [SHARDED])
@pytest.mark.parametrize("name", [FUSED, LISTED])
def test_an_overflow_in_one_ranks_experts_makes_all_skip_the_step(layout, name):
    model = sharded(plain := mixture().float(), **layout, precision="fp16-mixed")
    find_scaler(model).load_state_dict({"scale": 4.0, "growth_tracker": 0})
    optimizer, weight = sgd(model)[0], dict(model.named_parameters())[name]
    for overflows in (True, False):
        lm_loss(model, models.batch(0)).backward()
        if overflows and bm.rank() == 2 + (layout["ep"] == 2):  # It has a part of both weights.
            to_local(weight, weight.grad).view(-1)[0] = torch.inf
        optimizer.step()
        optimizer.zero_grad()
        assert (step_was_skipped(optimizer), find_scaler(model).scale) == (overflows, 2)
        assert torch.equal(bm.read(model, name), plain.get_parameter(name)) == overflows


@on_layouts([SHARDED, HYBRID, TP_ALONE], [SHARDED, HYBRID])
@pytest.mark.parametrize("name", [FUSED, LISTED])
def test_copies_of_an_expert_that_differ_raise(layout, name):
    model = sharded(plain := mixture(), **layout)
    weight, ids = dict(model.named_parameters())[name], models.batch(0)
    with torch.no_grad():
        to_local(weight, weight).add_(bm.rank())
    has_copies = name == LISTED or layout.get("dp") != 4
    with pytest.raises(ValueError, match="copies of the same") if has_copies else nullcontext():
        model(ids)
    bm.load_full_state_dict(model, plain.state_dict())
    assert_close(model(ids).logits, plain(ids).logits)


def load_and_count_bytes(folder, **options):
    counts, read_into, map_window = [], FileReader.read_into, FileReader.map_window
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            FileReader, "read_into", lambda r, b, at: counts.append(len(b)) or read_into(r, b, at)
        )
        patch.setattr(
            FileReader, "map_window", lambda r, at, n: counts.append(n) or map_window(r, at, n)
        )
        return load(folder, **options), sum(counts)


def assert_reads_own_experts(folder, plain, layout):
    """The model has 5 experts of 3 * 512 * 16 floats, beside which all else is small."""
    model, count = load_and_count_bytes(folder, **layout)
    own = len(range(bm.rank() % layout["ep"], 5, layout["ep"]))
    assert count < (own + 0.5) * 3 * 512 * 16 * 4
    assert_same_state(model, plain, **EXACT)
    return model


@on_layouts([SINGLE, WITH_TP], [SHARDED], quick=["hf"])
def test_from_pretrained_reads_only_the_ranks_own_experts(layout, tmp_path):
    plain = mixtral(dtype=torch.float32, intermediate_size=512)
    on_first_rank(lambda: plain.save_pretrained(tmp_path / "source"))
    assert any("experts.4.w1" in key for key in load_file(tmp_path / "source/model.safetensors"))
    model = assert_reads_own_experts(tmp_path / "source", plain, layout)
    assert_saves_alike(tmp_path, model, type(plain).from_pretrained(tmp_path / "source"))
    assert_steps_alike(model, plain, steps=1)


@on_layouts([SINGLE])
def test_from_pretrained_reads_only_its_own_of_experts_that_are_stored_transposed(layout, tmp_path):
    text = {"vocab_size": 53, "hidden_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    text |= {"num_experts": 5, "moe_intermediate_size": 512}
    vision = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "patch_size": 2}
    vision |= {"out_hidden_size": 16, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    torch.manual_seed(0)
    plain = transformers.Qwen3VLMoeForConditionalGeneration(config)
    on_first_rank(lambda: plain.save_pretrained(tmp_path, save_original_format=False))
    rewrite(
        tmp_path,
        lambda own: {k: v.mT.contiguous() if ".experts." in k else v for k, v in own.items()},
    )
    assert_reads_own_experts(tmp_path, plain, layout)


@on_layouts([WITH_TP], [WITH_TP])
def test_from_pretrained_passes_sequence_and_loss_parallelism_on(layout, tmp_path):
    def loss(model, ids, _):
        output = model(ids, labels=ids)
        assert (type(output.logits) is torch.Tensor) == (model is plain)
        return output.loss

    plain = mixtral(dtype=torch.float32)
    on_first_rank(lambda: plain.save_pretrained(tmp_path))
    model = load(tmp_path, **layout, sequence_parallel=True, loss_parallel=True)
    seen = []
    model.model.norm.register_forward_pre_hook(lambda _, args: seen.append(type(args[0])))
    assert_steps_alike(model, plain, loss)
    assert torch.Tensor not in seen


@pytest.mark.parametrize("cause", ["is shared", "is a scalar"])
def test_an_experts_tensor_that_can_have_no_single_home_is_refused(cause):
    block = Listed(4)
    scalar = nn.Parameter(torch.tensor(1.0))
    block.experts[1].up.bias = block.experts[2].up.bias if cause == "is shared" else scalar
    layer = ExpertLayer("", 4, members=tuple(f"experts.{index}" for index in range(4)))
    with pytest.raises(NotImplementedError, match=f"experts.1.up.bias {cause}"):
        check_placement(block, [layer])


@on_ranks("hf", 2)
@pytest.mark.parametrize("distribute", [nn.parallel.DistributedDataParallel, fully_shard])
def test_a_model_that_the_user_has_distributed_is_refused(distribute):
    # Without ep, cp would accept it.
    with pytest.raises(NotImplementedError, match="already distributed by DDP, FSDP2"):
        parallelize(distribute(mixtral()), cp=2, ep=2)


@on_ranks("hf", 4)
def test_what_would_take_a_ranks_experts_for_all_is_refused(tmp_path):
    model = sharded(mixture(), dp=4, ep=2, dp_replicate=2)
    with pytest.raises(NotImplementedError, match=r"replicas of .*down_proj.*Use backward"):
        torch.autograd.grad(lm_loss(model, models.batch(0)), model.get_parameter(FUSED))
    with pytest.raises(NotImplementedError, match="only a shard"):
        model.save_pretrained(tmp_path, state_dict=model.state_dict())
    with pytest.raises(RuntimeError, match="An initializer would take"):
        nn.init.kaiming_uniform_(model.get_parameter(LISTED))
    experts = model.model.layers[0].mlp.experts
    state = experts.state_dict()
    state._metadata[""]["ep_rank"] += 1
    with pytest.raises(ValueError, match="from expert-parallel rank"):
        experts.load_state_dict(state)
