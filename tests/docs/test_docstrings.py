"""Each public name's docstring has its arguments and its result, and its examples run."""

import inspect
import re
import textwrap

import pytest

from tests.docs import api
from tests.support.pages import run_example

NEED_AN_EXAMPLE = [
    "BackendMapping",
    "ParallelStyle",
    "add_lora",
    "checked",
    "clip_grad_norm_",
    "convert",
    "describe",
    "find",
    "from_pretrained",
    "full_state_dict",
    "infer_plan",
    "launch",
    "load",
    "optimizer",
    "parallel_dims",
    "parallelize",
    "plan_copies",
    "read",
    "redistribute",
    "save",
    "verify",
    "write",
]


def documented():
    """Yield the name and object of each public function and class, and of each own method."""
    for module, name, obj, _ in api.public():
        if name == obj.__name__:
            yield f"{module}.{name}", obj
            for key in vars(obj) if inspect.isclass(obj) and not api.library_bases(obj) else ():
                is_method = inspect.isroutine(getattr(obj, key))
                if is_method and not key.startswith("_") and key not in api.HOOKS:
                    yield f"{module}.{name}.{key}", getattr(obj, key)


DOCUMENTED = dict(documented())


def section(obj, *titles):
    pattern = rf"^(?:{'|'.join(titles)}):\n((?:(?: .*)?\n)+)"
    return "".join(re.findall(pattern, f"{inspect.getdoc(obj)}\n", re.M))


def examples(obj):
    return re.findall(r"```python\n(.*?)```", textwrap.dedent(section(obj, "Examples")), re.S)


def gaps(obj):
    """Return what a docstring lacks."""
    if not inspect.getdoc(obj):
        return ["a docstring"]
    if inspect.isclass(obj):
        names = re.findall(r"(?:\(|, )\**(\w+)(?=[=,)])", api.constructor(obj))
        text = "".join(section(base, "Args", "Attributes") for base in obj.__mro__)
        result = []
    else:
        signature, text = inspect.signature(obj), section(obj, "Args")
        names = [name for name in signature.parameters if name != "self" and name[0] != "_"]
        has_result = signature.return_annotation not in (None, "None")
        result = ["Returns"] if has_result and not section(obj, "Returns", "Yields") else []
    return [name for name in names if not re.search(rf"^    \**{name}:", text, re.M)] + result


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_has_each_argument_and_the_result(name):
    assert gaps(DOCUMENTED[name]) == []


def test_a_gap_is_noticed():
    def scale(x, *, factor=2) -> int:
        """Multiply.

        Args:
            x: a number.
        """

    assert gaps(scale) == ["factor", "Returns"]


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, obj in DOCUMENTED.items()
        if examples(obj) or (name.count(".") < 3 and obj.__qualname__ in NEED_AN_EXAMPLE)
    ],
)
def test_the_examples_of_a_docstring_run(name, tmp_path):
    found = examples(DOCUMENTED[name])
    assert found, "It needs an example."
    for code in found:
        run_example(tmp_path, code)
