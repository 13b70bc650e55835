import json
import re
from pathlib import Path

import pytest

from tests.support.processes import run


@pytest.mark.thorough
def test_a_killed_writer_leaves_the_old_checkpoint_or_the_new(tmp_path):
    done = run(Path(__file__).with_name("killing.py"), tmp_path)
    report = json.loads(done.stdout)
    print(len(report["outcomes"]), "kills; the new one stood after", sum(report["outcomes"]))
    assert "Traceback" not in done.stderr
    assert len(report["outcomes"]) >= 50
    assert set(report["outcomes"]) == {False, True}
    # A loss of power keeps only what was synced: the data, their names and the index before the
    # index is renamed, and that before the old files go.
    order = " ".join(call for call in report["calls"] if call in ("fsync", "replace", "unlink"))
    assert re.fullmatch("(fsync ){3}replace unlink (fsync )+unlink unlink", order), order
