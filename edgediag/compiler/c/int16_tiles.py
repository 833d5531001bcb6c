"""The innermost loop of an int16 layer, for Helium, for the DSP instructions and in plain C.

The first two are assembly, since GCC 12 spends a third of the instructions of the same loop in C on addresses.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgediag.compiler.c.code import CodeWriter
from edgediag.compiler.c.layout import INT16_LOAD_WIDTH

_MAX_POSITIONS = 4  # per loop, limited by the number of registers
_MAX_LOAD_OFFSET_BYTES = 254  # the largest immediate offset of a Helium load


class _AssemblyBlock(NamedTuple):
    instructions: list[str]
    input_count: int  # the number of inputs per position that the instructions consume
    sum_constraint: str
    clobbered_registers: tuple[str, ...]


def interleave_weights(rows: NDArray[np.int16], band_height: int) -> NDArray[np.int16]:
    """Return the weights in the order that the loop reads them: in bands of rows, interleaved in pairs of values."""
    starts = range(0, len(rows), band_height)
    bands = (rows[start : start + band_height].reshape(-1, rows.shape[1] // 2, 2) for start in starts)
    return np.concatenate([band.transpose(1, 0, 2).ravel() for band in bands])


def emit_dot_products(
    code: CodeWriter,
    sums: list[list[str]],
    weight_address: str,
    input_address: str,
    length: int,
    position_stride: int,
    is_word_aligned: bool,
    max_unrolled: int,
) -> None:
    """Add the dot product of `length` adjacent inputs and a row's weights to each `sums[row][position]`.

    `is_word_aligned` applies to each position's first input. An iteration handles at most `max_unrolled` inputs.
    """
    unrolled = max(
        count for count in range(INT16_LOAD_WIDTH, max_unrolled + 1, INT16_LOAD_WIDTH) if length % count == 0
    )
    group_size = min(_MAX_POSITIONS, _MAX_LOAD_OFFSET_BYTES // max(2 * position_stride, 1) + 1)
    for start in range(0, len(sums[0]), group_size):
        group_sums = [row_sums[start : start + group_size] for row_sums in sums]
        weights = code.declare(weight_address, "const aliased_int16 *", "w")
        inputs = code.declare(f"{input_address} + {start * position_stride}", "const aliased_int16 *", "input")
        with code.open_loop("k", 0, length, unrolled):
            code.emit("#if HAS_HELIUM")
            _emit_assembly(
                code, _build_helium_block(group_sums, position_stride), unrolled, group_sums, weights, inputs
            )
            code.emit("#elif HAS_DSP" + ("" if is_word_aligned else " && defined(__ARM_FEATURE_UNALIGNED)"))
            dsp_block = _build_dsp_block(group_sums, position_stride, is_word_aligned)
            _emit_assembly(code, dsp_block, unrolled, group_sums, weights, inputs)
            code.emit("#else")
            _emit_portable_loop(code, position_stride, unrolled, group_sums, weights, inputs)
            code.emit("#endif")


def _build_helium_block(sums: list[list[str]], position_stride: int) -> _AssemblyBlock:
    lines = ["vld20.32 {q0, q1}, [%[w]]", "vld21.32 {q0, q1}, [%[w]]!"] if sums[1:] else ["vldrh.16 q0, [%[w]], #16"]
    for position in reversed(range(len(sums[0]))):
        offset = 2 * position * position_stride
        lines.append(f"vldrh.16 q2, [%[x], #{offset}]" if position else "vldrh.16 q2, [%[x]], #16")
        lines += [f"vmlava.s16 %[{row_sums[position]}], q{row}, q2" for row, row_sums in enumerate(sums)]
    return _AssemblyBlock(lines, 8, "Te", ("q0", "q1", "q2"))


def _build_dsp_block(sums: list[list[str]], position_stride: int, is_word_aligned: bool) -> _AssemblyBlock:
    lines = [f"ldmia %[w]!, {{r2-r{1 + 2 * len(sums)}}}"]
    for position in reversed(range(len(sums[0]))):
        offset = 2 * position * position_stride
        if is_word_aligned:
            lines.append(f"ldrd r8, r12, [%[x], #{offset}]" if position else "ldrd r8, r12, [%[x]], #8")
        else:
            lines.append(f"ldr r12, [%[x], #{offset + 4}]")
            lines.append(f"ldr r8, [%[x], #{offset}]" if position else "ldr r8, [%[x]], #8")
        for pair, input_register in enumerate(("r8", "r12")):
            for row, row_sums in enumerate(sums):
                total = row_sums[position]
                lines.append(f"smlad %[{total}], r{2 + pair * len(sums) + row}, {input_register}, %[{total}]")
    return _AssemblyBlock(lines, 4, "r", ("r2", "r3", "r4", "r5", "r8", "r12"))


def _emit_assembly(
    code: CodeWriter, block: _AssemblyBlock, input_count: int, sums: list[list[str]], weights: str, inputs: str
) -> None:
    """Repeat `block` for `input_count` inputs. It is repeated as text, from which GCC estimates branch distances."""
    operands = [f'[{total}] "+{block.sum_constraint}"({total})' for row_sums in sums for total in row_sums]
    operands += [f'[w] "+r"({weights})', f'[x] "+r"({inputs})']
    code.emit("#define LOOP_BODY \\")
    for line_number, instruction in enumerate(block.instructions, 1):
        code.emit(f'    "{instruction}\\n"' + " \\" * (line_number < len(block.instructions)))
    clobbers = ", ".join(f'"{register}"' for register in (*block.clobbered_registers, "memory"))
    code.emit(f"__asm__({' '.join(['LOOP_BODY'] * (input_count // block.input_count))}")
    code.emit(f"    : {', '.join(operands)} : : {clobbers});")
    code.emit("#undef LOOP_BODY")


def _emit_portable_loop(
    code: CodeWriter, position_stride: int, input_count: int, sums: list[list[str]], weights: str, inputs: str
) -> None:
    increments = f"pair++, {weights} += {2 * len(sums)}, {inputs} += 2"
    with code.open_block(f"for (int pair = 0; pair < {input_count // 2}; {increments})"):
        for row, row_sums in enumerate(sums):
            for position, total in enumerate(row_sums):
                products = (
                    f"(uint32_t)({weights}[{2 * row + index}] * {inputs}[{position * position_stride + index}])"
                    for index in range(2)
                )
                code.emit(f"{total} = (int32_t)((uint32_t){total} + {' + '.join(products)});")
