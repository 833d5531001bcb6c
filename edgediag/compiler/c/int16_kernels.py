"""Kernels of the int16 form, which `compiler/int16.py` describes. They use floats per channel, and not per value."""

import math
from functools import reduce
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from edgediag.compiler.c import layers, signals
from edgediag.compiler.c.code import CodeWriter, Index, format_address, format_float, format_offset, shift_index
from edgediag.compiler.c.int16_tiles import emit_dot_products, interleave_weights
from edgediag.compiler.c.layers import ColumnTile, ReductionAxis
from edgediag.compiler.c.layout import IN_INT16_SCRATCH, INT16_LOAD_WIDTH, Kernel, Layout
from edgediag.compiler.int16 import ZSCORE_NORM, Int16MatMul, Quantize, match_bias_relu_epilogue
from edgediag.compiler.memory import round_up
from edgediag.compiler.steps import Epilogue, View, ZScore
from edgediag.spec.model import Samples

MAX_UNROLLED_INPUTS = 64  # per iteration of a convolution's innermost loop
_INT16_MAX = 32767
_FRACTION_BITS = 7  # the extra precision that a layer's values keep until they are stored as int16
_MAX_OUTPUT = 32760 << _FRACTION_BITS  # the bound on a layer's outputs is scaled to this
_MIN_PEAK = 512  # keeps the multiplier that rescales a sum below one half


def _quantize_weights(weights: Samples, zscore_row_count: int) -> tuple[NDArray[np.int16], Samples, float]:
    """Quantize each row of `weights` with the finest scale at which its sums fit int32.

    Return the integers, the scale of each row, and the largest output per unit of the bound on the input.
    """
    exact, depth = weights.astype(np.float64), weights.shape[1]
    if zscore_row_count:  # by the Cauchy-Schwarz inequality
        norms = np.linalg.norm(exact, axis=1) * math.sqrt(zscore_row_count)
        max_norm = 0.98 * 2**31 / ZSCORE_NORM - math.sqrt(depth * zscore_row_count) / 2
    else:
        norms, max_norm = np.abs(exact).sum(axis=1), 2**31 / (_INT16_MAX + 1) - depth / 2
    scales = np.maximum(norms / max_norm, np.abs(exact).max(axis=1) / _INT16_MAX)
    integers = np.rint(exact / np.where(scales > 0, scales, 1)[:, None])
    if zscore_row_count:
        integer_norms = 1.02 * np.linalg.norm(integers, axis=1) * math.sqrt(zscore_row_count)
    else:
        integer_norms = np.abs(integers).sum(axis=1)
    return integers.astype(np.int16), scales.astype(np.float32), float((integer_norms * scales).max())


class _SumEmitter:
    """Emits a layer's int32 sums, tile by tile. Each is over runs of adjacent inputs, padded with zero weights."""

    def __init__(self, code: CodeWriter, step: Int16MatMul, weights: Samples, band_height: int) -> None:
        self._code, self._step = code, step
        weights, axes = layers.reorder_weights(weights, layers.list_reduction_axes(step))
        *self._outer_axes, run_axis = axes if axes[-1].input_stride == 1 else [*axes, ReductionAxis(1, 1, 1)]
        integers, scales, self.max_gain = _quantize_weights(weights, step.zscore_row_count)
        self._run_length = round_up(run_axis.length, INT16_LOAD_WIDTH)
        runs = integers.reshape(step.row_count, -1, run_axis.length)
        rows = np.pad(runs, ((0, 0), (0, 0), (0, self._run_length - run_axis.length))).reshape(step.row_count, -1)
        self._weights = code.declare_table("int16_weights", interleave_weights(rows, band_height))
        self.weight_scales, self._padded_depth = code.declare_table("weight_scales", scales), rows.shape[1]
        width_axis, column_stride = step.width_axis, step.source.column_stride
        self._position_stride = width_axis.stride * column_stride
        distances = [
            step.source.offset - width_axis.pad_before * column_stride,
            self._position_stride,
            step.height_axis.stride * width_axis.input_size * column_stride if step.is_image else 0,
            *(axis.input_stride for axis in self._outer_axes),
        ]
        self._is_word_aligned = not any(distance % 2 for distance in distances)

    def declare_band(self, first_row: Index) -> str:
        """Return a pointer to the weights of the band of rows that starts at `first_row`."""
        address = f"{self._weights} + {format_offset((first_row, self._padded_depth))}"
        return self._code.declare(address, "const aliased_int16 *", "band_weights")

    def emit_tile(self, band: str, row_count: int, tile: ColumnTile) -> list[list[str]]:
        """Return the variables that hold the tile's sums, by row and position."""
        code, axes, origin = self._code, self._outer_axes, layers.format_window_origin(self._step, tile)
        sums = [[code.declare("0", "int32_t", "sum") for _ in range(tile.width)] for _ in range(row_count)]
        max_unrolled = MAX_UNROLLED_INPUTS if self._step.column_count > 1 else 2 * INT16_LOAD_WIDTH
        run_counts = [math.prod(axis.length for axis in axes[index + 1 :]) for index in range(len(axes))]
        weight_strides = [run_count * row_count * self._run_length for run_count in run_counts]

        def emit_loops(indices: list[Index]) -> None:
            if len(indices) < len(axes):
                with code.open_loop("k", 0, axes[len(indices)].length) as index:
                    emit_loops([*indices, index])
                return
            weight_offset = format_offset(*zip(indices, weight_strides, strict=True))
            input_offset = format_offset(*zip(indices, (axis.input_stride for axis in axes), strict=True))
            emit_dot_products(
                code,
                sums,
                weight_address=f"{band} + {weight_offset}",
                input_address=f"{origin} + {input_offset}",
                length=self._run_length,
                position_stride=self._position_stride,
                is_word_aligned=self._is_word_aligned,
                max_unrolled=max_unrolled,
            )

        emit_loops([])
        return sums


