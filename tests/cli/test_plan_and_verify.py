"""`backendmap plan` and `backendmap verify`."""

import json
import re

import pytest
import transformers
from typer.testing import CliRunner

from backendmap.cli import app
from tests.support import zoo


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    zoo.build(zoo.ZOO["gpt2"], n_positions=16).save_pretrained(folder)
    return folder


def test_plan_gives_the_costs_of_arithmetic(gpt2):
    costs = json.loads(run("plan", gpt2, "--tp", 2, "--json").stdout)["costs"]
    blocks = 2 * (65 * 192 + 64 * 64 + 65 * 96 + 96 * 64)
    replicated = 16 * 64 + 5 * 128 + 4 * 64  # Positions, norms, and row-parallel biases.
    assert costs["parameters"] == blocks + replicated + 203 * 64
    assert costs["sharded_share"] == pytest.approx(1 - replicated / costs["parameters"])
    assert costs["bytes_per_rank"] == 4 * (blocks // 2 + replicated + 102 * 64)
    # On 2 ranks an all-reduce sends the full vector, and an all-gather half of it.
    assert costs["forward_bytes_per_token"] == 4 * (5 * 64 + 203 / 2)
    assert costs["backward_bytes_per_token"] == 4 * 5 * 64


def test_plan_shows_styles_reasons_and_figures(gpt2):
    shown = run("plan", gpt2, "--tp", 8).stdout
    for text in ("mlp.c_fc", "too few for 8 ranks", "Sharded:", "Memory per rank", "per token"):
        assert text in shown


def test_plan_for_gpus_shows_bars_and_lines_to_paste(gpt2):
    sizes = "--gpus", 2, "--memory", "2 mb", "--batch", 4, "--seq", 16, "--precision", "32-true"
    shown = run("plan", gpt2, *sizes).stdout
    assert "on 2 GPUs of 2.0 MB, 4 x 16 tokens" in shown
    assert "not calibrated on GPUs" in shown
    peak, bar = re.search(r"(\S+) MB +(W+G*O+A*B*\.*) ", shown).groups()
    assert (len(bar), len(bar.rstrip("."))) == (20, pytest.approx(10 * float(peak), abs=1))
    assert re.search(r"^model = parallelize\(model, [tdcp]p=2\b.*\)$", shown, re.M)
    assert "bm.forward_backward(model, batch, microbatches=" in shown


@pytest.mark.thorough
def test_plan_for_gpus_lists_all_as_json_or_says_what_would_fit(gpt2):
    sizes = "--gpus", 2, "--batch", 4, "--seq", 16
    report = json.loads(run("plan", gpt2, *sizes, "--memory", "1GiB", "--json").stdout)
    assert report["memory"] == 1 << 30
    assert {"tp", "cp", "dp", "pp"} <= {name for e in report["layouts"] for name in e["options"]}
    assert "would do, with" in run("plan", gpt2, *sizes, "--memory", "500kB", code=1).stderr


def test_plan_names_the_flags_that_do_not_go_together(gpt2):
    assert "Add --gpus" in run("plan", gpt2, "--seq", 8, code=1).stderr
    assert "Leave out --tp" in run("plan", gpt2, "--gpus", 2, "--tp", 2, code=1).stderr
    assert "--memory as a number" in run("plan", gpt2, "--gpus", 2, "--memory", "", code=1).stderr
    assert '"80GB"' in run("plan", gpt2, "--gpus", 2, "--memory", 80, code=1).stderr


def test_both_forms_of_a_printed_plan_verify(gpt2, tmp_path):
    printed = run("plan", gpt2, "--tp", 3, "--json", "--save", tmp_path / "saved.json").stdout
    (tmp_path / "printed.json").write_text(printed)
    for name, extra in (("saved.json", ["--weights"]), ("printed.json", [])):
        result = run("verify", gpt2, "--tp", 3, "--plan", tmp_path / name, *extra)
        assert "tp=3 matches one process" in result.stdout


def test_verify_exits_with_1_and_names_the_module(gpt2, tmp_path):
    (file := tmp_path / "plan.json").write_text(
        '{"h.*.attn.c_attn": "column", "h.*.attn.c_proj": "row"}'
    )
    assert "h.0.attn.c_attn" in run("verify", gpt2, "--plan", file, code=1).stdout
    report = json.loads(run("verify", gpt2, "--plan", file, "--json", code=1).stdout)
    assert (report["ok"], report["module"]) == (False, "transformer.h.0.attn.c_attn")


@pytest.mark.parametrize("command", ["plan", "verify"])
def test_bad_arguments_are_named(gpt2, tmp_path, command):
    assert "no folder" in run(command, tmp_path / "gone", code=1).stderr
    assert "gone.json" in run(command, gpt2, "--plan", tmp_path / "gone.json", code=1).stderr
    (file := tmp_path / "plan.json").write_text('{"[red]\\u001b[2J": "row"}')
    shown = run(command, gpt2, "--plan", file, code=1).stderr
    assert "[red]" in shown
    assert "\x1b[2J" not in shown
    run(command, gpt2, "--tp", 0, code=2)


def test_verify_refuses_a_model_that_would_not_fit(tmp_path):
    transformers.LlamaConfig(hidden_size=1 << 19, num_hidden_layers=1).save_pretrained(tmp_path)
    assert "fewer layers" in run("verify", tmp_path, code=1).stderr


@pytest.mark.thorough
def test_verify_takes_a_number_of_stages(gpt2):
    assert "pp=2 matches one process" in run("verify", gpt2, "--pp", 2).stdout
