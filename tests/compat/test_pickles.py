"""The models that the release pickled, and its values that need torch."""

import inspect
import pickle
from importlib import import_module
from importlib.metadata import version

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap import adapters
from backendmap._compat import versions
from backendmap._compat.pickles import MOVED
from backendmap.plugin import Piece
from tests.compat.release import PICKLES, VALUES, install_plugins
from tests.support.processes import python, python_without

IDS = torch.tensor([[1, 0, 4], [6, 2, 2]])
SCALE = 3 / 2
MADE = VALUES["with_torch"]()


def load(name):
    return torch.load(PICKLES / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", MADE)
def test_a_stored_value_equals_a_new_one(name):
    old, new = pickle.loads((PICKLES / "with_torch.pkl").read_bytes())[name], MADE[name]
    assert type(old) is type(new)
    assert repr(old) == repr(new)
    assert name in ("CheckpointError", "Piece") or old == new


def test_a_moved_class_loads_with_weights_only_where_the_user_allows_it():
    with torch.serialization.safe_globals([bm.Description, Piece, bm.layout.ShardMetadata]):
        stored = torch.load(PICKLES / "weights_only.pt", weights_only=True)
    assert stored["Description"].shapes == {"weight": (5, 3), "bias": (5,)}
    assert stored["Piece"].tensor.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_each_public_function_and_class_that_was_pickled_by_name_is_todays():
    stored = pickle.loads((PICKLES / "public_names.pkl").read_bytes())
    assert len(stored) == 89
    for (module, name), found in stored.items():
        assert found is getattr(import_module(module), name)


def test_each_public_class_has_a_stored_instance_or_is_not_a_value():
    stored = pickle.loads((PICKLES / "public_names.pkl").read_bytes())
    classes = {name for (_, name), found in stored.items() if inspect.isclass(found)}
    interfaces = {"Conformance", "Group", "ModuleBase", "Runtime", "Storage"}
    values = {name for name in classes - interfaces if not name.endswith(("Registry", "Builder"))}
    assert values <= MADE.keys() | VALUES["without_torch"]().keys()


def test_each_old_path_resolves_in_a_process_that_has_not_imported_the_package():
    code = f"""
        import pickle
        for old, new in {MOVED}.items():
            module, _, name = old.rpartition(".")
            found = pickle.loads(f"cbackendmap.{{module}}\\n{{name}}\\n.".encode())
            assert f"{{found.__module__}}.{{found.__name__}}" == f"backendmap.{{new}}"
    """
    python(code)


@pytest.mark.parametrize("module", ["layers.storage.Storage", "layers.units", "lay", "core.gone"])
def test_no_other_missing_module_is_made_up(module):
    with pytest.raises(ModuleNotFoundError):
        import_module(f"backendmap.{module}")


def with_adapters(weights):
    """The stored model in plain torch."""
    table = weights["0.weight"] + SCALE * (weights["0.lora_B"] @ weights["0.lora_A"]).T
    first = weights["1.weight"] + SCALE * weights["1.lora_B"] @ weights["1.lora_A"]
    hidden = (table[IDS] @ first.T + weights["1.bias"]).tanh()
    return hidden @ weights["3.weight"].T + weights["3.bias"]


def test_a_model_with_lora_and_bitfit_computes_and_trains():
    model = load("adapted")["model"]
    weights = {name: p.detach().requires_grad_() for name, p in model.named_parameters()}
    found, expected = model(IDS), with_adapters(weights)
    assert_close(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    trained = ["0.lora_A", "0.lora_B", "1.bias", "1.lora_A", "1.lora_B", "3.bias"]
    assert_close(gradients, {name: weights[name].grad for name in trained})
    torch.manual_seed(0)
    assert not torch.allclose(model.train()(IDS), expected), "Its dropout is lost."


def test_its_adapters_merge_save_and_come_off(tmp_path):
    model, before = load("adapted").values()
    expected = with_adapters(model.state_dict())
    adapters.save(model, tmp_path)
    adapters.remove(model)
    assert_close(dict(model.state_dict()), before)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert b"backendmap" not in pickle.dumps(model)
    assert_close(adapters.load(model, tmp_path).eval()(IDS), expected)
    merged = adapters.merge(load("adapted")["model"])
    assert not any("lora" in name for name in merged.state_dict())
    assert_close(merged(IDS), expected)


@pytest.mark.skipif(
    versions.release(version("transformers")) < (5, 27),
    reason="an older one cannot open 5.27's pickles",
)
def test_a_model_of_transformers_keeps_its_lora_and_refuses_to_resize_under_it():
    model, x = load("adapted_llama"), torch.arange(4.0)
    head = model.lm_head
    assert_close(head(x), (head.weight + SCALE * head.lora_B @ head.lora_A) @ x)
    with pytest.raises(ValueError, match="lm_head has a LoRA for 7 tokens"):
        model.resize_token_embeddings(9)
    assert "resize_token_embeddings" not in vars(adapters.remove(model))


def test_a_model_from_bmt_opens_where_bmtrain_is_absent(tmp_path):
    code = f"""
        import torch
        model = torch.load({str(PICKLES / "from_bmt.pt")!r}, weights_only=False)
        weights, root, ids = model.state_dict(), 3**0.5, torch.tensor({IDS.tolist()})
        x = weights["0.weight"][ids] / root
        for layer in ("1.0", "1.1"):
            x = x @ weights[layer + ".weight"].T / root + weights[layer + ".bias"]
        torch.testing.assert_close(model(ids), x)
        torch.testing.assert_close(model[0].projection(x), x / root @ weights["0.weight"].T)
    """
    python_without(["bmtrain", "model_center"], tmp_path, code)


def test_a_model_with_modelcenters_methods_opens_as_a_plain_one():
    model = load("from_model_center")
    table, up, down = model.state_dict().values()
    assert_close(model(IDS), (table[IDS] @ up.T).relu() @ down.T)
    assert bm.detect(model) == "hf"
    assert type(model[1]).__bases__ == (nn.Module,)


def test_a_model_on_a_plugin_converts_back_with_the_users_attributes(tmp_path):
    code = f"""
        import torch, backendmap as bm
        bm.init("template", "cpu")
        model = torch.load({str(PICKLES / "on_template.pt")!r}, weights_only=False)
        x = torch.arange(3.0).double()
        expected = model[0].weight @ x + model[0].bias
        torch.testing.assert_close(model(x), expected)
        plain = bm.convert(model, to="hf")
        torch.testing.assert_close(plain(x), expected)
        assert b"backendmap" not in __import__("pickle").dumps(plain)
        print(type(plain[0]).__name__, plain[0].note)
    """
    assert python(code, install_plugins(tmp_path), fork=True) == "Linear the user's own"
