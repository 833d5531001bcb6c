"""Validates the sites' knowledge against each other and the calibration set, and combines it into training targets."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TypeVar

from msgspec import structs
from torch import Tensor

from edgediag.datasets.listing import normalize_name
from edgediag.evaluation.guards import find_rare_classes
from edgediag.federation.calibration import Calibration, CalibrationSource, load_calibration
from edgediag.federation.fusion import KnowledgePool
from edgediag.federation.global_teacher import SoftTargets
from edgediag.federation.knowledge import Knowledge
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import ModelSpec, Sensor
from edgediag.spec.names import rejoin_split_names
from edgediag.training.settings import TrainSettings

Value = TypeVar("Value", bound=Hashable)


@dataclass(frozen=True)
class Aggregation:
    spec: ModelSpec  # the global teacher's spec
    sites: tuple[str, ...]
    weights: Tensor  # α of eq. 10, with shape (sites, classes)
    targets: SoftTargets


def aggregate_knowledge(
    sites: Mapping[str, Knowledge],
    source: CalibrationSource,
    use_labels: bool,
    settings: TrainSettings,
    sensors: tuple[Sensor, ...] = (),
) -> Aggregation:
    """Return the global teacher's spec, the site weights and the soft targets for the calibration set in `source`.

    The teacher gets the sites' window and sample rate. Unless `settings.classes` or `sensors` is given, it gets the
    union of the sites' classes and sensors. Raise InputError if the inputs are inconsistent.
    """
    specs = {name: site.card.spec for name, site in sites.items()}
    window = _require_agreement({name: spec.window for name, spec in specs.items()}, "window")
    rate = _require_agreement({name: spec.sample_rate for name, spec in specs.items()}, "sample_rate")
    input_spec = ModelSpec(
        classes=("",),
        sensors=sensors or _merge_sensors(specs),
        window=window,
        sample_rate=rate,
        normalize=settings.normalize,
    )
    input_spec.list_modes()  # raises InputError for more sensors than `compress` supports
    spec, calibration = load_calibration(source, input_spec, settings.modality, settings.sample_rate, use_labels)
    all_classes = _merge_classes(specs, calibration)
    classes = rejoin_split_names(settings.classes or all_classes, all_classes)
    if not set(classes) <= set(all_classes) or not 2 <= len(set(classes)) == len(classes):
        raise InputError(
            f"{format_setting('classes')} must name two or more classes, each once, got {', '.join(classes)}. "
            f"Choose from {', '.join(all_classes)}."
        )
    pool = KnowledgePool.from_sites(sites, all_classes, calibration)
    class_indices = list(map(all_classes.index, classes))
    rare = find_rare_classes(dict(zip(classes, pool.counts.sum(0)[class_indices].tolist(), strict=True)))
    targets = SoftTargets.from_pool(calibration, pool).select_classes(class_indices)
    if missing := [name for index, name in enumerate(classes) if index not in targets.labels]:
        problem = "has no recording of" if calibration.labelled else "has no window that the sites classify as"
        raise InputError(
            f"The calibration set {problem} {', '.join(missing)}, so the teacher could not learn that. "
            f"Add some and have the sites describe again, or list the other classes with {format_setting('classes')}."
        )
    return Aggregation(
        structs.replace(spec, classes=classes, rare=rare),
        tuple(sites),
        pool.compute_weights()[:, class_indices],
        targets,
    )


def _find_most_common(values: Iterable[Value]) -> Value:
    return Counter(values).most_common(1)[0][0]


def _require_agreement(values: Mapping[str, Value], key: str) -> Value:
    """Return the value of the setting `key`, or raise InputError if `values`, keyed by site name, differ."""
    majority_value = _find_most_common(values.values())
    setting_name = key.replace("_", " ")
    if outlier_site := next((name for name, value in values.items() if value != majority_value), None):
        majority_site = next(name for name, value in values.items() if value == majority_value)
        raise InputError(
            f"{outlier_site} has the {setting_name} {values[outlier_site]}, and {majority_site} has {majority_value}. "
            f"Their outputs are for different windows: have all sites train with the same {format_setting(key)}."
        )
    return majority_value


def _merge_sensors(specs: Mapping[str, ModelSpec]) -> tuple[Sensor, ...]:
    """Return the union of the sites' sensors, in the order of the site that has the most.

    Each sensor gets the columns that most sites read. Raise InputError if two sensors share a column.
    """
    all_sensors = [
        sensor for spec in sorted(specs.values(), key=lambda spec: -len(spec.sensors)) for sensor in spec.sensors
    ]
    _merge_names({name: list(spec.channels) for name, spec in specs.items()}, "sensor")
    names = dict.fromkeys(sensor.name for sensor in all_sensors)
    sensors = tuple(_find_most_common(sensor for sensor in all_sensors if sensor.name == name) for name in names)
    for pair in combinations(sensors, 2):
        if set(pair[0].columns) & set(pair[1].columns):
            descriptions = (
                f"{next(name for name in specs if sensor in specs[name].sensors)} reads {sensor.as_modality}"
                for sensor in pair
            )
            raise InputError(
                f"{' and '.join(descriptions)}: two sensors from one column of the calibration set. "
                "Have the site that is wrong describe again, "
                f"with {format_setting('calibration_modality', 'NAME=COLUMNS')}."
            )
    return sensors


def _merge_names(names: Mapping[str, Sequence[str]], kind: str) -> list[str]:
    """Return the sorted union of `names`, which is keyed by party.

    Raise InputError if two parties spell a name differently, since it would silently become two classes or sensors.
    """
    first_spellings: dict[str, tuple[str, str]] = {}
    for party, party_names in names.items():
        for name in party_names:
            first_spelling, first_party = first_spellings.setdefault(normalize_name(name), (name, party))
            if first_spelling != name and first_party != party:
                raise InputError(
                    f"Is {name!r} in {party} the same {kind} as {first_spelling!r} in {first_party}? Spell it one way."
                )
    return sorted({name for party_names in names.values() for name in party_names})


def _merge_classes(specs: Mapping[str, ModelSpec], calibration: Calibration) -> tuple[str, ...]:
    site_classes = {name: spec.classes for name, spec in specs.items()}
    labels = calibration.dataset.classes if calibration.labelled else ()
    all_classes = _merge_names({**site_classes, "the calibration set": labels}, "class")
    if labels and not any(set(labels) & set(classes) for classes in site_classes.values()):
        raise InputError(
            f"No site knows any of the calibration set's labels ({', '.join(labels[:5])}). Name its folders after the "
            f"sites' classes, or add {format_setting('unlabelled', True)}."
        )
    return tuple(all_classes)
