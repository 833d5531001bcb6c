"""Ordering and formatting of guards, shared by the report and the terminal output."""

import math

from edgediag.storage.evidence import Evidence, Guard, Subset
from edgediag.storage.manifest import Manifest

_MAX_SHOWN_WINDOWS = 100_000


def format_metric_name(guard: Guard) -> str:
    """Return the name of the metric that `guard` checks, such as "accuracy" or "bearing recall"."""
    return "accuracy" if guard.label is None else f"{guard.label} recall"


def format_guard_title(guard: Guard) -> str:
    """Return the metric's name, followed by the subset of `guard` unless that is the labelled one."""
    return format_metric_name(guard) + f" on {guard.subset} windows" * (guard.subset != "labelled")


def list_subsets(evidence: Evidence) -> list[Subset]:
    """Return the subsets that `evidence` has guards for, in order of first occurrence."""
    return list(dict.fromkeys(guard.subset for guard in evidence.every_guard))


def sort_guards_by_importance(evidence: Evidence, subset: Subset = "labelled") -> list[Guard]:
    """Return the guards of `evidence` on `subset`, with accuracy, rare classes and the healthy class first."""
    guards = (guard for guard in evidence.every_guard if guard.subset == subset)
    return sorted(guards, key=lambda guard: guard.kind == "other")


def format_signed_points(rate: float) -> str:
    """Return `rate` in percentage points, with a sign and one decimal."""
    return f"{100 * rate + 1e-6:+.1f}"  # the offset keeps a rounding error from printing as -0.0


def find_inconclusive_guards(manifest: Manifest) -> list[Guard]:
    """Return the guards of the default files that need more held-out windows to be conclusive."""
    files = (file for mode in manifest.modes.values() for file in mode.default_files)
    return [guard for file in files for guard in file.evidence.guards if guard.windows_needed]


def format_needed_data(manifest: Manifest) -> list[str]:
    """Return the additional held-out data that each class needs, as in "12 s of bearing", rare classes first."""
    guards = find_inconclusive_guards(manifest)
    # For each label, keep the largest count over all modes.
    windows_by_label = {
        guard.label: guard.windows_needed for guard in sorted(guards, key=lambda guard: guard.windows_needed)
    }
    labels = (*manifest.rare, *(name for name in manifest.classes if name not in manifest.rare), None)
    return [
        f"{format_data_amount(windows_by_label[label], manifest)} of {label or 'any class'}"
        for label in labels
        if label in windows_by_label
    ]


def format_data_amount(window_count: int, manifest: Manifest) -> str:
    """Return the duration of `window_count` windows in seconds, rounded up, or the count if the rate is unknown."""
    prefix, window_count = "over " * (window_count > _MAX_SHOWN_WINDOWS), min(window_count, _MAX_SHOWN_WINDOWS)
    if not manifest.sample_rate:
        return f"{prefix}{window_count:,} window{'s' * (window_count != 1)}"
    tenths = math.ceil(10 * window_count * manifest.window / manifest.sample_rate)
    return f"{prefix}{tenths / 10:g} s" if tenths < 100 else f"{prefix}{math.ceil(tenths / 10):,} s"
