"""Partitions a scenario's recordings into disjoint sets for its sites, its calibration set and its test set."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from itertools import combinations
from pathlib import Path

import numpy as np
from msgspec import structs

from edgediag.datasets.dataset import load_dataset
from edgediag.datasets.listing import normalize_name
from edgediag.evaluation.guards import resolve_rare_and_healthy_classes
from edgediag.federation.calibration import Calibration
from edgediag.federation.scenario import Party, Scenario, SiteGroup
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import parse_modalities
from edgediag.spec.model import ModelSpec
from edgediag.training.data import build_sensors
from edgediag.training.settings import Architecture


@dataclass(frozen=True, eq=False)
class Site:
    name: str
    recordings: tuple[Recording, ...]
    architecture: Architecture
    memory_budget: float | None


@dataclass(frozen=True)
class Partition:
    spec: ModelSpec  # the global teacher's spec
    sites: list[Site]
    calibration: Calibration | None
    test: Dataset


class Partitioner:
    """Loads a scenario's recordings once, and draws the windows, noise and assignment to sites for each seed."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        modalities = parse_modalities(scenario.modality)
        self._parties: dict[str, Party] = {}
        for number, site in enumerate(scenario.sites, 1):
            name = site.name or f"site {number}"
            if self._parties.setdefault(name, site) is not site or name in ("calibration", "test"):
                raise InputError(f"Two parties of the scenario are called {name}. Rename one.")
        self._parties |= {"calibration": scenario.calibration} if scenario.calibration else {}
        self._parties["test"] = scenario.test
        datasets: dict[Path, Dataset] = {}
        for path in dict.fromkeys(map(self._resolve_data_path, self._parties.values())):
            rate = next((dataset.rate for dataset in datasets.values()), None)
            rates = {"sample_rate": scenario.sample_rate, "model_rate": rate}
            datasets[path] = load_dataset(path, modalities, window=scenario.window, classes=None, **rates)
        first_dataset = next(iter(datasets.values()))
        self._spec = ModelSpec(
            classes=tuple(sorted({name for dataset in datasets.values() for name in dataset.classes})),
            sensors=build_sensors(first_dataset, modalities),
            window=scenario.window,
            sample_rate=first_dataset.rate,
            normalize=scenario.normalize,
        )
        for dataset in datasets.values():
            self._spec.check_channels(dataset.channels)
        if unknown := [
            name for name in scenario.rare if normalize_name(name) not in map(normalize_name, self._spec.classes)
        ]:
            raise InputError(f"The scenario's `rare` names {unknown[0]}. Choose from {', '.join(self._spec.classes)}.")
        self._recordings_by_party = {
            name: self._select_recordings(name, party, datasets[self._resolve_data_path(party)])
            for name, party in self._parties.items()
        }
        self._check_no_overlap()

    def _resolve_data_path(self, party: Party) -> Path:
        return (Path(self.scenario.data) / (party.data or "")).resolve()

    def _select_recordings(self, name: str, party: Party, dataset: Dataset) -> list[Recording]:
        class_names = [*party.without, *(party.windows if isinstance(party.windows, dict) else ())]
        sensors = list(party.sensors or ()) if isinstance(party, SiteGroup) else []
        for names, valid_names in ((class_names, [*self._spec.classes, "*"]), (sensors, list(dataset.channels))):
            if unknown := [entry for entry in names if entry not in valid_names]:
                raise InputError(f"The scenario's {name} names {unknown[0]}. Choose from {', '.join(valid_names)}.")
        recordings = [
            recording
            for recording in dataset.recordings
            if recording.label not in party.without and fnmatch(_get_file_name(recording), party.files)
        ]
        if not recordings:
            raise InputError(f"The scenario gives {name} no recording. Check its `files` and `without`.")
        return recordings

    def _check_no_overlap(self) -> None:
        sources = {
            name: {recording.source for recording in recordings}
            for name, recordings in self._recordings_by_party.items()
        }
        for (name, party), (other_name, other) in combinations(self._parties.items(), 2):
            shared = sources[name] & sources[other_name]
            if shared and party.span[0] < other.span[1] and other.span[0] < party.span[1]:
                raise InputError(
                    f"In the scenario, {name} and {other_name} share samples of {min(shared)}. "
                    "Give each a `span` of its own, as in span = [0.0, 0.25]."
                )

    def partition(self, seed: int) -> Partition:
        """Return the sites, the calibration set and the test set that `seed` draws."""
        scenario = self.scenario
        sites = []
        recordings_by_party = {}
        for number, (name, party) in enumerate(self._parties.items()):
            rng = np.random.default_rng([seed, number])
            recordings_by_party[name] = self._cut_segments(name, party, rng)
            if isinstance(party, SiteGroup):
                sites += self._build_sites(name, party, recordings_by_party[name], rng)
        training_set = Dataset(
            tuple(recording for site in sites for recording in site.recordings), self._spec.classes, None
        )
        spec = structs.replace(self._spec, rare=resolve_rare_and_healthy_classes(training_set, scenario.rare, None)[0])
        calibration = None
        if scenario.calibration:
            calibration_set = Dataset(tuple(recordings_by_party["calibration"]), spec.classes, spec.sample_rate)
            calibration = Calibration(calibration_set, scenario.calibration.labelled, spec.window, spec.sample_rate)
        return Partition(
            spec, sites, calibration, Dataset(tuple(recordings_by_party["test"]), spec.classes, spec.sample_rate)
        )

    def _cut_segments(self, name: str, party: Party, rng: np.random.Generator) -> list[Recording]:
        window, by_class = self.scenario.window, defaultdict(list)
        for recording in self._recordings_by_party[name]:
            span = recording.slice_samples(*(int(edge * recording.length) for edge in party.span))
            if span.length < window:
                raise InputError(
                    f"The span of {name} has {span.length:,} samples of {recording.source}, and a window needs "
                    f"{window:,}. Widen the span."
                )
            by_class[str(recording.label)].append(span if party.snr_db is None else _add_noise(span, party.snr_db, rng))
        counts = party.windows if isinstance(party.windows, dict) else {"*": party.windows}
        segments: list[Recording] = []
        for label, spans in by_class.items():
            count = counts.get(label, counts.get("*"))
            segments += _sample_windows(spans, count, window, rng) if count else spans
        return segments

    def _build_sites(
        self, name: str, group: SiteGroup, recordings: list[Recording], rng: np.random.Generator
    ) -> list[Site]:
        if group.sensors:
            recordings = [
                replace(
                    recording,
                    signals={key: signal for key, signal in recording.signals.items() if key in group.sensors},
                )
                for recording in recordings
            ]
        recordings_by_site = (
            [recordings] if group.count == 1 else _split_among_sites(recordings, group, self.scenario.window, rng)
        )
        budget = group.memory_budget
        budgets = (
            np.linspace(budget[0], budget[1], group.count).tolist()
            if isinstance(budget, tuple)
            else [budget] * group.count
        )
        architecture = group.architecture or self.scenario.architecture
        return [
            Site(name + f".{index + 1}" * (group.count > 1), tuple(site_recordings), architecture, budgets[index])
            for index, site_recordings in enumerate(recordings_by_site)
        ]


