"""Assigns a file's columns to modalities. If the assignment is ambiguous, the error lists the columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from edgediag.readers.columns import Column, filter_signal_columns
from edgediag.readers.names import infer_quantity, normalize_column_name
from edgediag.signals.recording import ColumnsRead
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.modalities import ExpectedColumns, Modality


class ColumnsError(InputError):
    """A sensor's columns cannot be determined."""


@dataclass(frozen=True)
class SensorColumns:
    """The columns selected for one modality."""

    columns: list[Column]
    read: ColumnsRead


Selection = dict[str, SensorColumns]  # per modality


def select_columns(
    columns: Sequence[Column], modalities: Sequence[Modality], source: str, *, require_all: bool = True
) -> Selection:
    """Return each modality's `columns`: matched by name if the names are conclusive, and else by its selectors.

    Unless `require_all`, a modality is omitted if the names show that the file lacks it. Raise ColumnsError, naming
    `source`, if the assignment is ambiguous or impossible.
    """
    signals = filter_signal_columns(columns)
    matches_by_name = {modality.name: _match_expected_columns(columns, modality) for modality in modalities}
    if not require_all and any(matches_by_name.values()):
        absent_quantities = {infer_quantity(name) for name, matches in matches_by_name.items() if not matches}
        unmatched = [column for column in signals if not any(column in matches for matches in matches_by_name.values())]
        if all(infer_quantity(column.name) not in (None, *absent_quantities) for column in unmatched):
            modalities = [modality for modality in modalities if matches_by_name[modality.name]]
    labels = _label_columns(columns, signals)
    owners: dict[Column, str] = {}
    selection = {}
    for modality in modalities:
        other_sensors = [other.name for other in modalities if other is not modality]
        try:
            selected = matches_by_name[modality.name] or _select_checked_columns(columns, modality, other_sensors)
            for column in selected:
                if column in owners:
                    raise LookupError(f"would give one column to both {owners[column]} and {modality.name}")
                owners[column] = modality.name
        except LookupError as error:
            option = format_setting("modality", f"{modality.name}=COLUMNS")
            raise ColumnsError(
                f"{source} {error}. It holds {_describe_available_columns(columns)}. Choose with {option}."
            ) from None
        columns_read = ColumnsRead(
            tuple(labels[column] for column in selected), tuple(labels[column] for column in signals)
        )
        selection[modality.name] = SensorColumns(selected, columns_read)
    return selection


def is_positional(modality: Modality) -> bool:
    """Return whether `modality` selects no column by name."""
    return all(selector.isdecimal() for selector in modality.columns)


def _match_expected_columns(columns: Sequence[Column], modality: Modality) -> list[Column]:
    """Return the columns with the expected names, or else those named for the sensor's quantity, or else []."""
    if not (expected := modality.expected):
        return []
    matches = [
        [column for column in columns if column.name == name]
        or [
            column
            for column in columns
            if column.name and normalize_column_name(column.name) == normalize_column_name(name)
        ]
        for name in expected.names
    ]
    if matches and all(len(match) == 1 for match in matches):
        return [match[0] for match in matches]
    if not is_positional(modality) or len(expected.names) > 1:  # other names do not give the order of the axes
        return []
    expected_quantity = _infer_sensor_quantity(modality, expected)
    candidates = [
        column
        for column in filter_signal_columns(columns)
        if expected_quantity and infer_quantity(column.name) == expected_quantity
    ]
    return (
        candidates if len(candidates) == expected.channels and not _has_other_sensor_name(candidates, expected) else []
    )


def _select_checked_columns(
    columns: Sequence[Column], modality: Modality, other_sensors: Sequence[str]
) -> list[Column]:
    """Return the columns that `modality` selects. Raise LookupError if the layout differs from the expected one."""
    expected, signals = modality.expected, filter_signal_columns(columns)
    if not expected:
        return _resolve_selectors(columns, modality, other_sensors)
    is_mono = expected.counts is not None and not other_sensors and len(signals) == expected.channels == 1
    selected = _resolve_selectors(columns, replace(modality, columns=()) if is_mono else modality, other_sensors)
    if not is_mono and not is_positional(modality):
        return selected
    expected_quantity = _infer_sensor_quantity(modality, expected)
    quantities = {infer_quantity(column.name) for column in selected}
    uses_all_columns = not modality.columns and expected.channels > 1  # such a sensor may mix quantities
    if _has_other_sensor_name(selected, expected) or (
        expected_quantity and quantities - {None, expected_quantity} and not uses_all_columns
    ):
        raise LookupError(f"would give {modality.name} a column that is named for something else")
    if is_mono or expected.counts is None:
        return selected
    is_confirmed_by_names = (
        expected.counts_are_inferred
        and expected_quantity
        and quantities == {expected_quantity}
        and len(selected) == expected.channels
    )
    if expected.counts and len(signals) not in expected.counts and not is_confirmed_by_names:
        raise LookupError(
            f"has {len(signals)} signal column{'' if len(signals) == 1 else 's'} where the bundle expects "
            f"{' or '.join(map(str, expected.counts))}, and no names that tell which is {modality.name}"
        )
    if expected.names and any(column.name != column.variable for column in selected if column.name):
        raise LookupError(f"lacks {', '.join(map(repr, expected.names))}, which {modality.name} was calibrated on")
    return selected


