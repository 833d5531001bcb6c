"""Runs the exported C in QEMU and counts its instructions. An instruction count is not a board's cycle count."""

from collections.abc import Sequence
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgediag.firmware.arm import EMULATOR, ArmBuild, require_tools, run_tool
from edgediag.firmware.runs import Records, make_record_dtype, render_harness, to_sample_array
from edgediag.spec.model import Samples

_ICOUNT_SHIFT = 6  # an instruction advances QEMU's clock by 2^6 ns, which is more than a tick of SysTick

# QEMU loads each section at its address, so nothing has to be copied or cleared at the start.
_LINKER_SCRIPT = Template("""ENTRY(start)
SECTIONS {
    .vectors 0 : { KEEP(*(.vectors)) }
    .text $memory : { *(.text*) *(.rodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    .data : { *(.data*) }
    .bss : { *(.bss*) *(COMMON) }
    stack_top = ALIGN(64) + 0x100000;
}
""")

# The runtime for `main`: start-up code, file I/O by semihosting, and a SysTick timer.
_BARE_METAL = """#include <stdint.h>
#include <string.h>
#define REGISTER(address) (*(volatile uint32_t *)(address))
enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, READ_MODE = 1, WRITE_MODE = 5 };

static int call_host(int operation, const void *argument) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}
/* For READ and WRITE, returns the number of bytes that were not transferred. */
static int transfer(int operation, uintptr_t handle, const void *buffer, uintptr_t size) {
    uintptr_t arguments[] = {handle, (uintptr_t)buffer, size};
    return call_host(operation, arguments);
}
static int open_file(const char *name, int mode) {
    uintptr_t arguments[] = {(uintptr_t)name, mode, strlen(name)};
    return call_host(OPEN, arguments);
}

static volatile uint32_t wrap_count;
static void count_wrap(void) { wrap_count++; }
static inline void start_clock(void) { wrap_count = 0; REGISTER(0xE000E018) = 0; }
static inline uint32_t read_clock(void) { return (0u - REGISTER(0xE000E018)) % 0x1000000 + (wrap_count << 24); }

int main(void);
static void exit_on_fault(void) { call_host(EXIT, 0); }
void start(void) {
    REGISTER(0xE000ED88) |= 0xf << 20;  /* enable the FPU and Helium */
    __asm__ volatile("dsb; isb");
    REGISTER(0xE000E014) = 0xffffff;
    REGISTER(0xE000E010) = 7;
    call_host(EXIT, (void *)(main() ? 0 : 0x20026));
}
extern char stack_top[];
__attribute__((section(".vectors"), used))
static const void *const vectors[16] = {stack_top, start, exit_on_fault, exit_on_fault, [15] = count_wrap};
"""

_MAIN = """
static float samples[MODEL_CHANNELS * MODEL_WINDOW], scales[MODEL_CHANNELS];
static float scratch[MODEL_SCRATCH_BYTES / 4] __attribute__((aligned(64)));

int main(void) {
    struct { int mode, window_bytes, scale_bytes; } request;
    int input = open_file("input", READ_MODE), output = open_file("output", WRITE_MODE);
    if (transfer(READ, input, &request, sizeof request)) return 1;
    if (request.mode < 0) {
        int failure_count = model_self_test(samples, scratch);
        return transfer(WRITE, output, &failure_count, sizeof failure_count);
    }
    if (request.scale_bytes && transfer(READ, input, scales, request.scale_bytes)) return 1;
    while (!transfer(READ, input, samples, request.window_bytes)) {
        run_record record;
        start_clock();
        record.result = predict(request.mode, samples, request.scale_bytes ? scales : 0, scratch);
        record.ticks = read_clock();
        copy_logits(request.mode, scratch, &record);
        if (transfer(WRITE, output, &record, sizeof record)) return 1;
    }
    return 0;
}
"""


class BareMetalProgram:
    """Links `source` with the model for QEMU. Its `main` reads the file `input` and writes the file `output`."""

    def __init__(self, build: ArmBuild, source: str, name: str = "main", flags: Sequence[str] = ()) -> None:
        require_tools(EMULATOR)
        self._build, self._elf_name = build, f"{name}.elf"
        (build.directory / "main.c").write_text(_BARE_METAL + source, "ascii")
        (build.directory / "board.ld").write_text(
            _LINKER_SCRIPT.substitute(memory=hex(build.core.ram_address)), "ascii"
        )
        build.link(self._elf_name, *flags, "-Tboard.ld", "main.c")

    def run(self, input_data: bytes) -> bytes:
        """Run the program with `input_data` as its file `input`, and return the content of its file `output`."""
        directory, board = self._build.directory, self._build.core.board
        (directory / "input").write_bytes(input_data)
        options = (
            f"-M {board} -display none -serial none -monitor none -nic none -semihosting -icount shift={_ICOUNT_SHIFT}"
        )
        run_tool([EMULATOR, *options.split(), "-kernel", self._elf_name], directory)
        return (directory / "output").read_bytes()

    def count_instructions(self, ticks: NDArray[Any]) -> NDArray[Any]:
        """Convert SysTick `ticks` to instruction counts."""
        return np.asarray(np.rint(ticks * (1000 / self._build.core.systick_mhz / 2**_ICOUNT_SHIFT)))


class Emulator:
    """Calls the exported functions of `build` in QEMU."""

    def __init__(self, build: ArmBuild) -> None:
        self._firmware = build.firmware
        self._program = BareMetalProgram(build, f'#include "model.h"\n{render_harness(build.firmware)}{_MAIN}')

    def run(self, mode_index: int, windows: NDArray[Any], scales: Samples | None = None) -> Records:
        """Return a record per window, like `HostBuild.run`, with the instruction count of each predict call."""
        samples = to_sample_array(self._firmware, mode_index, windows, scales is not None)
        scale_data = b"" if scales is None else np.asarray(scales, np.float32).tobytes()
        request = np.array([mode_index, samples[:1].nbytes, len(scale_data)], np.int32).tobytes()
        records = np.frombuffer(
            self._program.run(request + scale_data + samples.tobytes()), make_record_dtype(self._firmware)
        ).copy()
        records["instructions"] = self._program.count_instructions(records["instructions"])
        return records

    def count_failed_probes(self) -> int:
        """Run the exported self-test, and return the number of probe windows that miss their stored logits."""
        return int(np.frombuffer(self._program.run(np.array([-1, 0, 0], np.int32).tobytes()), np.int32)[0])
