"""Megatron's own layers, and entire models on them."""

import warnings
from unittest import mock

import pytest
import torch
from megatron.core import parallel_state
from megatron.core import tensor_parallel as tp
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import grouped_gemm_util
from megatron.core.transformer.moe.experts import GroupedMLP
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters, checkpoint
from tests.entry_points.megatron import native
from tests.support import adapted, contract, models
from tests.support.oracle import assert_descends_alike, assert_same_state, assert_trains_alike
from tests.support.processes import python_without
from tests.support.ranks import on_ranks
from tests.support.transfers import assert_exchanges_with_fsdp

two_ranks = on_ranks("megatron", 2, tp_size=2)


def build(*args, **kwargs):
    return bm.BackendMapping("megatron").build(*args, **kwargs).to(bm.device())


def numbered(rows, columns):
    return torch.arange(float(rows), device=bm.device())[:, None].repeat(1, columns)


def gated_mlp(**settings):
    config = native.config(
        TransformerConfig,
        num_layers=1,
        hidden_size=6,
        num_attention_heads=2,
        ffn_hidden_size=10,
        gated_linear_unit=True,
        activation_func=functional.silu,
        **settings,
    )
    torch.manual_seed(0)
    parts = MLPSubmodules(linear_fc1=tp.ColumnParallelLinear, linear_fc2=tp.RowParallelLinear)
    return MLP(config, parts).to(bm.device())


def attention_with_norms():
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    parts = SelfAttentionSubmodules(
        linear_qkv=tp.ColumnParallelLinear,
        core_attention=DotProductAttention,
        linear_proj=tp.RowParallelLinear,
        q_layernorm=WrappedTorchNorm,
        k_layernorm=WrappedTorchNorm,
    )
    return SelfAttention(native.config(TransformerConfig, qk_layernorm=True, **sizes), parts, 1)


class PlainMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear_fc1, self.linear_fc2 = nn.Linear(6, 20), nn.Linear(10, 6)

    def forward(self, x):
        gate, up = self.linear_fc1(x).chunk(2, -1)
        return self.linear_fc2(functional.silu(gate) * up), 0


@two_ranks
def test_a_fused_weight_is_sharded_by_segment_and_read_in_order():
    """The rows are Q0 Q1 Q2 Q3 K0 K1 V0 V1."""
    built = build("linear", 3, 8, bias=False, implementation_config={"segments": [4, 2, 2]})
    own = native.column(3, 8, bias=False)
    own.segments = [4, 2, 2]
    mine = [[0, 1, 4, 6], [2, 3, 5, 7]][bm.rank()]
    x = torch.tensor([[1.0, 0, 0]], device=bm.device())
    for layer in (built, own):
        assert isinstance(layer, tp.ColumnParallelLinear)
        bm.write(layer, "weight", numbered(8, 3))
        assert layer.weight[:, 0].tolist() == mine
        assert_close(bm.read(layer, "weight"), numbered(8, 3))
        first = bm.layout_of(layer).of_rank(0)
        assert [row for box in first for row in range(8)[box.index[0]]] == [0, 1, 4, 6]
    assert (built(x).tolist(), own(x)[0].tolist()) == ([list(range(8))], [mine])


@two_ranks
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_read_gives_the_weight_that_megatron_sharded(stride):
    torch.manual_seed(0)
    options = {"stride": stride, "keep_master_weight_for_test": True}
    for layer in (native.column(5, 12, **options), native.row(12, 5, **options)):
        assert_close(bm.read(layer), layer.master_weight, rtol=0, atol=0, check_device=False)


