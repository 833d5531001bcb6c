"""Finds the recordings in a directory. Every possible recording is listed, so it is read or named in an error."""

from collections.abc import Iterator
from pathlib import Path

from edgediag.spec.errors import InputError

HIDDEN_PREFIXES = (".", "~$", "__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found", "@eaDir")
IGNORED_STEMS = ("readme", "license", "licence")
IGNORED_SUFFIXES = {
    *(".md", ".rst", ".pdf", ".doc", ".docx", ".odt", ".rtf", ".ppt", ".pptx", ".html", ".htm"),  # documents
    *(".png", ".jpg", ".jpeg", ".gif", ".bmp", ".svg", ".tif", ".tiff", ".heic", ".fig"),  # images
    *(".json", ".yaml", ".yml", ".toml", ".xml", ".ini", ".cfg"),  # settings
    *(".py", ".pyc", ".ipynb", ".m", ".sh", ".bat", ".pth", ".pt", ".onnx", ".safetensors"),  # programs and models
    *(".db", ".tdms_index", ".asd", ".pkf", ".reapeaks", ".md5", ".sha256"),  # sidecar files
}


def find_recordings(folder: Path | str) -> list[Path]:
    """Return the sorted files at any depth under `folder`, following links and skipping known non-recordings."""
    return list(_walk_directory(Path(folder), set()))


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden files, documents, images and other non-recordings."""
    try:
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith(HIDDEN_PREFIXES))
        return [
            path
            for path in paths
            if path.is_dir() or not (path.stem.lower() in IGNORED_STEMS or path.suffix.lower() in IGNORED_SUFFIXES)
        ]
    except OSError as error:
        raise InputError(
            f"{directory} cannot be listed ({error.strerror}). Check its permissions, or move it."
        ) from error


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    if (resolved := directory.resolve()) in visited:  # reached again through a link
        return
    visited.add(resolved)
    for path in list_directory(directory):
        yield from _walk_directory(path, visited) if path.is_dir() else [path]