def emit_matmul_kernel(code: CodeWriter, kernel: Kernel[Int16MatMul], layout: Layout) -> None:
    """Emit tiles of 2 channels by 2 positions, which fill a Cortex-M's registers, or of 1 by a wider pool width."""
    weights = layout.get_constant_values(kernel.step.weights)
    assert weights is not None
    step = layout.resolve_step(kernel.step, skip=kernel.step.weights)
    tile_width = max(layers.get_pool_multiple(step), 2)
    band_height = 2 if tile_width == 2 and step.column_count > 1 else 1
    sums = _SumEmitter(code, step, weights, band_height)
    input_scale = code.declare(code.load_scalar(step.source_scale, 0, 0), "float", "input_scale")
    input_peak = code.declare(code.load_scalar(step.source_scale, 1, 0), "float", "input_peak")
    biases = _get_integer_epilogue_biases(kernel.step, layout)
    integer_emitter = (
        None if biases is None else _IntegerEpilogueEmitter(code, step, sums, biases, input_scale, input_peak)
    )
    for first_row, row_count in code.iter_tiles("row", step.row_count, band_height):
        band, rows = sums.declare_band(first_row), [shift_index(first_row, index) for index in range(row_count)]
        if integer_emitter:
            integer_emitter.start_band(rows)
        else:
            float_emitter = layers.EpilogueEmitter(code, step, kernel.padded_targets, first_row, row_count)
            factors = [code.declare(f"{sums.weight_scales}[{row}] * {input_scale}") for row in rows]
        for tile in layers.iter_column_tiles(code, step.column_count, step.width_axis.output_size, tile_width):
            for row_index, row_sums in enumerate(sums.emit_tile(band, row_count, tile)):
                if integer_emitter:
                    integer_emitter.emit_tile(row_index, tile.first_column, row_sums)
                else:
                    values = [code.declare(f"(float){total} * {factors[row_index]}") for total in row_sums]
                    float_emitter.emit_tile(row_index, tile.first_column, values)
        (integer_emitter or float_emitter).store_row_reductions()
    if integer_emitter:
        integer_emitter.store_target_scale()


def _get_integer_epilogue_biases(step: Int16MatMul, layout: Layout) -> Samples | None:
    """Return the bias of each row, or None unless integer arithmetic can compute all of the step's epilogues."""
    matches = [match_bias_relu_epilogue(epilogue) for epilogue in step.epilogues]
    views = {match.bias for match in matches if match}
    if not all(matches) or len(views) != 1:
        return None
    values = np.zeros(1, np.float32) if (view := views.pop()) is None else layout.get_constant_values(view)
    return None if values is None else np.broadcast_to(values.ravel(), step.row_count)


