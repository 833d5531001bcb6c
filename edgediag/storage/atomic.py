"""Atomic writes: a file or directory is created in a hidden staging directory, then renamed to its destination."""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from edgediag.spec.errors import InputError, format_setting

_MIN_FREE_BYTES = 16_384  # bytes; less than any bundle takes
_NEW, _OLD = "new", "old"  # in the staging directory: the new content, and the content that it replaces
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, or raise OSError and leave `path` unchanged."""
    destination = path.resolve()
    delete_stale_staging_directories(destination)
    with stage_output(destination) as file:
        write_and_sync(file, content)


@contextlib.contextmanager
def stage_output(destination: Path, replaces_directory: bool = False) -> Iterator[Path]:
    """Yield a path at which to create a file or directory, and rename it to `destination` unless the block raises."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with _make_staging_directory(destination) as directory:
        yield (new := Path(directory, _NEW))
        if replaces_directory:
            _swap_directories(new, destination)
        else:
            new.replace(destination)


def write_and_sync(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())  # otherwise a power failure could persist the rename without the content


def check_writable(destination: Path) -> None:
    """Raise OSError if the nearest existing parent of `destination` is read-only or full."""
    with tempfile.TemporaryFile(
        dir=next(directory for directory in destination.parents if directory.exists())
    ) as test_file:
        test_file.write(bytes(_MIN_FREE_BYTES))  # a full disk still accepts an empty file


def make_write_error(path: str | os.PathLike[str], error: OSError) -> InputError:
    return InputError(
        f"Cannot write {path}: {error.strerror or error}. Fix that, or choose another {format_setting('out')}."
    )


def make_force_required_error(path: str | os.PathLike[str], reason: str) -> InputError:
    force, out = format_setting("force", True), format_setting("out")
    return InputError(f"{path} {reason}. Add {force} to replace it, or choose another {out}.")


def make_not_replaceable_error(path: str | os.PathLike[str], reason: str) -> InputError:
    return InputError(f"{path} exists and {reason}, so it is never replaced. Choose another {format_setting('out')}.")


def delete_stale_staging_directories(destination: Path) -> None:
    """Delete the staging directories of killed writers, and restore a bundle that one of them had moved there."""
    import psutil  # imported lazily, since opening a bundle does not need it

    pattern = re.compile(rf"{re.escape(_get_staging_prefix(destination))}(\d{{1,9}})\.\w+\.partial")
    for directory in destination.parent.glob(".*.partial"):
        writer = pattern.fullmatch(directory.name)
        # In a container, every run may get the same process id.
        if not writer or (int(writer[1]) != os.getpid() and psutil.pid_exists(int(writer[1]))):
            continue
        with contextlib.suppress(OSError):  # it belongs to another user, or another run has deleted it
            if (directory / _OLD).exists() and (directory / _NEW).exists():
                (directory / _OLD).rename(destination)
            # Rename it first, so that a writer on another machine fails instead of delivering an incomplete directory.
            with _make_staging_directory(destination) as trash:
                directory.rename(Path(trash, directory.name))


def _swap_directories(new: Path, destination: Path) -> None:
    """Replace the directory `destination` with `new`, atomically on Linux.

    Other systems need two renames. A kill between them leaves the old directory intact beside `new`.
    """
    if _exchange(new, destination):
        return
    old = new.with_name(_OLD)
    try:
        destination.rename(old)
        new.rename(destination)
    finally:
        if not destination.exists():
            old.rename(destination)


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and not rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE))


def _make_staging_directory(destination: Path) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(
        ".partial", f"{_get_staging_prefix(destination)}{os.getpid()}.", destination.parent
    )


def _get_staging_prefix(destination: Path) -> str:
    return f".{destination.name}."
