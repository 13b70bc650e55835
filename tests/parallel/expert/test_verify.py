"""`verify` and the command line with `ep`."""

import json

import pytest
from typer.testing import CliRunner

from backendmap.cli import app
from backendmap.parallel import verify
from backendmap.parallel.expert import routes
from tests.parallel.expert.test_known_styles import WithTwoPaths
from tests.support import handwritten_experts, models
from tests.support.mixtures import mixture, toy, toy_inputs


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize("form", ["stacked", "list"])
@pytest.mark.parametrize(("tp", "ep"), [(None, 3), thorough(2, 3), thorough(4, 2)])
def test_a_mixture_verifies(form, tp, ep):
    model = toy(form)
    report = verify(model, toy_inputs(), tp, ep=ep)
    assert str(report).startswith(f"tp={tp or 1}, ep={ep} matches one process")
    if tp is None:
        sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
        experts = sum(size for name, size in sizes.items() if ".experts." in name)
        assert report.sharded_share == pytest.approx(experts / sum(sizes.values()))


@pytest.mark.thorough
@pytest.mark.parametrize(("tp", "cp", "ep"), [(1, 2, 2), (2, 2, 4), (1, 2, 4)])
def test_mixtral_verifies_with_context_parallelism(tp, cp, ep):
    report = verify(mixture(), tp=tp, cp=cp, ep=ep)
    assert report, report


@pytest.mark.thorough
@pytest.mark.parametrize("tp", [None, 2])
def test_members_that_their_loop_runs_without_autograd_get_no_gradient(tp):
    model = handwritten_experts.mixture(WithTwoPaths, depth=1)
    report = verify(model, handwritten_experts.example(), tp, ep=2)
    assert report, report


def test_a_fault_in_the_exchange_is_found_in_its_layer(monkeypatch):
    monkeypatch.setattr(routes, "sum_rows", lambda rows, _, count: rows[:1].repeat(count, 1))
    report = verify(toy("stacked"), toy_inputs(), ep=2)
    assert (report.ok, report.module) == (False, "layers.0.experts")


def test_bad_sizes_and_models_without_experts_raise():
    with pytest.raises(ValueError, match="Expected ep as an integer"):
        verify(toy("stacked"), toy_inputs(), ep=0)
    with pytest.raises(ValueError, match="ep needs experts"):
        verify(models.net(), {"ids": models.batch(0)}, ep=2)


def test_the_commands_take_ep(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    model = mixture(num_hidden_layers=1).float()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    assert "tp=1, ep=2 matches one process" in run("verify", tmp_path, "--ep", 2)
    costs = json.loads(run("plan", tmp_path, "--tp", 1, "--ep", 2, "--json"))["costs"]
    one_expert = 3 * 16 * 12 * costs["bytes_whole"] // costs["parameters"]
    assert costs["bytes_whole"] - costs["bytes_per_rank"] == 2 * one_expert
