"""`edgediag compress`"""

from pathlib import Path
from typing import Annotated

import typer

from edgediag.cli import options
from edgediag.cli.option_sets import with_option_sets
from edgediag.cli.teacher_options import (
    SearchOptions,
    TeacherOptions,
    collect_options,
    load_model_from_options,
    load_preprocessing_from_options,
    pop_required_option,
    require_torch,
)


@with_option_sets
def compress(
    weights: Annotated[Path, typer.Argument(metavar="WEIGHTS", help="The teacher's checkpoint.")],
    teacher: TeacherOptions,
    search: SearchOptions,
    as_json: options.Json = False,
) -> None:
    """Make the fastest model that still catches the rare fault.

    \b
    Example:
      edgediag compress net.pth --model models.py:Net --calibration motor \\
        --window 2048 --normalize zscore --out motor-edge \\
        --modality vibration=0 --modality acoustic=1
    """
    values = collect_options(teacher, search)
    calibration = pop_required_option(
        values, "calibration", "labelled recordings, such as a folder with a subfolder per class"
    )
    out = pop_required_option(values, "out", "the folder to write the bundle to")
    values["modes"] = values.pop("mode", None)
    require_torch()
    from edgediag.cli.summary import print_bundle
    from edgediag.compression import job

    model, preprocess = load_model_from_options(weights, values), load_preprocessing_from_options(values)
    print_bundle(job.compress(model, calibration, out=out, preprocess=preprocess, **values), as_json, timed=True)
