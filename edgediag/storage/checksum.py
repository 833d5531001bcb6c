"""The checksum of everything that edgediag stores: SHA-256. It detects corruption, and is not a signature."""

import hashlib
from collections.abc import Callable, Iterable

_BLANK = "0" * 64  # replaces a file's embedded checksum while the checksum is computed


def compute_checksum(content: bytes | Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in [content] if isinstance(content, bytes) else content:
        digest.update(chunk)
    return digest.hexdigest()


def embed_checksum(encode: Callable[[str], bytes]) -> bytes:
    """Return a file that contains its own checksum. `encode` returns the file for a given checksum string."""
    return encode(compute_checksum(encode(_BLANK)))


def matches_embedded_checksum(content: bytes, embedded_checksum: str) -> bool:
    return compute_checksum(content.replace(embedded_checksum.encode(), _BLANK.encode())) == embedded_checksum
