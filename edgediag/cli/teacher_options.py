"""The options that describe a teacher and a search, and the TOML file that may hold them."""

from dataclasses import asdict, dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from edgediag.cli import options
from edgediag.spec.errors import InputError

if TYPE_CHECKING:
    from torch import nn

OptionalText = str | None


@dataclass(frozen=True)
class TeacherOptions:
    model: Annotated[OptionalText, Option("--model", metavar="FILE.py:NAME", help="The model's class or factory.")] = (
        None
    )
    model_arg: options.ModelArguments = None
    window: Annotated[int | None, Option(metavar="SAMPLES", help="The length of the model's input.")] = None
    normalize: Annotated[
        OptionalText,
        Option(metavar="STEPS", help="The preprocessing used in training: none, zscore, minmax, fft+log, logmel, ..."),
    ] = None
    preprocess: Annotated[
        OptionalText, Option(metavar="FILE.py:NAME", help="Your own preprocessing module, run after --normalize.")
    ] = None
    modality: options.Modalities = None
    classes: Annotated[
        OptionalText, Option(metavar="A,B,C", help="The classes in the order of the outputs. Default: sorted by name.")
    ] = None
    sample_rate: options.SampleRate = None
    trust: Annotated[bool | None, Option("--trust", help="Open a checkpoint that can run code.")] = None
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Read options from a file. The command line overrides it.")
    ] = None


@dataclass(frozen=True)
class SearchOptions:
    calibration: Annotated[Path | None, Option(metavar="DIR", help="Labelled recordings: a folder per class.")] = None
    out: Annotated[Path | None, Option(metavar="DIR", help="Where to write the bundle.")] = None
    validation: Annotated[
        Path | None, Option(metavar="DIR", help="Recordings for the guards. Default: a quarter of the calibration set.")
    ] = None
    unlabelled: Annotated[Path | None, Option(metavar="DIR", help="More recordings, which the teacher labels.")] = None
    mode: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Build only this mode, as in vibration+acoustic. Repeat it. Default: every mode."),
    ] = None
    rare: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="The faults that matter most. Default: the classes with far less data."),
    ] = None
    healthy: Annotated[
        OptionalText, Option(metavar="CLASS", help="The class that is no fault. Default: healthy or normal.")
    ] = None
    max_accuracy_drop: Annotated[
        float | None, Option(metavar="POINTS", help="The accuracy that may be lost. Default: 1.")
    ] = None
    max_recall_drop: Annotated[
        float | None, Option(metavar="POINTS", help="The recall that a rare class may lose. Default: 2.")
    ] = None
    target: Annotated[
        OptionalText, Option(metavar="NAME", help=f"{options.TARGETS_HELP} Default: cpu, this machine.")
    ] = None
    max_params: Annotated[
        int | None, Option(metavar="N", help="Choose the most accurate student within this size.")
    ] = None
    max_latency: Annotated[
        float | None, Option(metavar="MS", help="Choose the most accurate student within this time.")
    ] = None
    effort: options.Effort = None
    recipe: Annotated[OptionalText, Option(metavar="NAME", help="default, or paper for the method as published.")] = (
        None
    )
    device: Annotated[
        OptionalText, Option(metavar="NAME", help="Where to train: cpu, or cuda for a GPU. Default: cpu.")
    ] = None
    seed: Annotated[int | None, Option(metavar="N", help="The same seed gives the same student. Default: 0.")] = None
    force: Annotated[bool | None, Option("--force", help="Replace the bundle at --out.")] = None


_PATH_KEYS = ("model", "preprocess", "calibration", "validation", "unlabelled", "out")


def collect_options(teacher: TeacherOptions, search: SearchOptions | None = None) -> dict[str, Any]:
    """Return the options that are set, by name. The command line overrides the `--config` file."""
    values = asdict(teacher) | asdict(search or SearchOptions())
    values["rare"] = ",".join(values["rare"] or ())
    values["mode"] = values["mode"] and [name for text in values["mode"] for name in text.split(",")]
    config_path = values.pop("config")
    return (_read_config(config_path) if config_path else {}) | {
        key: value for key, value in values.items() if value not in (None, "", [])
    }


def _read_config(path: Path) -> dict[str, Any]:
    """Return the options in the TOML file at `path`, with relative paths resolved against its directory."""
    from edgediag.spec.settings import read_toml

    values = {key: value for key, value in read_toml(path).items() if value != ""}
    allowed_keys = [field.name for field in (*fields(TeacherOptions), *fields(SearchOptions))]
    # A file must not grant itself trust: it may have come with the checkpoint.
    allowed_keys = [name for name in allowed_keys if name not in ("config", "trust")]
    if unknown_keys := [key for key in values if key not in allowed_keys]:
        raise InputError(
            f"{path} sets {unknown_keys[0]!r}, which is not a config key. The keys are: {', '.join(allowed_keys)}."
        )
    for key in values.keys() & {*_PATH_KEYS, *["target"] * str(values.get("target")).endswith(".toml")}:
        values[key] = str(path.parent / str(values[key]))
    if isinstance(arguments := values.get("model_arg", []), dict):
        values["model_arg"] = [f"{name}={value!r}" for name, value in arguments.items()]
    elif "model_arg" in values:
        values["model_arg"] = list(map(str, arguments if isinstance(arguments, list) else [arguments]))
    return values


def pop_required_option(values: dict[str, Any], key: str, description: str) -> Any:
    """Remove the option `key` from `values` and return it. If it is missing, raise InputError with `description`."""
    if key not in values:
        raise InputError(f"--{key} is needed: {description}.")
    return values.pop(key)


def require_torch() -> None:
    """Raise InputError if a package of the `compress` extra is not installed."""
    if missing := [name for name in ("torch", "onnx", "onnxscript", "safetensors") if not find_spec(name)]:
        raise InputError(
            f"This command needs {', '.join(missing)}. In edgediag's checkout, run: pip install './device[compress]'"
        )


def load_model_from_options(weights: Path, values: dict[str, Any]) -> "nn.Module":
    """Load the teacher at `weights`, and remove the options that describe it from `values`."""
    from edgediag.federation.knowledge import KNOWLEDGE
    from edgediag.importers.checkpoint import load_model
    from edgediag.importers.network import TEACHER_FORMAT, load_teacher

    if TEACHER_FORMAT.is_file(weights) or KNOWLEDGE.is_file(weights):
        if redundant_keys := [key for key in ("model", "model_arg", "preprocess") if key in values]:
            raise InputError(f"{weights} holds the whole teacher. Leave out --{redundant_keys[0].replace('_', '-')}.")
        values.pop("trust", None)
        return load_teacher(weights)
    return load_model(weights, values.pop("model", None), values.pop("model_arg", ()), values.pop("trust", False))


def load_preprocessing_from_options(values: dict[str, Any]) -> "nn.Module | None":
    """Build the `--preprocess` module, if that option is in `values`, and remove the option."""
    from edgediag.importers.source import build_module

    return build_module(values.pop("preprocess")).eval() if "preprocess" in values else None
