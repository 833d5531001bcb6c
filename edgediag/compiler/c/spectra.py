"""Kernels for spectra. Each lane of a vector holds a separate transform, so no butterfly needs a shuffle."""

import numpy as np

from edgediag.compiler.c.code import CodeWriter, Index, format_offset, shift_index, slice_row
from edgediag.compiler.c.layout import IN_SCRATCH, IN_WEIGHTS, Kernel, Layout
from edgediag.compiler.steps import MelSpectrogram, PowerSpectrum, View, make_row_major_view

# A complex vector is a vector of real parts followed by one of imaginary parts. `roots` holds exp(-2 pi i k / size) for
# each k, as (real, imaginary) pairs.
FFT_SOURCE = """
#define REAL(array, index) ((array) + 2 * LANES * (index))
#define IMAG(array, index) (REAL(array, index) + LANES)

INLINE void store_twiddled(float *target, vec real, vec imag, const float *root) {
    store(target, real * root[0] - imag * root[1]);
    store(target + LANES, real * root[1] + imag * root[0]);
}

/* A mixed-radix Stockham FFT of x, with y as workspace. Returns whichever of them holds the result. */
NOINLINE float *fft(float *x, float *y, ptrdiff_t size, const float *roots) {
    for (ptrdiff_t n = size, s = 1; n > 1;) {
        ptrdiff_t radix = n % 4 ? 2 : 4;
        while (n % radix) radix++;
        ptrdiff_t m = n / radix, spacing = s * m;
        for (ptrdiff_t p = 0; p < m; p++) {
            for (ptrdiff_t q = 0; q < s; q++) {
                const float *in = REAL(x, q + s * p);
                float *out = REAL(y, q + s * radix * p);
                vec ar = load(in), ai = load(in + LANES), br = load(REAL(in, spacing)), bi = load(IMAG(in, spacing));
                if (radix == 4) {
                    vec cr = load(REAL(in, 2 * spacing)), ci = load(IMAG(in, 2 * spacing));
                    vec dr = load(REAL(in, 3 * spacing)), di = load(IMAG(in, 3 * spacing));
                    store(out, (ar + cr) + (br + dr));
                    store(out + LANES, (ai + ci) + (bi + di));
                    store_twiddled(REAL(out, s), (ar - cr) + (bi - di), (ai - ci) - (br - dr), roots + 2 * s * p);
                    store_twiddled(REAL(out, 2 * s), (ar + cr) - (br + dr), (ai + ci) - (bi + di), roots + 4 * s * p);
                    store_twiddled(REAL(out, 3 * s), (ar - cr) - (bi - di), (ai - ci) + (br - dr), roots + 6 * s * p);
                } else if (radix == 2) {
                    store(out, ar + br);
                    store(out + LANES, ai + bi);
                    store_twiddled(REAL(out, s), ar - br, ai - bi, roots + 2 * s * p);
                } else {
                    for (ptrdiff_t k = 0; k < radix; k++) {
                        vec real = ar, imag = ai;
                        for (ptrdiff_t j = 1, exponent = k; j < radix;
                             j++, exponent += exponent + k < radix ? k : k - radix) {
                            const float *root = roots + 2 * spacing * exponent;
                            vec jr = load(REAL(in, j * spacing)), ji = load(IMAG(in, j * spacing));
                            real += jr * root[0] - ji * root[1];
                            imag += jr * root[1] + ji * root[0];
                        }
                        store_twiddled(REAL(out, k * s), real, imag, roots + 2 * k * s * p);
                    }
                }
            }
        }
        float *output = y;
        y = x;
        x = output;
        n = m;
        s *= radix;
    }
    return x;
}

INLINE vec compute_power(const float *complex_vector) {
    vec real = load(complex_vector), imag = load(complex_vector + LANES);
    return real * real + imag * imag;
}
"""
_COMPONENTS = "REAL", "IMAG"


def _count_fft_floats(size: int, lanes: int) -> int:
    """Return the size of the FFT's two arrays of complex vectors, which are at the start of the workspace."""
    return 4 * lanes * size


def count_power_spectrum_workspace(step: PowerSpectrum, lanes: int) -> int:
    return _count_fft_floats(max(step.first_size, step.second_size), lanes) + 2 * step.first_size * step.second_size


def count_mel_workspace(step: MelSpectrogram, lanes: int) -> int:
    frame_axis = step.frame_axis
    return _count_fft_floats(frame_axis.kernel_size, lanes) + frame_axis.input_size + 2 * frame_axis.pad_before


