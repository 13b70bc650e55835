"""Saves and loads whose store drops connections, refuses, or has a second writer."""

import json
import os
import re
import signal
import threading
from contextlib import suppress
from functools import partial
from itertools import count, product

import pytest

import backendmap as bm
from backendmap import checkpoint
from backendmap.parallel import parallelize
from tests.checkpoint.stored import (
    is_commit,
    is_data_read,
    model_of,
    number_in,
    number_of,
    run_on,
    save,
)
from tests.support import s3

# Models of these widths are uploaded in parts, by one rank and by two.
WIDE, WIDER = 800, 1201


def is_part(request):
    return request.is_of("PUT", "partNumber=2")


def assert_only_indexed_files(store):
    listed = {file["name"] for file in json.loads(store.get("index.json"))["files"]}
    assert store.sizes().keys() == {"index.json", *listed}
    assert not store.uploads()


@pytest.mark.parametrize(
    ("matches", "fault"),
    [
        (is_part, "cut"),
        (is_commit, "lose"),
        pytest.param(is_commit, 503, marks=pytest.mark.thorough),
        pytest.param(is_commit, "drop", marks=pytest.mark.thorough),
        (is_data_read, "halve"),
        pytest.param(is_data_read, 500, marks=pytest.mark.thorough),
        (lambda request: request.is_of("GET", "/index.json"), "halve"),
    ],
)
def test_one_failed_request_is_repeated(store, proxy, matches, fault):
    save(store.url, 1)
    proxy.reset(s3.once(matches, lambda: fault))
    save(store.url, 2, WIDE)
    assert number_in(store.url, WIDE) == 2
    assert sum(map(matches, proxy.requests)) > 1
    assert_only_indexed_files(store)


@pytest.mark.parametrize(
    ("matches", "fault", "error"),
    [
        (is_part, 403, PermissionError),
        pytest.param(is_part, "cut", OSError, marks=pytest.mark.thorough),
        (is_commit, 503, OSError),
    ],
)
def test_a_failed_save_leaves_the_earlier_checkpoint(store, proxy, matches, fault, error):
    save(store.url, 1)
    proxy.reset(lambda request: fault if matches(request) else None)
    with pytest.raises(error, match=f"Cannot write {store.url}"):
        save(store.url, 2, WIDE)
    proxy.reset()
    assert number_in(store.url) == 1
    if matches is is_commit:  # Its index might still arrive, so only the next save clears up.
        assert len(store.sizes()) == 3
        save(store.url, 3)
    assert_only_indexed_files(store)


def fail_on_all_ranks(url):
    model = parallelize(model_of(0), dp=bm.world_size())
    with pytest.raises(PermissionError, match=r"Cannot read .*rank1-.*credentials"):
        checkpoint.load(url, model)
    assert number_of(bm.full_state_dict(model)) == 0
    with pytest.raises(PermissionError, match=r"Cannot write .*rank1-"):
        checkpoint.save(url, model)


def save_sharded(url, number, width=64):
    checkpoint.save(url, parallelize(model_of(number, width), dp=bm.world_size()), extra=number)


def test_a_refusal_of_one_rank_raises_on_all(store, proxy, pool_of):
    run_on(pool_of("hf", 3), proxy, save_sharded, store.url, 1)
    proxy.reset(lambda each: 403 if "/rank1-" in each.path and each.method != "HEAD" else None)
    run_on(pool_of("hf", 3), proxy, fail_on_all_ranks, store.url)
    proxy.reset()
    assert number_in(store.url) == 1
    assert_only_indexed_files(store)


def test_a_download_that_keeps_breaking_changes_nothing(store, proxy):
    save(store.url, 1, 256)
    # Only the data's request is for more than 100,000 bytes.
    is_large = re.compile(r"bytes=\d{1,5}-\d{7}").fullmatch
    proxy.reset(lambda request: "halve" if is_large(request.headers.get("range", "")) else None)
    with pytest.raises(OSError, match=f"Cannot read {store.url}/rank0"):
        checkpoint.load(store.url, model := model_of(0, 256))
    assert number_of(model.state_dict()) == 0


