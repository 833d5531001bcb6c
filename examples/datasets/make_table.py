"""Write the table of file and label for a download of the CWRU, Ottawa or HUSTmotor recordings.

    python examples/datasets/make_table.py cwru ~/data/cwru

The table is written to that directory as labels.csv. Pass it wherever edgediag takes a data set.
"""

import argparse
import csv
import re
import sys
from pathlib import Path

from edgediag.signals.folders import find_recordings

Row = dict[str, object]

# Drive-end bearing, outer-race faults at 6 o'clock: the file numbers at 0 to 3 hp, sampled at 12 and at 48 kHz.
CWRU_FILES = {
    "Normal": ((), (97, 98, 99, 100)),
    "B007": ((118, 119, 120, 121), (122, 123, 124, 125)),
    "B014": ((185, 186, 187, 188), (189, 190, 191, 192)),
    "B021": ((222, 223, 224, 225), (226, 227, 228, 229)),
    "IR007": ((105, 106, 107, 108), (109, 110, 111, 112)),
    "IR014": ((169, 170, 171, 172), (174, 175, 176, 177)),
    "IR021": ((209, 210, 211, 212), (213, 214, 215, 217)),
    "OR007": ((130, 131, 132, 133), (135, 136, 137, 138)),
    "OR014": ((197, 198, 199, 200), (201, 202, 203, 204)),
    "OR021": ((234, 235, 236, 237), (238, 239, 240, 241)),
}
OTTAWA_CLASSES = {
    "B_R": "bowed_rotor",
    "F_B": "bearing",
    "H_H": "healthy",
    "K_A": "broken_rotor_bar",
    "R_M": "misalignment",
    "R_U": "rotor_unbalance",
    "S_W": "stator_winding",
    "V_U": "voltage_unbalance",
}


def parse_cwru_name(file: Path) -> Row | None:
    """Return the row for a name like 97.mat. It names the variable, since some files also hold another recording's."""
    if not (match := re.fullmatch(r"(?:.*_)?(\d+)\.mat", file.name, re.IGNORECASE)):
        return None
    number = int(match[1])
    for label, by_rate in CWRU_FILES.items():
        for rate, numbers in zip((12_000, 48_000), by_rate, strict=True):
            if number in numbers:
                variable = f"X{173 if number == 174 else number:03}_DE_time"
                return {"label": label, "rate": rate, "columns": variable, "condition": f"{numbers.index(number)} hp"}
    return None


def parse_ottawa_name(file: Path) -> Row | None:
    """Return the row for a name like H_H_1_0.csv (fault, speed, load). The .mat files are duplicates."""
    match = re.fullmatch(r"([A-Z]_[A-Z])_(\d)_([01])\.CSV", file.name.upper())
    if not match or match[1] not in OTTAWA_CLASSES:
        return None
    return {"label": OTTAWA_CLASSES[match[1]], "rate": 42_000, "condition": f"speed {match[2]} load {match[3]}"}


def parse_hustmotor_name(file: Path) -> Row | None:
    """Return the row for a name like H_15HZ.txt (state, speed). The sample rate is read from the time column."""
    if not (match := re.fullmatch(r"(\w+)_(\d+)HZ\.TXT", file.name.upper())):
        return None
    return {"label": "healthy" if match[1] == "H" else match[1], "condition": f"{match[2]} Hz"}


def main() -> None:
    name_parsers = {"cwru": parse_cwru_name, "ottawa": parse_ottawa_name, "hustmotor": parse_hustmotor_name}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layout", choices=name_parsers)
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    table_path = options.directory / "labels.csv"
    if table_path.exists():
        parser.error(f"{table_path} exists. Remove it to write a new one.")
    rows = []
    for file in find_recordings(options.directory):
        if row := name_parsers[options.layout](file):
            rows.append({"file": file.relative_to(options.directory).as_posix(), **row})
        else:
            print(f"left out: {file}", file=sys.stderr)
    if not rows:
        parser.error(f"no file under {options.directory} is named as in the {options.layout} download.")
    with table_path.open("w", newline="", encoding="utf-8") as table_file:
        writer = csv.DictWriter(table_file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    print(f"{table_path}: {len(rows)} recordings of {len({row['label'] for row in rows})} classes")


if __name__ == "__main__":
    main()
