"""The cache of the engines, libraries and models built on this machine. No executable code comes from a bundle."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import msgspec

from edgediag.storage.atomic import stage_output, write_and_sync
from edgediag.storage.checksum import compute_checksum


def get_cache_directory() -> Path:
    if directory := os.environ.get("EDGEDIAG_CACHE"):
        return Path(directory).absolute()
    import platformdirs

    return platformdirs.user_cache_path("edgediag", appauthor=False)


class CacheEntry:
    """One cached file, named after the hash of `key`. A JSON file beside it has `key`, `versions` and its checksum."""

    def __init__(
        self, subdirectory: str, suffix: str, key: Mapping[str, object], versions: Mapping[str, object] | None = None
    ) -> None:
        self._provenance = {**key, **(versions or {})}
        self.path = get_cache_directory() / subdirectory / f"{compute_checksum(msgspec.json.encode(key))[:32]}{suffix}"
        self._metadata_path = self.path.with_suffix(".json")

    def read(self) -> bytes | None:
        """Return the file's content, or None if it is missing, corrupt, or was built with other versions."""
        try:
            content = self.path.read_bytes()
            return content if self._metadata_path.read_bytes() == self._encode_metadata(content) else None
        except OSError:
            return None

    def write(self, content: bytes) -> bool:
        """Store `content` atomically and return True, or warn and return False if the cache is not writable."""
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            for path, data in ((self.path, content), (self._metadata_path, self._encode_metadata(content))):
                # Not `write_atomically`: its clean-up would delete what another thread is staging for the same entry.
                with stage_output(path) as staging_path:
                    write_and_sync(staging_path, data)
        except OSError as error:
            warnings.warn(
                f"Cannot write to {self.path.parent}: {error.strerror}. Every start will build its models again, "
                "and memory figures will include that. Set EDGEDIAG_CACHE to a folder that can be written.",
                stacklevel=1,
            )
            return False
        return True

    def _encode_metadata(self, content: bytes) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self._provenance | {"sha256": compute_checksum(content)}))
