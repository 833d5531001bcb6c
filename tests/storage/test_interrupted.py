"""Atomic writes under SIGKILL and under a file size limit."""

import itertools
import os
import signal
import sys

import pytest

from edgediag.spec.errors import InputError
from edgediag.storage import atomic
from edgediag.storage.bundle import check_destination, open_bundle, write_bundle
from edgediag.storage.outputs import write_output
from tests.storage.directories import list_names, make_page_renderer, read_contents
from tests.tiny_bundle import VIBRATION, make_tiny_bundle_parts, write_tiny_bundle

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def run_in_child(function) -> int:
    """Run `function` in a forked child. Return 0, 2 after an InputError, or the negated number of a fatal signal."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        function()
        os._exit(0)
    except BaseException as error:
        os._exit(2 if isinstance(error, InputError) else 1)


def run_until_killed(step, function) -> bool:
    """Run `function`, and kill it before its file operation number `step`. Return whether it was killed."""
    steps = itertools.count()

    def kill(event, _):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    status = run_in_child(lambda: (sys.addaudithook(kill), function()))
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.parametrize(("exists", "exchange"), [(False, True), (True, True), (True, False)])
def test_kill_at_any_step_leaves_an_intact_bundle_and_the_next_run_cleans_up(tmp_path, monkeypatch, exists, exchange):
    if not exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    old, new = (make_tiny_bundle_parts([VIBRATION], window=window) for window in (64, 32))
    valid_contents = [read_contents(write_bundle(tmp_path / "new", *new, page=make_page_renderer("new")).path)]
    valid_contents.append(
        read_contents(write_bundle(tmp_path / "old", *old, page=make_page_renderer("old")).path) if exists else {}
    )
    seen, missing_count = set(), 0
    for step in itertools.count():
        out = tmp_path / str(step) / "edge"
        if exists:
            write_bundle(out, *old, page=make_page_renderer("old"))
        if not run_until_killed(
            step, lambda out=out: write_bundle(out, *new, force=True, page=make_page_renderer("new"))
        ):
            break
        missing_count += exists and not out.exists()
        check_destination(out, force=True)
        seen.add(valid_contents.index(read_contents(out)))
        assert [path.name for path in out.parent.glob("*")] == ["edge"] * out.exists()
    assert seen == {0, 1}
    assert missing_count == (0 if exchange and sys.platform == "linux" else exists)


def test_only_the_leftovers_of_dead_writers_of_this_bundle_are_cleared(tmp_path):
    others = [f".edge.{os.getppid()}.abc.partial", ".edge.v2.999999999.abc.partial", ".edge.mine.partial"]
    for name in (*others, ".edge.999999999.abc.partial"):
        (tmp_path / name / "new").mkdir(parents=True)
    write_tiny_bundle(tmp_path / "edge")
    assert set(list_names(tmp_path)) == {"edge", *others}


def run_with_file_size_limit(max_bytes, function):
    return run_in_child(lambda: (resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes)), function()))


def test_full_disk_is_rejected_before_the_job(tmp_path):
    assert run_with_file_size_limit(0, lambda: check_destination(tmp_path / "edge", force=False)) == 2


@pytest.mark.parametrize("too_large", ["page", "users file"])
def test_failed_write_leaves_the_old_bundle_intact(tmp_path, too_large):
    bundle, parts = write_tiny_bundle(tmp_path / "edge"), make_tiny_bundle_parts(window=128)
    page, notes = ("x" * 100_000 * (too_large == name) for name in ("page", "users file"))
    (bundle.path / "notes.txt").write_text(notes)
    before = read_contents(bundle.path)
    assert (
        run_with_file_size_limit(
            50_000, lambda: write_bundle(bundle.path, *parts, force=True, page=make_page_renderer(page))
        )
        == 2
    )
    assert read_contents(open_bundle(bundle.path).path) == before
    assert list_names(tmp_path) == ["edge"]


def test_failed_write_leaves_the_old_output_intact(tmp_path):
    write_output(tmp_path / "out", b"old")
    assert run_with_file_size_limit(10, lambda: write_output(tmp_path / "out", bytes(100))) == 2
    assert read_contents(tmp_path) == {"out": b"old"}
