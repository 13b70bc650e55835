"""Each call that the release's API reference allows is allowed today, with the same defaults."""

import pytest

from tests.compat.release import FOLDER
from tests.docs import api


def test_the_released_signatures_hold():
    released = api.signatures((FOLDER / "api.md").read_text(encoding="utf-8"))
    assert len(released) > 250
    assert api.broken(released, api.signatures(api.render())) == []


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
    assert (api.broken(["f(a, b=1, *, c=2)"], [current]) == []) == holds
