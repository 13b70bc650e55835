import copy
import pickle
import sys
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping

import pytest

import backendmap as bm
from backendmap import BackendMapping
from tests.support.processes import python

KINDS = ["linear", "layer_norm", "module", "parameter", "embedding", "rms_norm"]


@pytest.mark.parametrize("name", ["hf", "bmt"])
def test_a_mapping_lists_its_kinds(name):
    mapping = BackendMapping(backend=name)
    assert isinstance(mapping, Mapping)
    assert (mapping.backend, mapping.registered) == (name, {})
    assert list(mapping) == list(mapping.keys()) == list(mapping.backend_mapping) == KINDS
    assert len(mapping) == 6
    assert "linear" in mapping
    assert "conv" not in mapping
    assert mapping.get("conv", 1) == 1


def test_everything_short_of_loading_imports_no_framework():
    python("""
        import copy, pickle, sys
        import backendmap as bm
        for name in ("hf", "bmt"):
            m = bm.BackendMapping(name)
            list(m), len(m), "linear" in m, repr(m), m.keys(), hash(m)
            assert m == copy.deepcopy(m) == pickle.loads(pickle.dumps(m))
            assert not any(m.check_type(object(), kind) for kind in m)
            assert m.kind_of(3) is None and bm.kind_of(3) is None
        heavy = {"torch", "transformers", "bmtrain", "model_center", "importlib_metadata", "typer"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        assert bm.backends()[:2] == ["hf", "bmt"]
    """)


def test_every_public_name_has_a_home():
    assert sorted(name for names in bm._HOMES.values() for name in names) == sorted(bm.__all__)
    with pytest.raises(AttributeError, match="nothing"):
        _ = bm.nothing


@pytest.mark.parametrize(("typed", "meant"), [("bmtrain", "bmt"), ("HF", "hf"), (" bmt", "bmt")])
def test_an_unknown_backend_lists_the_known_and_the_nearest(typed, meant):
    with pytest.raises(ValueError, match=rf"Known: hf, bmt.*Did you mean '{meant}'"):
        BackendMapping(typed)


@pytest.mark.parametrize("name", [None, 3, ["hf"]])
def test_a_backend_name_that_is_no_text_is_unknown(name):
    with pytest.raises(ValueError, match="Unknown backend"):
        BackendMapping(name)


def test_an_unknown_kind_is_a_key_error():
    mapping = BackendMapping("hf")
    for call in (
        lambda: mapping.load(model_type="Linear"),
        lambda: mapping["Linear"],
        lambda: mapping.check_type(module=1, expect_type="Linear"),
        lambda: mapping.build("Linear"),
    ):
        with pytest.raises(KeyError, match="Did you mean 'linear'"):
            call()


def test_load_caches_in_registered():
    mapping = BackendMapping("hf")
    mapping.backend_mapping = {"queue": "collections.deque"}
    assert mapping.load("queue") is mapping["queue"] is deque
    assert mapping.registered == {"queue": deque}
    assert mapping == {"queue": deque}
    assert mapping.build("queue", [1], maxlen=2) == deque([1])


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.backend_mapping.__setitem__("linear", "collections.Counter"),
        lambda m: m.backend_mapping.update(linear="collections.Counter"),
        lambda m: setattr(m, "backend_mapping", {"linear": "collections.Counter"}),
        lambda m: m.registered.__setitem__("linear", Counter),
    ],
)
def test_editing_the_dicts_replaces_a_kind_even_after_use(edit):
    mapping = BackendMapping("hf")
    mapping.backend_mapping["linear"] = "collections.deque"
    assert mapping.load("linear") is deque
    assert mapping.check_type(deque(), "linear")
    assert not mapping.check_type(Counter(), "linear")
    edit(mapping)
    assert not mapping.check_type(deque(), "linear")
    assert mapping.check_type(Counter(), "linear")
    assert mapping.load("linear") is Counter


def test_register_adds_a_class_to_this_instance_only():
    class Local:
        pass

    mapping = BackendMapping("hf")
    mapping.register("linear", "collections.deque")
    mapping.register("linear", Local)
    assert mapping.load("linear") is Local
    assert type(mapping.build("linear")) is Local
    assert mapping.check_type(Local(), "linear")
    assert mapping.check_type(deque(), "linear")
    assert not BackendMapping("hf").check_type(deque(), "linear")