class _IntegerEpilogueEmitter:
    """Emits max pooling, the bias, ReLU and the mean in int32. Pooling comes first, to leave fewer values."""

    def __init__(
        self, code: CodeWriter, step: Int16MatMul, sums: _SumEmitter, biases: Samples, input_scale: str, input_peak: str
    ) -> None:
        self._code, self._step = code, step
        self._weight_scales, self._biases = sums.weight_scales, code.declare_table("biases", biases)
        gain = format_float(sums.max_gain / _MAX_OUTPUT)
        max_bias = format_float(float(np.abs(biases).max() / _MAX_OUTPUT + 1e-30))
        self._scale = code.declare(f"{gain} * ({input_peak} * {input_scale}) + {max_bias}", "float", "scale")
        self._inverse_scale = code.declare(f"1.0f / {self._scale}", "float", "inverse_scale")
        self._scale_ratio = code.declare(f"{input_scale} * {self._inverse_scale}", "float", "scale_ratio")
        self._peak = code.declare("0", "int32_t", "peak")
        self._reducing_epilogues = [epilogue for epilogue in step.epilogues if epilogue.row_reduction]

    def start_band(self, rows: list[Index]) -> None:
        """Declare the multiplier, the bias and the accumulators of each of `rows`."""
        code, self._rows = self._code, rows
        self._multipliers, self._integer_biases = [], []
        for row in rows:
            multiplier = f"to_int32({self._weight_scales}[{row}] * {self._scale_ratio} * 4294967296.0f)"
            self._multipliers.append(code.declare(multiplier, "int32_t", "multiplier"))
            bias = f"to_int32({self._biases}[{row}] * {self._inverse_scale})"
            self._integer_biases.append(code.declare(bias, "int32_t", "bias"))
        # By row index, pool width and ReLU, so epilogues that differ only in their targets share an accumulator.
        self._accumulators: dict[tuple[int, int, bool], str] = {}
        for row_index in range(len(rows)):
            for epilogue in self._reducing_epilogues:
                fits_int32 = self._step.column_count // epilogue.pool_width * _MAX_OUTPUT < 2**31
                if (key := (row_index, *_get_pool_width_and_relu(epilogue))) not in self._accumulators:
                    self._accumulators[key] = code.declare("0", "int32_t" if fits_int32 else "int64_t", "total")

    def emit_tile(self, row_index: int, first_column: Index, sums: list[str]) -> None:
        """Apply the epilogues to `sums`, which are of adjacent columns in one of the band's rows."""
        code, multiplier, bias = self._code, self._multipliers[row_index], self._integer_biases[row_index]
        for pool_width, has_relu in dict.fromkeys(map(_get_pool_width_and_relu, self._step.epilogues)):
            targets = [
                epilogue.target
                for epilogue in self._step.epilogues
                if epilogue.target
                and not epilogue.row_reduction
                and _get_pool_width_and_relu(epilogue) == (pool_width, has_relu)
            ]
            is_constant = isinstance(first_column, int)
            column = int(first_column) // pool_width if is_constant else f"(size_t){first_column} / {pool_width}"
            for start, stop in pairwise(range(0, len(sums) + 1, pool_width)):
                value = f"rescale({reduce('max_int32({}, {})'.format, sums[start:stop])}, {multiplier}, {bias})"
                value = code.declare(f"max_int32({value}, 0)" if has_relu else value, "int32_t")
                if total := self._accumulators.get((row_index, pool_width, has_relu)):
                    code.emit(f"{total} += {value};")
                for target in targets:
                    self._store(
                        target, self._rows[row_index], shift_index(column, start // pool_width), value, has_relu
                    )

    def store_row_reductions(self) -> None:
        for row_index, row in enumerate(self._rows):
            for epilogue in self._reducing_epilogues:
                assert epilogue.target
                total = self._accumulators[(row_index, *_get_pool_width_and_relu(epilogue))]
                value = f"(float){total} * ({self._scale} * {format_float(epilogue.factor)})"
                self._code.store_scalar(epilogue.target, row, 0, value)

    def store_target_scale(self) -> None:
        if target := self._step.target_scale:
            peak = f"(float)max_int32(({self._peak} >> {_FRACTION_BITS}) + 1, {_MIN_PEAK})"
            _store_scale(self._code, target, f"{self._scale} * {format_float(1 << _FRACTION_BITS)}", peak)

    def _store(self, target: View, row: Index, column: Index, value: str, is_nonnegative: bool) -> None:
        if target.buffer == IN_INT16_SCRATCH:
            self._code.emit(f"{self._peak} |= {value if is_nonnegative else f'{value} ^ ({value} >> 31)'};")
            value = f"(int16_t)(({value} + {1 << _FRACTION_BITS - 1}) >> {_FRACTION_BITS})"
        else:
            value = f"(float){value} * {self._scale}"
        self._code.store_scalar(target, row, column, value)


def _get_pool_width_and_relu(epilogue: Epilogue) -> tuple[int, bool]:
    match = match_bias_relu_epilogue(epilogue)
    assert match
    return epilogue.pool_width, match.has_relu


def _store_scale(code: CodeWriter, target: View, scale: str, peak: str) -> None:
    code.store_scalar(target, 0, 0, scale)
    code.store_scalar(target, 1, 0, peak)


def emit_quantize_kernel(code: CodeWriter, kernel: Kernel[Quantize], layout: Layout) -> None:
    """Find the peak by comparing the magnitudes' bits. Those of NaN are the largest, so it propagates to the scale."""
    step = layout.resolve_step(kernel.step)
    source, target = step.source, step.epilogues[0].target
    assert target
    peak = code.declare("0x0d000000", "int32_t", "peak")  # 4e-31, whose reciprocal is finite
    with code.open_loop("x", 0, step.column_count) as column, code.open_loop("row", 0, step.row_count, unroll=2) as row:
        value = code.load_scalar(source, row, column)
        code.emit(f"{peak} = max_int32({peak}, (int32_t)(float_to_bits({value}) & 0x7fffffff));")
    scale = code.declare(f"bits_to_float((uint32_t){peak}) * {format_float(1 / _INT16_MAX)}", "float", "scale")
    inverse_scale = code.declare(f"1.0f / {scale}", "float", "inverse_scale")
    with code.open_loop("x", 0, step.column_count) as column, code.open_loop("row", 0, step.row_count, unroll=2) as row:
        code.store_scalar(target, row, column, f"to_int16({code.load_scalar(source, row, column)} * {inverse_scale})")
    _store_scale(code, step.target_scale, scale, format_float(_INT16_MAX))


def emit_zscore_kernel(code: CodeWriter, kernel: Kernel[ZScore], layout: Layout) -> None:
    """Emit exact integer sums if the samples are int16. A product may wrap around, since the final z-score fits."""
    if not code.int16_samples:
        signals.emit_zscore_kernel(code, kernel, layout)
        return
    step = layout.resolve_step(kernel.step)
    length = step.column_count
    with code.open_loop("row", 0, step.row_count) as row:
        samples = code.declare(format_address(step.source, row, 0), "const aliased_int16 *", "input")
        total, squares = code.declare("0", "int32_t", "total"), code.declare("0", "int64_t", "squares")
        with code.open_loop("x", 0, length, unroll=8) as column:
            code.emit(f"{total} += {samples}[{column}];")
            code.emit(f"{squares} += (int64_t){samples}[{column}] * {samples}[{column}];")
        numerator = f"uint64_to_float((uint64_t)({squares} * {length} - (int64_t){total} * {total}))"
        variance = f"{numerator} * {format_float(length**-2)} * scales[{row}] * scales[{row}]"
        inverse_level = code.declare(
            f"1.0f / vsqrt({variance} + {format_float(step.epsilon)})", "float", "inverse_level"
        )
        if step.inverse_levels:
            code.store_scalar(step.inverse_levels, row, 0, inverse_level)
        for epilogue in step.epilogues:
            assert epilogue.target and epilogue.expression.right
            factor = format_float(epilogue.expression.right.constant * 2**16)
            gain = code.declare(f"to_int32({inverse_level} * scales[{row}] * {factor})", "int32_t", "gain")
            shift = code.declare(f"0x8000 - (uint32_t)((int64_t){total} * {gain} / {length})", "uint32_t", "shift")
            with code.open_loop("x", 0, length, unroll=8) as column:
                value = f"(int16_t)(((uint32_t){samples}[{column}] * (uint32_t){gain} + {shift}) >> 16)"
                code.store_scalar(epilogue.target, row, column, value)
