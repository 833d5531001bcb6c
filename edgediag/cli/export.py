"""`edgediag export`"""

from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from edgediag.cli import options
from edgediag.cli.output import print_json, stderr, stdout, to_plain_text
from edgediag.spec.errors import InputError


def export(
    bundle: options.BundlePath,
    file_format: Annotated[
        str | None,
        typer.Option("--format", metavar="NAME", help="tensorrt, onnx or c. Default: by --out, then by the target."),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="fp32, fp16, int8, or int16 for c. Default: the bundle's; fp32 for onnx."),
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Default: every mode, or for one file the one with the most sensors."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The ONNX file, the engine, or the C's folder.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Of the C files and functions. Default: model.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the files at --out.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write C for a microcontroller or one ONNX file, or build TensorRT engines.

    Engines go into the cache that --backend tensorrt loads from, for every mode unless --mode or --out is given.

    \b
    Examples:
      edgediag export motor-edge --format c --out firmware/model
      edgediag export motor-edge --format tensorrt --precision fp16
      edgediag export motor-edge --format onnx --out motor.onnx
    """
    from edgediag.storage.bundle import open_bundle

    opened_bundle = open_bundle(bundle)
    default_format = "c" if opened_bundle.manifest.target.core else "tensorrt"
    file_format = (file_format or ("onnx" if out and out.suffix.lower() == ".onnx" else default_format)).lower()
    if file_format not in ("tensorrt", "onnx", "c"):
        raise InputError(f"There is no format called {file_format!r}. Choose tensorrt, onnx or c.")
    export_arguments = opened_bundle, mode, precision, out, force
    if file_format == "c":
        from edgediag.cli.firmware_output import print_exported_c
        from edgediag.export.c_files import export_c

        with stderr.status("Exporting"):
            exported = export_c(*export_arguments, "model" if name is None else name)
        if as_json:
            print_json({"format": "c", **structs.asdict(exported)})
        else:
            print_exported_c(exported)
        return
    if name is not None:
        raise InputError("--name is for C files. Add --format c, or leave it out.")
    from edgediag.export.standalone import export_engines, export_onnx

    with stderr.status("Exporting"):
        files = [export_onnx(*export_arguments)] if file_format == "onnx" else export_engines(*export_arguments)
    if as_json:
        print_json({"format": file_format, "files": files})
        return
    for file in files:
        line = f"{file.mode} ({file.precision}, {file.file_bytes / 1024:,.0f} KiB): {file.path}"
        stdout.print(to_plain_text(line), soft_wrap=True)
