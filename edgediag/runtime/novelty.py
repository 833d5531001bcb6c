"""Scores runs of windows, and explains why input is unfamiliar. `predict` calls none of this."""

import math
import statistics
from collections.abc import Iterator, Mapping
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from edgediag.backends.records import GUESS, MAX_NOVELTY, NOVELTY
from edgediag.runtime.modes import Modes, Signals
from edgediag.runtime.student import Student
from edgediag.spec.errors import format_setting
from edgediag.spec.features import format_feature_name
from edgediag.spec.model import FEATURES, LOGITS, Samples
from edgediag.spec.statistics import compute_level
from edgediag.storage.novelty import RUN_SPAN, RUN_WINDOWS, NoveltyModel

_LEVEL_FACTOR = 2  # an explanation names a level that is outside the calibrated range by this factor
_LOG_FEATURE_MARGIN = 0.7  # and a signal feature whose logarithm is outside it by this much
_MAX_PERMUTED_CHANNELS = 3  # per sensor


def compute_softmax(logits: Samples) -> NDArray[np.float64]:
    exponentials = np.exp(np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float64))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


def get_run_length(hop: float) -> int:
    """Return the number of windows in a run. `hop` is in window lengths."""
    return max(RUN_WINDOWS, math.ceil((RUN_SPAN - 1) / hop) + 1)


def score_runs(student: Student, records: Samples, hop: float) -> Samples:
    """Return the novelty of each complete run of `records`. If they are fewer than a run, they form one short run."""
    length = max(1, min(get_run_length(hop), len(records)))
    runs = records[: len(records) - len(records) % length].reshape(-1, length, records.shape[1])
    if student.novelty is None or not len(runs):
        return np.empty(0, np.float32)
    guesses = compute_softmax(runs[..., student.columns[LOGITS]]).mean(axis=1).argmax(axis=1)
    with np.errstate(all="ignore"):
        features = runs[..., student.columns[FEATURES]].mean(axis=1)
    return np.asarray(
        np.fmin(student.novelty.score_runs(features, guesses, 1 + (length - 1) * min(hop, 1)), MAX_NOVELTY)
    )


def explain_window(modes: Modes, student: Student, scaled: bytes) -> str:
    """Explain one unfamiliar window. `scaled` holds its float32 samples, already multiplied by the scale factors."""
    samples = np.frombuffer(scaled, np.float32).reshape(len(student.scale_factors), -1) / student.scale_factors[:, None]
    return explain_unfamiliar(modes, student, {name: samples[rows] for name, rows in student.sensors.items()})


def explain_unfamiliar(modes: Modes, student: Student, signals: Signals) -> str:
    """Return sentences that say what the user should check. `signals` holds unfamiliar windows, concatenated."""
    signals = {name: signals[name] for name in student.sensors}
    sentences = ["The signal is unlike the calibration set."]
    for advice, permuted in _permute_signals(signals):
        if _compute_novelty(modes, student, permuted) <= 1:
            return " ".join([*sentences, advice])
    single_sensor_students = {
        name: other
        for name in signals
        if (other := modes.students.get(name)) and other.novelty and other is not student
    }
    unfamiliar = [name for name, other in single_sensor_students.items() if _compute_novelty(modes, other, signals) > 1]
    if familiar := [name for name in single_sensor_students if name not in unfamiliar]:
        if unfamiliar:
            sentences.append(
                f"Taken alone, {' and '.join(unfamiliar)} looks strange and {' and '.join(familiar)} does not, "
                "so check that sensor's mounting and cable, and the machine near it."
            )
        elif len(familiar) == len(signals):
            sentences.append("Each sensor looks familiar alone, but not beside the others.")
    elif len(unfamiliar) > 1:
        sentences.append(f"Each of {' and '.join(unfamiliar)} looks strange alone too.")
    return " ".join([*sentences, *dict.fromkeys(_describe_differences(modes, student, signals))])


