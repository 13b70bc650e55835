import re
from io import StringIO

from rich.console import Console

from backendmap.layout import DTensor, Layout, ShardMetadata, device_mesh


def layout(shape, mesh, placement):
    return DTensor(shape, None, device_mesh(mesh), placement).layout()


def table(drawn):
    lines = [line for line in str(drawn).splitlines() if re.match(r"\|[^-]", line)]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_each_cell_shows_its_ranks():
    assert table(layout((5, 3), (2, 2), "S[0], S[1]")) == [
        ["dim 0 \\ 1", "0:2", "2:3"],
        ["0:3", "0", "1"],
        ["3:5", "2", "3"],
    ]
    assert table(layout((4,), (2, 3), "S[0], R"))[1:] == [["0:2", "0-2"], ["2:4", "3-5"]]
    assert table(layout((), (2,), "R"))[1:] == [["scalar", "0, 1"]]


def test_the_sharded_dimensions_are_drawn():
    drawn = layout((9, 4, 9, 2), (2, 2), "S[3], S[1]")
    assert table(drawn) == [["dim 1 \\ 3", "0:1", "1:2"], ["0:2", "0", "2"], ["2:4", "1", "3"]]
    assert "at index 0 of dim 2" in str(layout((2, 2, 2), (2, 2, 2), "S[0], S[1], S[2]"))


def test_gaps_empty_ranks_and_partial_sums_show():
    assert table(Layout([5], [ShardMetadata([0], [2])]))[1:] == [["0:2", "#0"], ["2:5", "gap"]]
    rows = [ShardMetadata([row], [1]) for row in range(40) if row != 20]
    assert "No shard covers [20:21]" in str(Layout([40], rows))
    assert "empty on 3" in str(layout((5,), (4,), "S[0]"))
    assert "empty on 0, 1" in str(layout((0, 3), (2,), "S[1]"))
    assert "hold partial sums" in str(layout((5,), (2,), "P"))


def test_a_large_layout_stays_small_and_shows_its_ends():
    rows = table(layout((64, 64), (32, 32), "S[0], S[1]"))
    assert (len(rows), len(rows[0])) == (17, 9)
    assert (rows[1][1], rows[-1][-1], rows[-3][1]) == ("0", "1023", "...")


def test_each_rank_has_its_own_colour_in_a_terminal_and_a_notebook():
    drawn, screen = layout((4, 4), (2, 2), "S[0], S[1]"), StringIO()
    Console(file=screen, force_terminal=True, color_system="truecolor", no_color=False).print(drawn)
    assert len(set(re.findall(r"48;2;[\d;]+m", screen.getvalue()))) == 4
    assert len(set(re.findall(r"background:#\w{6}", drawn._repr_html_()))) == 4
    assert "\x1b" not in str(drawn)
    assert str(drawn).isascii()


def test_a_workers_name_stays_text():
    drawn = Layout([1], [ShardMetadata([0], [1], "<b>[red]x")])
    assert table(drawn)[1] == ["0:1", "<b>[red]x"]
    assert "&lt;b&gt;[red]x" in drawn._repr_html_()
