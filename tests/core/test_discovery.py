import json
import shutil

import pytest

from backendmap import Backend
from tests.support.processes import distribution, python, run

GOOD = {"good": 'CLASSES = {"linear": "collections.deque"}'}
ASK = """
    import backendmap as bm
    assert bm.BackendMapping("good").load("linear").__name__ == "deque"
    assert bm.BackendMapping("hf").backend == "hf"
    assert "odd" in bm.backends()
    try:
        bm.BackendMapping("odd")
    except bm.PluginError as error:
        print(error)
"""


@pytest.fixture
def site(tmp_path):
    return distribution(tmp_path / "site", "good-plugin", {"good": "good:CLASSES"}, GOOD)


def test_only_the_plugin_asked_for_is_imported(site):
    distribution(site, "slow", {"slow": "slow:X"}, {"slow": "import time; time.sleep(5)"})
    python(
        """
        import sys, fractions, backendmap as bm
        assert {"good", "slow"} <= set(bm.backends())
        assert not bm.BackendMapping("hf").check_type(1, "linear")
        assert bm.kind_of(fractions.Fraction()) is None
        assert "good" not in sys.modules
        assert list(bm.BackendMapping("good")) == ["linear"]
        assert "slow" not in sys.modules
        """,
        [site],
    )


def test_a_built_in_mapping_touches_none_of_200_plugins(tmp_path):
    for number in range(200):
        distribution(tmp_path, f"p{number}", {f"p{number}": f"p{number}:X"}, {f"p{number}": ""})
    code = """
        import sys, backendmap as bm
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
        bm.BackendMapping("hf").check_type(1, "linear")
        before = sum("dist-info" in path for path in opened)
        print(before, "importlib_metadata" in sys.modules, len(bm.backends()) > 200)
        assert sum("dist-info" in path for path in opened) >= 200
    """
    assert python(code, [tmp_path]) == "0 False True"


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ({"odd": "import its_dependency"}, "its dependency its_dependency is missing"),
        ({}, "stale: its module odd is gone"),
        ({"odd": ""}, "no attribute 'X'"),
        ({"odd": "X = 3"}, "must be a Backend or a dict"),
        ({"odd": "X = {'linear': 'Linear'}"}, "Expected a dotted path"),
        ({"odd": "raise SystemExit(3)"}, "SystemExit: 3"),
        ({"odd": "def ("}, "SyntaxError"),
    ],
)
def test_a_broken_plugin_is_named_and_harms_no_other(site, modules, cause):
    distribution(site, "odd-plugin", {"odd": "odd:X"}, modules)
    message = python(ASK, [site])
    assert "odd-plugin 1.0" in message
    assert cause in message


def test_two_claims_on_a_name_are_both_named(site):
    for name in ("first", "second"):
        distribution(site, name, {"odd": "good:CLASSES"})
    assert "first 1.0 and second 1.0" in python(ASK, [site])


def test_a_distribution_that_is_on_the_path_twice_is_one_backend(site, tmp_path):
    code = "import backendmap as bm; print(bm.backends().count('good'), *bm.BackendMapping('good'))"
    assert python(code, [site, shutil.copytree(site, tmp_path / "again")]) == "1 linear"


def test_a_damaged_entry_points_file_is_reported_and_passed_over(site):
    distribution(site, "damaged", {})
    (site / "damaged-1.0.dist-info/entry_points.txt").write_text("[backendmap.backends]\nnonsense")
    done = run("-c", "import backendmap as bm; print(*bm.BackendMapping('good'))", path=[site])
    assert done.stdout.strip() == "linear"
    assert "damaged-1.0.dist-info" in done.stderr


def test_a_plugin_is_consulted_about_the_framework_that_it_requires(site):
    distribution(site, "some-framework", {}, {"frame": "class A: ...\nclass B: ..."})
    declaration = """
        from backendmap import Backend
        X = Backend(
            {"linear": "frame.A", "norm": "frame.A"},
            also={"linear": ["frame.B"]},
            decide={"frame.A": lambda layer: getattr(layer, "role", "linear")},
        )
    """
    distribution(site, "glue", {"odd": "glue:X"}, {"glue": declaration}, ["some-framework>=1"])
    code = """
        import sys, frame, backendmap as bm
        norm = frame.A()
        norm.role = "norm"
        print(*map(bm.kind_of, [frame.A(), norm, frame.B(), frame.A()]), "good" in sys.modules)
    """
    assert python(code, [site]) == "linear norm linear linear False"


def test_a_declaration_is_checked_when_it_is_made():
    with pytest.raises(ValueError, match="'norm', which `classes` lacks"):
        Backend({"linear": "a.B"}, also={"norm": ["a.C"]})


def test_doctor_shows_stale_and_ignored_plugins(site):
    distribution(site, "leftover", {"odd": "gone:X", "hf": "good:CLASSES"})
    report = json.loads(run("-m", "backendmap", "doctor", "--json", path=[site]).stdout)
    found = {backend["name"]: backend for backend in report["backends"]}
    assert (found["good"]["status"], found["odd"]["status"]) == ("ok", "broken")
    assert found["good"]["source"] == "good-plugin 1.0 (good:CLASSES)"
    assert found["hf"]["ignored_plugins"] == ["leftover 1.0 (good:CLASSES)"]
    done = run("-m", "backendmap", "doctor", "odd", path=[site], check=False)
    assert done.returncode == 1
    assert "leftover 1.0 is stale" in done.stdout


def test_doctor_prints_a_plugins_text_as_text(site):
    source = r"print('noise'); raise ValueError('[/bold] \x1b[2J')"
    distribution(site, "loud", {"odd": "loud:X"}, {"loud": source})
    done = run("-m", "backendmap", "doctor", "odd", path=[site], check=False)
    assert r"[/bold] \x1b[2J" in done.stdout
    assert "noise" not in done.stdout
