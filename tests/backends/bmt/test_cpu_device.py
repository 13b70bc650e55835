"""Starting BMTrain, and what the CPU device may and may not touch."""

import bmtrain as bmt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from tests.support.processes import python, run
from tests.support.ranks import on_ranks


def test_the_cpu_is_never_a_fallback():
    code = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import backendmap as bm, bmtrain, torch
        for start in (lambda: bm.init("bmt"), lambda: bm.launch(bm.rank, 2, "bmt")):
            try:
                start()
            except RuntimeError as error:
                print('device="cpu"' in str(error))
        print(bmtrain.parameter.torch is torch)
    """
    assert python(code).split() == ["True"] * 3


def test_using_it_before_init_says_what_to_call():
    with pytest.raises(RuntimeError, match=r'init\("bmt"\)'):
        bm.convert(nn.Linear(2, 2), to="bmt")
    with pytest.raises(RuntimeError, match=r'init\("bmt"\)'):
        bm.BackendMapping("bmt").build("linear", 2, 2)


def test_other_code_still_sees_an_unpatched_torch():
    code = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import backendmap as bm, pytest, torch
        torch.manual_seed(5)
        bm.init("bmt", device="cpu")
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(5))
        layer = bm.BackendMapping("bmt").build("linear", 2, 3)
        for tensor in (torch.zeros(1), layer.weight, *layer.parameters()):
            assert tensor.is_cuda is False and tensor.storage().is_cuda is False
        assert not torch.cuda.is_available() and not torch.distributed.is_initialized()
        for use in (lambda: torch.zeros(1).cuda(), lambda: torch.zeros(1, device="cuda")):
            pytest.raises((AssertionError, RuntimeError), use)
        compiled = torch.compile(lambda x: x + x.is_cuda, backend="eager", fullgraph=True)
        assert compiled(torch.zeros(1)) == 0

        import bmtrain
        with pytest.raises(NotImplementedError, match="does not run with"):
            bmtrain.loss.FusedCrossEntropy()(torch.zeros(2, 3).half(), torch.zeros(2).long())
    """
    assert python(code) == ""


@on_ranks("bmt", 3)
def test_bmtrains_own_collectives_give_the_right_values():
    def tensor(*values):
        return torch.tensor(values, dtype=torch.float32, device=bm.device())

    ops, rank, comm = bmt.distributed, bmt.rank(), bmt.config["comm"]
    own = tensor(rank + 2)
    for op, expected in {"sum": 9, "avg": 3, "max": 4, "min": 2, "prod": 24}.items():
        assert_close(ops.all_reduce(own, op), tensor(expected))
    assert_close(ops.all_gather(own).flatten(), tensor(2, 3, 4))
    assert_close(ops.broadcast(own, 1), tensor(3))
    assert_close(ops.reduce_scatter(tensor(1, 2, 3) * own), tensor(9 * (rank + 1)))
    total = tensor(0)
    bmt.nccl.reduce(own.storage(), total.storage(), "sum", 2, comm)
    assert_close(total, tensor(9 if rank == 2 else 0))
    if rank == 0:
        ops.send_activations(own, 1, comm)
    elif rank == 1:
        assert_close(ops.recv_activations(0, comm), tensor(2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_torchrun(tmp_path, device):
    ranks = 2
    (tmp_path / "script.py").write_text(
        "import sys, backendmap as bm, bmtrain, torch\n"
        # Starves gloo's threads of the GIL, so that they still have work at exit.
        "sys.setswitchinterval(5)\n"
        f"bm.init('bmt', {device!r})\n"
        "torch.manual_seed(0)\n"
        "layer = bm.BackendMapping('bmt').build('linear', 2, 1, bias=False)\n"
        "bm.write(layer, 'weight', torch.tensor([[1.0, 2.0]]))\n"
        "y = layer(torch.ones(2, device=bm.device()))\n"
        "open(f'rank{bmtrain.rank()}', 'w').write(f'{y.item()} {y.device.type}')\n"
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run(*torchrun, f"--nproc-per-node={ranks}", "script.py", cwd=tmp_path)
    found = [(tmp_path / f"rank{rank}").read_text() for rank in range(ranks)]
    assert found == [f"3.0 {device}"] * ranks
