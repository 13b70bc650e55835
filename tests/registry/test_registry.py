import sys

import pytest

from backendmap.registry import ConfigBundle, ModuleBase, ModuleConfig, ModuleRegistry
from tests.support.processes import distribution, python


class Heads(ModuleConfig):
    heads: int


class Attention(ModuleBase):
    @staticmethod
    def config_class():
        return Heads


def implementation(name, priority=0, supports=lambda config: True, why=None):
    members = {
        "name": staticmethod(lambda: name),
        "supports_config": staticmethod(supports),
        "objection": staticmethod(lambda config: why),
        "priority": priority,
    }
    return type(name.title(), (Attention,), members)


@pytest.fixture
def registry():
    class Attentions(ModuleRegistry):
        @staticmethod
        def associated_class():
            return Attention

    return Attentions


def bundle(name, heads=2, **options):
    return ConfigBundle(name=name, config=Heads(heads=heads), implementation_config=options)


def test_the_class_is_called_with_the_config_and_its_options(registry):
    cls = implementation("eager")
    assert registry.register_module(cls) is cls
    made = registry.instantiate_config(bundle("eager", block=8))
    assert (type(made), made.config, made.implementation_config) == (
        cls,
        Heads(heads=2),
        {"block": 8},
    )


def test_each_subclass_has_its_own_table(registry):
    class Child(registry): ...

    registry.register_module(implementation("parent"))
    Child.register_module(implementation("child"))
    assert (registry.names(), Child.names()) == (["parent"], ["child"])


@pytest.mark.parametrize("stranger", [int, ModuleBase, Attention, None, lambda: None])
def test_what_is_outside_the_interface_is_a_type_error(registry, stranger):
    with pytest.raises(TypeError, match=r"subclasses of Attention|Define name, supports_config"):
        registry.register_module(stranger)
    assert registry.names() == []


def test_a_registry_needs_an_interface():
    class Bare(ModuleRegistry): ...

    for cls in (Bare, ModuleRegistry):
        with pytest.raises(TypeError, match="Define associated_class"):
            cls.register_module(implementation("eager"))


def test_a_name_in_another_case_is_found_unless_two_are_alike(registry):
    for name in ("even", "odd", "Odd"):
        registry.register_module(implementation(name))
    for typed, meant in {" EVEN": "even", "Auto": "even", "Odd": "Odd"}.items():
        assert registry.explain(bundle(typed)).chosen == meant
    with pytest.raises(KeyError, match="no implementation 'ODD'"):
        registry.explain(bundle("ODD"))


def test_an_unknown_name_and_an_unsupported_config_are_told_apart(registry):
    registry.register_module(implementation("even", 0, lambda c: c.heads % 2 == 0, "needs pairs"))
    with pytest.raises(KeyError, match="Did you mean 'even'"):
        registry.instantiate_config(bundle("evn"))
    with pytest.raises(ValueError, match="even: needs pairs"):
        registry.instantiate_config(bundle("even", heads=3))
    with pytest.raises(ValueError, match="takes a Heads, not a ModuleConfig"):
        registry.instantiate_config(ConfigBundle("even", ModuleConfig()))


def test_a_name_is_taken_over_only_on_request(registry):
    first, second = implementation("eager"), implementation("eager")
    registry.register_module(first)
    with pytest.raises(ValueError, match=r"already has 'eager'.*replace=True"):
        registry.register_module(second)
    with pytest.raises(ValueError, match="already has 'eager'"):
        registry.register_lazy("eager", "some.Class")
    assert type(registry.instantiate_config(bundle("eager"))) is first
    registry.register_module(replace=True)(second)
    assert type(registry.instantiate_config(bundle("eager"))) is second
    with pytest.raises(ValueError, match='other than "auto"'):
        registry.register_module(implementation("auto"))


def test_auto_takes_the_best_and_explains_each_other(registry):
    registry.register_module(implementation("slow", -1))
    registry.register_module(implementation("flash", 9, lambda c: c.heads > 4, "needs 5 heads"))
    registry.register_module(implementation("mute", 8, lambda c: False))
    registry.register_module(implementation("fused", 1))
    registry.register_module(implementation("twin", 1))
    registry.register_lazy("absent", "no_such_kernels.Attention")
    assert registry.instantiate_config(bundle("auto", heads=8)).name() == "flash"
    assert registry.instantiate_config(bundle("auto")).name() == "fused"
    assert str(registry.explain(bundle("auto"))).splitlines() == [
        "fused: chosen",
        "slow: would do, but its priority -1 is below the 1 of fused",
        "flash: needs 5 heads",
        "mute: does not support this config",
        "twin: would do, but fused has the same priority and comes first",
        "absent: does not load. Backend 'absent' needs no_such_kernels, which is not installed. "
        "Run: pip install no-such-kernels",
    ]


