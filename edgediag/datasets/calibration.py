"""Measures each sensor's calibration for a bundle, and derives from it the columns expected in later files."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from edgediag.readers.names import normalize_column_name
from edgediag.signals.recording import ColumnsRead, Dataset, Recording
from edgediag.signals.windows import make_sliding_windows
from edgediag.spec.modalities import ExpectedColumns, Modality
from edgediag.spec.sensors import FLAT_LEVEL, CalibratedSensor
from edgediag.spec.statistics import Float64Array, compute_level

MIN_BANDWIDTH_FRACTION = 0.5  # of the calibration set's bandwidth, which a recording must cover
_TAIL_FRACTION = 0.06  # of the healthy windows at each end of the level range, which may be outliers
_OUTLIER_FACTOR = 2  # a window in a tail is an outlier if its level is this far from the other windows' range
_DROPOUT_FACTOR = 40  # a level this far below the median is a standstill or a dropout, however frequent it is
_STANDSTILL_FACTOR = 10  # a recording whose median level is this far below the other windows' range is a standstill
_MIN_CONDITION_WINDOWS = 8  # from this length on, a recording's median level is an operating condition, not an outlier


def calibrate_sensor(modality: Modality, dataset: Dataset, window: int, healthy: str | None = None) -> CalibratedSensor:
    """Return the level ranges, column layout and recorded rate of `modality` in `dataset`.

    `healthy` is the healthy class. If `dataset` has a single class, as a baseline's has, it defaults to that one.
    """
    if healthy is None and len(dataset.classes) == 1:
        (healthy,) = dataset.classes
    layouts = _collect_layouts(dataset, modality.name)
    names, other_names = _find_consistent_names(layouts)
    return CalibratedSensor(
        modality.name,
        modality.columns,
        _compute_level_ranges(dataset, modality.name, window),
        names,
        other_names,
        tuple(sorted({len(layout.signals) for layout in layouts})),
        min((layout.rate for layout in layouts if layout.rate), default=None),
        _compute_healthy_ranges(dataset.recordings, modality.name, window, healthy),
    )


def widen_healthy_levels(
    sensor: CalibratedSensor, datasets: Sequence[Dataset | None], window: int, healthy: str | None
) -> CalibratedSensor:
    """Return `sensor` with `healthy_levels` that also cover the recordings labelled `healthy` in `datasets`.

    `datasets` must include the calibration set, among whose windows a few mislabelled ones are outliers.
    """
    recordings = [recording for dataset in datasets if dataset for recording in dataset.recordings]
    ranges = zip(sensor.healthy_levels, _compute_healthy_ranges(recordings, sensor.name, window, healthy), strict=True)
    widened = tuple((min(old[0], new[0]), max(old[1], new[1])) if old[1] and new[1] else old for old, new in ranges)
    return replace(sensor, healthy_levels=widened)


def build_bundle_modalities(sensors: Sequence[CalibratedSensor], rate: float | None) -> dict[str, Modality]:
    """Return, by name, the modalities that locate a bundle's `sensors` in a file when the user selects no columns.

    `rate` is the bundle's sample rate.
    """
    indices = [int(column) for sensor in sensors for column in sensor.columns if column.isdecimal()]
    min_column_count = max(indices, default=-1) + 1 or sum(len(sensor.levels) for sensor in sensors)
    modalities = {}
    for sensor in sensors:
        # A sensor calibrated from separate files has a lower column count than a file with all sensors.
        counts = tuple(sorted({max(count, min_column_count) for count in sensor.column_counts or (0,)}))
        if indices and len(sensors) == 1 and not sensor.column_counts:
            counts = ()  # indices on a single sensor imply that its files had more columns, but not how many
        expected = ExpectedColumns(
            len(sensor.levels), sensor.column_names, sensor.other_column_names, counts, not sensor.column_counts
        )
        min_rate = rate and MIN_BANDWIDTH_FRACTION * min(rate, sensor.recorded_rate or rate)
        modalities[sensor.name] = Modality(sensor.name, sensor.columns, expected, min_rate)
    return modalities


def bind_column_names(dataset: Dataset, modalities: Sequence[Modality]) -> tuple[Modality, ...]:
    """Return `modalities` with the column names that they had in `dataset`, to match by name in another data set."""
    return tuple(
        Modality(
            modality.name,
            modality.columns,
            ExpectedColumns(
                dataset.channels[modality.name], *_find_consistent_names(_collect_layouts(dataset, modality.name))
            ),
        )
        for modality in modalities
    )


def _collect_layouts(dataset: Dataset, sensor: str) -> list[ColumnsRead]:
    return list(
        dict.fromkeys(recording.columns[sensor] for recording in dataset.recordings if sensor in recording.columns)
    )


def _find_consistent_names(layouts: Sequence[ColumnsRead]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of a sensor's columns and of the other columns, or empty tuples if they vary between files."""
    named_layouts = [layout for layout in layouts if layout.names]
    if len({tuple(map(normalize_column_name, layout.names)) for layout in named_layouts}) != 1:
        return (), ()
    return named_layouts[0].names, tuple(dict.fromkeys(name for layout in named_layouts for name in layout.other_names))


def _compute_level_ranges(dataset: Dataset, sensor: str, window: int) -> tuple[tuple[float, float], ...]:
    """Return each channel's minimum and maximum level, ignoring flat windows such as a gap in a recording."""
    levels = np.concatenate(
        [
            compute_level(make_sliding_windows(recording.signals[sensor], window, window))
            for recording in dataset.recordings
        ]
    )
    nonflat_levels = [channel[channel > 1e-6 * channel.max()] for channel in levels.T]
    return tuple(
        (float(channel.min()), float(channel.max())) if len(channel) else (0.0, 0.0) for channel in nonflat_levels
    )


def _compute_healthy_ranges(
    recordings: Sequence[Recording], sensor: str, window: int, healthy: str | None
) -> tuple[tuple[float, float], ...]:
    """Return each channel's robust level range in the `recordings` labelled `healthy`, or () if there are none."""
    levels_per_recording = [
        compute_level(make_sliding_windows(recording.signals[sensor], window, window)).T
        for recording in recordings
        if healthy is not None and recording.label == healthy and recording.length >= window
    ]
    return tuple(_compute_robust_range(channel) for channel in zip(*levels_per_recording, strict=True))


def _compute_robust_range(levels_per_recording: Sequence[Float64Array]) -> tuple[float, float]:
    """Return one channel's minimum and maximum level without knocks, standstills and dropouts, or (0, 0) if flat."""
    levels = np.concatenate(levels_per_recording)
    if not len(levels := levels[levels > FLAT_LEVEL]):
        return 0.0, 0.0
    levels = np.sort(levels[levels > np.median(levels) / _DROPOUT_FACTOR])
    tail_count = min(math.ceil(_TAIL_FRACTION * len(levels)), (len(levels) - 1) // 3)
    typical_levels = [levels[tail_count], levels[-1 - tail_count]]
    medians = (np.median(recording) for recording in levels_per_recording if len(recording) >= _MIN_CONDITION_WINDOWS)
    typical_levels += [median for median in medians if median > levels[tail_count] / _STANDSTILL_FACTOR]
    inliers = levels[
        (levels >= min(typical_levels) / _OUTLIER_FACTOR) & (levels <= max(typical_levels) * _OUTLIER_FACTOR)
    ]
    return float(inliers[0]), float(inliers[-1])
