"""Prints the results of `infer` incrementally, as a table, JSON lines or CSV."""

import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from edgediag.cli.output import escape_csv_cell, format_percent, print_warning
from edgediag.readers.reading import RecordingStream, describe_columns, describe_reading
from edgediag.runtime.auxiliary import select_declared_auxiliary
from edgediag.runtime.diagnoser import Diagnoser
from edgediag.runtime.diagnosis import NO_SIGNAL, UNFAMILIAR, Diagnosis, Notes
from edgediag.spec.text import escape_control_characters

Record = dict[str, Any]
Chunk = TypeVar("Chunk")


class ResultPrinter:
    """Prints one result per recording, or with `per_window` per window. `output_format` is json, csv or table."""

    def __init__(self, diagnoser: Diagnoser, output_format: str, per_window: bool) -> None:
        self._sample_rate = diagnoser.sample_rate
        self._diagnoser, self._per_window = diagnoser, per_window
        writers = {"json": self._write_json, "csv": self._write_csv, "table": self._write_table}
        self._write_record = writers[output_format]
        self._buffer = io.StringIO()  # one write per chunk, even where stdout is unbuffered
        self._csv_writer = csv.writer(self._buffer, lineterminator="\n")
        self._has_header = False
        self.has_seen_signal = False
        # Column widths are fixed in advance, so rows align without buffering. The unbounded recording name is last.
        label_width = max(len(escape_control_characters(name)) for name in (*diagnoser.classes, NO_SIGNAL, UNFAMILIAR))
        mode_width = max(len(escape_control_characters(name)) for name in diagnoser.manifest.modes)
        value_width = 9 if per_window else 6
        self._row_format = f"{{:<{label_width}}}  {{:>{value_width}}}  {{:>10}}  {{:<{mode_width}}}  {{}}"

    def print_recording(self, recording: RecordingStream, hop: int | None) -> None:
        """Diagnose `recording` and print its results, with one warning per distinct sensor problem."""
        auxiliary = select_declared_auxiliary(self._diagnoser.manifest.auxiliary_inputs, recording.auxiliary)
        source, stream = recording.source, self._diagnoser.stream(rate=recording.rate, hop=hop, auxiliary=auxiliary)
        if self._per_window:
            try:
                self._print_windows(source, stream.iterate_diagnoses(self._flush_between_chunks(recording.blocks)))
            finally:
                self._flush_buffer()
            return
        summary = stream.summarize(recording.blocks)
        self.has_seen_signal |= bool(summary.modes)
        self._write_record(
            {"recording": source, **vars(summary), "sample_rate": recording.rate, "columns": recording.columns}
        )
        self._flush_buffer()
        sys.stdout.flush()
        for state, counts in (("dead", summary.dead), ("clipped", summary.clipped)):
            for sensor, count in counts.items():
                print_warning(f"{source}: {sensor} is {state} in {count:,} of {summary.windows:,} windows.")
        for note in summary.notes:
            print_warning(f"{source}: {note}")

    def _print_windows(self, source: str, diagnoses: Iterable[Diagnosis]) -> None:
        notes = Notes()
        for diagnosis in diagnoses:
            start = diagnosis.start or 0
            self.has_seen_signal |= diagnosis.mode is not None
            self._write_record(
                {
                    "recording": source,
                    "start": start,
                    "seconds": start / self._sample_rate if self._sample_rate else None,
                    "label": diagnosis.label,
                    "confidence": diagnosis.confidence,
                    "mode": diagnosis.mode,
                    "dead": diagnosis.dead,
                    "clipped": diagnosis.clipped,
                    "notes": (messages := diagnosis.notes),
                    "status": diagnosis.status,
                    "guess": diagnosis.guess,
                    "novelty": diagnosis.novelty,
                }
            )
            for note in notes.add(diagnosis.findings, diagnosis.reason) if messages else ():
                print_warning(f"{source}, from sample {start:,}: {note}")

    def _flush_between_chunks(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            yield chunk
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        text = self._buffer.getvalue()
        self._buffer.seek(0)
        self._buffer.truncate()
        sys.stdout.write(text)

    def _write_json(self, record: Record) -> None:
        # The slower `json` module escapes non-ASCII text, and accepts file names that are not valid UTF-8.
        line = msgspec.json.encode(record) if record["recording"].isascii() else None
        text = msgspec.json.format(line, indent=0).decode() if line and line.isascii() else json.dumps(record)
        self._buffer.write(f"{text}\n")

    def _write_csv(self, record: Record) -> None:
        shares = record.pop("shares", {})
        record |= {f"share_{name}": share for name, share in shares.items()}
        if "columns" in record:
            record |= {"sample_rate": record.pop("sample_rate"), "columns": describe_columns(record.pop("columns"))}
        if self._should_write_header():
            self._csv_writer.writerow(map(escape_csv_cell, record))
        self._csv_writer.writerow(map(_format_csv_value, record.values()))

    def _write_table(self, record: Record) -> None:
        if self._should_write_header():
            second_column = "share" if not self._per_window else "seconds" if self._sample_rate else "sample"
            self._write_row(["diagnosis", second_column, "confidence", "mode", "recording"])
        label, recording_text = record["label"], record["recording"]
        shares: list[tuple[str, float]] = []
        if self._per_window:
            second_column = f"{record['seconds']:.3f}" if self._sample_rate else record["start"]
            recording_text += "".join(
                f" ({sensor} {state})" for state in ("dead", "clipped") for sensor in record[state]
            )
        else:
            second_column, shares = _format_share(record["share"]), _list_other_shares(record)
            recording_text += f" ({describe_reading(record['sample_rate'], record['columns'])})"
        diagnosis_text = label or record["status"]
        self._write_row(
            [
                diagnosis_text,
                second_column,
                format_percent(record["confidence"]),
                record["mode"] or "n/a",
                recording_text,
            ]
        )
        for name, share in shares:
            self._write_row([name, _format_share(share), "", "", ""])

    def _write_row(self, cells: Sequence[object]) -> None:
        print(self._row_format.format(*map(escape_control_characters, cells)).rstrip(), file=self._buffer)

    def _should_write_header(self) -> bool:
        """Return True on the first call only, when the header is due."""
        is_first, self._has_header = not self._has_header, True
        return is_first


def _list_other_shares(record: Record) -> list[tuple[str, float]]:
    """Return the share of all windows for each class and status but the recording's own, in descending order."""
    if record["label"] is None:
        return []
    window_count = record["windows"]
    diagnosed_share = 1 - record["undiagnosed"] / window_count
    shares = [(name, share * diagnosed_share) for name, share in record["shares"].items() if name != record["label"]]
    shares += [(UNFAMILIAR, record["unfamiliar"]), (NO_SIGNAL, 1 - sum(record["modes"].values()) / window_count)]
    return sorted((item for item in shares if item[1]), key=lambda item: -item[1])


def _format_share(share: float) -> str:
    return format_percent(share) if share >= 0.001 else "<0.1%"


def _format_csv_value(value: object) -> object:
    if isinstance(value, dict):
        value = tuple(f"{name}={count}" for name, count in value.items())
    if isinstance(value, tuple):
        value = " ".join(value)
    return escape_csv_cell(value) if isinstance(value, str) else value
