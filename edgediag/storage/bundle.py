"""Writes a bundle atomically, and verifies its files on opening."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import msgspec

from edgediag.spec.errors import InputError, format_setting
from edgediag.storage import atomic
from edgediag.storage.checksum import compute_checksum, embed_checksum, matches_embedded_checksum
from edgediag.storage.manifest import FORMAT_VERSION, Manifest
from edgediag.storage.migrations.bundle import read_upgraded, upgrade_manifest
from edgediag.storage.page import PAGE, is_page

MANIFEST = "manifest.json"


class _Header(msgspec.Struct):
    """The keys that the manifest of every format version has."""

    format_version: int
    checksums: dict[str, str]


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @property
    def fingerprint(self) -> str:
        """The manifest's checksum, which covers every other file's."""
        return self.manifest.checksums[MANIFEST]

    def resolve_mode(self, mode: str | None) -> str:
        """Return `mode`, or the bundle's first mode if it is None. Raise InputError if the bundle lacks it."""
        modes = self.manifest.modes
        if mode is not None and mode not in modes:
            raise InputError(f"{self.path} has no mode {mode!r}. Choose from {', '.join(modes)}.")
        return mode or next(iter(modes))

    def has_file(self, relative_path: str) -> bool:
        """Return whether the file is listed and present. A device may omit the teacher's files."""
        return relative_path in self.manifest.checksums and (self.path / relative_path).exists()

    def read(self, relative_path: str) -> bytes:
        """Return one file's content, verified against its checksum and converted to the current format."""
        return read_upgraded(self.manifest, relative_path, self._read_stored)

    def _read_stored(self, relative_path: str) -> bytes:
        content = _read_file(self._locate(relative_path))
        self._verify(relative_path, [content])
        return content

    def _locate(self, relative_path: str) -> Path:
        if relative_path not in self.manifest.checksums or not _is_inside_bundle(relative_path):
            raise _make_damage_error(
                self.path / MANIFEST, f"does not list {relative_path!r} as a file inside the bundle"
            )
        file = self.path / relative_path
        if not Path(os.path.realpath(file)).is_relative_to(os.path.realpath(self.path)):
            raise _make_damage_error(file, "is a link out of the bundle")
        return file

    def _verify(self, relative_path: str, chunks: Iterable[bytes]) -> None:
        if compute_checksum(chunks) != self.manifest.checksums[relative_path]:
            raise _make_damage_error(self.path / relative_path, "was changed or cut short")


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Open a bundle and verify every file that its manifest lists. Only the teacher's files may be absent."""
    directory = Path(path)
    bundle = Bundle(directory, _read_manifest(directory))
    teacher_paths = {mode.teacher_path for mode in bundle.manifest.modes.values()}
    for name in sorted((_list_referenced_files(bundle.manifest) | set(bundle.manifest.checksums)) - {MANIFEST}):
        if name not in teacher_paths or bundle.has_file(name):
            bundle._verify(name, _read_chunks(bundle._locate(name)))
    return bundle


def check_destination(path: str | os.PathLike[str], force: bool) -> None:
    """Raise InputError if `write_bundle` would reject `path`, so that a long job fails before it starts.

    The staging directories of killed runs are deleted first.
    """
    destination = Path(path).resolve()
    try:
        if destination == Path.cwd():
            raise InputError(f"{path} is the working folder. Give {format_setting('out')} a new folder's name.")
        atomic.delete_stale_staging_directories(destination)
        if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
            if _find_bundle_files(destination) is None:
                raise atomic.make_not_replaceable_error(path, "is not a bundle")
            if not force:
                raise atomic.make_force_required_error(path, "already holds a bundle")
            if os.path.lexists(destination / PAGE) and not is_page(destination / PAGE):
                raise _make_name_conflict_error(destination / PAGE)
        atomic.check_writable(destination)
    except OSError as error:
        raise atomic.make_write_error(path, error) from error


