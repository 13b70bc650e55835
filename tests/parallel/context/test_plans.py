"""Plans as data, the choice of attention, and how tokens are sharded."""

import json
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from backendmap.cli import app
from backendmap.parallel import (
    AttentionConfig,
    AttentionRegistry,
    CPInput,
    CPOutput,
    ParamId,
    TransformerMetadata,
    verify,
)
from backendmap.registry import ConfigBundle
from tests.support import handwritten, models
from tests.support.pairs import assert_parallel_alike
from tests.support.sequences import Call, splitting, values

STORED = Path(__file__).parent / "format2.json"
PLAN = TransformerMetadata(
    {
        "": {ParamId("x", 0): CPInput(1, 3), ParamId("rope"): [CPInput(0, optional=True), None]},
        "table": {ParamId(index=1): CPInput(-2, split_output=True)},
        "blocks.*.experts": "tokenwise",
        "head": [None, CPOutput(1, 3)],
    },
    {"blocks.*.up": "column"},
)


def test_the_values_are_frozen():
    for value in (ParamId("x"), CPInput(1), CPOutput(1)):
        with pytest.raises(FrozenInstanceError):
            value.name = "y"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (ParamId, "a name, an index or both"),
        (lambda: ParamId(0), "Pass an index as index="),
        (lambda: ParamId(index=-1), "0 or more"),
        (lambda: CPInput("1"), "split_dim as an integer"),
        (lambda: CPInput(3, 3), "not one of expected_dims=3"),
        (lambda: CPOutput(True), "gather_dim as an integer"),
        (lambda: TransformerMetadata({"up": "column"}), r"ParallelPlan\(tp_plan="),
        (lambda: TransformerMetadata({"a*": [CPOutput(1)]}), "one entire segment"),
        (lambda: TransformerMetadata({"a": [CPInput(1)]}), "expected CPOutput"),
        (lambda: TransformerMetadata({"a": {"x": CPOutput(1)}}), "expected CPInput"),
    ],
)
def test_a_malformed_plan_names_its_error(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_the_stored_format_loads_and_is_what_save_writes(tmp_path):
    assert TransformerMetadata.load(STORED) == PLAN
    PLAN.save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == STORED.read_text()
    typed = STORED.read_text().replace('"split_dim"', '" Split_Dim"').replace("tokenw", " Tokenw")
    (tmp_path / "plan.json").write_text(typed, encoding="utf-16", newline="\r\n")
    assert TransformerMetadata.load(tmp_path / "plan.json") == PLAN


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"split": [{"name": "x", "split_dims": 1}]}, "Did you mean 'split_dim'"),
        ({"split": [{"name": "x"}]}, '"split_dim" is missing'),
        ({"split": [{"split_dim": 1}]}, "a name, an index or both"),
        ({"split": [{"name": "x", "split_dim": 1}] * 2}, "comes twice"),
        ({"split": [{"name": "x", "split_dim": 1, "split_output": "no"}]}, "true or false"),
        ({"split": {}}, "Expected a list"),
        ([{"gather_dim": 1.5}], "an integer"),
        (3, "Expected an object"),
    ],
)
def test_a_malformed_file_names_the_entry_and_the_cause(tmp_path, entry, message):
    (tmp_path / "plan.json").write_text(json.dumps({"cp_plan": {"a.b": entry}}))
    with pytest.raises(ValueError, match=rf"plan.json: cp_plan\['a.b'\]: .*{message}"):
        TransformerMetadata.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("sizes", "chosen"),
    [
        ({"ranks": 4, "heads": 32, "kv_heads": 8}, "ulysses"),
        ({"ranks": 2, "heads": 9, "kv_heads": 3}, "ring"),
        ({"ranks": 4, "heads": 8, "kv_heads": 2, "mask": "causal"}, "hybrid"),
        ({"ranks": 4, "heads": 8, "kv_heads": 2, "mask": "pairs"}, "ulysses"),
        ({"ranks": 8, "heads": 32, "device": "cuda", "ranks_per_node": 4}, "hybrid"),
        ({"ranks": 8, "heads": 32, "device": "cuda", "ranks_per_node": 1}, "ring"),
    ],
)
def test_auto_chooses_by_heads_mask_and_device(sizes, chosen):
    choice = AttentionRegistry.explain(ConfigBundle("auto", AttentionConfig(**sizes)))
    assert choice.chosen == chosen
    assert {chosen, *choice.passed_over} == {"ring", "ulysses", "hybrid"}


def attend_alike(size, extra, heads, attention):
    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x[:1], x[:1], is_causal=True)

    inputs = {"x": values(heads, 2 * size + extra, 2)}
    assert_parallel_alike(Call(attend, 2), inputs, splitting(x=1), cp=size, attention=attention)


@pytest.mark.parametrize(
    "size", [2, 3, 4, *(pytest.param(size, marks=pytest.mark.thorough) for size in (5, 6))]
)
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 9), st.integers(1, 5), st.sampled_from(["ring", "ulysses"]))
def test_any_number_of_ranks_tokens_and_heads_is_exact(pool_of, size, extra, heads, attention):
    case = {"size": size, "extra": extra, "heads": heads, "attention": attention}
    pool_of("hf", size).run(attend_alike, case)


def test_verify_sees_a_number_that_the_model_takes_from_its_local_shard():
    model = Call(lambda x: x / len(x.as_subclass(torch.Tensor)[0]), 2)
    report = verify(model, {"x": values(1, 9, 2)}, plan=splitting(x=1))
    assert str(report).startswith("Mismatch at tp=1, cp=2, first in the model")


def test_verify_does_not_pass_a_sequence_that_it_did_not_split():
    with pytest.raises(ValueError, match=r"Nothing was split.*4 tokens"):
        verify(Call(torch.sin, 2), {"x": values(1, 3, 2)}, plan=splitting(x=1))


def test_tp_corrects_a_reshape_that_names_the_length_of_a_split_sequence():
    model, inputs = handwritten.FromInputShape(heads=3), {"x": torch.randn(2, 9, handwritten.WIDTH)}
    report = verify(model, inputs, tp=2, cp=2, plan=splitting(x=1))
    assert report.ok
    assert report.sharded_share > 0.9


def test_the_command_verifies_cp(tmp_path):
    models.transformer("llama").save_pretrained(tmp_path)
    for flags, sizes in ((["--cp", "3"], "tp=1, cp=3"), (["--cp", "2", "--tp", "2"], "tp=2, cp=2")):
        result = CliRunner().invoke(app, ["verify", str(tmp_path), *flags])
        assert (result.exit_code, result.stdout[:18]) == (0, f"{sizes} matches")


def test_the_command_that_completes_a_plan_keeps_its_cp_plan(tmp_path):
    models.transformer("llama").save_pretrained(tmp_path)
    (stated := splitting(input_ids=1)).save(file := tmp_path / "plan.json")
    CliRunner().invoke(app, ["plan", str(tmp_path), "--plan", str(file), "--save", str(file)])
    saved = TransformerMetadata.load(file)
    assert (saved.cp_plan, saved.tp_plan["lm_head"]) == (stated.cp_plan, "head")
