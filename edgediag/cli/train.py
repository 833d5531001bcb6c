"""The command `edgediag train`."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from edgediag.cli import options
from edgediag.cli.evaluate import format_lowest_recall, format_score_cells
from edgediag.cli.option_sets import with_option_sets
from edgediag.cli.output import format_percent, make_table, print_json, stdout, to_plain_text
from edgediag.cli.teacher_options import OptionalText, require_torch
from edgediag.spec.errors import InputError

if TYPE_CHECKING:
    from edgediag.spec.model import ModelSpec
    from edgediag.training.job import TrainingResult


@dataclass(frozen=True)
class NetworkOptions:
    """The options that select the network and configure its training."""

    out: Annotated[Path, Option(metavar="FILE", help="Where to write the teacher, such as teacher.safetensors.")]
    architecture: Annotated[
        OptionalText, Option(metavar="NAME", help="branches (the default), wide-kernel or resnet.")
    ] = None
    width: Annotated[
        int | None, Option(metavar="N", help="The number of channels in the first layer. Default: 32.")
    ] = None
    model: Annotated[
        OptionalText, Option("--model", metavar="FILE.py:NAME", help="Train your own model class or factory instead.")
    ] = None
    model_arg: options.ModelArguments = None
    start: Annotated[Path | None, Option("--from", metavar="FILE", help="Continue training this teacher instead.")] = (
        None
    )
    normalize: Annotated[
        OptionalText, Option(metavar="STEPS", help="zscore (the default), none, minmax, fft+log, ...")
    ] = None
    modality: options.Modalities = None
    classes: Annotated[
        OptionalText, Option(metavar="A,B,C", help="The order of the classes. Default: sorted by name.")
    ] = None
    sample_rate: options.SampleRate = None
    effort: options.Effort = None
    steps: Annotated[
        int | None, Option(metavar="N", help="Training steps. Default: 600 to 3,000, by the amount of data.")
    ] = None
    batch_size: Annotated[int | None, Option(metavar="N", help="Windows per training step. Default: 64.")] = None
    device: options.TrainingDevice = None
    seed: Annotated[int | None, Option(metavar="N", help="The same seed gives the same teacher. Default: 0.")] = None
    force: Annotated[bool, Option("--force", help="Replace the teacher at --out.")] = False

    def build_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `train` or `fuse`. With `--model`, they include the constructed module."""
        require_torch()
        from edgediag.importers.source import build_module

        values = {key: value for key, value in asdict(self).items() if value not in (None, [])}
        model_arguments = values.pop("model_arg", ())
        if self.model:
            values["model"] = build_module(self.model, model_arguments, seed=self.seed or 0)
        elif model_arguments:
            raise InputError("--model-arg is for your own model. Name it with --model FILE.py:NAME.")
        return values


@with_option_sets
def train(
    data: options.Data,
    network: NetworkOptions,
    window: Annotated[
        int | None,
        Option(metavar="SAMPLES", help="The model's input. Default: 2048, or up to 8192 for a signal with impacts."),
    ] = None,
    memory_budget: Annotated[
        float | None, Option(metavar="MB", help="Keep the whole process under this, by training a block at a time.")
    ] = None,
    cross_validate: Annotated[
        bool,
        Option("--cross-validate", help="Also score each machine of a label table with a model that never saw it."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Train a classifier, the teacher that `compress` starts from.

    \b
    Example:
      edgediag train --data motor/train --out teacher.safetensors \\
        --modality vibration=0 --modality acoustic=1
    """
    arguments = network.build_arguments()
    from edgediag.training import job

    result = job.train(data, window=window, memory_budget=memory_budget, cross_validate=cross_validate, **arguments)
    print_training_result(result, as_json)


def print_training_result(result: "TrainingResult", as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    blocks = f" per block for {result.blocks} blocks" * (result.blocks > 1)
    stdout.print(
        f"{result.parameters:,} parameters, {result.steps:,} steps{blocks}, "
        f"{result.peak_memory_mb:,.0f} MB at the peak."
    )
    _print_held_out(result)
    _print_machines(result)
    _print_cross_validation(result)
    print_teacher(result.path, result.setup)


def _print_held_out(result: "TrainingResult") -> None:
    unscored = result.setup.classes
    if first_scores := next(iter(result.held_out.values()), None):
        table = make_table("", "mode", "accuracy", "lowest recall")
        for mode, scores in result.held_out.items():
            for name, row_scores in [
                (mode, scores),
                *((f"  {key}", condition_scores) for key, condition_scores in scores.conditions.items()),
            ]:
                table.add_row(
                    to_plain_text(name), format_percent(row_scores.accuracy), format_lowest_recall(row_scores)
                )
        stdout.print(f"On {first_scores.windows:,} windows that were held out of training:\n", table, "", sep="\n")
        unscored = tuple(name for name, recall in first_scores.recall.items() if recall is None)
    if unscored:
        advice = "Score it on other recordings with `edgediag evaluate`."
        stdout.print(
            to_plain_text(f"The teacher needed every window of {', '.join(unscored)} for training. {advice}\n")
        )


def _print_machines(result: "TrainingResult") -> None:
    from edgediag.report.machines import format_held_out_machines, format_machine_caveat

    if not (split := result.machine_split):
        return
    for mode in result.fit:
        table = make_table(
            f"{mode}, per machine", "machine", "part", "windows", "accuracy", "lowest recall", text_columns=2
        )
        for part, scores_by_mode in (("held out", result.held_out), ("training", result.fit)):
            for machine, scores in scores_by_mode[mode].machines.items() if scores_by_mode else ():
                table.add_row(to_plain_text(machine), part, *format_score_cells(scores))
        stdout.print(table, "")
    if held_out_machines := format_held_out_machines(split):
        stdout.print(to_plain_text(f"{held_out_machines} The teacher has not learned from them."), "")
    if caveat := format_machine_caveat(split):
        stdout.print(to_plain_text(caveat, "yellow"), "")


def _print_cross_validation(result: "TrainingResult") -> None:
    if result.cross_validation:
        stdout.print("Cross-validation, with each machine scored by a model that never saw it:\n")
    for mode, pooled_scores in result.cross_validation.items():
        table = make_table(mode, "machine", "windows", "accuracy", "lowest recall")
        for machine, scores in pooled_scores.machines.items():
            table.add_row(to_plain_text(machine), *format_score_cells(scores))
        table.add_row("all machines", *format_score_cells(pooled_scores), style="bold")
        stdout.print(table, "")
    for machine, classes in result.unlearned_classes.items():
        if classes:
            text = f"The fold without {machine} could not learn {', '.join(classes)}, which no other machine has."
            stdout.print(to_plain_text(f"{text} Those windows count as errors.", "yellow"), "")


def print_teacher(path: Path, spec: "ModelSpec") -> None:
    rate = f" at {spec.sample_rate:g} Hz" if spec.sample_rate else ""
    stdout.print(
        to_plain_text(f"Classes: {', '.join(name + ' (rare)' * (name in spec.rare) for name in spec.classes)}"),
        to_plain_text(f"Sensors: {', '.join(sensor.as_modality for sensor in spec.sensors)}"),
        to_plain_text(f"Windows of {spec.window:,} samples{rate}, normalised by {spec.normalize}"),
        to_plain_text(f"Wrote {path}. Next:"),
        sep="\n",
    )
    stdout.print(
        to_plain_text(f"  edgediag compress {shlex.quote(str(path))} --calibration DIR --out BUNDLE"), soft_wrap=True
    )
