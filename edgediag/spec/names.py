"""Lists of names as users type them: separated by commas, though a name may contain one."""

import csv
from collections.abc import Iterable, Sequence

from edgediag.spec.errors import InputError


def split_names(text: str) -> list[str]:
    """Split `text` as a line of CSV, so a name in double quotes may contain commas."""
    try:
        cells = [cell.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for cell in row]
    except csv.Error as error:
        raise InputError(f"{text[:40]}... is not a list of names ({error}). Put commas between them.") from error
    return [cell for cell in cells if cell]


def join_names(names: Iterable[str]) -> str:
    """Return the text that `split_names` parses as `names`."""
    return ",".join('"' + name.replace('"', '""') + '"' if {",", '"'} & set(name) else name for name in names)


def rejoin_split_names(names: Sequence[str], known_classes: Sequence[str]) -> tuple[str, ...]:
    """Return `names`, with consecutive items joined where they form a name in `known` that contains commas."""
    names_by_fragments = {
        tuple(fragment.strip().casefold() for fragment in name.split(",")): name
        for name in known_classes
        if "," in name
    }
    known_names = {name.casefold() for name in known_classes}
    result = list(names)
    for fragments, name in sorted(names_by_fragments.items(), key=lambda item: -len(item[0])):
        for start in range(len(result)) if not known_names.issuperset(fragments) else ():
            if tuple(item.casefold() for item in result[start : start + len(fragments)]) == fragments:
                result[start : start + len(fragments)] = [name]
    return tuple(result)
