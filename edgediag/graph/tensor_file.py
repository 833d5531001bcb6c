"""Safetensors with a JSON card, a format version and a checksum, as in teacher and knowledge files. None runs code."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from edgediag.spec.errors import InputError
from edgediag.storage.atomic import (
    check_writable,
    make_force_required_error,
    make_not_replaceable_error,
    make_write_error,
)
from edgediag.storage.checksum import embed_checksum, matches_embedded_checksum
from edgediag.storage.outputs import write_output

Card = TypeVar("Card")


class _Header(msgspec.Struct):
    format_version: int
    sha256: str
    card: msgspec.Raw


@dataclass(frozen=True)
class Format(Generic[Card]):
    kind: str
    version: int
    card: type[Card]
    max_bytes: int
    writer_command: str  # the command that writes it

    @property
    def _key(self) -> str:
        return f"edgediag.{self.kind}.json"

    def pack(self, card: Card, tensors: Mapping[str, Tensor]) -> bytes:
        """Return the bytes of a file that holds `card` and `tensors`."""

        def serialize(checksum: str) -> bytes:
            text = msgspec.json.encode(_Header(self.version, checksum, msgspec.Raw(msgspec.json.encode(card))))
            return safetensors.torch.save({**tensors, self._key: torch.frombuffer(bytearray(text), dtype=torch.uint8)})

        return embed_checksum(serialize)

    def unpack(self, data: bytes, name: str) -> tuple[Card, dict[str, Tensor]]:
        """Verify the file `data`, and return its card and tensors. `name` identifies it in error messages."""
        self._check_size(len(data), name)
        try:
            tensors = safetensors.torch.load(data)
            if self._key not in tensors:
                raise InputError(f"{name} is not a {self.kind} file. Give one that `{self.writer_command}` wrote.")
            header = msgspec.json.decode(tensors.pop(self._key).numpy().tobytes(), type=_Header)
            if header.format_version > self.version:
                raise InputError(
                    f"{name} has format version {header.format_version}, and this release reads up to {self.version}. "
                    "Upgrade edgediag to open it."
                )
            if not matches_embedded_checksum(data, header.sha256):
                raise self.make_corrupt_file_error(name, "it was changed after it was written")
            return msgspec.json.decode(header.card, type=self.card), tensors
        except (SafetensorError, msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise self.make_corrupt_file_error(name, str(error)) from error

    def make_corrupt_file_error(self, name: str, problem: str) -> InputError:
        return InputError(
            f"{name} is damaged, or is no {self.kind} file: {problem}. Copy it again, "
            f"or run `{self.writer_command}` again."
        )

    def read(self, path: str | os.PathLike[str]) -> bytes:
        try:
            self._check_size(Path(path).stat().st_size, str(path))
            return Path(path).read_bytes()
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. Give a file that `{self.writer_command}` wrote."
            ) from error

    def _check_size(self, size: int, name: str) -> None:
        if size > self.max_bytes:
            raise InputError(
                f"{name} has {size:,} bytes, and a {self.kind} file at most {self.max_bytes:,}. "
                f"Give one that `{self.writer_command}` wrote."
            )

    def is_file(self, path: str | os.PathLike[str]) -> bool:
        """Return whether the header of the file at `path` declares this format."""
        try:
            with safe_open(path, "pt") as file:
                return self._key in file.keys()  # noqa: SIM118  it is no mapping
        except (OSError, SafetensorError):
            return False

    def check_destination(self, path: str | os.PathLike[str], force: bool) -> None:
        """Raise the InputError that `write` would raise, so that a long job can fail before it starts."""
        destination = Path(path).resolve()
        if destination.exists() and not self.is_file(destination):
            raise make_not_replaceable_error(path, f"is no {self.kind} file")
        if destination.exists() and not force:
            raise make_force_required_error(path, "exists")
        try:
            check_writable(destination)
        except OSError as error:
            raise make_write_error(path, error) from error

    def write(self, path: str | os.PathLike[str], data: bytes, force: bool) -> None:
        self.check_destination(path, force)
        write_output(Path(path), data)