def _compute_records(modes: Modes, student: Student, signals: Signals) -> Samples:
    window = modes.manifest.window
    return student.run(signals, window, next(iter(signals.values())).shape[1] // window)


def _compute_novelty(modes: Modes, student: Student, signals: Signals) -> float:
    records = _compute_records(modes, student, signals)
    if (records[:, GUESS] < 0).any():
        return MAX_NOVELTY
    return float(max([np.median(records[:, NOVELTY]), *score_runs(student, records, 1)]))


def _permute_signals(signals: Signals) -> Iterator[tuple[str, Mapping[str, Samples]]]:
    """Yield (advice, signals) for each other order of the sensors, and of each sensor's channels."""
    names = list(signals)
    for order in list(permutations(names))[1:]:
        sources = dict(zip(names, order, strict=True))
        if all(len(signals[name]) == len(signals[source]) for name, source in sources.items()):
            swapped = " and ".join(name for name, source in sources.items() if name != source)
            advice = f"It fits with {swapped} in the other order, so check for swapped cables or columns."
            yield advice, {name: signals[source] for name, source in sources.items()}
    for name in (name for name in names if len(signals[name]) <= _MAX_PERMUTED_CHANNELS):
        for axes in list(permutations(range(len(signals[name]))))[1:]:
            advice = f"It fits with the channels of {name} in the order {axes}, so check for swapped axes or columns."
            yield advice, {**signals, name: signals[name][list(axes)]}


def _compare_feature(model: NoveltyModel, features: Samples, name: str, channel: int) -> int:
    """Return 1 if the median of a signal feature is far above every Gaussian's mean, −1 if far below, and else 0.

    `features` is (windows, features). The result is also 0 if `model` has neither the feature nor its logarithm.
    """
    plain_name = format_feature_name(name, channel)
    for stored_name, to_log in ((plain_name, np.log), (f"log_{plain_name}", np.positive)):
        if stored_name in model.feature_names:
            column = model.feature_names.index(stored_name)
            with np.errstate(all="ignore"):
                median, means = np.median(to_log(features[:, column])), to_log(model.means[:, column])
            return int(median > means.max() + _LOG_FEATURE_MARGIN) - int(median < means.min() - _LOG_FEATURE_MARGIN)
    return 0


def _describe_healthy_limit(sensor: str, levels: NDArray[np.float64], lower: float, upper: float) -> str | None:
    """Return sentences that name the limit which one channel's `levels` violate most often, or None if they do not.

    The text omits `levels` themselves, since a stream prints each distinct note.
    """
    above_count, below_count = int((levels > upper).sum()), int((levels < lower).sum())
    if not above_count + below_count:
        return None
    violation = f"above {upper:.2g}, the most" if above_count >= below_count else f"below {lower:.2g}, the least"
    return (
        f"The level of {sensor} is {violation} that counts as healthy. "
        f"If the units differ, give the converting factor: {format_setting('scale', {sensor: 'FACTOR'})}."
    )


def _describe_differences(modes: Modes, student: Student, signals: Signals) -> Iterator[str]:
    """Yield a sentence for each channel's level, peaks and band that differ from the calibrated ones."""
    model, healthy_limits, records = student.novelty, student.healthy_limits, _compute_records(modes, student, signals)
    classes, guess = modes.manifest.classes, int(compute_softmax(records[:, student.columns[LOGITS]]).mean(0).argmax())
    if model and classes[guess] == modes.manifest.healthy:
        mean_features = records[:, student.columns[FEATURES]].mean(axis=0)
        if filter_name := model.find_similar_filter(mean_features, guess):
            yield f"Its band resembles that of a fault behind {filter_name}, so check for a filter."
        elif model.filter_names and (records[:, NOVELTY] <= 1).mean() > 0.5:
            # The windows are familiar, so the cause is the run limit, which was tightened against filtered faults.
            filter_name = statistics.mode(model.filter_names)
            yield f"Its band is slightly off the healthy one, as from noise or from a fault behind {filter_name}."
    for sensor in (sensor for sensor in modes.manifest.sensors if sensor.name in signals):
        name, first_channel = sensor.name, student.sensors[sensor.name].start
        for channel, (samples, (lowest, highest)) in enumerate(
            zip(signals[name], sensor.levels, strict=True), first_channel
        ):
            levels = compute_level(samples.reshape(len(records), -1)) * abs(modes.scales[name])
            if not (levels.all() and highest):
                continue
            level, violation = np.median(levels), None
            if healthy_limits:
                healthy_guess_levels = levels[records[:, GUESS] == healthy_limits.class_index]
                violation = _describe_healthy_limit(name, healthy_guess_levels, *healthy_limits.levels[channel])
            if violation:
                yield violation
            elif not lowest / _LEVEL_FACTOR <= level <= highest * _LEVEL_FACTOR:
                yield f"The level of {name} is {'above' if level > highest else 'below'} the calibrated range."
            if model is None:
                continue
            peaks, slope, smoothness = (
                _compare_feature(model, records[:, student.columns[FEATURES]], feature, channel)
                for feature in ("kurtosis", "slope_power", "smoothness")
            )
            if peaks > 0:
                yield f"There are sharper peaks in {name} than in calibration, as from knocking or a loose contact."
            if band_shift := slope or -smoothness:
                cause = (
                    "higher than the calibrated one, as from noise"
                    if band_shift > 0
                    else "lower than the calibrated one, as from hum, a filter"
                )
                yield f"The band of {name} is {cause} or a wrong sample rate."
