"""The C renderer's tables, for float32 and for int16: from each operator class to its emitter, costs and workspace."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic

from edgediag.compiler.c import int16_kernels, int16_sums, layers, recurrent, signals, spectra
from edgediag.compiler.c.code import CodeWriter
from edgediag.compiler.c.layout import Kernel, LaneAxis, Layout
from edgediag.compiler.c.machine import VectorUnit
from edgediag.compiler.int16 import Int16MatMul, Int16Sum, Int16ZScore, Quantize
from edgediag.compiler.steps import (
    GroupedConvolution,
    Gru,
    Lstm,
    MatMul,
    MelSpectrogram,
    Pointwise,
    Pooling,
    PowerSpectrum,
    Recurrence,
    SlidingWindow,
    Step,
    StepT,
    ZScore,
)


@dataclass(frozen=True)
class Implementation(Generic[StepT]):
    """The C implementation of one operator. The search chooses students by its estimates."""

    emit: Callable[[CodeWriter, Kernel[StepT], Layout], None]
    lane_axis: LaneAxis
    estimate_time: Callable[[StepT, VectorUnit], float]  # in vector operations
    estimate_code_bytes: Callable[[StepT], int]  # on a Cortex-M; fitted to GCC 12 at -O2, and rounded up
    estimate_stack_bytes: Callable[[StepT], int] = lambda step: 0
    # For a number of lanes, the scratch memory at `Layout.workspace_offset` that is used only while the step runs.
    count_workspace_floats: Callable[[StepT, int], int] = lambda step, lanes: 0
    support_code: str = ""  # the C functions that the kernel calls, emitted once per network


def _count_vectors(step: Step, unit: VectorUnit) -> float:
    return step.row_count * step.column_count / unit.lanes


def _emit_pointwise_kernel(code: CodeWriter, kernel: Kernel[Pointwise], layout: Layout) -> None:
    emit = layers.emit_pointwise_kernel if kernel.lanes_are_rows else signals.emit_pointwise_kernel
    emit(code, kernel, layout)


def _estimate_pointwise_time(step: Pointwise, unit: VectorUnit) -> float:
    operations = {node for epilogue in step.epilogues for node in epilogue.expression.walk() if node.left}
    return _count_vectors(step, unit) * max(len(operations), 1)


def _estimate_window_time(step: SlidingWindow, unit: VectorUnit) -> float:
    return 3 * math.ceil(step.row_count / unit.lanes) * step.column_count * step.depth


def _estimate_power_spectrum_time(step: PowerSpectrum, unit: VectorUnit) -> float:
    size = step.first_size * step.second_size
    return 5 * step.row_count * size * math.log2(size) / unit.lanes


def _estimate_mel_time(step: MelSpectrogram, unit: VectorUnit) -> float:
    size, frame_count = step.frame_axis.kernel_size, step.frame_axis.output_size
    return 8 * step.row_count * frame_count * size * math.log2(size) / unit.lanes


def _estimate_int16_matmul_code_bytes(step: Int16MatMul) -> int:
    unrolled_inputs = step.width_axis.kernel_size if step.zscore_row_count else step.depth
    return 300 if step.column_count == 1 else 500 + 13 * min(unrolled_inputs, int16_kernels.MAX_UNROLLED_INPUTS)


_RECURRENCE = Implementation[Recurrence](
    emit=recurrent.emit_recurrence_kernel,
    lane_axis="columns",
    estimate_time=lambda step, unit: _count_vectors(step, unit) * (8 * step.column_count + 150),
    estimate_code_bytes=lambda step: 1200,
    estimate_stack_bytes=lambda step: 12 * step.column_count,
)

FLOAT_OPERATORS: dict[type[Step], Implementation[Any]] = {
    Pointwise: Implementation[Pointwise](
        emit=_emit_pointwise_kernel,
        lane_axis="inputs",
        estimate_time=_estimate_pointwise_time,
        estimate_code_bytes=lambda step: 400 if step.has_row_reduction else 150,  # a reduction's loop is unrolled
    ),
    ZScore: Implementation[ZScore](
        emit=signals.emit_zscore_kernel,
        lane_axis="columns",
        estimate_time=lambda step, unit: 6 * _count_vectors(step, unit),
        estimate_code_bytes=lambda step: 1150,
    ),
    MatMul: Implementation[MatMul](
        emit=layers.emit_matmul_kernel,
        lane_axis="rows",
        estimate_time=layers.estimate_matmul_time,
        estimate_code_bytes=lambda step: 300 if step.column_count == 1 else 1700,
    ),
    GroupedConvolution: Implementation[GroupedConvolution](
        emit=layers.emit_grouped_convolution_kernel,
        lane_axis="rows",
        estimate_time=_estimate_window_time,
        estimate_code_bytes=lambda step: 300,
    ),
    Pooling: Implementation[Pooling](
        emit=layers.emit_pooling_kernel,
        lane_axis="rows",
        estimate_time=_estimate_window_time,
        estimate_code_bytes=lambda step: 300,
    ),
    PowerSpectrum: Implementation[PowerSpectrum](
        emit=spectra.emit_power_spectrum_kernel,
        lane_axis="columns",
        estimate_time=_estimate_power_spectrum_time,
        estimate_code_bytes=lambda step: 2500,
        count_workspace_floats=spectra.count_power_spectrum_workspace,
        support_code=spectra.FFT_SOURCE,
    ),
    MelSpectrogram: Implementation[MelSpectrogram](
        emit=spectra.emit_mel_kernel,
        lane_axis="columns",
        estimate_time=_estimate_mel_time,
        estimate_code_bytes=lambda step: 2000,
        count_workspace_floats=spectra.count_mel_workspace,
        support_code=spectra.FFT_SOURCE,
    ),
    Lstm: _RECURRENCE,
    Gru: _RECURRENCE,
}

# The operators that `int16.to_int16` puts into a plan.
INT16_OPERATORS: dict[type[Step], Implementation[Any]] = {
    Int16MatMul: replace(
        FLOAT_OPERATORS[MatMul],
        emit=int16_kernels.emit_matmul_kernel,
        estimate_code_bytes=_estimate_int16_matmul_code_bytes,
    ),
    Int16ZScore: replace(FLOAT_OPERATORS[ZScore], emit=int16_kernels.emit_zscore_kernel),
    Int16Sum: replace(FLOAT_OPERATORS[Pointwise], emit=int16_sums.emit_sum_kernel),
    Quantize: Implementation[Quantize](
        emit=int16_kernels.emit_quantize_kernel,
        lane_axis="rows",
        estimate_time=lambda step, unit: 3 * _count_vectors(step, unit),
        estimate_code_bytes=lambda step: 300,
    ),
}
_OPERATORS = FLOAT_OPERATORS | INT16_OPERATORS


def get_implementation(step: StepT) -> Implementation[StepT]:
    return _OPERATORS[type(step)]
