"""`edgediag profile`"""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgediag.cli import options
from edgediag.cli.output import print_json, print_warning, stderr, to_plain_text
from edgediag.spec.errors import GuardError, InputError

if TYPE_CHECKING:
    from edgediag.profiling.job import Report
    from edgediag.profiling.profiles import TimingOptions
    from edgediag.spec.target import TargetDevice
    from edgediag.storage.bundle import Bundle


def profile(
    model: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle, or a plain ONNX file to compare with.")],
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{options.BACKENDS_HELP} Default: the fastest that is present.")
    ] = None,
    precision: options.PrecisionName = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"Whose budgets to check: {options.TARGETS_HELP} Default: the bundle's."),
    ] = None,
    warmup: Annotated[int, typer.Option(min=0, metavar="N", help="Untimed runs per model.")] = 100,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="Timed runs per model.")] = 1000,
    threads: options.Threads = 1,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Labelled recordings on which to check the guards again.")
    ] = None,
    modality: options.Modalities = None,
    sample_rate: options.SampleRate = None,
    scale: options.Scale = None,
    window: Annotated[
        int | None, typer.Option(min=1, metavar="SAMPLES", help="For an ONNX file whose input length is free.")
    ] = None,
    no_novelty: options.NoNovelty = False,
    save: Annotated[bool, typer.Option("--save", help="Keep the figures in the bundle, for its report.")] = False,
    as_json: options.Json = False,
) -> None:
    """Measure size, latency, memory and energy on this machine.

    It compares the backends that are present, and checks the target's budgets if this machine is the target.
    For a microcontroller, it builds the C and counts its instructions in QEMU.

    \b
    Examples:
      edgediag profile motor-edge
      edgediag profile motor-edge --backend tensorrt --data motor/test
      edgediag profile motor-edge --target cortex-m4
      edgediag profile mine.onnx --runs 5000 --json
    """
    from edgediag.cli.profile_output import print_report
    from edgediag.evaluation.bundles import load_for_bundle
    from edgediag.profiling.job import profile_bundle
    from edgediag.profiling.profiles import TimingOptions
    from edgediag.spec.target import load_target
    from edgediag.storage.bundle import open_bundle

    if not model.is_file():
        bundle = open_bundle(model)
        target_device = load_target(target) if target else bundle.manifest.target
        host_only_options = {"--backend": backend, "--data": data, "--save": save, "--no-novelty": no_novelty}
        used_options = [option for option, value in host_only_options.items() if value]
        if target_device.core and target and used_options:
            raise InputError(
                f"{used_options[0]} is for a profile of this machine, and {target} is emulated. Leave one out."
            )
        if target_device.core and not used_options:
            _profile_emulated(bundle, target_device, precision, as_json)
            return
    with stderr.status("Measuring"):
        if model.is_file():
            options.reject_bundle_options(model, backend, precision)
            if data:
                raise InputError(f"--data checks a bundle's guards, and {model} is a file. Use `edgediag evaluate`.")
            if target:
                raise InputError(f"--target checks a bundle's budgets, and {model} is a file. Leave it out.")
            if save:
                raise InputError(f"--save keeps figures in a bundle, and {model} is a file. Use --json.")
            report = _profile_onnx(model, modality, window, TimingOptions("onnxruntime", threads, warmup, runs))
        else:
            report = profile_bundle(
                model,
                backend=backend,
                precision=precision,
                threads=threads,
                warmup=warmup,
                runs=runs,
                novelty=not no_novelty,
                scale=options.parse_scale(scale),
                target=load_target(target) if target else None,
                load_data=(lambda diagnoser: load_for_bundle(diagnoser, data, modality or (), sample_rate))
                if data
                else None,
            )
    (print_json if as_json else print_report)(report)
    if save:
        _save_to_bundle(model, report)
    if report.failed_guards:
        raise GuardError(
            f"On {data}, guards fail in: {', '.join(report.failed_guards)}. Add recordings like these to the "
            "calibration set, and compress again."
        )
    if report.failed_budgets:
        raise GuardError(
            f"Over the budgets of {report.target}: {', '.join(report.failed_budgets)}. Try another --backend, "
            "--precision or power mode, or compress with --max-params."
        )


def _profile_emulated(bundle: "Bundle", target: "TargetDevice", precision: str | None, as_json: bool) -> None:
    from edgediag.cli.firmware_output import print_emulated_report
    from edgediag.profiling.emulated import profile_emulated

    with stderr.status("Building and emulating"):
        report = profile_emulated(bundle, target, precision)
    (print_json if as_json else print_emulated_report)(report)
    if report.failed_budgets:
        raise GuardError(
            f"Over the budgets of {report.target}: {', '.join(report.failed_budgets)}. Compress with this --target, "
            "and use the int16 form."
        )


def _save_to_bundle(bundle: Path, report: "Report") -> None:
    from edgediag.report.devices import save_profile
    from edgediag.storage.bundle import open_bundle

    file = save_profile(open_bundle(bundle), report)
    stderr.print(to_plain_text(f"Saved {file}. `edgediag report` adds it to the page."), soft_wrap=True)


def _profile_onnx(file: Path, specs: list[str] | None, window: int | None, timing: "TimingOptions") -> "Report":
    from edgediag.backends.onnxruntime import open_session
    from edgediag.profiling.job import Report
    from edgediag.profiling.latency import time_interleaved
    from edgediag.profiling.machine import describe_machine
    from edgediag.profiling.plain_onnx import make_example_call, make_example_inputs
    from edgediag.profiling.profiles import build_profile
    from edgediag.spec.modalities import format_mode_name, parse_modalities

    session = open_session(str(file), timing.threads)
    inputs = make_example_inputs(session, window)
    mode = format_mode_name(
        inputs if len(inputs) > 1 and not specs else (modality.name for modality in parse_modalities(specs or ()))
    )
    latency = time_interleaved({mode: make_example_call(session, window)}, timing.warmup, timing.runs)[mode]
    size = None
    if find_spec("onnx") is None:
        print_warning("Parameters and MACs are unavailable without the onnx package: pip install onnx")
    else:
        import onnx

        from edgediag.importers.onnx_size import measure_onnx_size

        if (size := measure_onnx_size(onnx.load(file), inputs)) is None:
            print_warning(f"Parameters and MACs are unavailable: {file} has control flow, Einsum or fused attention.")
    return Report(
        **vars(timing), machine=describe_machine(), modes={mode: build_profile(size, file, latency, timing, window)}
    )
