"""Reads board information from Linux. A missing or unreadable file means "not available", never zero."""

import re
from pathlib import Path

ROOT = Path("/")  # tests put a copy of a board's layout here


def read_text(path: str | Path) -> str:
    """Return the stripped text of `path` under `ROOT`, or "" if it cannot be read."""
    try:
        content = (ROOT / path).read_bytes() or b""  # a sensor that is powered down gives None
    except OSError:
        return ""
    return content.decode(errors="replace").strip("\0\n ")


def read_number(path: str | Path, divisor: float = 1) -> float | None:
    """Return the integer in `path` divided by `divisor`, or None if the file has none."""
    text = read_text(path)
    return int(text) / divisor if re.fullmatch(r"-?\d+", text) else None


def find_paths(pattern: str) -> list[Path]:
    return sorted(ROOT.glob(pattern))


def read_compatible_names() -> list[str]:
    """Return the device tree's names for the board, its module and its chip. A PC has none."""
    return [name for name in read_text("proc/device-tree/compatible").split("\0") if name]


def read_l4t_release() -> str | None:
    """Return a Jetson's Linux for Tegra release, such as "36.4.3", or None on another machine."""
    match = re.search(r"R(\d+).*?REVISION: *([\d.]+)", read_text("etc/nv_tegra_release"))
    return f"{match[1]}.{match[2]}" if match else None
