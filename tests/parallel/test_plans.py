"""Plans as data: styles, files and the registry."""

import errno
import json
import re
import resource
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import backendmap as bm
from backendmap.parallel import TransformerMetadata, TransformerRegistry, infer_plan, verify
from tests.support import handwritten, models, zoo
from tests.support.pairs import assert_parallel_alike, held_share
from tests.support.ranks import on_cpu_ranks

MLP = {"layers.*.up": "column", "layers.*.down": "row"}


@pytest.fixture(autouse=True)
def _empty_registry(monkeypatch):
    monkeypatch.setattr(TransformerRegistry, "_plans", {})


def test_an_unregistered_class_is_a_value_error():
    with pytest.raises(ValueError, match="Linear is not registered"):
        TransformerRegistry.get(nn.Linear)


def test_a_subclass_inherits_the_nearest_plan():
    class Child(handwritten.Model): ...

    class Grandchild(Child): ...

    first, second = TransformerMetadata(tp_plan=MLP), TransformerMetadata()
    TransformerRegistry.register(handwritten.Model, first)
    assert TransformerRegistry.get(Grandchild) is first
    TransformerRegistry.register(Child, second)
    assert TransformerRegistry.get(Grandchild) is second
    assert TransformerRegistry.get(handwritten.Model) is first


def test_a_class_is_registered_by_name_without_being_imported(tmp_path, monkeypatch):
    (tmp_path / "late_model.py").write_text("class Net: ...\nclass Child(Net): ...")
    monkeypatch.syspath_prepend(tmp_path)
    plan = TransformerMetadata(tp_plan=MLP)
    TransformerRegistry.register("late_model.Net", plan)
    TransformerRegistry.register("transformers.GPTJModel", plan)
    assert TransformerRegistry.get("late_model.Net") is plan
    assert "late_model" not in sys.modules
    assert TransformerRegistry.get(__import__("late_model").Child) is plan
    assert TransformerRegistry.get(transformers.GPTJModel) is plan


def test_the_registered_plan_is_the_default():
    wrong = TransformerMetadata(tp_plan={"layers.*.qkv": "column", "layers.*.out": "row"})
    model = handwritten.model("grouped")
    assert verify(model).ok
    TransformerRegistry.register(handwritten.Model, wrong)
    assert verify(model).module == "layers.0.qkv"


def run_plan(block, plan):
    plain = handwritten.model(block)
    model = assert_parallel_alike(plain, {"ids": models.batch(0)}, plan, tp=bm.world_size())
    assert held_share(model, plain) < 1


@pytest.mark.parametrize("block", handwritten.BLOCKS)
def test_an_inferred_plan_comes_back_from_its_file(tmp_path, pool_of, block):
    model = handwritten.model(block)
    plan = infer_plan(model)
    plan.save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["tp_plan"] == plan.tp_plan
    assert TransformerMetadata.load(tmp_path / "plan.json") == plan
    pool_of("hf", 4).run(run_plan, {"block": block, "plan": tmp_path / "plan.json"})


@on_cpu_ranks("hf", 3)
def test_a_plan_of_format_1_still_opens():
    plan = TransformerMetadata.load(Path(__file__).with_name("format1.json"))
    run_plan("grouped", plan)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_as_people_type_it(tmp_path, pool_of, encoding):
    text = '{\r\n " TP_Plan ": {" layers.*.gate_up": "Fused Column",\r\n"layers.*.down ": " ROW"}}'
    (tmp_path / "plan.json").write_bytes(text.encode(encoding))
    pool_of("hf", 2).run(run_plan, {"block": "flat", "plan": str(tmp_path / "plan.json")})