def test_auto_with_nothing_suitable_gives_every_reason(registry):
    with pytest.raises(ValueError, match="no implementation"):
        registry.instantiate_config(bundle("auto"))
    registry.register_module(implementation("flash", 0, lambda c: False, "needs a GPU"))
    with pytest.raises(ValueError, match="flash: needs a GPU"):
        registry.instantiate_config(bundle("auto"))
    assert registry.explain(bundle("auto")).chosen is None


@pytest.fixture
def module(tmp_path, monkeypatch, registry):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys.modules[__name__], "REGISTRY", registry, raising=False)

    def write(source):
        prelude = f"from {__name__} import REGISTRY, implementation\n"
        (tmp_path / "lazy_kernels.py").write_text(prelude + source)

    yield write
    sys.modules.pop("lazy_kernels", None)


def test_a_dotted_path_is_imported_on_first_use_and_may_register_itself(registry, module):
    module("@REGISTRY.register_module\nclass Lazy(implementation('lazy')): ...")
    registry.register_lazy("lazy", "lazy_kernels:Lazy")
    registry.register_module(implementation("eager"))
    registry.instantiate_config(bundle("eager"))
    assert registry.names() == ["lazy", "eager"]
    assert "lazy_kernels" not in sys.modules
    assert type(registry.instantiate_config(bundle("lazy"))).__name__ == "Lazy"


def test_a_dotted_path_is_held_to_the_interface(registry):
    registry.register_lazy("deque", "collections.deque")
    with pytest.raises(TypeError, match="subclasses of Attention"):
        registry.instantiate_config(bundle("deque"))


def test_a_broken_implementation_raises_by_name_and_warns_under_auto(registry, module):
    module("raise OSError('libkernels.so is missing')")
    registry.register_lazy("lazy", "lazy_kernels.Lazy")
    registry.register_module(implementation("eager"))
    with pytest.raises(ImportError, match=r"libkernels\.so"):
        registry.instantiate_config(bundle("lazy"))
    registry.register_lazy("stranger", "collections.deque")
    registry.register_module(implementation("raising", 1, lambda config: config.typo))
    with pytest.warns(UserWarning, match="passed over") as said:
        assert registry.instantiate_config(bundle("auto")).name() == "eager"
    causes = ["libkernels.so", "subclasses of Attention", "'typo'"]
    assert all(cause in str(w.message) for cause, w in zip(causes, said, strict=True))


def test_a_plugin_fills_a_registry_by_its_key(tmp_path):
    modules = {
        "acme": """
            from backendmap import Backend
            BACKEND = Backend({}, implementations={"attention": {"ring": "acme_kernels.Ring"}})
        """,
        "acme_kernels": """
            from backendmap.registry import ModuleBase
            class Ring(ModuleBase):
                name = staticmethod(lambda: "ring")
                supports_config = staticmethod(lambda config: True)
        """,
        "other": "X = {'linear': 'collections.deque'}",
    }
    distribution(tmp_path, "acme", {"acme": "acme:BACKEND", "other": "other:X"}, modules)
    code = """
        import sys, pytest
        from backendmap.registry import *
        class Attentions(ModuleRegistry):
            key = "attention"
            associated_class = staticmethod(lambda: ModuleBase)
        assert Attentions.names("acme") == ["acme.ring"] and "acme_kernels" not in sys.modules
        ring = type(Attentions.instantiate_config(ConfigBundle("acme.ring", ModuleConfig())))
        assert "other" not in sys.modules
        for name in ("auto", "acme"):
            assert type(Attentions.instantiate_config(ConfigBundle(name, ModuleConfig()))) is ring
        with pytest.raises(ValueError, match="already has 'acme.ring'"):
            Attentions.register_lazy("acme.ring", "some.Class")
        print(ring.__name__, "torch" in sys.modules)
    """
    assert python(code, [tmp_path]) == "Ring False"
