"""Renders the C for a bundle's auxiliary inputs. Each function returns an empty string if `inputs` is empty.

`name` is the prefix of the public symbols.
"""

from collections.abc import Sequence
from string import Template

import numpy as np

from edgediag.compiler.c.code import format_initializer, format_short_float
from edgediag.firmware.names import make_field_names
from edgediag.runtime.auxiliary import get_default_auxiliary
from edgediag.spec.model import AuxiliaryInput

_STRUCT = Template("""
/* The model's inputs besides the samples. If any value is not finite, the status is ${NAME}_NO_SIGNAL. */
typedef struct {
$fields
} ${name}_auxiliary_inputs;
""")

# All modes share this code. In a mode's own code, a field named like one of its tables would get the mode's suffix.
_WRITER = Template("""
static int copy_finite_values(const float *values, ptrdiff_t count, int32_t offset, float *scratch) {
    for (ptrdiff_t index = 0; index < count; index++) {
        if (!(vabs(values[index]) < INFINITY)) return 0;
        if (offset >= 0) scratch[offset + index] = values[index];
    }
    return 1;
}

/* Copies each input to its offset in `scratch`, which is -1 for an input that the mode does not read.
   Returns whether every value is finite. */
static int write_auxiliary_values(const ${name}_auxiliary_inputs *auxiliary, const int32_t *offsets, float *scratch) {
    return $copies;
}
""")


def render_struct(inputs: Sequence[AuxiliaryInput], name: str) -> str:
    """Return the header's definition of NAME_auxiliary_inputs, with a float or a float array per input."""
    if not inputs:
        return ""
    lines = []
    for spec, field in zip(inputs, make_field_names(spec.name for spec in inputs), strict=True):
        dimension = f"[{spec.size}]" if spec.size > 1 else ""
        comment = (
            "" if spec.default is None else f"  /* default: {', '.join(f'{value:g}' for value in spec.default)} */"
        )
        lines.append(f"    float {field}{dimension};{comment}")
    return _STRUCT.substitute(name=name, NAME=name.upper(), fields="\n".join(lines))


def render_parameter(inputs: Sequence[AuxiliaryInput], name: str) -> str:
    """Return the predict functions' parameter `auxiliary`, with a trailing comma."""
    return f"const {name}_auxiliary_inputs *auxiliary, " if inputs else ""


def render_argument(inputs: Sequence[AuxiliaryInput]) -> str:
    """Return the argument that forwards the parameter `auxiliary`, with a trailing comma."""
    return "auxiliary, " if inputs else ""


def render_writer(inputs: Sequence[AuxiliaryInput], name: str) -> str:
    """Return the definition of `write_auxiliary_values`, which must run before each call of a network."""
    if not inputs:
        return ""
    copies = []
    for index, (spec, field) in enumerate(zip(inputs, make_field_names(spec.name for spec in inputs), strict=True)):
        pointer = f"auxiliary->{field}" if spec.size > 1 else f"&auxiliary->{field}"
        copies.append(f"copy_finite_values({pointer}, {spec.size}, offsets[{index}], scratch)")
    return _WRITER.substitute(name=name, copies="\n        && ".join(copies))


def render_probe_values(inputs: Sequence[AuxiliaryInput], name: str, variable: str) -> str:
    """Return the definition of the constant struct `variable`, with each input's default, or ones if it has none."""
    if not inputs:
        return ""
    defaults, initializers = get_default_auxiliary(inputs), []
    for spec in inputs:
        literals = [format_short_float(value) for value in defaults.get(spec.name, np.ones(spec.size)).tolist()]
        initializers.append(format_initializer(literals) if spec.size > 1 else literals[0])
    return f"\nstatic const {name}_auxiliary_inputs {variable} = {{{', '.join(initializers)}}};\n"
