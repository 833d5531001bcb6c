"""WAV, FLAC and the other lossless audio formats, read from disk a span at a time. Integers are scaled to ±1."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import soundfile

from edgediag.readers.columns import Column
from edgediag.readers.formats import translate_read_errors
from edgediag.spec.errors import InputError
from edgediag.spec.model import Samples

# libsndfile raises no error for a truncated file, and reports it only in its log: for WAV, AIFF, AU, W64 and RF64.
TRUNCATION_LOG_LINE = re.compile(
    r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE
)
UNKNOWN_SIZES = {0xFFFFFFFF, 0x7FFFFFFF, 0x80000000, 0x7FFFF000, 2**63 - 1}  # from recorders that cannot seek back
UNKNOWN_FRAMES = 2**63 - 1
LOSSY_SUBTYPE = re.compile("MPEG.*|VORBIS|OPUS")
UNCOMPRESSED_SUBTYPE = re.compile("PCM.*|FLOAT|DOUBLE|[UA]LAW")
CHUNK_START = re.compile(rb"\0{0,7}[A-Za-z_][\w ]{3}(.{4})", re.DOTALL)  # padding, a name and a size


@dataclass(frozen=True)
class _Channel:
    read_frames: Callable[[int, int], Samples]
    index: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> Samples:
        return self.read_frames(*span.indices(self.length)[:2])[:, self.index]


class _NonSeekingFile(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read of a seekable file, which fails at the end of a FLAC file of unknown length."""

    def seekable(self) -> bool:
        return False


def read(path: Path) -> list[Column]:
    with _NonSeekingFile(path) as file:
        _check_integrity(file, path)
        rate, channel_count, length = float(file.samplerate), file.channels, file.frames
        if length == UNKNOWN_FRAMES:
            length = sum(iter(lambda: len(file.read(2**16, dtype="int16")), 0))

    @lru_cache(maxsize=1)  # each channel requests the same span in turn
    def read_frames(start: int, stop: int) -> Samples:
        with translate_read_errors(path, streamed=True), _NonSeekingFile(path) as file:
            file.seek(start)
            block: Samples = file.read(stop - start, dtype="float32", always_2d=True)
            if len(block) < stop - start:
                raise EOFError(f"it ends after {start + len(block):,} of {length:,} samples")
        return block

    return [Column("", _Channel(read_frames, index, length), rate) for index in range(channel_count)]


def _check_integrity(file: soundfile.SoundFile, path: Path) -> None:
    if LOSSY_SUBTYPE.fullmatch(file.subtype):
        raise InputError(f"{path} is compressed with loss, which changes its spectrum. Record it as WAV or FLAC.")
    for declared_size, actual_size in (map(int, sizes) for sizes in TRUNCATION_LOG_LINE.findall(file.extra_info)):
        if actual_size < declared_size and declared_size not in UNKNOWN_SIZES:
            raise InputError(
                f"{path} is truncated: it holds {actual_size:,} of the {declared_size:,} bytes that its header "
                "declares. Copy or record it again."
            )
    if (
        file.format != "FLAC"
        and UNCOMPRESSED_SUBTYPE.fullmatch(file.subtype)
        and (trailing_bytes := _count_trailing_bytes(path))
    ):
        raise InputError(
            f"{path} is unfinished: its header counts {file.frames:,} samples, and {trailing_bytes:,} more bytes "
            "follow, as after a recorder's crash. Repair it with `sox --ignore-length BROKEN.wav REPAIRED.wav`."
        )


def _count_trailing_bytes(path: Path) -> int:
    """Return the number of bytes after the samples that the header counts, or 0 for padding, a tag or a chunk."""
    with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
        file.seek(file.frames)
        trailing_bytes, trailer = path.stat().st_size - stream.tell(), stream.read(2**20)
    chunk = CHUNK_START.match(trailer)
    if chunk and min(int.from_bytes(chunk[1], "little"), int.from_bytes(chunk[1], "big")) < trailing_bytes:
        return 0
    is_padding = trailing_bytes < 64 or (len(trailer) == trailing_bytes and not any(trailer))
    return 0 if is_padding or trailer.lstrip(b"\0").startswith((b"ID3", b"TAG")) else trailing_bytes
