"""Converts names to C. Every identifier and string literal that comes from a bundle is sanitized here."""

import re
import unicodedata
from collections.abc import Iterable

from edgediag.spec.errors import InputError, format_setting

# With one of these names, NAME.h would shadow a standard header that the model or libm includes.
_STANDARD_HEADERS = (
    "math",
    "stddef",
    "stdint",
    "stdio",
    "stdlib",
    "string",
    "float",
    "limits",
    "features",
    "assert",
    "time",
)


# The keywords of C and C++, and the lower-case macros of their libraries and of GCC. None can name a struct field.
_RESERVED_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class co_await
    co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype default
    delete do double dynamic_cast else enum errno explicit export extern false float for friend goto i386 if imaginary
    inline int linux long math_errhandling mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq
    private protected public register reinterpret_cast requires restrict return short signed sizeof static static_assert
    static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef typeid typename
    typeof typeof_unqual union unix unsigned using virtual void volatile wchar_t while xor xor_eq
"""


def check_name(name: str) -> None:
    """Raise InputError unless `name` is valid as the C files' stem and as the prefix of their public symbols."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name) or name.lower() in _STANDARD_HEADERS:
        raise InputError(
            f"{format_setting('name', name)} cannot name C files and functions. Give up to 40 letters, "
            "digits and underscores "
            "that start with a letter, and not the name of a standard header."
        )


def make_identifiers(names: Iterable[str]) -> list[str]:
    """Return a C identifier suffix for each of `names`. The suffixes are unique, ignoring case."""
    by_upper_case: dict[str, str] = {}
    for index, name in enumerate(names):
        ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        identifier = re.sub(r"\W+", "_", ascii_name) if re.search(r"[^\W_]", ascii_name) else str(index)
        while identifier.upper() in by_upper_case:
            identifier += f"_{index}"
        by_upper_case[identifier.upper()] = identifier
    return list(by_upper_case.values())


def make_field_names(names: Iterable[str]) -> list[str]:
    """Return a unique struct field name for each of `names`, which start with a letter. Reserved words get a `_`."""
    reserved_words = _RESERVED_WORDS.split()
    return make_identifiers(f"{name}_" if name.strip() in reserved_words else name for name in names)


def to_string_literal(text: str) -> str:
    """Return `text` as a UTF-8 C string literal. Question marks are escaped too, since two start a trigraph."""
    data = text.encode("utf-8", "replace")
    return (
        '"'
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\?`' else f"\\{byte:03o}" for byte in data)
        + '"'
    )
