"""Escapes users' text, such as class and file names, so that a terminal does not interpret it."""

import re

# Control characters, bidirectional marks, and the surrogates for a file name's undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: object) -> str:
    """Return `text` with its control characters escaped."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))