@pytest.mark.parametrize("fault", ["bucket", "secret", "down", "frozen"])
def test_a_store_that_cannot_be_used_is_not_taken_for_an_empty_one(store, proxy, fault):
    url, port, settings, thaw = store.url, proxy.port, {"AWS_MAX_ATTEMPTS": "1"}, threading.Event()
    error, message, options = OSError, "that it is up", {}
    if fault == "bucket":
        url, error, message = "s3://mistyped/run", FileNotFoundError, "the bucket's name"
    elif fault == "secret":
        settings["AWS_SECRET_ACCESS_KEY"], error, message = "wrong", PermissionError, "credentials"
    elif fault == "down":
        port = s3.free_port()
    else:
        options = {"config_kwargs": {"read_timeout": 0.1}}
        proxy.reset(lambda _: thaw.wait(60) and "drop")
    with s3.configured(s3.environment(port, **settings), **options):
        for call in (lambda url: save(url, 1), number_in, checkpoint.read, checkpoint.latest):
            with pytest.raises(error, match=f"{url}.*{message}"):
                call(url)
    thaw.set()


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("moment", [lambda request: request.is_of("PUT", "/rank0"), is_commit])
def test_of_two_writers_the_one_that_commits_first_stays(store, proxy, moment, is_first):
    if not is_first:
        save(store.url, 1)
    proxy.reset(s3.once(moment, lambda: save(store.url, 3)))
    with pytest.raises(RuntimeError, match="Another process has saved"):
        save(store.url, 2)
    assert number_in(store.url) == 3
    assert_only_indexed_files(store)


def test_a_repeated_commit_does_not_bring_back_deleted_files(store, proxy):
    """The answer to a commit is lost, and another save passes before the request is repeated."""
    commits = count()

    def rule(request):
        number = next(commits) if is_commit(request) else None
        if number == 1:
            save(store.url, 3)
        return "lose" if number == 0 else None

    proxy.reset(rule)
    with pytest.raises(RuntimeError, match="Another process has saved"):
        save(store.url, 2)
    assert number_in(store.url) == 3
    assert_only_indexed_files(store)


@pytest.mark.parametrize("fault", [501, "unconditional"])
def test_without_conditional_puts_no_writer_deletes_what_another_may_commit(store, proxy, fault):
    def rule(request):
        overtake(request)
        conditions = {"if-match", "if-none-match"} & request.headers.keys()
        return fault if request.method == "PUT" and conditions else None

    save(store.url, 1)
    overtake = s3.once(is_commit, lambda: save(store.url, 3))
    proxy.reset(rule)
    save(store.url, 2)
    assert number_in(store.url) == 2
    # The files of 1 are gone. Those of 3 stay, since 2 never saw their index.
    assert len(store.sizes()) == 3


def save_until_killed(variables, url, number, folder):
    (folder / f"pid{bm.rank()}").write_text(str(os.getpid()))
    with s3.configured(variables):
        save_sharded(url, number, WIDER)


@pytest.mark.parametrize("kills", [2, pytest.param(50, marks=pytest.mark.thorough)])
def test_killed_writers_leave_the_old_checkpoint_or_the_new(store, proxy, tmp_path, kills):
    """Both ranks are killed at a request, of which the server gets none, half or all."""

    def launch(number):
        arguments = s3.environment(proxy.port), store.url, number, tmp_path
        bm.launch(save_until_killed, 2, device="cpu", args=arguments)

    def is_write(request):
        return request.method not in ("GET", "HEAD")

    def kill(fault):
        for rank in range(2):
            with suppress(ProcessLookupError):
                os.kill(int((tmp_path / f"pid{rank}").read_text()), signal.SIGKILL)
        return fault

    save(store.url, 0, WIDER)
    # Each rank begins an upload, sends three parts and ends it. Then come the index and a deletion.
    moments = list(product(range(12), ["drop", "cut", "lose"]))
    moments = [(4, "cut"), (10, "lose")] if kills == 2 else (moments + moments[::-1])[:kills]
    outcomes, current = [], 0
    for number, (moment, fault) in enumerate(moments, 1):
        seen = count()
        is_due = lambda request: is_write(request) and next(seen) == moment  # noqa: B023, E731
        proxy.reset(s3.once(is_due, partial(kill, fault)))
        with pytest.raises(bm.LaunchError, match="SIGKILL"):
            launch(number)
        proxy.wait_until_idle()
        proxy.reset()
        found = number_in(store.url, WIDER)
        assert found in (current, number)
        outcomes.append((current := found) == number)
    print(len(outcomes), "kills; the new one stood after", sum(outcomes))
    assert set(outcomes) == {False, True}
    assert store.uploads() or kills > 2
    save(store.url, 99)
    assert_only_indexed_files(store)
