"""The kernel of an LSTM or a GRU in one direction. The lanes are hidden units, and the gates are in ONNX's order."""

from edgediag.compiler.c.code import CodeWriter, format_address, format_offset, shift_index, slice_row
from edgediag.compiler.c.layout import Kernel, Layout
from edgediag.compiler.memory import round_up
from edgediag.compiler.steps import Lstm, Recurrence


def emit_recurrence_kernel(code: CodeWriter, kernel: Kernel[Recurrence], layout: Layout) -> None:
    step = layout.resolve_step(kernel.step)
    weights, target, unit_count = step.weights, step.epilogues[0].target, step.column_count
    assert target
    is_lstm, padded_count = isinstance(step, Lstm), round_up(unit_count, code.lanes)
    gate_starts = range(0, weights.column_count, weights.column_count // (4 if is_lstm else 3))
    cells = f", cells[{padded_count}] = {{0}}" if is_lstm else ""
    code.emit(f"float states[2][{padded_count}] = {{{{0}}}}{cells};")
    with code.open_loop("time", 0, step.row_count) as time:
        row = format_offset((time, -1), (step.row_count - 1, 1)) if step.is_reversed else f"{time}"
        row = code.declare(row, "ptrdiff_t", "position")
        old_states, new_states = (code.declare(f"states[({time} + {lag}) % 2]", "float *", "state") for lag in (0, 1))
        for unit, lane_count in code.iter_tiles("unit", unit_count, code.lanes):
            gate_columns = [shift_index(unit, start) for start in gate_starts]
            biases = (f"load({format_address(weights, unit_count, column)})" for column in gate_columns)
            sums = [code.declare(bias, prefix="sum") for bias in biases]
            with code.open_loop("k", 0, unit_count, unroll=2) as k:
                for total, column in zip(sums, gate_columns, strict=True):
                    code.emit(f"{total} += load({format_address(weights, k, column)}) * splat({old_states}[{k}]);")
            inputs = [
                code.declare(slice_row(code, row, column, lane_count).load(step.source)) for column in gate_columns
            ]
            gates = [f"vsigmoid({inputs[index]} + {sums[index]})" for index in range(3)]
            if is_lstm:
                input_gate, output_gate, forget_gate = gates
                candidate = f"vtanh({inputs[3]} + {sums[3]})"
                cell = code.declare(f"{forget_gate} * load(cells + {unit}) + {input_gate} * {candidate}")
                code.emit(f"store(cells + {unit}, {cell});")
                state = code.declare(f"{output_gate} * vtanh({cell})")
            else:
                update_gate, reset_gate = gates[:2]
                candidate = code.declare(f"vtanh({inputs[2]} + {reset_gate} * {sums[2]})")
                state = code.declare(f"{candidate} + {update_gate} * (load({old_states} + {unit}) - {candidate})")
            code.emit(f"store({new_states} + {unit}, {state});")
            slice_row(code, row, unit, lane_count).store(target, state)