@pytest.mark.parametrize("name", ["format1.json", "context/format2.json"])
def test_a_count_may_be_written_as_a_whole_float(tmp_path, name):
    clean = Path(__file__).parent / name
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(clean.read_text(), parse_int=float)))
    assert TransformerMetadata.load(tmp_path / "plan.json") == TransformerMetadata.load(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"format": 4, "tp_plan": {}}', "format 4.*Upgrade"),
        ('{"format": null, "tp_plan": {}}', "format None.*Give a number"),
        (
            '{"a": {"style": "row", "columns": {"up": [[4, "x"]]}}}',
            r"\]: columns.up.0.1: Input should be 'heads', [^\n]*found 'x'.$",
        ),
        ('{"format": 1, "tp_plans": {}}', "Did you mean 'tp_plan'"),
        ('{"tp-plan": {"a": "row"}}', "Did you mean 'tp_plan'"),
        ('{"a": {"stile": "row"}}', "Did you mean 'style'"),
        ('{"a": {"style": "fused_column", "segments": [2.5]}}', "valid integer"),
        ('{"format": 1}', '"tp_plan" is missing'),
        ('{"tp_plan": []}', "map patterns to styles"),
        ('{"tp_plan": {}, "replicated": 3}', "patterns to reasons"),
        ('{"a": "row", "a": "column"}', "comes twice"),
        ('{"a": "row", "a ": "column"}', "comes twice"),
        ('{"a": "colum"}', r"\['a'\].*Did you mean 'column'"),
        ('{"a": null}', "None is no style"),
        ('{"a": {"style": "row", "head": 3}}', "Unknown key 'head'"),
        ('{"a": {"style": "row", "heads": 3}}', 'heads needs "columns"'),
        ('{"a": {"style": "fused_column", "segments": [0]}}', "greater than 0"),
        ('{"a": ' + "[" * 99 + "]" * 99 + "}", "nested more than"),
        (" " * (5 << 20), "over 4 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_file_is_named_with_its_error(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=f"plan.json.*{message}"):
        TransformerMetadata.load(tmp_path / "plan.json")


@pytest.mark.parametrize("pattern", ["layers.*.upp", "*.up", "layers.*.u*", "layers.2.up"])
def test_a_pattern_that_matches_nothing_is_an_error(pattern):
    with pytest.raises(ValueError, match=r"matches no module.*Did you mean 'layers\.\*\.up'"):
        verify(handwritten.model(handwritten.Between), plan={**MLP, pattern: "column"})


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"norm": "column"}, "norm: expected a linear or an embedding, found a LayerNorm"),
    ],
)
def test_a_plan_that_means_nothing_is_an_error(plan, message):
    with pytest.raises(ValueError, match=message):
        verify(handwritten.model(handwritten.Between), plan=plan)


@on_cpu_ranks("hf", 2)
def test_a_dict_may_have_the_keys_of_the_file():
    plain, plan = handwritten.model(handwritten.Between), {"format": 1, "tp_plan": MLP}
    model = assert_parallel_alike(plain, {"ids": models.batch(0)}, plan, tp=2)
    assert [len(layer.up.weight) for layer in model.layers] == [(6, 5)[bm.rank()]] * 2


@on_cpu_ranks("hf", 2)
def test_the_pattern_with_fewer_stars_wins():
    model = handwritten.model(handwritten.Between)
    plan = {"layers.1.up": "replicated", **MLP}
    layers = assert_parallel_alike(model, {"ids": models.batch(0)}, plan, tp=2).layers
    assert [len(layer.up.weight) for layer in layers] == [(6, 5)[bm.rank()], 11]
    assert verify(model, plan={"layers.1.down": "replicated", **MLP}).module == "layers.1.up"
    with pytest.raises(ValueError, match="different styles"):
        verify(model, plan={"layers.0.*": "replicated", **MLP})


QKV = {"layers.*.out": "row"}