def _get_file_name(recording: Recording) -> str:
    """Return the file name of `recording`, without the `#N` suffix that numbers the recordings of one file."""
    return re.sub(r"#\d+$", "", Path(recording.source).name)


def _add_noise(recording: Recording, snr_db: float, rng: np.random.Generator) -> Recording:
    signals = {
        name: signal
        + signal.std(1, keepdims=True) * 10 ** (-snr_db / 20) * rng.standard_normal(signal.shape, np.float32)
        for name, signal in recording.signals.items()
    }
    return replace(recording, signals=signals)


def _sample_windows(spans: Sequence[Recording], count: int, window: int, rng: np.random.Generator) -> list[Recording]:
    """Return `count` windows, one at a random offset in each of `count` equal segments of `spans`.

    The windows overlap if the spans are short.
    """
    edges = np.cumsum([0, *(span.length - window + 1 for span in spans)])
    offsets = ((np.arange(count) + rng.random(count)) * edges[-1] / count).astype(int)
    span_indices = np.searchsorted(edges, offsets, "right") - 1
    return [
        spans[span_index].slice_samples(start, start + window)
        for span_index, start in zip(span_indices, offsets - edges[span_indices], strict=True)
    ]


def _split_among_sites(
    recordings: Sequence[Recording], group: SiteGroup, window: int, rng: np.random.Generator
) -> list[list[Recording]]:
    """Return each site's recordings. Each class is split by Dirichlet proportions, and no site is left empty."""
    window_counts = [recording.length // window for recording in recordings]
    if sum(window_counts) < group.count:
        raise InputError(
            f"The scenario has {sum(window_counts):,} windows for {group.count:,} sites, which need one each. "
            "Lower `count`."
        )
    labels = dict.fromkeys(recording.label for recording in recordings)
    proportions = {label: rng.dirichlet(np.full(group.count, group.skew)) for label in labels}
    site_indices = np.concatenate(
        [
            rng.choice(group.count, window_count, p=proportions[recording.label])
            for recording, window_count in zip(recordings, window_counts, strict=True)
        ]
    )
    site_indices[rng.permutation(len(site_indices))[: group.count]] = np.arange(group.count)
    recordings_by_site: list[list[Recording]] = [[] for _ in range(group.count)]
    for recording, assigned_sites in zip(
        recordings, np.split(site_indices, np.cumsum(window_counts)[:-1]), strict=True
    ):
        start = 0
        for site, count in rng.permutation(np.stack(np.unique(assigned_sites, return_counts=True), 1)).tolist():
            recordings_by_site[site].append(recording.slice_samples(start, start := start + count * window))
    return recordings_by_site
