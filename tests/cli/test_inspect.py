import json
import re

import pytest
from typer.testing import CliRunner

from backendmap.cli import app
from tests.support.processes import run

CONFIG = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    "n_embd": 4,
    "n_head": 2,
    "n_layer": 2,
    "n_positions": 3,
    "vocab_size": 5,
}


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_with_only_a_config_shows_logical_shapes_and_ties(tmp_path, encoding):
    text = json.dumps(CONFIG, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    report = json.loads(inspect(tmp_path, "--json").stdout)
    assert report["kinds"] == {"embedding": 2, "layer_norm": 5, "linear": 9}
    assert report["ties"] == [["transformer.wte.weight", "lm_head.weight"]]
    shapes = {layer["name"]: layer["shapes"] for layer in report["layers"]}
    assert shapes["transformer.h.1.attn.c_attn"] == {"weight": [12, 4], "bias": [12]}
    assert report["parameters"] == 5 * 4 + 3 * 4 + 2 * (12 * 4 * 4 + 13 * 4) + 2 * 4


def test_a_hub_name_is_shown_with_repeated_layers_in_one_row():
    shown = " ".join(inspect("HuggingFaceTB/SmolLM2-135M").stdout.split())
    assert "134,515,008 parameters" in shown
    assert "linear model.layers.*.self_attn.k_proj Linear weight [192, 576] 30" in shown
    assert "tied: model.embed_tokens.weight = lm_head.weight" in shown


def test_a_model_far_too_large_for_memory_is_shown(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, "n_embd": 2**18}))
    assert json.loads(inspect(tmp_path, "--json").stdout)["parameters"] > 10**12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "has no config.json"),
        ("{", "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ("{}", 'no "model_type"'),
        ('{"model_type": "lama"}', "Did you mean 'llama'"),
        ('{"model_type": "\\u001b[2J[/red]"}', r"\x1b[2j[/red]"),
        (json.dumps({**CONFIG, "architectures": ["pipeline"]}), "no model class 'pipeline'"),
        (json.dumps({**CONFIG, "n_layer": 10**9}), "the limit is 10000"),
        (json.dumps({**CONFIG, "n_embd": "four"}), "n_embd"),
        (json.dumps({**CONFIG, "activation_function": "GELU"}), "no activation_function 'GELU'"),
        pytest.param("[" * 100_000, "nested more than", id="deep"),
        pytest.param(" " * (17 << 20), "over 16 MiB", id="large"),
    ],
)
def test_a_bad_folder_gets_a_message_and_no_traceback(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    result = inspect(tmp_path)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert message in result.stderr


def test_a_warning_of_transformers_shows_an_escape_code_as_text(tmp_path):
    config = {"model_type": "llama", "rope_parameters": {"rope_type": "\x1b[2J"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = run("-m", "backendmap", "inspect", tmp_path, check=False, fork=True)
    assert re.search(r"Missing validation function.*\\x1b\[2J", done.stderr)
    assert "\x1b" not in done.stdout + done.stderr


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


@pytest.mark.parametrize("mesh", ["2x2", "\ufeff 2 X 2\r", "(2, 2)"])
def test_a_weight_is_drawn_on_a_mesh(folder, mesh):
    options = "--layout", "transformer.h.*.attn.c_attn", "--mesh", mesh, "--placement", "s(0) r"
    shown = " ".join(inspect(folder, *options).stdout.split())
    assert 'transformer.h.0.attn.c_attn.weight: "S[0], R" on mesh (2, 2)' in shown
    assert "│ 6:12 │ 2, 3 │" in shown
    report = json.loads(inspect(folder, *options, "--json").stdout)
    assert report["shards"][3] == {"rank": 3, "offsets": [6, 0], "sizes": [6, 4]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layout", "lm_head"], "both a weight and a mesh"),
        (["--layout", "lm_head", "--mesh", "two"], "such as 4 or 2x4"),
        (["--layout", "lm_head", "--mesh", "1,024"], "such as 4 or 2x4"),
        (["--layout", "lm_head", "--mesh", "1000x1000"], "at most 65536 ranks"),
        (["--layout", "lm_head", "--mesh", "2", "--placement", "R R"], "2 entries"),
        (["--layout", "lm_head", "--mesh", "2", "--placement", "S[2]"], "has 2 dimensions"),
        (["--layout", "lm_haed.weight", "--mesh", "2"], "Did you mean 'lm_head.weight'"),
    ],
)
def test_a_bad_drawing_gets_a_message_and_no_traceback(folder, options, message):
    result = inspect(folder, *options)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert message in result.stderr
