"""The report file in a bundle. It may be rewritten or deleted, so it contains its own checksum."""

from pathlib import Path

from edgediag.storage.checksum import compute_checksum

PAGE = "report.html"
_HEADER = b"<!DOCTYPE html>\n<!-- Written by edgediag report"  # also of pages that have no checksum
_CHECKSUM_HEADER = _HEADER + b". SHA-256 of the lines below: "


def add_checksum_header(body: bytes) -> bytes:
    return _CHECKSUM_HEADER + compute_checksum(body).encode() + b" -->\n" + body


def is_page(file: Path) -> bool:
    """Return whether edgediag wrote `file` as a report."""
    return _has_prefix(file, _HEADER)


def is_edited(file: Path) -> bool:
    """Return whether `file` is a report that no longer matches its checksum."""
    return _has_prefix(file, _CHECKSUM_HEADER) and (page := file.read_bytes()) != add_checksum_header(
        page.split(b"\n", 2)[-1]
    )


def _has_prefix(file: Path, prefix: bytes) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(len(prefix)) == prefix
