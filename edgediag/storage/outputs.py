"""Writes a command's output file without overwriting a bundle's file or, unless forced, an existing one."""

from pathlib import Path

from edgediag.spec.errors import InputError, format_setting
from edgediag.storage.atomic import make_force_required_error, write_atomically
from edgediag.storage.bundle import Bundle


def check_output(out: Path, force: bool, bundle: Bundle) -> None:
    if out.resolve() in {(bundle.path / name).resolve() for name in bundle.manifest.checksums}:
        raise InputError(f"{out} belongs to the bundle. Choose another {format_setting('out')}.")
    if out.exists() and not out.is_file():
        kind = "folder" if out.is_dir() else "device or a pipe"
        raise InputError(f"{out} is a {kind}. Give {format_setting('out')} a file's name.")
    if out.exists() and not force:
        raise make_force_required_error(out, "exists")


def write_output(out: Path, content: bytes, remedy: str | None = None) -> None:
    """Write `content` to `out` atomically. On failure, raise InputError with `remedy` as the advice."""
    try:
        write_atomically(out, content)
    except OSError as error:
        remedy = remedy or f"Choose another {format_setting('out')}."
        raise InputError(f"Cannot write {out}: {error.strerror}. {remedy}") from error
