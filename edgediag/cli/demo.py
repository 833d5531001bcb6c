"""`edgediag demo`"""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from edgediag.cli.infer import infer
from edgediag.cli.output import stdout, to_plain_text
from edgediag.cli.profile import profile
from edgediag.cli.teacher_options import require_torch
from edgediag.spec.errors import InputError


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder in which to keep the bundle and the recordings.")
    ] = None,
) -> None:
    """Simulate a motor, train a teacher, then compress, profile and infer.

    It needs no file and no network.

    \b
    Example:
      edgediag demo --out edgediag-demo
    """
    require_torch()
    if out is None:
        with tempfile.TemporaryDirectory() as directory:
            _run_stages(Path(directory), temporary=True)
        stdout.print("To keep the bundle, its report and the recordings: edgediag demo --out edgediag-demo")
        return
    try:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise InputError(f"{out} is not empty. Give --out a new folder.")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Give --out a new folder.") from error
    _run_stages(out, temporary=False)
    bundle, test_directory = (shlex.quote(str(out / name)) for name in ("bundle", "test"))
    stdout.print(to_plain_text(f"Try next: edgediag evaluate {bundle} --data {test_directory}"), soft_wrap=True)


def _run_stages(directory: Path, temporary: bool) -> None:
    """Run every stage, writing into `directory`. If it is `temporary`, the bundle's paths are not printed."""
    import soundfile

    from edgediag.cli.summary import print_bundle
    from edgediag.compression.job import compress
    from edgediag.importers.network import load_teacher
    from edgediag.signals import simulator
    from edgediag.training.job import train

    stdout.rule("1. A teacher, from simulated recordings")
    stdout.print("The motor is simulated, so the scores below say nothing about a real machine.")
    for seed, name in enumerate(("calibration", "test"), start=1):
        simulator.write_wav_folders(simulator.simulate(seed), directory / name)
    modality = {sensor.name: sensor.columns for sensor in simulator.MODALITIES}
    teacher_path = train(
        simulator.simulate(0), out=directory / "teacher.safetensors", modality=modality, effort="quick"
    ).path

    stdout.rule("2. edgediag compress")
    bundle = compress(load_teacher(teacher_path), directory / "calibration", out=directory / "bundle", effort="quick")
    print_bundle(bundle, as_json=False, timed=True, temporary=temporary)

    stdout.rule("3. edgediag profile")
    profile(bundle.path)

    stdout.rule("4. edgediag infer, on a new recording of the rare fault")
    recording_paths = [str(min((directory / "test" / simulator.RARE_CLASS).iterdir()))]
    for mode in bundle.manifest.modes.values():
        infer(bundle.path, recording_paths, only=list(mode.sensors))

    stdout.rule("5. edgediag infer, on that recording with the two cables swapped")
    samples, rate = soundfile.read(recording_paths[0])
    soundfile.write(directory / "swapped.wav", samples[:, ::-1], rate)
    infer(bundle.path, [str(directory / "swapped.wav")])
