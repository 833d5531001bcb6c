"""Helpers that read a directory's contents."""

from pathlib import Path

from edgediag.storage.page import add_checksum_header


def list_names(directory: Path) -> list[str]:
    return [path.name for path in directory.iterdir()]


def read_contents(directory: Path) -> dict[str, bytes]:
    return {
        file.relative_to(directory).as_posix(): file.read_bytes() for file in directory.rglob("*") if file.is_file()
    }


def make_page_renderer(text):
    return lambda _: add_checksum_header(text.encode())
