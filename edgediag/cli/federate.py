"""The commands `edgediag federate describe`, `fuse` and `simulate`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from edgediag.cli import options
from edgediag.cli.federate_output import print_fusion_result, print_knowledge, print_simulation
from edgediag.cli.help import PlainHelpCommand
from edgediag.cli.option_sets import with_option_sets
from edgediag.cli.output import stderr
from edgediag.cli.teacher_options import TeacherOptions, collect_options, load_model_from_options, require_torch
from edgediag.cli.train import NetworkOptions
from edgediag.spec.errors import InputError

# `--config` may be shared with `compress`, so `describe` ignores the file's other settings.
_DESCRIBE_SETTINGS = ("window", "normalize", "modality", "classes", "sample_rate")

federate = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
Calibration = Annotated[
    Path, Option("--calibration", metavar="DIR", help="The recordings that all sites share, labelled or not.")
]


@federate.callback()
def _describe_command_group() -> None:
    """Build one teacher from sites that keep their signals.

    \b
    Example:
      edgediag federate describe site.safetensors --data plant \\
        --calibration common --out plant.knowledge
      edgediag federate fuse *.knowledge --calibration common \\
        --out teacher.safetensors
    """


@federate.command(cls=PlainHelpCommand)
@with_option_sets
def describe(
    path: Annotated[Path, Argument(metavar="MODEL", help="The site's teacher, or a checkpoint of your own.")],
    data: Annotated[Path, Option(metavar="DIR", help="The labelled recordings that it was trained on.")],
    calibration: Calibration,
    out: Annotated[Path, Option(metavar="FILE", help="Where to write the knowledge file.")],
    teacher: TeacherOptions,
    calibration_modality: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=COLUMNS", help="A sensor's columns in the calibration set, if they differ from the site's."
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the knowledge file at --out.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a site's knowledge file, with no signals and no weights.

    \b
    Example:
      edgediag federate describe site.safetensors --data plant \\
        --calibration common --out plant.knowledge
    """
    require_torch()
    from edgediag.federation import job

    values = collect_options(teacher)
    if "preprocess" in values:
        raise InputError("`describe` takes no --preprocess. Make it the first step of the model's forward.")
    with stderr.status("Running the model"):
        model = load_model_from_options(path, values)
        settings = {key: values[key] for key in _DESCRIBE_SETTINGS if key in values}
        columns = calibration_modality or ()
        knowledge = job.describe(
            model, data, calibration, out=out, calibration_modality=columns, force=force, **settings
        )
    print_knowledge(knowledge, out, as_json)


@federate.command(cls=PlainHelpCommand)
@with_option_sets
def fuse(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="The sites' knowledge files.")],
    calibration: Calibration,
    network: NetworkOptions,
    unlabelled: Annotated[bool, Option("--unlabelled", help="Ignore the calibration set's folder names.")] = False,
    as_json: options.Json = False,
) -> None:
    """Weigh the sites per class, and train the global teacher.

    \b
    Example:
      edgediag federate fuse *.knowledge --calibration common \\
        --out teacher.safetensors
    """
    arguments = network.build_arguments()
    from edgediag.federation import job

    print_fusion_result(job.fuse(files, calibration, unlabelled=unlabelled, **arguments), as_json)


@federate.command(cls=PlainHelpCommand)
def simulate(
    scenario: Annotated[
        Path, Argument(metavar="SCENARIO.toml", help="A file that says which site has which recordings.")
    ],
    data: Annotated[Path | None, Option(metavar="DIR", help="Override the scenario's `data`.")] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Override the scenario's `seeds`.")] = None,
    methods: Annotated[str, Option(metavar="A,B", help="Run only these, such as relation,fedavg. Default: all.")] = "",
    ablations: Annotated[bool, Option("--ablations", help="Also run the method without each of its parts.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run a whole federation in one process, beside its baselines.

    \b
    Example:
      edgediag federate simulate examples/scenarios/cwru.toml --seeds 1
    """
    require_torch()
    from edgediag.federation import simulation

    method_names = [name.strip().lower() for name in methods.split(",") if name.strip()]
    print_simulation(
        simulation.simulate(scenario, data=data, seeds=seeds, methods=method_names, ablations=ablations), as_json
    )
