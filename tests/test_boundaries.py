"""The lint that keeps private torch and the model libraries in their folders."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT

CASES = {
    "import torch\ntorch._C._has_storage": ("_compat", "private to torch"),
    "from torch.utils._pytree import tree_map": ("_compat", "private to torch"),
    "from torch.overrides import _pop_mode": ("_compat", "private to torch"),
    "PATH = 'torch._dynamo.eval_frame.OptimizedModule'": ("_compat", "private to torch"),
    "def f(tensor): return tensor._version": ("_compat", "another library's attribute"),
    "def f(m): return vars(m).get('_is_fsdp')": ("_compat", "another library's attribute"),
    "def f(m): return getattr(m, '_is_fsdp')": ("_compat", "another library's attribute"),
    "import transformers": ("integrations", "names a model library"),
    "PATH = 'diffusers.ModelMixin'": ("integrations", "names a model library"),
    "def f(m): return is_transformers_model(m)": ("backends/hf", "names a model library"),
}


def lint(root, folder, code):
    (root / folder).mkdir(parents=True)
    (root / folder / "module.py").write_text(code)
    command = [sys.executable, "-S", ROOT / "scripts/check_boundaries.py", root]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("code", CASES)
def test_each_is_refused_outside_its_own_folder(code, tmp_path):
    home, cause = CASES[code]
    refused = lint(tmp_path / "wrong", "parallel", code)
    assert refused.returncode == 1
    assert cause in refused.stderr
    assert lint(tmp_path / "right", home, code).returncode == 0
