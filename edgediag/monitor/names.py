"""Escaping of machine and class names for use as an MQTT topic level or a path component."""

import re
from urllib.parse import quote

MAX_NAME_BYTES = 200  # after escaping; file systems allow 255
_RESERVED = re.compile(r'[%/\\+#:*?"<>|]|^[.$~ ]|[. ]$')


def escape_name(name: str) -> str:
    """Return `name` with reserved and unprintable characters percent-encoded. `urllib.parse.unquote` inverts it."""
    text = _RESERVED.sub(lambda match: f"%{ord(match[0]):02X}", name)
    return "".join(char if char.isprintable() else quote(char, errors="surrogatepass") for char in text)
