"""`edgediag report`"""

from pathlib import Path
from typing import Annotated

import typer

from edgediag.cli import options
from edgediag.cli.output import print_json, stdout, to_plain_text


def report(
    bundle: options.BundlePath,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write the page. Default: report.html in the bundle.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an edited report, or another file.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write one HTML page for whoever signs off the deployment.

    `compress` writes it too. Write it again to add what `profile --save` has measured since.

    \b
    Examples:
      edgediag report motor-edge
      edgediag report motor-edge --out sign-off.html
    """
    from edgediag.report.page import write_report
    from edgediag.storage.bundle import open_bundle

    page = write_report(open_bundle(bundle), out, force)
    if as_json:
        print_json({"report": str(page)})
    else:
        stdout.print(to_plain_text(f"Report: {page}"), soft_wrap=True)