@pytest.mark.parametrize(
    ("kind", "target", "error"),
    [("linear", "Linear", ValueError), ("linear", 3, TypeError), ("", "a.B", TypeError)],
)
def test_a_bad_registration_changes_nothing(kind, target, error):
    mapping = BackendMapping("hf")
    with pytest.raises(error, match="Expected"):
        mapping.register(kind, target)
    assert mapping == BackendMapping("hf")


def test_kind_of_prefers_the_nearest_class():
    mapping = BackendMapping("hf")
    mapping.register("table", dict)
    mapping.register("ordered", "collections:OrderedDict")
    assert [mapping.kind_of(x) for x in ({}, OrderedDict(), Counter(), [])] == [
        "table",
        "ordered",
        "table",
        None,
    ]


def test_an_abstract_base_class_is_asked_each_time():
    mapping = BackendMapping("hf")
    mapping.register("table", "collections.abc.Mapping")
    late = type("Late", (), {})
    assert not mapping.check_type(late(), "table")
    Mapping.register(late)
    assert mapping.check_type(late(), "table")


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_keeps_the_edits_and_is_independent(clone):
    mapping = BackendMapping("bmt")
    mapping.register("queue", deque)
    mapping.register("queue", "collections.Counter")
    del mapping.backend_mapping["embedding"]
    other = clone(mapping)
    assert other == mapping
    assert other.load("queue") is Counter
    assert other.check_type(deque(), "queue")
    other.backend_mapping["queue"] = "builtins.list"
    assert other.load("queue") is list
    assert mapping.load("queue") is Counter


def test_a_half_imported_framework_leaves_no_wrong_answer(monkeypatch):
    mapping = BackendMapping("hf")
    mapping.register("linear", "halfway.Linear")
    layer = type("Linear", (), {"__module__": "halfway.layers"})()
    assert not mapping.check_type(layer, "linear")
    monkeypatch.setitem(sys.modules, "halfway", package := types.ModuleType("halfway"))
    assert not mapping.check_type(layer, "linear")
    package.Linear = None
    assert not mapping.check_type(layer, "linear")
    package.Linear = type(layer)
    assert mapping.check_type(layer, "linear")


def test_a_lazy_package_is_not_woken_by_a_type_check(monkeypatch):
    package = types.ModuleType("sleepy")
    package.__getattr__ = lambda name: pytest.fail(f"asked for {name}")
    monkeypatch.setitem(sys.modules, "sleepy", package)
    mapping = BackendMapping("hf")
    mapping.register("linear", "sleepy.Linear")
    assert mapping.check_type(type("Linear", (), {"__module__": "sleepy.layers"})(), "linear")
    assert not mapping.check_type(type("Linear", (), {"__module__": "other"})(), "linear")


def test_an_absent_package_gives_the_install_command():
    mapping = BackendMapping("hf")
    mapping.register("linear", "not_there.nn.Linear")
    with pytest.raises(bm.BackendNotInstalledError, match="pip install not-there"):
        mapping.load("linear")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import its_own_dependency", "its_own_dependency"),
        ("raise OSError('libthing.so: cannot open')", "libthing.so"),
        ("", "no attribute 'Linear'"),
    ],
)
def test_a_broken_package_keeps_its_cause(tmp_path, monkeypatch, source, cause):
    (tmp_path / "faulty.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    mapping = BackendMapping("hf")
    mapping.register("linear", "faulty.Linear")
    with pytest.raises(bm.BackendImportError, match="installed but failed to import") as caught:
        mapping.load("linear")
    sys.modules.pop("faulty", None)
    assert cause in str(caught.value.__cause__)
    assert "pip install" not in str(caught.value)


def test_an_overwritten_nccl_is_named_with_a_hint(tmp_path, monkeypatch):
    source = "raise ImportError('libtorch_cuda.so: undefined symbol: ncclCommShrink')"
    (tmp_path / "faulty.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    mapping = BackendMapping("hf")
    mapping.register("linear", "faulty.Linear")
    with pytest.raises(bm.BackendImportError, match=r"older NCCL.*--force-reinstall"):
        mapping.load("linear")


def test_a_path_to_something_else_than_a_class_is_refused():
    mapping = BackendMapping("hf")
    mapping.register("linear", "os.getcwd")
    assert not mapping.check_type(1, "linear")
    with pytest.raises(TypeError, match="Name a class"):
        mapping.load("linear")
