"""`details.json`: the search results of `compress`, for the report. A device verifies it, and never parses it."""

import msgspec
from msgspec import Struct

from edgediag.spec.errors import InputError
from edgediag.storage.bundle import Bundle
from edgediag.storage.evidence import Guard
from edgediag.storage.manifest import DETAILS, Size

Counts = list[list[int]]  # a row per true class, a column per predicted one
Cosines = list[list[float]]  # (classes, classes)


class RelationMatrices(Struct, frozen=True):
    prototype: Cosines
    sensitivity: Cosines


class Trial(Struct, frozen=True):
    """One model in FP32, on the guards' windows."""

    size: Size
    estimated_cost: float  # on the target, as the search ranks by it; only ratios are meaningful
    latency_ms: float | None  # the median of the engine's call; None if the target is another machine
    accuracy: float
    recall: dict[str, float]
    tightest_guard: Guard
    has_room: bool  # whether it passes the guards with the margin that the search prefers
    standard: bool = False


class NoveltyDetails(Struct, frozen=True):
    """Fractions of held-out windows that are unfamiliar."""

    turned_away: dict[str, float]  # the false rejection rate per class, under limits set on other held-out windows
    allowed: dict[str, float]  # the maximum of that rate
    disturbed: dict[str, float]  # per kind of disturbance


class ConditionDetails(Struct, frozen=True):
    """The held-out windows of one operating condition."""

    windows: int
    teacher_accuracy: float
    accuracy: float
    lowest_recall: tuple[str, float]  # the student's, with its class


class ComparedScores(ConditionDetails, frozen=True):
    """The student and the teacher on a set of recordings, whether or not those were held out."""

    recall: dict[str, float]  # of the classes that have windows
    teacher_recall: dict[str, float]


class MachineSplit(Struct, frozen=True):
    """How the machines of a label table were divided between fitting and held-out data."""

    held_out: list[str]  # nothing was fitted on any of their recordings
    partly_held_out: list[str]
    classes_without_held_out_machine: list[str]  # not scored on the machines in `held_out` alone


class ModeDetails(Struct, frozen=True):
    teacher: Trial
    candidates: list[Trial]  # in the order tried
    chosen: int | None  # an index of `candidates`; None where the bundle holds the teacher itself
    latency_ms: float | None  # this and `confusion` are of the mode's first file
    confusion: Counts
    teacher_confusion: Counts
    relations: RelationMatrices
    novelty: NoveltyDetails | None = None
    conditions: dict[str, ConditionDetails] = {}
    calibration: ComparedScores | None = None  # on the whole calibration set
    machines: dict[str, ComparedScores] = {}  # on each machine's calibration and validation recordings


class Details(Struct, frozen=True):
    timed_on: str | None  # the processor
    teacher_relations: RelationMatrices  # with every sensor, which is what each student is trained to match
    modes: dict[str, ModeDetails]
    held_out: list[str] = []  # the recordings that the guards' labelled windows came from
    machine_split: MachineSplit | None = None  # None if no machine is named


def read_details(bundle: Bundle) -> Details | None:
    """Return the bundle's details, or None if it has none."""
    if not bundle.has_file(DETAILS):
        return None
    try:
        return msgspec.json.decode(bundle.read(DETAILS), type=Details)
    except msgspec.DecodeError as error:
        raise InputError(f"This release cannot read {bundle.path / DETAILS} ({error}). Upgrade edgediag.") from error
