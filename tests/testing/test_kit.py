"""The conformance kit fails each wrong backend, and says what is wrong."""

import re

import pytest

from backendmap.testing import Conformance
from tests.support.processes import ROOT, distribution, run
from tests.testing import wrong

NAMES = [layer.__name__ for layer in wrong.LAYERS]
DECLARATIONS = f"""
    from backendmap import Backend
    for name in {NAMES}:
        globals()[name] = Backend(
            {{"linear": f"{wrong.__name__}.{{name}}"}},
            implementations={{"linear": {{"only": f"{wrong.__name__}.{{name}}Builder"}}}},
            storage="{wrong.__name__}.WrongStorage",
            runtime="{wrong.__name__}.WrongRuntime",
        )
    Second = Backend(
        {{"linear": "backendmap_template.framework.ShardedLinear"}},
        implementations={{"linear": {{
            "good": "backendmap_template.plugin.Sharded", "bad": "{wrong.__name__}.SummedBuilder"
        }}}},
        storage="{wrong.__name__}.WrongStorage",
        runtime="backendmap.plugin.Runtime",
    )
    Lone = Backend(
        {{"linear": "backendmap_template.framework.ShardedLinear"}},
        implementations={{"linear": {{"good": "backendmap_template.plugin.Sharded"}}}},
        storage="{wrong.__name__}.WrongStorage",
    )
    InPlace = Backend(
        {{"linear": "torch.nn.Linear"}},
        implementations={{"linear": {{"only": "{wrong.__name__}.InPlaceBuilder"}}}},
        runtime="backendmap.plugin.Runtime",
    )
    Misfiled = Backend({{}}, implementations={{"linaer": {{"a": "{wrong.__name__}.PickyBuilder"}}}})
"""
EAGER = "import torch; CLASSES = {'linear': torch.nn.Linear}"

# Each backend, the abilities to try, and what each failure must say. None must pass.
FAILURES = {
    "transposed": {
        "read_write": None,
        "forward": r"12, out_features=12\): read\(\) gives the weight transposed",
    },
    "cached": {
        "read_write": None,
        "forward": "a write is lost.*forward pass uses the old weight",
        "checkpoint": "after a load it computes with other weights",
    },
    "copied": {
        "read_write": r"weight: the write is lost, and read\(\) gives the old values",
        "ties": "embed.weight and head.weight are no longer tied",
        "adapters": "merged, up.weight is wrong",
    },
    "trainable": {"forward": None, "frozen": "its weight was frozen, and now is not"},
    "gapped": {
        "shards": r"weight: the shards do not tile it.*\[5:6, 0:7\]",
        "build": r"read\(\) does not give the weight",
    },
    "summed": {"shards": None, "training": "its weight is not one process's.*not for their sum"},
    "sticky": {"training": None, "convert": "Back on hf, up is a .*Sticky"},
    "chatty": {"shards": "Describing a layer communicates, with c10d.allreduce"},
    "widening": {"forward": "the output is torch.float32, and torch's torch.bfloat16"},
    "second": {"training": r"second\.bad, linear.*its weight is not one process's"},
    "lone": {"training": "shards weight, but has no runtime"},
    "inplace": {"build": "from_plain replaces a parameter of the layer that it is given"},
    "misfiled": {"type_checks": "listed under 'linaer', and belongs under 'linear'"},
    "picky": {"ties": "took no layer.*size_multiple", "training": "No implementation takes"},
    "rounded": dict.fromkeys(["read_write", "ties", "frozen", "training", "convert"]),
    "eager": {"laziness": "Merely making its mapping imports torch", "forward": None},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    entries = {
        name.lower(): f"wrong_plugins:{name}"
        for name in (*NAMES, "Second", "Lone", "InPlace", "Misfiled")
    }
    entries |= {"eager": "eager:CLASSES"}
    modules = {"wrong_plugins": DECLARATIONS, "eager": EAGER}
    return distribution(tmp_path_factory.mktemp("site"), "wrong-plugins", entries, modules)


@pytest.fixture(scope="module")
def outcomes(site, tmp_path_factory):
    """One pytest run, as a plugin's author would make it."""
    folder = tmp_path_factory.mktemp("author")
    classes = [
        f"class Test_{name}(Conformance): backend = {name!r}; world_sizes = (2,)"
        for name in FAILURES
    ]
    (folder / "test_mine.py").write_text(
        "\n".join(
            [
                "from backendmap.testing import Conformance",
                *classes,
                "Test_rounded.size_multiple = 16",
            ]
        )
    )
    chosen = " or ".join(
        f"(Test_{n} and {a})" for n, failures in FAILURES.items() for a in failures
    )
    arguments = ["-m", "pytest", "-v", "--import-mode=importlib", "-k", chosen]
    return run(*arguments, path=[site, ROOT], cwd=folder, check=False, fork=True).stdout


@pytest.mark.parametrize(
    ("backend", "ability", "message"),
    [(backend, *failure) for backend, failures in FAILURES.items() for failure in failures.items()],
)
def test_a_wrong_backend_fails_with_its_cause(outcomes, backend, ability, message):
    verdict = "PASSED" if message is None else "FAILED"
    assert re.search(rf"Test_{backend}::test_ability\[{ability}(-2)?\] {verdict}", outcomes), (
        outcomes
    )
    assert message is None or re.search(f"'{backend}' fails '{ability}'.*{message}", outcomes), (
        outcomes
    )


def test_a_suite_tests_what_the_backend_declares_less_what_it_lacks():
    class Suite(Conformance):
        backend, world_sizes, lacks = "example", (2,), {"training": "it is for inference"}

    assert {ability for ability, _ in Suite._cases()} == {
        *("laziness", "type_checks", "build", "read_write", "forward", "shards", "ties", "frozen"),
        *("checkpoint", "adapters"),
    }
    Suite.lacks = {"trainng": ""}
    with pytest.raises(ValueError, match="Did you mean 'training'"):
        Suite.results()
