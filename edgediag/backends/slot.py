"""The Python rendering of `runtime/verdict.py`, for the backends that only run the model."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from edgediag.backends.records import (
    CLIPPED,
    GUESS,
    MAX_NOVELTY,
    NOT_CHECKED,
    NOVELTY,
    SUSPECT,
    get_record_columns,
    get_record_width,
)
from edgediag.backends.window_runner import AuxiliaryValues, PredictConfig, PredictRoute, RunnerConfig, WindowRunner
from edgediag.spec.clipping import is_clipped
from edgediag.spec.model import FEATURES, INVERSE_LEVELS, LOGITS, SAMPLES, Samples
from edgediag.spec.statistics import compute_level

_PAGE_BYTES = 4096

Bind = Callable[[Mapping[str, Samples]], Callable[[], object]]  # as `Backend.bind`


class Slot:
    """The preallocated buffers for one inference, bound to a model. One thread uses a slot at a time."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], auxiliary_inputs: Collection[str], bind: Bind, config: RunnerConfig
    ) -> None:
        columns, (_, channels, window) = get_record_columns(shapes, auxiliary_inputs), shapes[SAMPLES]
        width = get_record_width(columns)
        buffer = _allocate_buffer(width, channels * window)
        self.record, self.samples = buffer[:width], buffer[width:].reshape(channels, window)
        self.record[columns[CLIPPED]], self.record[NOVELTY] = NOT_CHECKED, math.nan
        self.floats: Any = buffer.data  # indexing a memoryview gives Python floats
        self.copy_record, self.copy_samples = self.floats[: columns[LOGITS].stop].tobytes, self.floats[width:].tobytes
        self._read_logits = self.floats[columns[LOGITS]].tolist

        # A single channel whose level is checked needs no shape check. Whatever NumPy would broadcast into it is
        # constant, and a constant signal sends `predict` to the fallback, which validates the shape.
        def get_destination(rows: slice) -> "Samples | _ShapeCheckedRows":
            has_level_check = math.isfinite(config.inverse_level_bounds[rows.start, 1])
            if rows.stop - rows.start == 1 and has_level_check:
                return np.asarray(self.samples[rows.start])
            return _ShapeCheckedRows(self.samples[rows])

        self.destinations = tuple((name, get_destination(rows)) for name, rows in config.sensors.items())
        # Per channel: the indices in `floats` of its inverse level and its first sample, and the limits on both.
        self._level_checks = tuple(
            (
                columns[INVERSE_LEVELS].start + row,
                width + row * window,
                lower,
                upper,
                _compute_max_offset(window) if upper < math.inf else upper,
            )
            for row, (lower, upper) in enumerate(config.inverse_level_bounds.tolist())
        )
        self._scale_factors = None if (config.scale_factors == 1).all() else config.scale_factors[:, None]
        self._auxiliary = {name: np.zeros(shapes[name], np.float32) for name in auxiliary_inputs}
        outputs = {name: buffer[span] for name, span in columns.items() if name != CLIPPED}
        self._run_model = bind({SAMPLES: self.samples} | self._auxiliary | outputs)
        self._class_components: dict[int, list[tuple[Samples, Samples]]] = {}
        if novelty := config.novelty:
            self._features = outputs[FEATURES]
            components = zip(novelty.classes.tolist(), novelty.means, novelty.scaled_whiteners, strict=True)
            for class_index, mean, whitener in components:
                self._class_components.setdefault(class_index, []).append((mean, whitener))
        # Per channel: the index in `floats` of its inverse level, and the bounds on that for the healthy class.
        self._healthy_index, self._healthy_checks = -1, list[tuple[int, float, float]]()
        if healthy_limits := config.healthy_limits:
            bounds = enumerate(healthy_limits.compute_inverse_bounds().tolist(), columns[INVERSE_LEVELS].start)
            self._healthy_index = healthy_limits.class_index
            self._healthy_checks = [(level_index, lower, upper) for level_index, (lower, upper) in bounds]

    def set_auxiliary(self, auxiliary: AuxiliaryValues) -> None:
        for name, buffer in self._auxiliary.items():
            buffer[...] = auxiliary[name]

    # Every line of the next two methods adds to the latency of `predict`.
    def run_and_check_levels(self, scale: bool = True) -> bool:
        """Scale `samples` in place if `scale`, run the model, and return whether every level is certainly normal."""
        if scale and self._scale_factors is not None:
            with np.errstate(over="ignore"):
                np.multiply(self.samples, self._scale_factors, out=self.samples)
        self._run_model()
        floats = self.floats
        for level_index, sample_index, lower, upper, max_offset in self._level_checks:
            inverse_level = floats[level_index]
            if not (lower < inverse_level < upper and -max_offset < floats[sample_index] * inverse_level < max_offset):
                return False
        return True

    def classify(self) -> int:
        """Return the last run's likeliest class, or -1 if a logit is not finite. Write its novelty to `record`."""
        logits = self._read_logits()
        if not math.isfinite(sum(logits)):
            return -1
        guess: int = logits.index(max(logits))
        floats, novelty = self.floats, math.nan
        if self._class_components:
            min_squared_distance = MAX_NOVELTY**2
            for mean, whitener in self._class_components[guess]:
                whitened = whitener.dot(self._features - mean)
                if (squared_distance := float(whitened.dot(whitened))) < min_squared_distance:
                    min_squared_distance = squared_distance
            novelty = math.sqrt(min_squared_distance)
        if guess == self._healthy_index:
            for level_index, lower, upper in self._healthy_checks:
                if (inverse_level := floats[level_index]) < lower or inverse_level > upper:
                    excess = max(lower / inverse_level, inverse_level / upper) if inverse_level else math.inf
                    if not novelty >= excess:
                        novelty = min(excess, MAX_NOVELTY)
        floats[NOVELTY] = novelty
        return guess