def _infer_sensor_quantity(modality: Modality, expected: ExpectedColumns) -> str | None:
    return infer_quantity(" ".join(expected.names)) or infer_quantity(modality.name)


def _has_other_sensor_name(columns: Sequence[Column], expected: ExpectedColumns) -> bool:
    other_names = {normalize_column_name(name) for name in expected.other_names} - {
        normalize_column_name(name) for name in expected.names
    }
    return any(column.name and normalize_column_name(column.name) in other_names for column in columns)


def _resolve_selectors(columns: Sequence[Column], modality: Modality, other_sensors: Sequence[str]) -> list[Column]:
    """Return the columns that the selectors in `modality.columns` match. Raise LookupError if one is ambiguous."""
    signals = filter_signal_columns(columns)
    has_several_variables = len({column.variable for column in signals}) > 1
    if is_positional(modality) and (has_several_variables or (other_sensors and not modality.columns)):
        if name_matches := _match_selector(columns, modality.name):
            return name_matches
        raise LookupError(f"has several signals that could be {modality.name}")
    if not signals and is_positional(modality):
        raise LookupError("has no signal")
    selected = [] if modality.columns else signals
    for selector in modality.columns:
        if selector.isdecimal():
            matches = signals[int(selector) : int(selector) + 1] if len(selector) < 10 else []
            if matches and any(
                _is_named_for(matches[0], other_sensor, modality.name) for other_sensor in other_sensors
            ):
                raise LookupError(f"calls column {selector} {matches[0].name!r}, yet {modality.name} would take it")
        else:
            matches = _match_selector(columns, selector)
        if not matches:
            raise LookupError(f"has no column {selector!r} for {modality.name}")
        if len({column.variable for column in matches}) > 1:
            raise LookupError(f"has several variables that match {selector!r}")
        selected += matches
    return selected


def _is_named_for(column: Column, other_sensor: str, sensor: str) -> bool:
    """Return whether `column` is named for `other_sensor` and not `sensor`. A sensor `fan` may measure anything."""
    column_quantity = infer_quantity(column.name)
    if (
        column_quantity
        and column_quantity == infer_quantity(other_sensor)
        and infer_quantity(sensor) not in (None, column_quantity)
    ):
        return True
    return normalize_column_name(column.name) == normalize_column_name(other_sensor)


def _match_selector(columns: Sequence[Column], selector: str) -> list[Column]:
    """Return the columns that the name or pattern `selector` matches, trying the strictest comparison first."""
    folded_selector = selector.casefold()
    predicates = (
        lambda name: name == selector,
        lambda name: name.casefold() == folded_selector,
        lambda name: normalize_column_name(name) == " ".join(folded_selector.replace("_", " ").split()),
        lambda name: fnmatchcase(name.casefold(), folded_selector),
        lambda name: fnmatchcase(name.casefold(), f"*[./]{folded_selector}"),  # a struct's field, a group's channel
    )
    for predicate in predicates:
        if matches := [column for column in columns if predicate(column.name) or predicate(column.variable)]:
            return matches
    return []


def _label_columns(columns: Sequence[Column], signals: Sequence[Column]) -> dict[Column, str | int]:
    """Return each column's name or, if that is empty or not unique, its index in `signals`."""
    name_counts = Counter(column.name for column in columns)
    indices = {column: index for index, column in enumerate(signals) if not column.name or name_counts[column.name] > 1}
    return {column: indices.get(column, column.name) for column in columns}


def _describe_available_columns(columns: Sequence[Column]) -> str:
    signals = filter_signal_columns(columns)
    if len({column.variable for column in columns}) > 1:
        entries = [f"{column.name} ({len(column.values):,} samples)" for column in columns]
    elif any(column.name for column in columns):
        entries = [f"{index}: {column.name}" for index, column in enumerate(signals)]
        entries += [f"{column.name} (not taken for a signal)" for column in columns if column not in signals]
    else:
        return f"{len(columns)} signal column{'' if len(columns) == 1 else 's'}, counted from 0"
    return ", ".join(entries[:30]) + (", ..." if len(entries) > 30 else "")