def _store_fft_input(code: CodeWriter, layout: Layout, index: Index, real: str, imag: str = "splat(0.0f)") -> None:
    for component, value in zip(_COMPONENTS, (real, imag), strict=True):
        code.emit(f"store({component}(scratch + {layout.workspace_offset}, {index}), {value});")


def _emit_fft(code: CodeWriter, layout: Layout, size: int) -> str:
    """Transform the `size` complex vectors at the start of the workspace, and return a pointer to the spectrum."""
    angles, workspace = -2 * np.pi * np.arange(size) / size, layout.workspace_offset
    roots = layout.constants.add(np.stack([np.cos(angles), np.sin(angles)], axis=1))
    arguments = f"scratch + {workspace}, scratch + {workspace + 2 * size * code.lanes}, {size}, weights + {roots}"
    return code.declare(f"fft({arguments})", "float *", "spectrum")


def _emit_transpose(code: CodeWriter, rows: list[str]) -> list[str]:
    """Transpose a square of vectors by swapping blocks of doubling size across the diagonal. Missing rows are zero."""
    rows, distance = rows + ["splat(0.0f)"] * (code.lanes - len(rows)), 1
    while distance < code.lanes:
        pairs = ((index & distance, rows[index & ~distance], rows[index | distance]) for index in range(code.lanes))
        rows = [
            code.declare(f"{'interleave_odd' if is_odd else 'interleave_even'}{distance}({x}, {y})")
            for is_odd, x, y in pairs
        ]
        distance *= 2
    return rows


def emit_power_spectrum_kernel(code: CodeWriter, kernel: Kernel[PowerSpectrum], layout: Layout) -> None:
    """Emit a four-step FFT. Each signal is a matrix, which is transformed by column, twiddled, and then by row."""
    step = layout.resolve_step(kernel.step)
    height, width = step.first_size, step.second_size
    twiddles = np.exp(-2j * np.pi / (height * width) * np.outer(np.arange(height), np.arange(width))) / 2
    twiddle_views = [
        make_row_major_view(IN_WEIGHTS, height, width, layout.constants.add(component))
        for component in (twiddles.real, twiddles.imag)
    ]
    start = layout.workspace_offset + _count_fft_floats(max(height, width), code.lanes)
    intermediates = [make_row_major_view(IN_SCRATCH, height, width, start + index * height * width) for index in (0, 1)]
    with code.open_loop("row", 0, step.row_count) as row:
        _emit_column_ffts(code, layout, step, row, twiddle_views, intermediates)
        _emit_row_ffts(code, layout, step, row, intermediates)


def _emit_column_ffts(
    code: CodeWriter, layout: Layout, step: PowerSpectrum, row: Index, twiddles: list[View], outputs: list[View]
) -> None:
    """Write the twiddled spectra of the columns to `outputs`. It and `twiddles` are (real, imaginary) pairs.

    The samples are real, so each FFT takes two vectors of columns: one as its real and one as its imaginary input.
    """
    height, width = step.first_size, step.second_size
    for first_column, column_count in code.iter_tiles("x", width, 2 * code.lanes):
        vectors = [
            (shift_index(first_column, start), min(code.lanes, column_count - start))
            for start in range(0, column_count, code.lanes)
        ]
        with code.open_loop("i", 0, height) as i:
            inputs = (
                slice_row(code, row, format_offset((i, width), (column, 1)), lane_count).load(step.source)
                for column, lane_count in vectors
            )
            _store_fft_input(code, layout, i, *inputs)
        spectrum = _emit_fft(code, layout, height)
        with code.open_loop("i", 0, height) as i:
            mirror = code.declare(f"{i} ? {height} - {i} : 0", "ptrdiff_t", "mirror")
            real, imag, mirror_real, mirror_imag = (
                code.declare(f"load({component}({spectrum}, {index}))")
                for index in (i, mirror)
                for component in _COMPONENTS
            )
            # Twice the spectrum of each input. The twiddle factors include the factor of one half.
            spectra = (
                (f"{real} + {mirror_real}", f"{imag} - {mirror_imag}"),
                (f"{imag} + {mirror_imag}", f"{mirror_real} - {real}"),
            )
            for (column, lane_count), components in zip(vectors, spectra, strict=False):
                vector, (real, imag) = slice_row(code, i, column, lane_count), map(code.declare, components)
                cosine, sine = (code.declare(vector.load(view)) for view in twiddles)
                vector.store(outputs[0], f"{real} * {cosine} - {imag} * {sine}")
                vector.store(outputs[1], f"{real} * {sine} + {imag} * {cosine}")


