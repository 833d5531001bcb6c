"""Arguments and options that several commands share."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from edgediag.spec.errors import InputError

TARGETS_HELP = (
    "cpu, raspberry-pi-5, jetson-orin-nano, jetson-orin-nx, jetson-agx-orin, desktop-gpu, cortex-m4, cortex-m7, "
    "cortex-m55, or a TOML file."
)

BundlePath = Annotated[Path, typer.Argument(metavar="BUNDLE", help="The folder that `edgediag compress` wrote.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else on stdout.")]
BACKENDS_HELP = "native, onnxruntime, cuda or tensorrt; cpu is the faster of the first two."
BackendName = Annotated[str, typer.Option("--backend", metavar="NAME", help=BACKENDS_HELP)]
NoNovelty = Annotated[bool, typer.Option("--no-novelty", help="Label unfamiliar windows too, with their guess.")]
PrecisionName = Annotated[
    str | None, typer.Option("--precision", metavar="NAME", help="fp32, fp16 or int8. Default: the bundle's choice.")
]
Threads = Annotated[int, typer.Option("--threads", min=1, max=1024, metavar="N", help="CPU threads per inference.")]
Modalities = Annotated[
    list[str] | None,
    typer.Option(
        "--modality",
        metavar="NAME=COLUMNS",
        help="A sensor and its columns: indices, header names or variable patterns. Repeat it per sensor.",
    ),
]
SampleRate = Annotated[
    float | None, typer.Option("--sample-rate", metavar="HZ", help="The rate of recordings that do not state theirs.")
]
Data = Annotated[Path, typer.Option("--data", metavar="DIR", help="Labelled recordings, such as a folder per class.")]
ModelArguments = Annotated[
    list[str] | None,
    typer.Option("--model-arg", metavar="[NAME=]VALUE", help="An argument for --model. Repeat it for each."),
]
Effort = Annotated[
    str | None,
    typer.Option("--effort", metavar="LEVEL", help="How long to train: quick, normal (default) or thorough."),
]
TrainingDevice = Annotated[
    str | None,
    typer.Option("--device", metavar="NAME", help="Where to train: cpu or cuda. Default: a GPU if there is one."),
]
Hop = Annotated[int | None, typer.Option("--hop", min=1, metavar="SAMPLES", help="The step between windows.")]
Scale = Annotated[
    list[str] | None,
    typer.Option(
        "--scale",
        metavar="[NAME=]FACTOR",
        help="A factor that converts samples to the calibration set's units, for one sensor or all.",
    ),
]


def reject_bundle_options(path: Path, backend: str | None, precision: str | None) -> None:
    """Raise InputError if `backend` or `precision` needs a bundle. `path` is the model file that was given instead."""
    if backend not in (None, "cpu", "onnxruntime") or precision:
        raise InputError(
            f"{path} is not a bundle, so it runs unchanged in ONNX Runtime. Leave out --backend and --precision."
        )


def parse_scale(specs: list[str] | None) -> float | dict[str, float]:
    """Return the `--scale` values in `specs` as `Diagnoser` takes them: one factor, or a factor per sensor."""
    try:
        factors = {name: float(factor) for name, _, factor in (spec.rpartition("=") for spec in specs or ["1"])}
    except ValueError as error:
        raise InputError(f"--scale takes a number, as in --scale 9.81 or --scale vibration=9.81: {error}.") from error
    if "" in factors and len(factors) > 1:
        raise InputError("--scale is given both with and without a sensor's name. Name the sensor in each.")
    return factors.get("", factors)


def format_option(name: str, value: object) -> str:
    """Return the setting `name` with `value`, if that is not None, as it is typed on the command line."""
    option = "--" + {"start": "from", "modes": "mode"}.get(name, name).replace("_", "-")
    if isinstance(value, bool):
        return option if value else f"--no-{option[2:]}"
    if isinstance(value, Mapping):
        return " ".join(format_option(name, f"{key}={item}") for key, item in value.items())
    if name == "modes" and isinstance(value, (list, tuple)):
        return " ".join(format_option(name, mode) for mode in value)
    return option if value is None else f"{option} {shlex.quote(str(value))}"
