"""`edgediag baseline`"""

from pathlib import Path
from typing import Annotated

import typer

from edgediag.cli import options
from edgediag.cli.output import stderr


def baseline(
    recordings: Annotated[
        list[Path],
        typer.Argument(metavar="RECORDINGS", help="Files or folders with recordings of the healthy machine."),
    ],
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="The folder to write.")],
    modality: options.Modalities = None,
    window: Annotated[int, typer.Option(metavar="SAMPLES", help="The window's length, a power of two.")] = 2048,
    sample_rate: options.SampleRate = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the bundle at --out.")] = False,
    as_json: options.Json = False,
) -> None:
    """Make a bundle from healthy recordings alone.

    It answers healthy or unfamiliar, and needs no model and no torch. Record every speed and load that is normal.

    \b
    Example:
      edgediag baseline pump/healthy --out pump-baseline
    """
    from edgediag.baseline.job import fit_baseline
    from edgediag.cli.summary import print_bundle

    with stderr.status("Fitting"):
        bundle = fit_baseline(
            recordings, out=out, modality=modality, window=window, sample_rate=sample_rate, force=force
        )
    print_bundle(bundle, as_json)
