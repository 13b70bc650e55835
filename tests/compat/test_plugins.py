"""The plugins that were written for the release."""

import copy
import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap.distributed import state
from backendmap.parallel import parallelize
from backendmap.parallel.sequence.state import get_sp_state
from tests.compat.release import FOLDER, install_plugins
from tests.support.oracle import assert_same_gradients
from tests.support.processes import ROOT, python


@pytest.mark.parametrize(
    ("backend", "lacks"), [("example", ["convert"]), ("template", [])], ids=["example", "template"]
)
def test_a_plugin_of_the_release_passes_the_conformance_kit(tmp_path, backend, lacks):
    suite = f"""\
from backendmap.testing import Conformance
class Suite(Conformance):
    backend, world_sizes = {backend!r}, (3,)
"""
    (tmp_path / "suite.py").write_text(suite)
    code = f"""
        import backendmap_{backend} as plugin, suite
        assert plugin.__file__.startswith({str(FOLDER)!r})
        print({{ability: said for ability, said in suite.Suite.results().items() if said != "yes"}})
    """
    assert python(code, install_plugins(tmp_path), fork=True) == str(dict.fromkeys(lacks, "no"))


def train_on_the_overriding_plugin():
    from backendmap_overriding import plugin

    assert Path(plugin.__file__).is_relative_to(FOLDER)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    rows = torch.randn(4, 3, dtype=torch.float64)
    model = bm.convert(copy.deepcopy(plain), to="overriding")
    assert type(model) is plugin.Wrapper
    assert bm.describe(model.module[0]).out_features == 5
    for each in (model, plain):
        bm.write(each, "2.weight", torch.eye(3, 5))
    ours = bm.optimizer(model, torch.optim.SGD, lr=0.1)
    theirs = torch.optim.SGD(plain.parameters(), lr=0.1)
    model(rows.chunk(2)[bm.rank()]).square().mean().backward()
    plain(rows).square().mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.01)
    assert_close(bm.clip_grad_norm_(model, 0.01), norm)
    ours.step()
    theirs.step()
    assert_close(bm.full_state_dict(model), dict(plain.state_dict()))
    adapters.remove(adapters.add_lora(model, "linear"))
    back = bm.convert(model, to="hf")
    assert list(map(type, back.modules())) == list(map(type, plain.modules()))
    assert_close(back(rows), plain(rows))

    classes = (plugin.Builder, plugin.World, plugin.OverridingStorage, plugin.OverridingRuntime)
    overridden = {
        name
        for cls in classes
        for name in vars(cls)
        if not name.startswith("_") and inspect.isroutine(getattr(cls, name))
    }
    return sorted(overridden - plugin.CALLED), len(overridden)


def test_every_method_that_a_plugin_overrides_is_still_called(tmp_path):
    code = """
        import backendmap as bm
        from tests.compat.test_plugins import train_on_the_overriding_plugin as train
        print(bm.launch(train, 2, "overriding", "cpu"))
    """
    assert python(code, [*install_plugins(tmp_path), ROOT], fork=True) == str([([], 25)] * 2)


def shard_sequence_on_the_plugins_group():
    from backendmap_overriding.plugin import World

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)) for _ in range(2)]
    plain = nn.Sequential(blocks[0], nn.LayerNorm(3), blocks[1]).double()
    plan, rows = {"*.0": "column", "*.2": "row"}, torch.randn(7, 3, dtype=torch.float64)
    groups = {("tp",): World(bm.device())}
    with mock.patch.object(type(state.get_runtime("hf")), "new_groups", return_value=groups):
        model = parallelize(copy.deepcopy(plain), tp=2, plan=plan, sequence_parallel=True)
    for each in (model, plain):
        each(rows).sin().sum().backward()
    assert_same_gradients(model, plain)
    return type(bm.parallel_dims(model).group("tp")).__name__, get_sp_state(model).entries[True]


@pytest.mark.thorough
def test_a_group_of_the_release_serves_sequence_parallelism(tmp_path):
    code = """
        import backendmap as bm
        from tests.compat.test_plugins import shard_sequence_on_the_plugins_group as run
        print(bm.launch(run, 2, "overriding", "cpu")[0])
    """
    assert python(code, [*install_plugins(tmp_path), ROOT], fork=True) == str(("World", 1))
