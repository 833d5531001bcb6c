"""One reader module per family of file formats. Each has `read(path)`, and is imported only when needed."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from edgediag.readers.columns import Column
from edgediag.spec.errors import InputError
from edgediag.spec.model import MAX_CHANNELS

READERS = {
    **dict.fromkeys((".wav", ".flac", ".w64", ".rf64", ".bwf", ".aif", ".aiff", ".au", ".caf"), "audio"),
    **dict.fromkeys((".npy", ".npz"), "arrays"),
    ".mat": "matlab",
    **dict.fromkeys((".csv", ".tsv", ".txt", ".lvm"), "text"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".ods"), "workbook"),
    ".parquet": "parquet",
    ".tdms": "tdms",
    **dict.fromkeys((".uff", ".uff58", ".unv"), "uff"),
}
TABLE_READERS = ("text", "workbook")
AUDIO_SIGNATURES = (b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"FORM", b".snd", b"caff", b"OggS", b"ID3")
SEPARATORS = ("\t", ";", "|", ",")
MAX_BYTES = 4 * 2**30  # per file, before and after decompression; audio is streamed and has no limit
MAX_COLUMNS = MAX_CHANNELS


def detect_reader(path: Path) -> str:
    """Return the name of the reader module for `path`: by suffix, else "audio" by file signature, else "text"."""
    if reader := READERS.get(path.suffix.lower()):
        return reader
    with translate_read_errors(path, streamed=True), path.open("rb") as file:
        return "audio" if file.read(4).startswith(AUDIO_SIGNATURES) else "text"


def read_columns(path: Path) -> list[Column]:
    """Return the columns of the file at `path`. Raise InputError if it is unreadable or has no samples."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a recording in it.")
    reader = detect_reader(path)
    with translate_read_errors(path, streamed=reader == "audio"):
        columns: list[Column] = import_module(f"{__name__}.{reader}").read(path)
    if not any(len(column.values) for column in columns):
        raise InputError(f"{path} holds no samples. Record or export it again.")
    return columns


@contextmanager
def translate_read_errors(path: Path, *, streamed: bool = False) -> Iterator[None]:
    """Reject a missing, empty or oversized file, and convert errors raised in the block to ones that name `path`.

    A `streamed` file has no size limit.
    """
    try:
        if not path.is_file():
            raise InputError(f"{path} does not exist, or is not a regular file. Check the path.")
        if not (size := path.stat().st_size):
            raise InputError(f"{path} is empty. Record or copy it again.")
        path.open("rb").close()  # some libraries hide why they cannot open a file
        if not streamed:
            check_size(path, size)
        yield
    except (InputError, ImportError):
        raise
    except Exception as error:  # on a damaged file, the format libraries raise nearly every built-in type
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise MemoryError(
                f"{path} does not fit in memory. Cut it into parts, or save it as WAV or FLAC."
            ) from error
        if isinstance(error, PermissionError):
            raise InputError(f"{path} is not readable by this user. Check its permissions.") from error
        raise InputError(
            f"{path} cannot be read ({str(error)[:200] or type(error).__name__}). "
            "It may be truncated, damaged or not what its suffix says: copy or export it again."
        ) from error


def check_size(path: Path, byte_count: int) -> None:
    """Raise InputError if `byte_count` exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise InputError(
            f"{path} holds {byte_count / 2**30:.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB. "
            "Cut it into parts, or save it as WAV or FLAC, which may have any length."
        )


def check_archive_size(path: Path) -> None:
    """Raise InputError if the uncompressed size of the ZIP archive at `path` exceeds `MAX_BYTES`."""
    import zipfile  # imported lazily, to keep the startup of `infer` fast

    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))


def check_column_count(source: object, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{source} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Save a recording with one column per channel and one row per sample."
        )
