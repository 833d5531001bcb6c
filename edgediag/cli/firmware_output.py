"""Prints the memory footprints and instruction counts of microcontroller code, for `export` and `profile`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from edgediag.cli.output import make_table, stdout, to_plain_text

if TYPE_CHECKING:
    from edgediag.export.c_files import ExportedC
    from edgediag.firmware.arm import Footprint
    from edgediag.profiling.emulated import EmulatedReport


def print_exported_c(exported: "ExportedC") -> None:
    stdout.print(to_plain_text(f"Wrote {', '.join(exported.files)} ({exported.precision})."), soft_wrap=True)
    total_row = {"every function": exported.whole} if exported.whole else {}
    _print_memory(f"{'KiB' if exported.measured else 'Estimated KiB'} on a {exported.core}", exported.modes | total_row)
    if not exported.measured:
        stdout.print("With arm-none-eabi-gcc on the PATH, these are measured.")


def print_emulated_report(report: "EmulatedReport") -> None:
    title = f"Instructions per window on a {report.core} ({report.precision})"
    table = make_table(title, "mode", "MACs", "from floats", "per MAC", "from int16", "per MAC")
    for name, mode in report.modes.items():
        counts = mode.instructions, mode.int16_instructions
        cells = (cell for count in counts for cell in (f"{count:,}", f"{count / max(mode.macs, 1):.2f}"))
        table.add_row(to_plain_text(name), f"{mode.macs:,}", *cells)
    stdout.print(table, "These are instructions in an emulator, not cycles on a board.\n")
    _print_memory("KiB", {name: mode.memory for name, mode in report.modes.items()})
    if not report.failed_budgets and any(mode.budgets for mode in report.modes.values()):
        stdout.print(to_plain_text(f"Every mode is within the budgets of {report.target}."))


def _print_memory(title: str, footprints: Mapping[str, "Footprint"]) -> None:
    table = make_table(title, "mode", "flash", "RAM", "samples", "scratch", "stack")
    for name, footprint in footprints.items():
        sizes = footprint.flash, footprint.ram, footprint.samples, footprint.scratch, footprint.stack
        table.add_row(to_plain_text(name), *(f"{size / 1024:,.1f}" for size in sizes))
    stdout.print(table, "RAM is the sum of the last three. Samples take half as much as int16.")
