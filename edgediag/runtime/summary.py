"""What a Diagnoser returns for a whole recording, and the rules that choose its status and label."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgediag.backends.records import NOVELTY
from edgediag.runtime.accumulator import Accumulator
from edgediag.runtime.diagnosis import DIAGNOSED, NO_SIGNAL, UNFAMILIAR, Status
from edgediag.runtime.modes import Block, Modes, Signals
from edgediag.runtime.novelty import explain_unfamiliar
from edgediag.runtime.student import Student
from edgediag.spec.statistics import compute_level

# The share of a diagnosed recording's windows that may be unfamiliar. A false "healthy" costs more, so it is stricter.
MAX_UNFAMILIAR_SHARE, MAX_UNFAMILIAR_SHARE_IF_HEALTHY = 0.5, 0.25
MAX_NO_SIGNAL_SHARE = 0.5
_MIN_NOTED_SHARE = 0.05  # a smaller share of unfamiliar windows is expected in any recording, and gets no note
# A state is sustained if it holds in this share of the windows of a segment. The segment is `_SEGMENT_SHARE` of the
# recording, within these bounds in window lengths.
_SUSTAINED_SHARE, _SEGMENT_SHARE, _MIN_SEGMENT_SPAN, _MAX_SEGMENT_SPAN = 0.75, 0.2, 4, 8
_MAX_SUSTAINED_UNFAMILIAR_SHARE_IF_HEALTHY = 0.1  # a shorter part of a recording may be a passing disturbance
# An unknown fault often changes one sensor more than the others. So a sensor is excluded only if the others have at
# most this novelty, this share of their fault windows has one class, and that class has this mean probability there.
_MAX_FALLBACK_NOVELTY, _MIN_FALLBACK_AGREEMENT, _MIN_FALLBACK_CONFIDENCE = 0.8, 0.85, 0.8
_MAX_FALLBACK_LEVEL_FACTOR = 2  # how far their levels may be outside the calibrated range


@dataclass(frozen=True)
class Summary:
    """The result for one recording. `label` and `confidence` are None unless `status` is "diagnosed"."""

    label: str | None  # the class of most diagnosed windows, except that a sustained fault overrides the healthy class
    confidence: float | None  # its mean probability over those; over its own windows, if it overrides
    mode: str | None  # the mode of most windows
    shares: dict[str, float]  # per class, its share of the diagnosed windows
    windows: int
    undiagnosed: int  # windows that are unfamiliar or have no signal
    modes: dict[str, int]  # windows per mode
    dead: dict[str, int]  # windows per sensor
    clipped: dict[str, int]  # windows per sensor
    notes: tuple[str, ...]
    status: Status
    guess: str | None  # `label`, or else the likeliest class of most windows
    novelty: float | None  # over 1 is unfamiliar; None without a novelty model or a signal
    unfamiliar: float  # the share of the windows that are unfamiliar
    share: float  # the share of all windows that have `label`, or else `status`; a run counts with all its windows
    excluded: tuple[str, ...]  # the unfamiliar sensors without which the fault in `label` was found


@dataclass(frozen=True)
class _Decision:
    status: Status
    best: int  # the index of the class that is the label if `status` is "diagnosed"
    novelty: float | None
    is_fault: bool  # whether `status` is "diagnosed", and `best` is known to be a fault
    overrides_healthy: bool  # whether `best` is a fault, although more windows are healthy


def summarize(modes: Modes, blocks: Iterable[Block], hop: int) -> Summary:
    """Return the result for the recording whose windows are in `blocks`, `hop` samples apart."""
    accumulator, classes = Accumulator(modes, hop), modes.manifest.classes
    for block in blocks:
        accumulator.add(block)
    accumulator.flush(final=True)
    decision, excluded = _decide_status(modes, accumulator), tuple[str, ...]()
    if not decision.is_fault and (fallback := _exclude_unfamiliar_sensor(modes, accumulator)):
        accumulator, decision, excluded = fallback
    status, best, votes = decision.status, decision.best, accumulator.diagnosed
    window_count, signal_count = max(accumulator.windows, 1), accumulator.modes.total()
    diagnosed_count, has_signal = int(votes.counts.sum()), status != NO_SIGNAL
    unfamiliar_share, confidence = (signal_count - diagnosed_count) / window_count, None
    if status == DIAGNOSED:
        share, confidence = float(votes.counts[best] / window_count), float(votes.probabilities[best] / diagnosed_count)
        if decision.overrides_healthy:
            confidence = float(votes.guess_probabilities[best] / votes.counts[best])
    elif status == UNFAMILIAR:
        runs = np.concatenate([np.empty(0), *accumulator.run_novelties])
        run_share = int((runs > modes.novelty_limit).sum()) / max(len(runs), 1)
        share = max(unfamiliar_share, run_share * signal_count / window_count)
    else:
        share = 1 - signal_count / window_count
    return Summary(
        label=classes[best] if status == DIAGNOSED else None,
        confidence=confidence,
        mode=max(accumulator.modes, key=accumulator.modes.__getitem__) if has_signal else None,
        shares=dict(zip(classes, (votes.counts / max(diagnosed_count, 1)).tolist(), strict=True)),
        windows=accumulator.windows,
        undiagnosed=accumulator.windows - diagnosed_count,
        modes=dict(accumulator.modes),
        dead=dict(accumulator.dead),
        clipped=dict(accumulator.clipped),
        notes=(
            *_describe_decision(modes, accumulator, decision, excluded, unfamiliar_share),
            *accumulator.notes.messages.values(),
        ),
        status=status,
        guess=classes[best if status == DIAGNOSED else accumulator.guessed.get_winner()] if has_signal else None,
        novelty=decision.novelty if has_signal else None,
        unfamiliar=unfamiliar_share,
        share=share,
        excluded=excluded,
    )


def _decide_status(modes: Modes, accumulator: Accumulator) -> _Decision:
    healthy, votes, novelties = accumulator.healthy, accumulator.diagnosed, accumulator.novelties
    best, is_unfamiliar = votes.get_winner(), novelties > modes.novelty_limit
    is_mostly_dead = len(novelties) < (1 - MAX_NO_SIGNAL_SHARE) * accumulator.windows or not len(novelties)
    has_sustained_fault = has_transition = overrides_healthy = False
    if healthy is not None and (fault_count := votes.counts.sum() - votes.counts[healthy]):
        guesses = accumulator.guesses
        is_sustained = _find_sustained_windows((guesses != healthy) & ~is_unfamiliar, accumulator.hop)
        has_sustained_fault = bool(is_sustained.any())
        has_transition = has_sustained_fault and bool(
            _find_sustained_windows((guesses == healthy) & ~is_unfamiliar, accumulator.hop).any()
        )
        if overrides_healthy := bool(best == healthy and (has_sustained_fault or fault_count >= votes.counts[healthy])):
            best = (
                int(np.bincount(guesses[is_sustained]).argmax()) if has_sustained_fault else votes.get_winner(healthy)
            )
    is_healthy = best == healthy and votes.counts[best] > 0
    max_unfamiliar_share = MAX_UNFAMILIAR_SHARE_IF_HEALTHY if is_healthy else MAX_UNFAMILIAR_SHARE
    novelty = _compute_novelty(accumulator, max_unfamiliar_share, skips_mixed_runs=has_transition)
    if is_healthy:
        is_sustained = _find_sustained_windows(is_unfamiliar, accumulator.hop)
        if is_sustained.mean() > _MAX_SUSTAINED_UNFAMILIAR_SHARE_IF_HEALTHY:
            novelty = max(novelty or 0, float(np.median(novelties[is_sustained])))
    status: Status = UNFAMILIAR if (novelty or 0) > modes.novelty_limit else DIAGNOSED
    if is_mostly_dead and not (has_sustained_fault and status == DIAGNOSED):
        status = NO_SIGNAL
    return _Decision(status, best, novelty, status == DIAGNOSED and healthy not in (None, best), overrides_healthy)


def _find_sustained_windows(has_state: NDArray[np.bool_], hop: float) -> NDArray[np.bool_]:
    """Return which windows have the state and lie in a segment in which it is sustained. `hop` is in window lengths."""
    step = min(hop, 1)  # overlapping windows are not independent, so a segment needs more of them
    span = min(max(_SEGMENT_SHARE * len(has_state) * step, _MIN_SEGMENT_SPAN), _MAX_SEGMENT_SPAN)
    length = round(span / step)
    required_count = math.ceil(_SUSTAINED_SHARE * length)
    if has_state.sum() < required_count:
        return np.zeros_like(has_state)

    def count_per_segment(flags: NDArray[np.bool_]) -> NDArray[np.intp]:
        totals = np.cumsum(flags)
        totals[length:] -= totals[:-length].copy()
        return totals

    is_segment_end = count_per_segment(has_state) >= required_count
    return has_state & (count_per_segment(is_segment_end[::-1])[::-1] > 0)


def _compute_novelty(accumulator: Accumulator, max_unfamiliar_share: float, skips_mixed_runs: bool) -> float | None:
    """Return a score that exceeds 1 if most runs do, or if more than `max_unfamiliar_share` of the windows do.

    `skips_mixed_runs` is for a recording with a healthy and a faulty part: the mean of a run across both fits no class.
    """
    quantiles, novelties, runs = [], accumulator.novelties, accumulator.run_novelties
    if skips_mixed_runs:
        runs = [scores[~is_mixed] for scores, is_mixed in zip(runs, accumulator.is_mixed_run, strict=True)]
    # Without a novelty model, only the windows outside the healthy level limits have a novelty.
    windows = [] if np.isnan(novelties).all() else [np.nan_to_num(novelties)]
    for arrays, level in ((windows, 1 - max_unfamiliar_share), (runs, 0.5)):
        if arrays and len(scores := np.sort(np.concatenate(arrays))):
            quantiles.append(float(scores[math.ceil(level * len(scores)) - 1]))
    return max(quantiles, default=None)


def _exclude_unfamiliar_sensor(
    modes: Modes, accumulator: Accumulator
) -> tuple[Accumulator, _Decision, tuple[str, ...]] | None:
    """Return the result without one unfamiliar sensor, and that sensor, if the other sensors find a fault."""
    if not accumulator.unfamiliar_windows:
        return None
    if not _find_sustained_windows(accumulator.novelties > modes.novelty_limit, accumulator.hop).any():
        return None
    student, windows = max(accumulator.unfamiliar_windows.items(), key=lambda item: len(item[1].indices))
    results, signals = windows.finish(), accumulator.get_example_signals(student, is_unfamiliar=True)
    decisions = {other: _decide_status(modes, result) for other, result in results.items()}
    familiar = {name for other in results if decisions[other].status == DIAGNOSED for name in other.sensors}
    if len(suspects := [name for name in student.sensors if name not in familiar]) != 1:
        return None
    other, _ = modes.choose_student(tuple(name for name in student.sensors if name in familiar))
    if other not in results or not _is_conclusive_fault(modes, results[other], decisions[other]):
        return None
    if not _has_calibrated_levels(modes, other, signals) or _is_swapped(modes, student, signals, suspects[0]):
        return None
    merged = accumulator.replace_unfamiliar_windows(student, results[other])
    decision = _decide_status(modes, merged)
    return (merged, decision, tuple(suspects)) if decision.is_fault and decision.best == decisions[other].best else None


def _is_conclusive_fault(modes: Modes, accumulator: Accumulator, decision: _Decision) -> bool:
    """Return whether `decision` is a fault with enough evidence to exclude a sensor that disagrees."""
    if not decision.is_fault or (decision.novelty or 0) > _MAX_FALLBACK_NOVELTY * modes.novelty_limit:
        return False
    votes, best = accumulator.diagnosed, decision.best
    fault_count = votes.counts.sum() - votes.counts[accumulator.healthy]
    return bool(
        votes.counts[best] >= _MIN_FALLBACK_AGREEMENT * fault_count
        and votes.guess_probabilities[best] >= _MIN_FALLBACK_CONFIDENCE * votes.counts[best]
    )


def _has_calibrated_levels(modes: Modes, student: Student, signals: Signals) -> bool:
    """Return whether each channel of `student` has a median level near its calibrated range in `signals`."""
    for sensor in (sensor for sensor in modes.manifest.sensors if sensor.name in student.sensors):
        for samples, (lowest, highest) in zip(signals[sensor.name], sensor.levels, strict=True):
            level = np.median(compute_level(samples.reshape(-1, modes.manifest.window))) * abs(
                modes.scales[sensor.name]
            )
            if highest and not lowest / _MAX_FALLBACK_LEVEL_FACTOR <= level <= highest * _MAX_FALLBACK_LEVEL_FACTOR:
                return False
    return True


def _is_swapped(modes: Modes, student: Student, signals: Signals, sensor: str) -> bool:
    """Return whether most windows in `signals` are familiar when `sensor` is swapped with another one."""
    window, samples = modes.manifest.window, signals[sensor]
    for name in (name for name in student.sensors if name != sensor and len(signals[name]) == len(samples)):
        records = student.run({**signals, name: samples, sensor: signals[name]}, window, samples.shape[1] // window)
        if np.median(records[:, NOVELTY]) <= modes.novelty_limit:
            return True
    return False


def _describe_decision(
    modes: Modes, accumulator: Accumulator, decision: _Decision, excluded: tuple[str, ...], unfamiliar_share: float
) -> list[str]:
    notes, signal_count, is_noted = [], accumulator.modes.total(), unfamiliar_share >= _MIN_NOTED_SHARE
    label = modes.manifest.classes[decision.best]
    if excluded:
        notes.append(
            f"{' and '.join(excluded)} is unfamiliar, so {label} was diagnosed without it. "
            f"{_explain_novelty(modes, accumulator, True)}"
        )
    elif decision.status == UNFAMILIAR:
        # If only the runs are unfamiliar, a few unfamiliar windows are not typical of the recording.
        notes.append(_explain_novelty(modes, accumulator, unfamiliar_share > MAX_UNFAMILIAR_SHARE_IF_HEALTHY))
    elif is_noted:
        notes.append(
            f"{unfamiliar_share:.0%} of the windows are unfamiliar. {_explain_novelty(modes, accumulator, True)}"
        )
    if decision.is_fault and decision.overrides_healthy:
        notes.append(
            f"{label} was found in {accumulator.diagnosed.counts[decision.best]:,} of {accumulator.windows:,} windows, "
            f"which overrides the {modes.manifest.healthy} ones."
        )
    if decision.status == NO_SIGNAL and signal_count:
        notes.insert(
            0, f"Only {signal_count:,} of {accumulator.windows:,} windows have a signal, so there is no diagnosis."
        )
    return notes


def _explain_novelty(modes: Modes, accumulator: Accumulator, from_unfamiliar_windows: bool) -> str:
    """Explain the first unfamiliar windows, or else the first run, of the most frequent mode that has examples."""
    students = (student for student, is_unfamiliar in accumulator.examples if is_unfamiliar == from_unfamiliar_windows)
    student = max(students, key=lambda student: accumulator.modes[student.mode])
    return explain_unfamiliar(modes, student, accumulator.get_example_signals(student, from_unfamiliar_windows))