def write_bundle(
    path: str | os.PathLike[str],
    manifest: Manifest,
    files: Mapping[str, bytes],
    *,
    force: bool = False,
    page: Callable[[Bundle], bytes] | None = None,
) -> Bundle:
    """Write `files` and the manifest, with its checksums filled in, beside `path`, then rename them into place.

    `page` renders the report for the written bundle. When a bundle is replaced, the user's own files in it are kept.
    """
    if invalid_paths := [name for name in files if name == MANIFEST or not _is_inside_bundle(name)]:
        raise ValueError(
            f"The keys of files must be relative paths inside the bundle other than {MANIFEST}, got {invalid_paths}."
        )
    check_destination(path, force)
    destination = Path(path).resolve()
    replaced_files = _find_bundle_files(destination)
    try:
        with atomic.stage_output(destination, replaces_directory=replaced_files is not None) as staging:
            if replaced_files is not None:
                _copy_user_files(destination, staging, {*replaced_files, PAGE}, files)
            for name, content in {**files, MANIFEST: _encode_manifest(manifest, files)}.items():
                atomic.write_and_sync(staging / name, content)
            written = open_bundle(staging)
            if page:
                atomic.write_and_sync(staging / PAGE, page(written))
    except OSError as error:
        raise atomic.make_write_error(path, error) from error
    return Bundle(Path(path), written.manifest)


def _read_manifest(directory: Path) -> Manifest:
    file = directory / MANIFEST
    if not os.path.lexists(file):
        problem = f"is not a bundle: it holds no {MANIFEST}" if os.path.lexists(directory) else "does not exist"
        raise InputError(f"{directory} {problem}. Give the folder that `edgediag compress` wrote.")
    text = _read_file(file)
    try:
        version = msgspec.json.decode(text, type=dict).get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{file} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade edgediag to open it."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _make_damage_error(file, f"was changed or cut short ({error})") from error
    if MANIFEST not in manifest.checksums or not matches_embedded_checksum(text, manifest.checksums[MANIFEST]):
        raise _make_damage_error(file, "was changed or cut short")
    return upgrade_manifest(manifest)


def _encode_manifest(manifest: Manifest, files: Mapping[str, bytes]) -> bytes:
    def encode(manifest_checksum: str) -> bytes:
        complete = msgspec.structs.replace(manifest, checksums={**checksums, MANIFEST: manifest_checksum})
        return msgspec.json.format(msgspec.json.encode(complete)) + b"\n"

    checksums = {name: compute_checksum(files[name]) for name in sorted(files)}
    return embed_checksum(encode)


def _list_referenced_files(manifest: Manifest) -> set[str]:
    modes = manifest.modes.values()
    other_paths = {path for mode in modes for path in (mode.graph_path, mode.novelty_path) if path is not None}
    return {file.path for mode in modes for file in mode.files} | other_paths


def _find_bundle_files(directory: Path) -> set[str] | None:
    """Return the files that belong to the bundle in `directory`, or None if it is not a bundle."""
    try:
        return {MANIFEST, *msgspec.json.decode((directory / MANIFEST).read_bytes(), type=_Header).checksums}
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def _copy_user_files(old: Path, new: Path, bundle_files: set[str], new_files: Iterable[str]) -> None:
    """Copy everything in `old` except `bundle_files` to `new`. Raise InputError if a name is also in `new_files`."""

    def select_bundle_files(directory: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(directory, name).relative_to(old).as_posix() in bundle_files]

    try:
        shutil.copytree(old, new, symlinks=True, ignore=select_bundle_files)
    except shutil.Error as error:
        file, _, reason = error.args[0][0]
        raise InputError(f"Cannot carry {file} over into the new bundle: {reason}. Move it away.") from error
    if conflict := next((name for name in new_files if os.path.lexists(new / name)), None):
        raise _make_name_conflict_error(old / conflict)


def _read_file(file: Path) -> bytes:
    return b"".join(_read_chunks(file))


def _read_chunks(file: Path) -> Iterable[bytes]:
    try:
        if not file.is_file():
            raise _make_damage_error(file, "is missing")
        with file.open("rb") as stream:
            yield from iter(lambda: stream.read(1 << 18), b"")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from error


def _is_inside_bundle(relative_path: str) -> bool:
    path = PureWindowsPath(relative_path)  # recognizes both separators, and drives
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in relative_path


def _make_damage_error(file: Path, problem: str) -> InputError:
    return InputError(f"The bundle is damaged: {file} {problem}. Copy the bundle again, or run `edgediag compress`.")


def _make_name_conflict_error(file: Path) -> InputError:
    return InputError(f"{file} is not part of the old bundle, and the new one needs its name. Move it away.")
