import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm
from transformers.pytorch_utils import Conv1D

import backendmap as bm
from tests.support.processes import python


def test_load_gives_torchs_classes():
    assert dict(bm.BackendMapping("hf")) == {
        "linear": nn.Linear,
        "layer_norm": nn.LayerNorm,
        "module": nn.Module,
        "parameter": nn.Parameter,
        "embedding": nn.Embedding,
        "rms_norm": nn.RMSNorm,
    }


@pytest.mark.parametrize(
    ("obj", "kind"),
    [
        (nn.Linear(2, 3), "linear"),
        (Conv1D(3, 2), "linear"),
        (type("Mine", (nn.Linear,), {})(2, 3), "linear"),
        (nn.LayerNorm(2), "layer_norm"),
        (nn.RMSNorm(2), "rms_norm"),
        (LlamaRMSNorm(2), "rms_norm"),
        (T5LayerNorm(2), "rms_norm"),
        (nn.Embedding(2, 3), "embedding"),
        (nn.Conv1d(2, 3, 1), "module"),
        (nn.Parameter(torch.ones(1)), "parameter"),
        (torch.ones(1), None),
        (nn.Linear, None),
    ],
)
def test_each_object_has_its_kind_and_no_other(obj, kind):
    mapping = bm.BackendMapping("hf")
    expected = {kind, "module" if isinstance(obj, nn.Module) else None} - {None}
    for _ in ("cold", "warm"):
        assert {k for k in mapping if mapping.check_type(obj, k)} == expected
    assert mapping.kind_of(obj) == bm.kind_of(obj) == kind
    assert bm.BackendMapping("bmt").kind_of(obj) is None


def test_a_tensor_subclass_is_a_parameter_only_if_torch_says_so():
    tensor = torch.ones(1).as_subclass(type("Custom", (torch.Tensor,), {}))
    mapping = bm.BackendMapping("hf")
    found = [mapping.check_type(x, "parameter") for x in (tensor, nn.Parameter(tensor), tensor)]
    assert found == [False, True, False]


def test_eight_threads_load_at_once_while_another_checks_types():
    python("""
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import backendmap as bm

        mapping, gate = bm.BackendMapping("hf"), threading.Barrier(8)
        def load():
            gate.wait()
            return mapping.load("linear")
        with ThreadPoolExecutor(8) as pool:
            calls = [pool.submit(load) for _ in range(8)]
            while not all(call.done() for call in calls):
                assert not any(mapping.check_type(gate, kind) for kind in mapping)
                threading.Event().wait(0.001)
        (cls,) = {call.result() for call in calls}
        assert cls is sys.modules["torch"].nn.Linear and mapping.check_type(cls(1, 1), "linear")
        assert "transformers" not in sys.modules
        assert all(getattr(bm, name) for name in bm.__all__) and bm.backends()
        assert "pytest" not in sys.modules and bm.testing.Conformance
    """)
