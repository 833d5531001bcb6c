"""`federate simulate`: runs a federation and its baselines in one process, and averages the scores over seeds."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from edgediag.federation.experiment import BlockwiseExperiment, MethodResult, RelationExperiment
from edgediag.federation.partitioning import Partitioner
from edgediag.federation.scenario import read_scenario
from edgediag.progress import Reporter
from edgediag.spec.errors import InputError, format_setting


@dataclass(frozen=True)
class MethodSummary:
    """One method's means over the seeds. Rates are fractions, on the test set with every sensor."""

    accuracy: float
    macro_f1: float
    rare_recall: float | None  # the mean over the rare classes
    sites: float  # the number of participating sites
    bytes_sent: float
    facts: dict[str, float]  # such as the number of blocks
    per_seed: list[dict[str, float | None]]


@dataclass(frozen=True)
class SimulationResult:
    """The result of `simulate`. Its field names are the keys of the JSON output."""

    federation: str
    seeds: int
    sites: int
    rare: tuple[str, ...]
    methods: dict[str, MethodSummary]


def simulate(
    scenario: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    seeds: int | None = None,
    methods: Sequence[str] = (),
    ablations: bool = False,
    progress: bool = True,
) -> SimulationResult:
    """Run a federation and its baselines in one process, and return each method's scores.

    Raises InputError for invalid input.

    Args:
        scenario: A TOML file that assigns recordings to the sites, the calibration set and the test set.
        data: The labelled recordings, in place of the scenario's `data`.
        seeds: How many seeds to average over, in place of the scenario's `seeds`.
        methods: The methods to run, such as ["relation", "fedavg"]. By default, the method and all its baselines.
        ablations: Also run the method with each of its parts left out.
        progress: Show progress on stderr.
    """
    config = read_scenario(scenario, data)
    reporter = Reporter(progress)
    if seeds is not None and seeds < 1:
        raise InputError(f"{format_setting('seeds', seeds)} is not valid. Give 1 or more.")
    with reporter.show_progress("Reading the recordings"):
        partitioner = Partitioner(config)
    experiment_type = RelationExperiment if config.federation == "relation" else BlockwiseExperiment
    results_by_method: dict[str, list[MethodResult]] = defaultdict(list)
    rare: dict[str, None] = {}
    for seed in range(seeds or config.seeds):
        partition = partitioner.partition(seed)
        rare |= dict.fromkeys(partition.spec.rare)
        experiment = experiment_type(config, partition, seed)
        available_methods = experiment.methods | experiment.ablations
        if unknown := [name for name in methods if name not in available_methods]:
            raise InputError(f"This scenario has no method {unknown[0]!r}. Choose from {', '.join(available_methods)}.")
        for name in dict.fromkeys([*(methods or experiment.methods), *(experiment.ablations if ablations else ())]):
            with reporter.show_progress(f"Seed {seed}: {name}"):
                result = available_methods[name]()
            for result_name, method_result in (result if isinstance(result, dict) else {name: result}).items():
                results_by_method[result_name].append(method_result)
                reporter.print_message(f"Seed {seed}, {result_name}: {method_result.scores.accuracy:.1%}")
    summaries = {name: _summarize_results(results, list(rare)) for name, results in results_by_method.items()}
    return SimulationResult(config.federation, seeds or config.seeds, len(partition.sites), tuple(rare), summaries)


def _summarize_results(results: Sequence[MethodResult], rare: Sequence[str]) -> MethodSummary:
    def average_known(rates: Sequence[float | None]) -> float | None:
        known = [rate for rate in rates if rate is not None]
        return fmean(known) if known else None

    recalls = [average_known([result.scores.recall[name] for name in rare]) for result in results]
    return MethodSummary(
        fmean(result.scores.accuracy for result in results),
        fmean(result.scores.macro_f1 for result in results),
        average_known(recalls),
        fmean(result.sites for result in results),
        fmean(result.bytes_sent for result in results),
        {key: fmean(result.facts[key] for result in results) for key in results[0].facts},
        [
            {"accuracy": result.scores.accuracy, "macro_f1": result.scores.macro_f1, "rare_recall": recall}
            for result, recall in zip(results, recalls, strict=True)
        ],
    )
