"""The kit as this project runs it: its results are a backend's row of the table in the docs."""

import os
import re
from unittest.mock import patch

from backendmap.testing import Conformance
from tests.support.processes import ROOT

PAGE = ROOT / "docs/reference/plugins.md"


def row(*cells):
    return f"| {' | '.join(cells)} |"


class Published(Conformance):
    __test__ = False

    def __init_subclass__(cls):
        super().__init_subclass__()
        cls.__test__ = True
        if cls.device != "cpu":
            cls.test_the_docs_show_these_results = None

    def test_the_docs_show_these_results(self):
        # The other numbers of ranks are `thorough` cases of test_ability, which must pass too.
        with patch.object(type(self), "world_sizes", self.world_sizes[-1:]):
            results, name = self.results(), f"`{self.backend}`"
        header = row("Backend", "Ranks", *results)
        ours = row(name, ", ".join(map(str, self.world_sizes)), *results.values())
        text = PAGE.read_text()
        if os.environ.get("BACKENDMAP_UPDATE_DOCS"):
            text = re.sub(
                r"\| Backend \| Ranks .*\n.*", f"{header}\n|{'---|' * (len(results) + 2)}", text
            )
            PAGE.write_text(text := re.sub(rf"\| {name} \| \d.*", ours, text))
        assert {header, ours} <= set(text.splitlines()), "Run with BACKENDMAP_UPDATE_DOCS=1."
