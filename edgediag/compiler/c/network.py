"""Renders a plan as C: one function per kernel, and `network`, which calls them in order."""

from dataclasses import dataclass

from edgediag.compiler.c.code import CodeWriter, slice_row
from edgediag.compiler.c.layout import Kernel, Layout
from edgediag.compiler.c.machine import VectorUnit
from edgediag.compiler.c.operator_tables import FLOAT_OPERATORS, get_implementation
from edgediag.compiler.plan import Plan
from edgediag.compiler.steps import Capabilities, Step
from edgediag.spec.model import Samples

CAPABILITIES = Capabilities(
    "native", frozenset(FLOAT_OPERATORS), fused_pool_widths=(2, 3, 4, 8), max_fused_reduction_length=None
)
_MEMORY_PARAMETERS = "const float *RESTRICT weights, float *RESTRICT scratch"
_PARAMETERS = f"const float *const *samples, {_MEMORY_PARAMETERS}"
_INT16_PARAMETERS = f"const int16_t *const *samples, const float *scales, {_MEMORY_PARAMETERS}"


@dataclass(frozen=True)
class Network:
    """The C function `network(samples, weights, scratch)` takes a pointer per channel, and writes to `scratch`.

    The weights are separate from the code, so the build time does not grow with them. Both they and the scratch
    memory are fastest when aligned to 64 bytes.
    """

    code: str  # without the types and functions of `helpers.py`
    weights: Samples
    scratch_floats: int
    outputs: dict[str, int]  # each output's offset in the scratch memory, in floats
    table_bytes: int  # the size of the int16 weights, which are in the code
    auxiliary_inputs: dict[str, int]  # likewise the offset at which the caller writes each input, before each call


def render_network(plan: Plan, unit: VectorUnit, int16_samples: bool = False) -> Network:
    """Return the C code and the weights that compute `plan` on `unit`.

    `int16_samples` adds `network_of_int16(samples, scales, weights, scratch)`, and needs a `unit` of one lane.
    """
    layout = Layout(plan, unit.lanes, lambda step: get_implementation(step).lane_axis)
    functions = list(filter(None, dict.fromkeys(get_implementation(step).support_code for step in plan.steps)))
    calls, int16_calls, table_bytes = [], [], 0
    for index, kernel in enumerate(layout.kernels):
        step, body = kernel.step, _emit_kernel(CodeWriter(unit), kernel, layout)
        table_bytes += body.table_bytes
        functions.append(
            f"/* {type(step).__name__}: {step.row_count} channels at {step.column_count} positions */\n"
            f"NOINLINE void kernel{index}({_PARAMETERS}) {{\n    (void)samples, (void)weights;\n{body}\n}}\n"
        )
        calls.append(f"    kernel{index}(samples, weights, scratch);\n")
        if int16_samples and any(map(layout.reads_samples, kernel.steps)):
            body = _emit_kernel(CodeWriter(unit, int16_samples=True), kernel, layout)
            functions.append(
                f"NOINLINE void kernel{index}_of_int16({_INT16_PARAMETERS}) {{\n    (void)weights;\n{body}\n}}\n"
            )
            int16_calls.append(f"    kernel{index}_of_int16(samples, scales, weights, scratch);\n")
        else:
            int16_calls.append(f"    kernel{index}(NULL, weights, scratch);\n")
    functions.append(f"static void network({_PARAMETERS}) {{\n{''.join(calls)}}}\n")
    if int16_samples:
        functions.append(f"static void network_of_int16({_INT16_PARAMETERS}) {{\n{''.join(int16_calls)}}}\n")
    workspace_floats = max(get_implementation(step).count_workspace_floats(step, unit.lanes) for step in plan.steps)
    return Network(
        code="\n".join(functions),
        weights=layout.constants.to_array(),
        scratch_floats=layout.workspace_offset + (workspace_floats + unit.lanes if workspace_floats else 0),
        outputs=layout.output_offsets,
        table_bytes=table_bytes,
        auxiliary_inputs=layout.auxiliary_input_offsets,
    )


def _emit_kernel(code: CodeWriter, kernel: Kernel[Step], layout: Layout) -> CodeWriter:
    get_implementation(kernel.step).emit(code, kernel, layout)
    for margin in kernel.margins:
        with code.open_loop("row", 0, margin.row_count) as row:
            for column, lane_count in code.iter_tiles("x", margin.column_count, code.lanes):
                slice_row(code, row, column, lane_count).store(margin, "splat(0.0f)")
    return code
