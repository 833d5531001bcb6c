"""`edgediag infer`"""

import io
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeVar, cast

import typer

from edgediag.cli import options
from edgediag.cli.output import print_error, stderr, to_plain_text
from edgediag.spec.errors import InputError

Block = TypeVar("Block")


def infer(
    bundle: options.BundlePath,
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Recordings, folders, or - for a raw stream.")],
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Use only this sensor. Repeatable.")] = None,
    modality: options.Modalities = None,
    sample_rate: options.SampleRate = None,
    scale: options.Scale = None,
    hop: options.Hop = None,
    per_window: Annotated[bool, typer.Option("--per-window", help="Print one result per window.")] = False,
    as_json: options.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    sample_format: Annotated[
        str, typer.Option("--format", metavar="TYPE", help="A stream's samples: float32, float64, int16 or int32.")
    ] = "float32",
    channels: Annotated[
        int | None, typer.Option(min=1, max=4096, metavar="N", help="How many channels a stream interleaves.")
    ] = None,
    backend: options.BackendName = "cpu",
    precision: options.PrecisionName = None,
    threads: options.Threads = 1,
    no_novelty: options.NoNovelty = False,
) -> None:
    """Diagnose recordings, or a stream of raw samples.

    By default, windows do not overlap. With --json, each result is one line.

    \b
    Examples:
      edgediag infer motor-edge pump7.wav --only vibration
      arecord -t raw -f S16_LE -c 2 -r 48000 |
        edgediag infer motor-edge - --format int16 --sample-rate 48000
    """
    from edgediag.cli.infer_output import ResultPrinter
    from edgediag.readers.reading import RecordingStream, describe_reading
    from edgediag.runtime import sources
    from edgediag.runtime.diagnoser import Diagnoser, UnitsWarning

    if as_json and as_csv:
        raise InputError("--json and --csv are both given. Choose one.")
    diagnoser = Diagnoser(
        bundle, backend, threads, scale=options.parse_scale(scale), precision=precision, novelty=not no_novelty
    )
    modalities = sources.choose_modalities(diagnoser.manifest, modality or (), only or ())
    diagnoser.require_mode([sensor.name for sensor in modalities])
    output_format = "json" if as_json else "csv" if as_csv else "table"
    printer = ResultPrinter(diagnoser, output_format, per_window or "-" in files)
    warnings.simplefilter("ignore", UnitsWarning)  # the printer reports it, with the recording's name

    def open_recordings(file: Path | None) -> Iterable[RecordingStream]:
        if file is not None:
            return sources.open_file_streams(file, modalities, sample_rate, diagnoser.sample_rate)
        if sys.stdin.isatty():
            raise InputError("- reads raw samples from a pipe, but stdin is a terminal. Pipe the samples in.")
        pipe = cast(io.BufferedIOBase, sys.stdin.buffer)
        stream, notice = sources.open_raw_stream(
            pipe, diagnoser.manifest, modalities, sample_rate, channels, sample_format
        )
        stderr.print(to_plain_text(notice), soft_wrap=True)
        return [replace(stream, blocks=_flush_between_blocks(stream.blocks))]

    def diagnose_file(file: Path | None) -> None:
        with error_reporter.handle_errors(file or "stdin"):
            for recording in open_recordings(file):
                with error_reporter.handle_errors(recording.source):
                    if per_window and file:  # without --per-window, the result itself includes this
                        reading = describe_reading(recording.rate, recording.columns)
                        stderr.print(to_plain_text(f"Reading {recording.source} ({reading})."), soft_wrap=True)
                    printer.print_recording(recording, hop)

    error_reporter = _ErrorReporter()
    try:
        for name in files:
            with error_reporter.handle_errors(name):
                for file in [None] if name == "-" else sources.list_files(Path(name)):
                    diagnose_file(file)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if error_reporter.has_failed:
        raise typer.Exit(2)
    if not printer.has_seen_signal:
        raise InputError("Nothing could be diagnosed, since no window had a usable signal. Check the sensors.")


class _ErrorReporter:
    """Prints the InputError of one input with its name, so that the remaining inputs are still diagnosed."""

    has_failed = False

    @contextmanager
    def handle_errors(self, name: object) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.has_failed = True
            sys.stdout.flush()
            print_error(error if str(name) in str(error) else f"{name}: {error}")


def _flush_between_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield `blocks`, and flush stdout before waiting for each next one."""
    for block in blocks:
        yield block
        sys.stdout.flush()
