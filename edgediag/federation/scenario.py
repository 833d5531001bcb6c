"""The scenario file, which assigns recordings to parties and configures training. docs/federation.md lists the keys."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from edgediag.spec.errors import InputError
from edgediag.spec.model import Rate, Window
from edgediag.spec.settings import normalize_settings, read_toml
from edgediag.training.settings import Architecture, BatchSize, Steps, Width

Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=100_000)]
Megabytes = Annotated[float, Meta(gt=0, le=1e9)]
# Not tuple[Megabytes, Megabytes]: in a union with a constrained number, that crashes msgspec 0.23.
MegabyteRange = Annotated[tuple[Megabytes, ...], Meta(min_length=2, max_length=2)]


class Party(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The selection of recordings for a site, the calibration set or the test set."""

    data: str | None = None  # default: the scenario's
    files: str = "*"  # a pattern for the files' names
    span: tuple[Fraction, Fraction] = (0.0, 1.0)  # start and end, as fractions of each recording
    without: tuple[str, ...] = ()  # the classes to exclude
    windows: Count | dict[str, Count] | None = None  # per class; default: the whole span
    snr_db: Annotated[float, Meta(ge=-60, le=200)] | None = None


class CalibrationParty(Party, frozen=True, kw_only=True):
    labelled: bool = True


class SiteGroup(Party, frozen=True, kw_only=True):
    """One site, or `count` of them among which the recordings are divided."""

    name: str | None = None
    count: Count = 1
    skew: Annotated[float, Meta(ge=0.01, le=1e6)] = 0.5  # Dirichlet's α; a lower value makes the sites differ more
    sensors: tuple[str, ...] | None = None
    architecture: Architecture | None = None
    memory_budget: Megabytes | MegabyteRange | None = None  # a range is spread evenly over the sites


class Scenario(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    federation: Literal["relation", "blockwise"] = "relation"
    data: str
    modality: tuple[str, ...] = ()
    sample_rate: Rate | None = None
    window: Window = 2048
    normalize: str = "zscore"
    rare: tuple[str, ...] = ()
    seeds: Annotated[int, Meta(ge=1, le=1000)] = 5
    architecture: Architecture = "branches"
    width: Width = 16
    batch_size: BatchSize = 64
    steps: Steps = 400  # for each model that one party trains on labelled recordings
    fuse_steps: Steps | None = None  # for each model that is trained on the varied windows; default: 3 × `steps`
    rounds: Count = 40  # for each method that averages weights
    local_steps: Steps = 10  # per site and round
    share: Annotated[float, Meta(gt=0, le=1)] = 1.0  # the fraction of the sites that train in each round
    idle_memory: Megabytes | None = None  # a site's memory use before training; default: this process's
    sites: Annotated[tuple[SiteGroup, ...], Meta(min_length=1)]
    calibration: CalibrationParty | None = None
    test: Party


def read_scenario(path: str | os.PathLike[str], data: str | os.PathLike[str] | None = None) -> Scenario:
    """Read and validate the scenario at `path`, or raise InputError.

    The scenario's `data` key is relative to the file, and the `data` argument overrides it. Each party's `data` key is
    relative to the result.
    """
    table = normalize_settings(read_toml(Path(path)))
    table |= {key: _normalize_party_tables(table[key]) for key in table.keys() & {"sites", "calibration", "test"}}
    try:
        scenario = msgspec.convert(table, Scenario, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a valid scenario: {error}. Correct that key.") from error
    if any(site.count > 1 and site.windows for site in scenario.sites):
        raise InputError(f"{path} gives sites both count and windows, which could overlap between them. Drop one.")
    if scenario.federation == "relation":
        if scenario.calibration is None:
            raise InputError(f"{path} has no [calibration], which a relation federation needs. Add that table.")
        if any(site.memory_budget for site in scenario.sites):
            raise InputError(f'{path} gives a site a memory_budget. That needs federation = "blockwise".')
    return msgspec.structs.replace(
        scenario, data=str(Path(path).parent / Path(scenario.data).expanduser() if data is None else data)
    )


def _normalize_party_tables(value: Any) -> Any:
    """Normalize a party's table, or a list of tables. Any other value is left for validation to report."""
    if isinstance(value, list):
        return list(map(_normalize_party_tables, value))
    return normalize_settings(value) if isinstance(value, dict) else value
