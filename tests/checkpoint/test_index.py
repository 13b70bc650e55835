"""Whatever an index holds, the outcome is the saved state or an error that names the cause."""

import copy
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from backendmap import checkpoint
from backendmap.checkpoint import CheckpointError, metadata, reading

FIXTURE = Path(__file__).with_name("format1")
TEXT = (FIXTURE / "index.json").read_bytes()
TABLE = json.loads(TEXT)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(FIXTURE, tmp_path_factory.mktemp("fuzz") / "copy")


def read_with(folder, text):
    (folder / "index.json").write_bytes(text)
    stored = reading.open_checkpoint(folder)
    reading.read_checked(stored, stored.values())
    return dict(checkpoint.read(folder))


def signed(table):
    """As someone would who makes a bad index on purpose."""
    return json.dumps({**table, "checksum": metadata.index_checksum(table)}).encode()


def paths_in(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (*path, key)
        yield from paths_in(value[key], (*path, key))


ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-1, 4),
    st.sampled_from([2**31, 2**55, 2**63, 10**30, 1.5, float("inf")]),
    st.sampled_from(["", "..", "/", "\0", "\ud800", "int8", "uint4", "0.weight", "$stored"]),
)
TAGS = st.sampled_from(["$tensor", "$dict", "$set", "$tuple", "$stored", "$float", "$bytes", "a"])
VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TAGS, inner, max_size=1)
)


@settings(max_examples=600)
@given(path=st.sampled_from(list(paths_in(TABLE))), value=VALUES, drop=st.booleans())
def test_a_signed_index_with_any_value_anywhere_gives_no_other_error(folder, path, value, drop):
    table = holder = copy.deepcopy(TABLE)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    if drop:
        del holder[path[-1]]
    with suppress(CheckpointError):
        expected = checkpoint.read(FIXTURE)
        for name, found in read_with(folder, signed(table)).items():
            assert path[0] == "ties" or found.equal(expected[name])


@settings(max_examples=300)
@given(at=st.integers(0, len(TEXT) - 1), gone=st.integers(0, 3), new=st.binary(max_size=2))
def test_a_damaged_index_is_refused_unless_it_means_the_same(folder, at, gone, new):
    text = TEXT[:at] + new + TEXT[at + gone :]
    with suppress(CheckpointError):
        read_with(folder, text)
        assert json.loads(text) == TABLE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_has_saved_reads_the_same(folder, encoding):
    text = json.dumps(TABLE, indent="\t", sort_keys=True).replace("\n", "\r\n").encode(encoding)
    assert_close(read_with(folder, text), dict(checkpoint.read(FIXTURE)))


@pytest.mark.parametrize("name", ["../copy/x", "/tmp/x", "a/b", "..", "..\\x", "C:x", "", "a\0"])
def test_an_index_cannot_point_outside_its_folder(folder, name):
    table = copy.deepcopy(TABLE)
    table["files"][0]["name"] = name
    with pytest.raises(CheckpointError, match="outside its folder"):
        read_with(folder, signed(table))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[" * 100_000, "nested more than 32"),
        (TEXT.replace(b'"lr": 0.5', b'"lr": 0.7'), "changed since it was saved"),
        (signed({**TABLE, "layouts": [own[:1] for own in TABLE["layouts"]]}), "do not tile"),
    ],
    ids=["deep", "edited", "gap"],
)
def test_the_cause_is_named(folder, text, message):
    with pytest.raises(CheckpointError, match=message):
        read_with(folder, text)
