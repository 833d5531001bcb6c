"""Rendering the report from its Jinja templates, and writing it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2

from edgediag.evaluation.guards import compute_rate_interval
from edgediag.report import axes
from edgediag.report.devices import SavedProfile, load_saved_profiles
from edgediag.report.guard_text import (
    find_inconclusive_guards,
    format_data_amount,
    format_guard_title,
    format_needed_data,
    format_signed_points,
    list_subsets,
    sort_guards_by_importance,
)
from edgediag.report.machines import format_held_out_machines, format_machine_caveat, format_machine_role
from edgediag.report.modes import ModeView, compute_ratio, find_labelled_disturbances, list_misclassifications
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.text import escape_control_characters
from edgediag.storage.atomic import make_force_required_error
from edgediag.storage.baseline import read_baseline
from edgediag.storage.bundle import Bundle
from edgediag.storage.details import read_details
from edgediag.storage.outputs import check_output, write_output
from edgediag.storage.page import PAGE, add_checksum_header, is_edited, is_page


def write_report(bundle: Bundle, out: Path | None = None, force: bool = False) -> Path:
    """Write the report of `bundle` to `out`, by default in the bundle, and return its path.

    Without `force`, the only file that it replaces is an unedited report.
    """
    out = out or bundle.path / PAGE
    try:
        check_output(out, force or is_page(out), bundle)
        if not force and is_edited(out):
            raise make_force_required_error(out, "was changed or cut short")
    except OSError as error:
        raise InputError(f"Cannot read {out}: {error.strerror}. Choose another {format_setting('out')}.") from error
    write_output(out, render_page(bundle, bundle.path.resolve().name, load_saved_profiles(bundle)))
    return out


def render_page(bundle: Bundle, name: str, profiles: Sequence[SavedProfile] = ()) -> bytes:
    """Return the HTML report of `bundle`, with its checksum. `name` is the title, and `profiles` are listed in it."""
    manifest, details = bundle.manifest, read_details(bundle)
    mode_details = details.modes if details else {}
    modes = [ModeView(key, mode, mode_details.get(key), manifest) for key, mode in manifest.modes.items()]
    template = _get_environment().get_template("page.html")
    text = template.render(
        name=name,
        manifest=manifest,
        details=details,
        modes=modes,
        profiles=profiles,
        fingerprint=bundle.fingerprint,
        baseline=read_baseline(bundle) if manifest.is_baseline else None,
    )
    return add_checksum_header(text.encode())


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("edgediag.report"),
        autoescape=True,
        # Autoescaping ignores bidirectional control characters. Macros return Markup, which is already finalized.
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_number"] = lambda value, format_string: (
        "n/a" if value is None else format_string.format(value)
    )
    environment.globals.update(
        axes=axes,
        compute_rate_interval=compute_rate_interval,
        compute_ratio=compute_ratio,
        find_inconclusive_guards=find_inconclusive_guards,
        find_labelled_disturbances=find_labelled_disturbances,
        format_data_amount=format_data_amount,
        format_guard_title=format_guard_title,
        format_held_out_machines=format_held_out_machines,
        format_machine_caveat=format_machine_caveat,
        format_machine_role=format_machine_role,
        format_needed_data=format_needed_data,
        format_signed_points=format_signed_points,
        list_misclassifications=list_misclassifications,
        list_subsets=list_subsets,
        sort_guards_by_importance=sort_guards_by_importance,
    )
    return environment