@two_ranks
def test_megatrons_gated_mlp_loads_a_native_state_and_trains_alike():
    model, plain = gated_mlp(), PlainMLP().to(bm.device())
    assert (bm.detect(model), len(bm.find(model, "linear"))) == ("megatron", 2)
    bm.load_full_state_dict(model, plain.state_dict())

    def loss(mlp, ids):
        output, bias = mlp(functional.one_hot(ids % 6, 6).float())
        return (output + bias).square().mean()

    assert_descends_alike(model, plain, loss, clip=(0.01, 2), share=lambda batch: batch)
    with pytest.raises(NotImplementedError, match=r"linear_fc1 is a ColumnParallelLinear.*Load"):
        bm.convert(model, to="hf")
    assert_same_state(model, plain)
    config = native.config(TransformerConfig, num_layers=1, num_attention_heads=2, bf16=True)
    assert list(bm.full_state_dict(Float16Module(config, model))) == list(plain.state_dict())


@two_ranks
def test_a_stride_that_megatron_forgot_is_asked_for():
    layer = gated_mlp(perform_initialization=False, add_bias_linear=False).linear_fc1
    with pytest.raises(ValueError, match=r"layer.segments = \[20\], or \[10\] \* 2"):
        bm.read(layer)
    layer.segments = [10, 10]
    bm.write(layer, "weight", numbered(20, 6))
    assert layer.weight[:, 0].tolist() == [5 * bm.rank() + i + j for j in (0, 10) for i in range(5)]


@two_ranks
def test_sizes_that_do_not_divide_are_explained():
    assert isinstance(build("linear", 4, 7), tp.RowParallelLinear)
    with pytest.raises(ValueError, match=r"(?s)shard 7 output features.*shard 5 input features"):
        build("linear", 5, 7)
    with pytest.raises(ValueError, match=r"each divide by 2 ranks, found \[3, 5\]"):
        build("linear", 3, 8, implementation_config={"segments": [3, 5]})


@two_ranks
def test_an_embedding_keeps_torchs_padding_and_bounds():
    layer = build("embedding", 4, 3, padding_idx=1)
    layer(torch.arange(4, device=bm.device())).sum().backward()
    assert layer.weight.grad[:, 0].tolist() == [[1, 0], [1, 1]][bm.rank()]
    if bm.device().type == "cpu":  # A GPU asserts later, and for good.
        with pytest.raises(RuntimeError, match="outside the 4 embeddings"):
            layer(torch.tensor([4]))


@two_ranks
def test_ranks_of_one_group_with_different_inputs_all_raise():
    if bm.device().type != "cpu":
        return
    torch.manual_seed(bm.rank())
    for layer, x in [
        (build("linear", 8, 4), functional.dropout(torch.ones(3, 8))),
        (build("linear", 8, 3), torch.zeros(1 + bm.rank(), 8)),
        (build("embedding", 4, 3), torch.tensor([[0, 1], [1, 0]][bm.rank()])),
    ]:
        with pytest.raises(RuntimeError, match="same batch, and for dropout the same seed"):
            layer(x)


@two_ranks
def test_different_inputs_to_megatrons_own_layers_raise_before_the_step():
    model = gated_mlp()
    optimizer, before = bm.optimizer(model, torch.optim.SGD, lr=0.1), bm.full_state_dict(model)
    model(torch.full((2, 6), 1.0 + bm.rank(), device=bm.device()))[0].sum().backward()
    with pytest.raises(RuntimeError, match=r"different inputs to linear_fc1\. Give them the same"):
        optimizer.step()
    assert_close(bm.full_state_dict(model), before, rtol=0, atol=0)


@two_ranks
@pytest.mark.parametrize("initialized", [True, False])
@pytest.mark.parametrize(("axis", "cause"), [("ep", "expert parallelism"), ("expt_tp", "Megatron")])
def test_sharded_experts_are_refused_and_keep_their_weights(tmp_path, axis, cause, initialized):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=4,
        num_attention_heads=2,
        num_moe_experts=2,
        expert_model_parallel_size=2 if axis == "ep" else 1,
        add_bias_linear=False,
        use_cpu_initialization=True,
        perform_initialization=initialized,
    )
    alone = parallel_state.get_data_parallel_group()
    groups = {"ep": alone, "expt_tp": alone, "expt_dp": alone, axis: torch.distributed.group.WORLD}
    # Only the forward pass needs the CUDA kernel that the constructor asks for.
    with mock.patch.object(grouped_gemm_util, "assert_grouped_gemm_is_available"):
        experts = GroupedMLP(1, config, ProcessGroupCollection(**groups))
    nn.init.constant_(experts.weight1, bm.rank())
    for use in (
        lambda: bm.optimizer(experts, torch.optim.SGD, lr=0.1),
        lambda: bm.full_state_dict(experts),
        lambda: checkpoint.save(tmp_path, experts),
    ):
        with pytest.raises(NotImplementedError, match=f"GroupedMLP.weight1 is sharded by {cause}"):
            use()
    assert experts.weight1.unique().tolist() == [bm.rank()]


