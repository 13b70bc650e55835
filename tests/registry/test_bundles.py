import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backendmap.registry import ConfigBundle, LinearConfig, ModuleConfig, NormConfig

Linear = ConfigBundle[LinearConfig]
EXPECTED = Linear("auto", LinearConfig(in_features=4, out_features=8, dtype="bfloat16"))
TOML = 'name = "auto"\n\n[config]\nin_features = 4\nout_features = 8\ndtype = "bfloat16"\n'
JSON = '{"name": "auto",\n"config": {"in_features": 4, "out_features": 8, "dtype": "bfloat16"}}\n'


class Block(ModuleConfig):
    norm: ConfigBundle[NormConfig]
    linears: list[Linear]


def load(folder, name, text, cls=Linear):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return cls.load(folder / name)


@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("A.JSON", JSON)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, text, encoding):
    typed = (
        text.replace("\n", "\r\n").replace("bfloat16", " Torch.BFloat16").replace("auto", " auto")
    )
    typed = typed.replace("in_features", "In_Features").replace('"config"', '" CONFIG "')
    assert load(tmp_path, name, typed.encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", TOML + "bais = false", "config: Unknown key 'bais'.*Did you mean 'bias'"),
        ("a.toml", "Name = 1\n" + TOML, "'name' comes twice, in two spellings"),
        ("a.json", JSON.replace("dtype", "\\u001b[2J"), r"Unknown key '\\x1b\[2J'"),
        ("a.toml", TOML.replace("in_features = 4", ""), "config.in_features is missing"),
        ("a.toml", TOML.replace("= 4", "= true"), "in_features: Expected a number, found True"),
        ("a.toml", TOML.replace("= 4", "= -4"), "in_features: .*0, found -4"),
        ("a.toml", TOML.replace("= 4", "= 4.5"), "in_features: .*integer.*found 4.5"),
        ("a.toml", TOML.replace("bfloat16", "bflt16"), "Unknown dtype 'bflt16'.*mean 'bfloat16'"),
        ("a.toml", TOML + "in_features = 5\n", "not valid TOML.*line 7"),
        ("a.json", JSON.replace("out_", "in_"), "'in_features' comes twice"),
        ("a.json", JSON[:-3], "not valid JSON.*line 2"),
        ("a.json", " \n", "it is empty"),
        ("a.json", f"```json\n{JSON}\n```", "near '```json'"),
        ("a.toml", TOML.replace("= 4", "=\xa04"), r"near 'in_features =\\xa04'"),
        ("a.json", "[]", "must hold a JSON object"),
        ("a.toml", b"# caf\xe9\n" + TOML.encode(), "Save it as UTF-8"),
        ("a.yaml", TOML, "ends in .json or .toml"),
        pytest.param("a.json", " " * (1 << 20) + JSON, "over 1 MiB", id="large"),
        pytest.param("a.json", '{"a":' * 33 + "1" + "}" * 33, "more than 32 levels", id="deep"),
        pytest.param("a.json", "[" * 100_000, "more than 32 levels", id="deeper"),
        pytest.param("a.toml", "a = " + "[" * 100_000, "more than 32 levels", id="arrays"),
        pytest.param("a.toml", "a." * 400_000 + "a = 1", "more than 32 levels", id="dots"),
    ],
)
def test_an_invalid_file_is_refused_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message) as caught:
        load(tmp_path, name, text)
    assert name in str(caught.value)


def test_dots_in_a_comment_are_no_nesting(tmp_path):
    assert load(tmp_path, "a.toml", f"# {'.' * 1001}\n{TOML}") == EXPECTED


@pytest.mark.parametrize("eps", ["-1", "true", "nan"])
def test_an_impossible_number_is_refused(tmp_path, eps):
    text = f"normalized_shape = 4\neps = {eps}"
    with pytest.raises(ValueError, match=r"a\.toml: eps: "):
        load(tmp_path, "a.toml", text, NormConfig)


def test_without_the_class_of_the_config_the_message_says_how_to_give_it(tmp_path):
    with pytest.raises(ValueError, match=r"ConfigBundle\[LinearConfig\]"):
        load(tmp_path, "a.toml", TOML, ConfigBundle)


def test_one_file_holds_several_bundles(tmp_path):
    norm = {"name": "hf", "config": {"kind": "RMS_norm", "normalized_shape": 4}}
    text = json.dumps({"norm": norm, "linears": [json.loads(JSON)] * 2})
    block = load(tmp_path, "a.json", text, Block)
    assert block.norm.config == NormConfig(kind="rms_norm", normalized_shape=(4,))
    assert block.linears == [EXPECTED, EXPECTED]
    assert pickle.loads(pickle.dumps(block)) == block
    with pytest.raises(ValueError, match=r"linears\.0\.config: Unknown key 'type'"):
        load(tmp_path, "a.json", text.replace("dtype", "type"), Block)


def test_a_bundle_takes_positions_and_shares_no_options():
    first, second = (ConfigBundle("auto", EXPECTED.config) for _ in range(2))
    first.implementation_config["block"] = 8
    assert (type(second.config), second.implementation_config) == (LinearConfig, {})
    with pytest.raises(ValueError, match="Unknown key 'options'"):
        ConfigBundle("auto", EXPECTED.config, options={})


@given(st.integers(0, 1 << 40), st.booleans(), st.sampled_from([None, "float16"]), st.text())
def test_a_dumped_bundle_loads_again(size, bias, dtype, note):
    config = LinearConfig(in_features=size, out_features=1, bias=bias, dtype=dtype)
    dumped = ConfigBundle("hf", config, {"note": note}).model_dump_json()
    loaded = Linear.model_validate_json(dumped)
    assert (loaded.config, loaded.implementation_config) == (config, {"note": note})