@pytest.mark.parametrize(
    ("plan", "module", "cause"),
    [
        ({**QKV, "layers.*.qkv": "column"}, "layers.0.qkv", r"\[24, 6, 6\].*fused_column"),
        ({**QKV, "layers.*.qkv": "interleaved_column"}, "layers.0.qkv", "fused_column"),
        (
            {**QKV, "layers.*.qkv": {"style": "fused_column", "segments": [1, 1, 1]}},
            "layers.0.qkv",
            r"segments are \[24, 6, 6\]",
        ),
        ({"layers.*.qkv": "fused_column"}, "layers.0.qkv", "reaches layers.0.out"),
        ({"head": "row"}, "head", "tied to embed"),
        ({"head": "head", "embed": "replicated"}, "head", "tied to embed"),
        ({"embed": "head"}, "embed", "does not suit"),
    ],
)
def test_a_wrong_plan_fails_and_names_the_module(plan, module, cause):
    report = verify(handwritten.model("grouped"), plan=plan)
    assert (report.ok, bool(report), report.module) == (False, False, module)
    assert re.search(cause, str(report))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shared": []}, "needs one entry"),
        ({"sizes": {}}, "the code raises"),
        ({"heads": 7}, "are not 7 heads"),
        ({"kv_heads": 8}, "is not made of"),
        ({"up": 9}, "leads out of the model"),
        ({"sizes": {"gone": "heads"}}, "not a size"),
        ({"columns": {"qkv": [[6, "kv_heads"], [6, "kv_heads"], [24, "heads"]]}}, "other values"),
    ],
)
def test_an_edited_block_is_validated_again(change, cause):
    model = handwritten.model("grouped")
    plan = infer_plan(model).tp_plan
    report = verify(model, plan={**plan, "layers.*.out": {**plan["layers.*.out"], **change}})
    assert not report.ok
    assert cause in report.cause


def test_a_fused_qkv_as_an_unfused_column_fails_in_gpt2():
    model, inputs = zoo.build(zoo.ZOO["gpt2"]), zoo.inputs_for(zoo.ZOO["gpt2"])
    name = "transformer.h.*.attn.c_attn"
    for plan in (infer_plan(model, inputs).tp_plan, {"transformer.h.*.attn.c_proj": "row"}):
        assert verify(model, inputs, plan={**plan, name: "fused_column"}).ok
        report = verify(model, inputs, plan={**plan, name: "column"})
        assert (report.ok, report.module) == (False, "transformer.h.0.attn.c_attn")


@on_cpu_ranks("hf", 3)
@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3", "olmo2", "mixtral"])
def test_the_plans_of_transformers_are_accepted(name):
    model, inputs = zoo.build(zoo.ZOO[name]), zoo.inputs_for(zoo.ZOO[name])
    for plan in (model.tp_plan, model.config.base_model_tp_plan):
        assert_parallel_alike(model, inputs, plan, tp=3, tolerance=1e-4)


def test_a_bare_plan_that_cannot_be_run_asks_for_inputs():
    class Picky(handwritten.Between):
        def forward(self, batch):
            return super().forward(batch["x"])

    plan, inputs = {"up": "column", "down": "row"}, {"batch": {"x": torch.randn(3, 24)}}
    with pytest.raises(ValueError, match="Pass example_inputs"):
        verify(Picky(), plan=plan)
    assert verify(Picky(), inputs, plan=plan).ok


def test_a_model_that_fails_on_every_guess_has_its_own_error_shown():
    class Broken(handwritten.Between):
        def forward(self, x):
            raise RuntimeError("no attention layer")

    with pytest.raises(ValueError, match=r"RuntimeError: no attention layer.*Pass example_inputs"):
        infer_plan(Broken())


def test_a_full_disk_keeps_the_older_plan_and_a_link_stays_a_link(tmp_path):
    file, link = tmp_path / "plan.json", tmp_path / "link.json"
    link.symlink_to(file)
    TransformerMetadata(tp_plan=MLP).save(link)
    file.chmod(0o640)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*link\.json"):
            TransformerMetadata(tp_plan={"head": "column"}).save(link)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert TransformerMetadata.load(file) == TransformerMetadata(tp_plan=MLP)
    TransformerMetadata(tp_plan={"head": "column"}).save(link)
    assert TransformerMetadata.load(file) == TransformerMetadata(tp_plan={"head": "column"})
    assert (link.is_symlink(), file.stat().st_mode & 0o777) == (True, 0o640)
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(FileNotFoundError, match=r"~nobody-such/x .* no such user"):
        TransformerMetadata(tp_plan=MLP).save("~nobody-such/x")


def test_a_plan_is_saved_to_a_file_that_cannot_be_renamed_over(tmp_path, monkeypatch):
    """Linux refuses so for a file that is mounted by itself."""

    def refuse(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    (file := tmp_path / "plan.json").write_text("{}")
    monkeypatch.setattr(type(file), "replace", refuse)
    TransformerMetadata(tp_plan=MLP).save(file)
    assert TransformerMetadata.load(file) == TransformerMetadata(tp_plan=MLP)
    assert list(tmp_path.iterdir()) == [file]