def _emit_row_ffts(code: CodeWriter, layout: Layout, step: PowerSpectrum, row: Index, inputs: list[View]) -> None:
    """Transform the rows of the (real, imaginary) pair `inputs`, and store the power at each frequency."""
    (epilogue,), height, width = step.epilogues, step.first_size, step.second_size
    assert epilogue.target
    for first_row, row_count in code.iter_tiles("k", height, code.lanes):
        for j, column_count in code.iter_tiles("j", width, code.lanes):
            for component, view in zip(_COMPONENTS, inputs, strict=True):
                slices = (slice_row(code, shift_index(first_row, index), j, column_count) for index in range(row_count))
                columns = _emit_transpose(code, [code.declare(vector.load(view)) for vector in slices])
                for index, column in enumerate(columns[:column_count]):
                    address = f"{component}(scratch + {layout.workspace_offset}, {shift_index(j, index)})"
                    code.emit(f"store({address}, {column});")
        spectrum = _emit_fft(code, layout, width)
        with code.open_loop("j", 0, step.column_count // height) as j:
            vector = slice_row(code, row, format_offset((j, height), (first_row, 1)), row_count)
            power = code.declare(f"compute_power(REAL({spectrum}, {j}))")
            vector.store(epilogue.target, vector.evaluate(epilogue.expression, power))


def emit_mel_kernel(code: CodeWriter, kernel: Kernel[MelSpectrogram], layout: Layout) -> None:
    """Emit a mel spectrogram with one frame per lane. Each filter reads only the bins where it is not zero."""
    filters = layout.get_constant_values(kernel.step.filters)
    step = layout.resolve_step(kernel.step, skip=kernel.step.filters)
    frame_axis, target = step.frame_axis, step.epilogues[0].target
    assert filters is not None and target
    length, padding, frame_size = frame_axis.input_size, frame_axis.pad_before, frame_axis.kernel_size
    spans = [(int(bins[0]), int(bins[-1]) + 1) if bins.size else (0, 0) for bins in map(np.flatnonzero, filters)]
    packed_filters = np.concatenate(
        [weights[start:stop] for weights, (start, stop) in zip(filters, spans, strict=True)]
    )
    filter_offset = layout.constants.add(packed_filters)
    code.emit(f"static const int32_t spans[][2] = {{{', '.join(f'{{{start}, {stop}}}' for start, stop in spans)}}};")
    padded_offset = layout.workspace_offset + _count_fft_floats(frame_size, code.lanes)
    padded = make_row_major_view(IN_SCRATCH, 1, length + 2 * padding, padded_offset)
    frames = View(IN_SCRATCH, padded_offset, frame_size, frame_axis.output_size, 1, frame_axis.stride)
    with code.open_loop("row", 0, step.row_count) as row:
        for column, lane_count in code.iter_tiles("x", length, code.lanes):
            value = slice_row(code, row, column, lane_count).load(step.source)
            slice_row(code, 0, shift_index(column, padding), lane_count).store(padded, value)
        with code.open_loop("i", 1, padding + 1) as i:
            for edge, direction in ((padding, -1), (padding + length - 1, 1)):
                outside, inside = (format_offset((i, sign), (edge, 1)) for sign in (direction, -direction))
                value = code.load_scalar(padded, 0, inside) if step.pads_by_reflection else "0.0f"
                code.store_scalar(padded, 0, outside, value)
        for frame, lane_count in code.iter_tiles("frame", frame_axis.output_size, code.lanes):
            with code.open_loop("i", 0, frame_size) as i:
                value = slice_row(code, i, frame, lane_count).load(frames)
                _store_fft_input(code, layout, i, f"{value} * {code.load_scalar(step.taper, 0, i)}")
            spectrum = _emit_fft(code, layout, frame_size)
            weight = code.declare(f"weights + {filter_offset}", "const float *", "weight")
            with code.open_loop("band", 0, len(filters)) as band:
                total = code.declare("splat(0.0f)", prefix="sum")
                with code.open_block(f"for (ptrdiff_t k = spans[{band}][0]; k < spans[{band}][1]; k++)"):
                    code.emit(f"{total} += compute_power(REAL({spectrum}, k)) * *{weight}++;")
                output_column = format_offset((band, frame_axis.output_size), (frame, 1))
                slice_row(code, row, output_column, lane_count).store(target, total)