def tied_pair():
    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Embedding(6, 3), "head": nn.Linear(3, 6, bias=False)})
    model.head.weight = model.embed.weight
    return model.to(bm.device())


@two_ranks
def test_a_weight_that_is_used_outside_its_layer_raises_and_skip_is_the_cure():
    def loss(model, head):
        ids = torch.tensor([0, 2], device=bm.device())
        return functional.cross_entropy(head(model.embed(ids) * model.embed(ids + 3)), ids)

    def fused(model):
        return loss(model, lambda hidden: functional.linear(hidden, model.head.weight))

    model = bm.convert(tied_pair(), to="megatron")
    with pytest.raises(RuntimeError, match=r"embed\.weight is sharded.*skip=\['embed'\]"):
        fused(model).backward()
    assert_descends_alike(model, tied_pair(), lambda each, _: loss(each, each.head))
    with pytest.warns(UserWarning, match="took no layer"):
        model = bm.convert(tied_pair(), to="megatron", skip=["embed"])
    assert_close(fused(model), fused(tied_pair()))


@two_ranks
def test_ddp_may_span_only_ranks_that_hold_the_same_shards():
    model = bm.convert(tied_pair(), to="megatron")
    with pytest.raises(ValueError, match=r"different shards of embed\.weight"):
        nn.parallel.DistributedDataParallel(model)
    replicas = parallel_state.get_data_parallel_group()
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=replicas)
    assert_same_state(wrapped, tied_pair())


@two_ranks
def test_a_layer_takes_inputs_of_any_shape():
    for layer in (build("linear", 3, 4), build("linear", 4, 3)):
        weight, bias = bm.read(layer), bm.read(layer, "bias")
        for shape in [(), (0,), (2, 1, 3)]:
            x = torch.ones(*shape, weight.shape[1], device=bm.device())
            assert_close(layer(x), functional.linear(x, weight, bias))


@two_ranks
def test_what_only_megatron_can_finish_is_refused():
    layer = native.row(4, 4, settings={"sequence_parallel": True})
    with pytest.raises(NotImplementedError, match="sequence parallelism"):
        bm.optimizer(layer, torch.optim.SGD, lr=0.1)
    layer = native.column(4, 4)
    layer.weight.requires_grad_(False)
    with pytest.raises(NotImplementedError, match="gives its bias no gradient"):
        bm.optimizer(layer, torch.optim.SGD, lr=0.1)
    with pytest.raises(NotImplementedError, match="q and k norms"):
        bm.optimizer(attention_with_norms(), torch.optim.SGD, lr=0.1)
    x = torch.ones(4, device=bm.device(), requires_grad=True)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(build("linear", 4, 4)(x).sum(), x, create_graph=True)
    stranger = nn.Conv1d(2, 2, 1)
    tp.set_tensor_model_parallel_attributes(stranger.weight, True, 0, 1)
    with pytest.raises(NotImplementedError, match=r"Conv1d\.weight is sharded by Megatron"):
        bm.full_state_dict(stranger)


