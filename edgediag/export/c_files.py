"""`edgediag export --format c`: a bundle as a header, a source file and a README. It needs no torch."""

import shutil
import tempfile
import warnings
from pathlib import Path

import msgspec

from edgediag.firmware.arm import COMPILER, ArmBuild, Footprint
from edgediag.firmware.estimate import estimate_footprint
from edgediag.firmware.header import render_readme
from edgediag.firmware.model import Firmware, load_firmware
from edgediag.firmware.names import check_name
from edgediag.firmware.runs import render_c_files
from edgediag.spec.errors import DeviceError, InputError, format_setting
from edgediag.storage.bundle import Bundle
from edgediag.storage.outputs import check_output, write_output


class ExportedC(msgspec.Struct, frozen=True):
    precision: str
    files: list[str]
    core: str  # the core that the footprints apply to
    measured: bool  # whether the Arm compiler measured the footprints; otherwise they are estimates
    modes: dict[str, Footprint]  # per mode, the footprint of a program that calls only that mode
    whole: Footprint | None  # the footprint of a program that calls every function, if measured


def export_c(
    bundle: Bundle, mode: str | None, precision: str | None, out: Path | None, force: bool, name: str
) -> ExportedC:
    """Write NAME.h, NAME.c and a README to the directory `out`, and return their paths and memory footprints."""
    check_name(name)
    output_directory = out or Path(f"{bundle.path.resolve().name}-c")
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file. Give {format_setting('out')} a folder's name.")
    firmware = load_firmware(bundle, mode, precision)
    readme = render_readme(firmware, name)
    files = {output_directory / file_name: text for file_name, text in render_c_files(firmware, name).items()}
    files[_choose_readme_path(output_directory, name, readme)] = readme
    for path in files:
        check_output(path, force, bundle)
    for path, text in files.items():
        write_output(path, text.encode())
    if not all(mode_model.novelty for mode_model in firmware.modes):
        warnings.warn(
            f"{bundle.path} has no novelty model, so the C labels unfamiliar windows too. Compress again to get one.",
            stacklevel=2,
        )
    core = bundle.manifest.target.core or "cortex-m4"
    mode_footprints, total_footprint = measure_footprints(firmware, core)
    return ExportedC(
        firmware.precision,
        [str(path) for path in files],
        core,
        total_footprint is not None,
        mode_footprints,
        total_footprint,
    )


def _choose_readme_path(output_directory: Path, name: str, readme: str) -> Path:
    """Return README.md, or README.NAME.md if that would overwrite the README of a project or of another model."""
    default_path, prefix = output_directory / "README.md", readme.partition(" in ")[0].encode()
    try:
        is_other_file = default_path.exists() and not (
            default_path.is_file() and default_path.read_bytes().startswith(prefix)
        )
    except OSError:
        is_other_file = True
    return output_directory / f"README.{name}.md" if is_other_file else default_path


def measure_footprints(firmware: Firmware, core: str) -> tuple[dict[str, Footprint], Footprint | None]:
    """Return each mode's footprint on `core`, and the total. Without the Arm compiler, return estimates and None."""
    if shutil.which(COMPILER):
        try:
            with tempfile.TemporaryDirectory() as directory:
                build = ArmBuild(firmware, core, Path(directory))
                return {
                    mode.name: build.measure_footprint(index) for index, mode in enumerate(firmware.modes)
                }, build.measure_footprint()
        except DeviceError as error:
            warnings.warn(f"The sizes are estimates, since {error}", stacklevel=2)
    return {
        mode.name: estimate_footprint(mode.plan, firmware.precision, core, mode.gaussian_count)
        for mode in firmware.modes
    }, None
