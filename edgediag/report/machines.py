"""Text on which machines were held out, shared by the report and the terminal output."""

from collections.abc import Sequence

from edgediag.storage.details import MachineSplit

_MAX_LISTED = 10


def format_name_list(names: Sequence[str]) -> str:
    """Return the first `_MAX_LISTED` of `names`, and the count of the others."""
    return ", ".join(names[:_MAX_LISTED]) + f" and {len(names) - _MAX_LISTED:,} more" * (len(names) > _MAX_LISTED)


def format_machine_role(split: MachineSplit, machine: str) -> str:
    """Return how much of the recordings of `machine` was held out: "all", "part" or "none"."""
    return "all" if machine in split.held_out else "part" if machine in split.partly_held_out else "none"


def format_held_out_machines(split: MachineSplit) -> str:
    """Return a sentence that names the machines that were held out whole, or "" if there are none."""
    return f"Machines held out whole: {format_name_list(split.held_out)}." if split.held_out else ""


def format_machine_caveat(split: MachineSplit) -> str:
    """Return the caveat for the classes that were not held out by machine, or "" if there are none."""
    if not (classes := split.classes_without_held_out_machine):
        return ""
    return (
        f"No whole machine was held out for {format_name_list(classes)}, so the held-out scores do not show how "
        f"{'that class is' if len(classes) == 1 else 'those classes are'} diagnosed on another machine. "
        "That takes several machines per class, named in every row of the table."
    )
