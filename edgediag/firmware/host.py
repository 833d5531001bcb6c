"""Builds and runs the exported C on the host. In int16, its results are bit-identical to a microcontroller's."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgediag.backends.native.context import copy_aligned
from edgediag.backends.native.library import load_library_from_bytes
from edgediag.backends.native.toolchain import build_library
from edgediag.firmware.model import Firmware
from edgediag.firmware.runs import NAME, Records, make_record_dtype, render_c_files, render_harness, to_sample_array
from edgediag.spec.model import Samples

_RUN = """
#if defined(_WIN32)
__declspec(dllexport)
#endif
void run(int mode, int window_count, int window_bytes, const char *samples, const float *scales, float *scratch,
         run_record *record) {
    for (; window_count--; samples += window_bytes, record++) {
        record->result = predict(mode, samples, scales, scratch);
        copy_logits(mode, scratch, record);
    }
}
"""


class HostBuild:
    def __init__(self, firmware: Firmware) -> None:
        header, source = render_c_files(firmware).values()
        translation_unit = source.replace(f'#include "{NAME}.h"', header, 1) + render_harness(firmware) + _RUN
        self._firmware, self._library = (
            firmware,
            load_library_from_bytes(build_library(translation_unit, ["-ffp-contract=off"])),
        )

    def run(self, mode_index: int, windows: NDArray[Any], scales: Samples | None = None) -> Records:
        """Return a record for each of the (count, channels, window) `windows`, from the mode at `mode_index`.

        If `scales` has a factor per channel, the windows are passed as int16.
        """
        samples = to_sample_array(self._firmware, mode_index, windows, scales is not None)
        records = np.zeros(len(samples), make_record_dtype(self._firmware))
        scratch = copy_aligned(np.zeros(self._firmware.scratch_bytes // 4))
        arrays = samples, None if scales is None else copy_aligned(scales), scratch, records
        pointers = (None if array is None else array.ctypes.data_as(ctypes.c_void_p) for array in arrays)
        self._library.run(mode_index, len(samples), samples[:1].nbytes, *pointers)
        return records