class SlotRunner(WindowRunner):
    """Keeps a pool of slots, which grows to the number of threads that call it at the same time."""

    PREDICT_FRAME_COUNT = 1

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], auxiliary_inputs: Collection[str], bind: Bind, config: RunnerConfig
    ) -> None:
        self._create_slot = partial(Slot, shapes, auxiliary_inputs, bind, config)
        self._sensors, self._ignores_offset = config.sensors, config.ignores_offset
        self._has_auxiliary_inputs = bool(auxiliary_inputs)
        columns = get_record_columns(shapes, auxiliary_inputs)
        self._clipped_columns, self._level_columns = columns[CLIPPED], columns[INVERSE_LEVELS]
        self._idle_slots = [self._create_slot()]  # `pop` and `append` are atomic

    def run(self, signals: Sequence[Samples], hop: int, count: int, auxiliary: AuxiliaryValues) -> Samples:
        try:
            slot = self._idle_slots.pop()
        except IndexError:  # other threads hold them all
            slot = self._create_slot()
        records, window = np.empty((count, len(slot.record)), np.float32), slot.samples.shape[1]
        try:
            slot.set_auxiliary(auxiliary)
            with np.errstate(all="ignore"):
                for index, record in enumerate(records):
                    for rows, signal in zip(self._sensors.values(), signals, strict=True):
                        slot.samples[rows] = signal[:, index * hop : index * hop + window]
                    is_normal = slot.run_and_check_levels()
                    clipped = [is_clipped(channel) for channel in slot.samples[:, None]]
                    if not is_normal and self._ignores_offset:  # in float32, a large offset cancels the variance
                        slot.samples -= slot.samples[:, :1].copy()
                        is_normal = slot.run_and_check_levels(scale=False)
                    if not is_normal:  # the model's levels are unreliable, and `classify` reads them
                        slot.record[self._level_columns] = 1 / compute_level(slot.samples)
                    guess = slot.classify()
                    record[:] = slot.record
                    record[GUESS], record[SUSPECT] = guess, guess < 0 or not is_normal
                    record[self._clipped_columns] = clipped
                    if not is_normal:
                        record[self._level_columns] = np.nan  # makes the caller check every sensor exactly
        finally:
            self._idle_slots.append(slot)
        return records

    def _get_predict_slots(self, auxiliary: AuxiliaryValues) -> list[Slot]:
        """Return the pool for `predict`. With auxiliary inputs it is a separate one, since `run` overwrites them."""
        if not self._has_auxiliary_inputs:
            return self._idle_slots
        slot = self._create_slot()
        slot.set_auxiliary(auxiliary)
        return [slot]

    @classmethod
    def create_predict(cls, routes: Sequence[PredictRoute], config: PredictConfig) -> Callable[..., Any]:
        routes_by_sensors = {
            tuple(runner._sensors): (runner._get_predict_slots(auxiliary), mode, layout, explain)
            for runner, auxiliary, mode, layout, explain in routes
        }
        first_sensors, first_route = next(iter(routes_by_sensors.items()))
        max_sensor_count = len(first_sensors)
        result_type, diagnosed, unfamiliar, classes, novelty_limit, fallback = config

        def predict(**sensors: Any) -> Any:
            """Diagnose one window of raw samples, (window,) or (channels, window) per sensor that is present."""
            # Every line here adds to the latency.
            try:
                idle_slots, mode, layout, explain = (
                    first_route if len(sensors) == max_sensor_count else routes_by_sensors[tuple(sensors)]
                )
                slot = idle_slots.pop()
            except LookupError:
                return fallback(**sensors)
            try:
                try:
                    for name, destination in slot.destinations:
                        if (values := sensors[name]).dtype.kind != "f":
                            raise TypeError  # integers have to be scaled
                        destination[...] = values
                except (AttributeError, KeyError, TypeError, ValueError):
                    pass  # a wrong name, type or shape
                else:
                    if slot.run_and_check_levels() and (guess := slot.classify()) >= 0:
                        label, record, window = classes[guess], slot.copy_record(), slot.copy_samples()
                        if slot.floats[NOVELTY] > novelty_limit:
                            return result_type(unfamiliar, None, label, mode, layout, record, window, explain)
                        return result_type(diagnosed, label, label, mode, layout, record, window)
            finally:
                idle_slots.append(slot)
            return fallback(**sensors)

        return predict


def _compute_max_offset(window: int) -> float:
    """Return the largest offset, in multiples of the level, at which the level that a model outputs is reliable.

    Some engines compute the variance as E[x²] − E[x]² in float32, which gives a constant 0.7 a normal level.
    """
    return 0.5 / math.sqrt(window * 2.0**-24)


def _allocate_buffer(record_width: int, sample_count: int) -> Samples:
    """Return zeros for a record and then the samples, which are page-aligned.

    Some processors copy ten times slower if the destination's offset in its page is a few bytes past the source's.
    """
    memory = np.zeros(record_width + sample_count + _PAGE_BYTES // 4, np.float32)
    start = -(memory.ctypes.data + 4 * record_width) % _PAGE_BYTES // 4
    return memory[start : start + record_width + sample_count]


class _ShapeCheckedRows:
    """A destination for samples that rejects the shapes that NumPy would broadcast."""

    def __init__(self, rows: Samples) -> None:
        self._rows = rows

    def __setitem__(self, _: object, samples: Any) -> None:
        if samples.shape != self._rows.shape:
            raise ValueError(f"samples.shape is {samples.shape}, expected {self._rows.shape}.")
        self._rows[...] = samples
