"""The harness that calls the exported functions, shared by the host build and the emulator, and its result records."""

from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgediag.firmware import auxiliary
from edgediag.firmware.header import list_predict_functions, render_header
from edgediag.firmware.model import Firmware
from edgediag.firmware.source import render_source
from edgediag.spec.model import LOGITS

NAME = "model"
Records = NDArray[Any]

_HARNESS = Template("""
typedef struct { model_result result; float logits[MODEL_CLASSES]; uint32_t ticks; } run_record;
$auxiliary_values
/* `samples` are floats if `scales` is NULL, and int16 otherwise. */
static model_result predict(int mode, const void *samples, const float *scales, void *scratch) {
    switch (2 * mode + (scales != 0)) {
$cases
    }
}

static void copy_logits(int mode, const float *scratch, run_record *record) {
    static const int offsets[] = {$logit_offsets};
    for (int index = 0; index < MODEL_CLASSES; index++) record->logits[index] = scratch[offsets[mode] + index];
}
""")


def render_c_files(firmware: Firmware, name: str = NAME) -> dict[str, str]:
    """Return the text of the header and of the source file, by file name."""
    return {f"{name}.h": render_header(firmware, name), f"{name}.c": render_source(firmware, name)}


def render_harness(firmware: Firmware) -> str:
    """Return the C that calls a mode's predict function by index. It passes the self-test's auxiliary values."""
    inputs = firmware.auxiliary_inputs
    last_arguments = "&harness_auxiliary_values, scratch" if inputs else "scratch"
    calls = [
        call
        for float_function, int16_function in list_predict_functions(firmware, NAME)
        for call in (
            f"{float_function}(samples, {last_arguments})",
            f"{int16_function}(samples, scales, {last_arguments})",
        )
    ]
    cases = (f"    {f'case {index}' if index else 'default'}: return {call};" for index, call in enumerate(calls))
    logit_offsets = (str(mode.network.outputs[LOGITS]) for mode in firmware.modes)
    return _HARNESS.substitute(
        auxiliary_values=auxiliary.render_probe_values(inputs, NAME, "harness_auxiliary_values"),
        cases="\n".join(cases),
        logit_offsets=", ".join(logit_offsets),
    )


def make_record_dtype(firmware: Firmware) -> np.dtype[Any]:
    """Return the dtype of the C struct `run_record`. The emulator converts its `ticks` to `instructions`."""
    result_fields = [(name, "i4") for name in ("status", "label", "guess")] + [("confidence", "f4"), ("novelty", "f4")]
    return np.dtype(
        [*result_fields, ("other_units", "u4"), ("logits", "f4", (len(firmware.classes),)), ("instructions", "u4")]
    )


def to_sample_array(firmware: Firmware, mode_index: int, windows: NDArray[Any], has_scales: bool) -> NDArray[Any]:
    """Return `windows` as a contiguous array, of int16 if `has_scales` and of float32 otherwise."""
    if windows.shape[1:] != (expected := (firmware.modes[mode_index].channel_count, firmware.window)):
        raise ValueError(f"Each window has the shape {windows.shape[1:]}, expected {expected}.")
    return np.ascontiguousarray(windows, np.int16 if has_scales else np.float32)