@on_ranks("megatron", 4, tp_size=2)
@pytest.mark.parametrize("name", ["llama", pytest.param("t5", marks=pytest.mark.thorough)])
def test_transformers_train_on_two_groups_of_two_and_come_back(name):
    model, plain = (models.transformer(name) for _ in range(2))
    for each in (model, plain):
        torch.manual_seed(0)
        each.resize_token_embeddings(54, mean_resizing=False)
    model = bm.convert(model, to="megatron")
    head = model.get_output_embeddings()
    assert head.weight is model.get_input_embeddings().weight
    assert (head.weight.shape[0], parallel_state.get_data_parallel_world_size()) == (27, 2)
    assert [box.shard_offsets[0] for box in bm.layout_of(head)] == [0, 27, 0, 27]
    share = native.data_parallel_share
    assert_descends_alike(model, plain, models.transformer_loss, clip=(0.5, 2), share=share)
    assert_close(bm.convert(model, to="hf").state_dict(), plain.state_dict())


@two_ranks
def test_an_optimizer_that_needs_full_matrices_trains_alike():
    def mlp():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(14, 6), nn.Linear(6, 14)).to(bm.device(), torch.float64)

    model = bm.convert(mlp(), to="megatron")
    assert model[1].weight.numel() == 6 * 14 // 2
    assert_trains_alike(model, mlp(), cls=torch.optim.Adafactor, share=lambda batch: batch)


def test_before_init_the_error_says_to_call_it():
    with pytest.raises(ValueError, match=r'init\("megatron"\)'):
        build("linear", 2, 2)
    with pytest.raises(RuntimeError, match=r'init\("megatron"\)'):
        bm.convert(nn.Linear(2, 2), to="megatron")


def test_without_the_framework_the_plugin_gives_the_install_command(tmp_path):
    code = """
        import backendmap as bm
        try:
            bm.BackendMapping("megatron").build("linear", 2, 2)
        except bm.BackendNotInstalledError as error:
            print(error)
    """
    assert python_without(["megatron"], tmp_path, code).endswith("pip install megatron-core")


@two_ranks
def test_parallelize_is_refused():
    contract.parallelize_refuses_the_backend_but_not_a_plain_model("megatron")


@two_ranks
@pytest.mark.parametrize("add", [adapted.add_lora, adapters.add_bitfit])
def test_megatrons_own_sharded_layers_take_adapters(add):
    """The column is fused, so a rank's features are two ranges."""

    def loss(layers, ids):
        x = nn.functional.one_hot(ids, 13).float()
        if isinstance(layers[0], nn.Linear):
            gate, up = layers[0](x).chunk(2, -1)
            return layers[1](gate.tanh() * up).square().mean()
        gate, up = layers[0](x)[0].chunk(2, -1)
        return layers[1](gate.tanh() * up)[0].square().mean()

    column = native.column(13, 12, stride=2, bias=False)
    model = add(nn.Sequential(column, native.row(6, 5, bias=False)))
    plain = nn.Sequential(nn.Linear(13, 12, bias=False), nn.Linear(6, 5, bias=False))
    adapted.assert_trains_alike(model, plain.to(bm.device()), loss, lambda rows: rows)


@two_ranks
def test_its_tensor_parallel_ranks_are_one_replica():
    dims = bm.parallel_dims(build("linear", 4, 6))
    assert (dims.size("tp"), dims.size("dp"), dims.rank("dp")) == (2, 1, 0)
    assert bm.parallel_dims(nn.Linear(4, 6)).size("dp") == 2


def test_another_accelerator_than_cuda_is_refused():
    with pytest.raises(RuntimeError, match=r"no support for 'xpu' devices.*\"hf\""):
        bm.init("megatron", device="xpu")


@two_ranks
def test_weights_come_from_fsdp_and_go_there():
    assert_exchanges_with_fsdp("megatron")


@two_ranks
def test_a_conversion_that_ends_in_an_error_keeps_the_weights():
    plain, mesh = models.net(), bm.torch_mesh(bm.layout.device_mesh([2]))
    model = fully_shard(models.net(), mesh=mesh)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*took no layer")
        with pytest.raises(UserWarning, match="took no layer"):
            bm.convert(
                model, to="megatron", skip=[name for name, _ in bm.find(model, "module")][1:]
            )
    assert_same_state(model, plain, rtol=0, atol=0)
