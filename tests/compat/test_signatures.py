"""Each call that the release's API reference allows is allowed today, with the same defaults."""

import ast
import re

import pytest

from tests.compat.release import FOLDER
from tests.docs import api


def parse(signature):
    """Return a signature without its parameters, and those as (kind, name, default)."""
    found = re.fullmatch(r"([^(]*\w)(\(.*\))", signature)
    if found is None:
        return signature, []
    given = ast.parse(f"def f{found[2]}: ...").body[0].args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults
    rows = [
        *(
            (f"{at}{'/' * (a in given.posonlyargs)}", a, defaults[at])
            for at, a in enumerate(ordered)
        ),
        *(("keyword", *pair) for pair in zip(given.kwonlyargs, given.kw_defaults, strict=True)),
        *(
            (stars, a, ast.Constant(...))
            for stars, a in [("*", given.vararg), ("**", given.kwarg)]
            if a
        ),
    ]
    return found[1], [(kind, a.arg, default and ast.unparse(default)) for kind, a, default in rows]


def broken(released, current):
    """Return the released signatures that are gone, changed or given a required parameter."""
    now = dict(map(parse, current))

    def holds(name, parameters):
        added = set(now.get(name, ())) - set(parameters)
        kept = name in now and set(parameters) <= set(now[name])
        return kept and all(default is not None for _, _, default in added)

    return sorted(signature for signature in released if not holds(*parse(signature)))


def test_the_released_signatures_hold():
    released = api.signatures((FOLDER / "api.md").read_text(encoding="utf-8"))
    assert len(released) > 250
    assert broken(released, api.signatures(api.render())) == []


@pytest.mark.parametrize(
    ("current", "holds"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=1, d=0, *, c=2, e=None)", True),
        ("g(a, b=1, *, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=2, *, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2, e)", False),
    ],
)
def test_only_an_optional_parameter_may_be_added(current, holds):
    assert (broken(["f(a, b=1, *, c=2)"], [current]) == []) == holds
