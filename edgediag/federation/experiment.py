"""Runs the method, its baselines and its ablations on the same recordings, for one seed of a scenario."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from msgspec import structs
from torch import Tensor
from torch.nn import functional

from edgediag.evaluation.metrics import Scores
from edgediag.evaluation.modes import score_modes
from edgediag.federation.calibration import Calibration
from edgediag.federation.fusion import KnowledgePool
from edgediag.federation.global_teacher import SoftTargets, VariedTargets, add_rare_margin, distill_teacher
from edgediag.federation.knowledge import Knowledge, describe_network
from edgediag.federation.partitioning import Partition, Site
from edgediag.federation.scenario import Scenario
from edgediag.federation.varied_windows import VariedWindows
from edgediag.importers.network import Network
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import format_mode_name
from edgediag.spec.model import ModelSpec, Samples
from edgediag.training.blockwise.footprint import Footprint, measure_idle_mb
from edgediag.training.blockwise.rounds import RoundState, Schedule, UpdateAverage, compute_local_update, sample_sites
from edgediag.training.blockwise.stages import Block
from edgediag.training.fitting import encode_labels, train_network
from edgediag.training.initialization import build_network
from edgediag.training.settings import TrainSettings


@dataclass(frozen=True)
class MethodResult:
    scores: Scores
    sites: int  # the number of participating sites
    bytes_sent: int  # the total over all sites
    facts: dict[str, float] = field(default_factory=dict)


Method = Callable[[], MethodResult | dict[str, MethodResult]]


class Experiment:
    def __init__(self, scenario: Scenario, partition: Partition, seed: int) -> None:
        self.scenario = scenario
        self.partition = partition
        self.seed = seed

    def create_network(
        self, spec: ModelSpec | None = None, site: Site | None = None, width: int | None = None
    ) -> Network:
        """Return an untrained network. All global models get the same initial weights, and each `site` its own."""
        architecture = site.architecture if site else self.scenario.architecture
        seed = self.seed * 10**6 + (self.partition.sites.index(site) + 1 if site else 0)
        settings = TrainSettings(architecture=architecture, width=width or self.scenario.width, seed=seed)
        return build_network(spec or self.partition.spec, settings)

    def create_rng(self, *stream_key: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, 1, *stream_key])

    def score_network(self, network: Network) -> Scores:
        """Return the test scores of `network` with all its sensors. It may have only a subset of the classes."""
        test = self.partition.test
        sensors = list(network.spec.channels)
        class_indices = list(map(test.classes.index, network.spec.classes))
        classify = network.make_classifier(sensors)

        def predict_all_classes(windows: Samples) -> Samples:
            logits = np.full((len(windows), len(test.classes)), -np.inf, np.float32)
            logits[:, class_indices] = classify(windows)
            return logits

        return score_modes({format_mode_name(sensors): predict_all_classes}, test, network.spec.window)[
            format_mode_name(sensors)
        ]

    def run_federated_averaging(
        self,
        network: Network,
        sites: Sequence[Site],
        blocks: Sequence[Block] | None = None,
        use_spare_memory: bool = True,
        **schedule: object,
    ) -> MethodResult:
        """Train `network` by averaging the sites' weights in rounds: FedAvg, unless there are several `blocks`.

        With `use_spare_memory`, each site also trains the neighboring blocks that fit in its memory budget.
        """
        scenario = self.scenario
        blocks = blocks or [Block(0, 0, len(network.graph.nodes))]
        schedule_fields = {
            "sweeps": max(scenario.rounds // len(blocks), 1),
            "local_steps": scenario.local_steps,
            **schedule,
        }
        round_schedule = Schedule(batch_size=scenario.batch_size, **schedule_fields)  # type: ignore[arg-type]
        initial_state = RoundState.create_initial(network, blocks, round_schedule)
        sites_per_round = min(max(round(scenario.share * len(self.partition.sites)), 1), len(sites))
        site_samples = sample_sites(range(len(sites)), sites_per_round, self.create_rng(0))
        rng = self.create_rng(1)
        update_sizes: list[int] = []
        participants: set[int] = set()

        def run_round(state: RoundState, average: UpdateAverage) -> None:
            for index in next(site_samples):
                site = sites[index]
                task = state.create_task(partial(self.fits_memory, site)) if use_spare_memory else state.create_task()
                average.add(task, update := compute_local_update(task, site.recordings, rng), site.name)
                update_sizes.append(sum(tensor.nbytes for tensor in update.tensors.values()))
                participants.add(index)

        trained_network = initial_state.run_remaining_rounds(run_round)
        return MethodResult(self.score_network(trained_network), len(participants), sum(update_sizes))

    def fits_memory(self, site: Site, block: Block) -> bool:
        return True


class RelationExperiment(Experiment):
    @property
    def methods(self) -> dict[str, Method]:
        calibration_baselines = {
            "calibration": self._run_calibration_only,
            "calibration_plain": self._run_calibration_plain,
        }
        return {
            "relation": lambda: self._build_result(self._global_teacher),
            "fedavg": lambda: self.run_federated_averaging(self.create_network(), self.partition.sites),
            "distillation": self._run_plain_distillation,
            "sites": lambda: self._site_results[1],
            **(calibration_baselines if self._calibration.labelled else {}),
        }

    @property
    def ablations(self) -> dict[str, Method]:
        return {
            "no_rare_weights": lambda: self._build_result(self._distill(self._pool.counts.sum(1))),
            "no_prototypes": lambda: self._build_result(self._distill(use_relations=(False, True))),
            "no_sensitivities": lambda: self._build_result(self._distill(use_relations=(True, False))),
            "no_variations": lambda: self._build_result(self._train_teacher(replace(self._build_targets(), varied=()))),
            "no_margin": lambda: replace(
                self._build_result(self._global_teacher), scores=Experiment.score_network(self, self._global_teacher)
            ),
        }

    def score_network(self, network: Network) -> Scores:
        """Return the test scores of `network` with the rare-class margin, which every method gets."""
        return super().score_network(add_rare_margin(network))

    @property
    def _calibration(self) -> Calibration:
        assert self.partition.calibration is not None  # `read_scenario` validates this
        return self.partition.calibration

    def _train_supervised(self, network: Network, site: Site | None, stream_index: int) -> Network:
        recordings = site.recordings if site else self._calibration.windows
        steps = self.scenario.steps
        batch_size = self.scenario.batch_size
        return train_network(network, recordings, steps, batch_size, self.create_rng(2, stream_index))

    @cached_property
    def _site_results(self) -> tuple[dict[str, Knowledge], dict[str, MethodResult], int]:
        """Each site's knowledge, each site's standalone result, and the total size of the knowledge files.

        The sites' networks are discarded.
        """
        global_spec = self.partition.spec
        knowledge = {}
        standalone_results = {}
        bytes_sent = 0
        for site_number, site in enumerate(self.partition.sites, 1):
            labels = {recording.label for recording in site.recordings}
            if len(labels) < 2:
                warnings.warn(f"{site.name} holds one class only, so it has no knowledge to give.", stacklevel=2)
                continue
            classes = tuple(name for name in global_spec.classes if name in labels)
            site_spec = global_spec.select_sensors(
                [name for name in global_spec.channels if name in site.recordings[0].signals]
            )
            network = self.create_network(structs.replace(site_spec, classes=classes), site)
            network = self._train_supervised(network, site, site_number)
            content = describe_network(network, site.recordings, self._calibration).to_bytes()
            knowledge[site.name] = Knowledge.from_bytes(content, site.name)
            bytes_sent = bytes_sent + len(content)
            standalone_results[f"{site.name} alone"] = MethodResult(self.score_network(network), 1, 0)
        if not knowledge:
            raise InputError("No site of the scenario holds two classes. Give the sites more recordings.")
        return knowledge, standalone_results, bytes_sent

    @cached_property
    def _pool(self) -> KnowledgePool:
        return KnowledgePool.from_sites(self._site_results[0], self.partition.spec.classes, self._calibration)

    def _distill(self, site_weights: Tensor | None = None, use_relations: tuple[bool, bool] = (True, True)) -> Network:
        targets = self._build_targets(site_weights)
        if (relations := targets.relations) and not all(use_relations):
            valid_mask = relations.valid_mask & torch.tensor(use_relations)[:, None, None]
            targets = replace(targets, relations=replace(relations, valid_mask=valid_mask))
        return self._train_teacher(targets)

    def _build_targets(self, site_weights: Tensor | None = None) -> SoftTargets:
        return SoftTargets.from_pool(self._calibration, self._pool, site_weights)

    def _train_teacher(self, targets: SoftTargets) -> Network:
        steps = self.scenario.fuse_steps or 3 * self.scenario.steps
        return distill_teacher(self.create_network(), targets, steps, self.scenario.batch_size, self.create_rng(2, 0))

    @cached_property
    def _global_teacher(self) -> Network:
        return self._distill()

    def _build_result(self, network: Network) -> MethodResult:
        return MethodResult(self.score_network(network), len(self._site_results[0]), self._site_results[2])

    def _run_plain_distillation(self) -> MethodResult:
        return self._build_result(self._distill(torch.ones(len(self._pool.counts)), (False, False)))

    def _run_calibration_only(self) -> MethodResult:
        """Train on the calibration set and the method's varied windows, each with its source window's label."""
        calibration, spec = self._calibration, self.partition.spec
        labels = encode_labels(calibration.windows, spec.classes)
        windows = VariedWindows(calibration, list(spec.channels))
        one_hot_labels = functional.one_hot(labels, len(spec.classes)).float()
        sources = torch.from_numpy(windows.sources)
        varied = VariedTargets(windows, torch.arange(len(sources)), labels[sources], one_hot_labels[sources])
        targets = SoftTargets(calibration.windows, labels, True, one_hot_labels, None, (varied,))
        return MethodResult(self.score_network(self._train_teacher(targets)), 0, 0)

    def _run_calibration_plain(self) -> MethodResult:
        """Train on the calibration set without varied windows, as `train` does."""
        return MethodResult(self.score_network(self._train_supervised(self.create_network(), None, 0)), 0, 0)


class BlockwiseExperiment(Experiment):
    @property
    def methods(self) -> dict[str, Method]:
        methods: dict[str, Method] = {
            "scalefl": self._run_scalefl,
            "fedavg": lambda: self.run_federated_averaging(self._footprint.network, self.partition.sites),
            "allsmall": self._run_all_small,
        }
        if sites := self._sites_fitting_network:
            methods["exclusive"] = lambda: self.run_federated_averaging(self._footprint.network, sites)
        return methods

    @property
    def ablations(self) -> dict[str, Method]:
        return {
            "no_mentor": partial(self._run_scalefl, mentor=False),
            "no_harmonizer": partial(self._run_scalefl, harmonizer=False),
            "no_spare_memory": partial(self._run_scalefl, use_spare_memory=False),
        }

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint(self.create_network(), self.scenario.batch_size)

    @cached_property
    def _idle_mb(self) -> float:
        self._footprint.measure_block(self._footprint.full_block)  # loads the kernels
        return self.scenario.idle_memory or measure_idle_mb()

    def _get_available_mb(self, site: Site) -> float:
        return (site.memory_budget or np.inf) - self._idle_mb

    def fits_memory(self, site: Site, block: Block) -> bool:
        return self._footprint.measure_block(block) <= self._get_available_mb(site)

    @cached_property
    def _sites_fitting_network(self) -> list[Site]:
        return [site for site in self.partition.sites if self.fits_memory(site, self._footprint.full_block)]

    def _run_scalefl(self, **schedule: bool) -> MethodResult:
        footprint = self._footprint
        smallest_site = min(self.partition.sites, key=self._get_available_mb)
        if (blocks := footprint.plan_blocks(self._get_available_mb(smallest_site))) is None:
            raise InputError(
                f"The memory_budget of {smallest_site.name} cannot be met. The smallest that can is "
                f"{np.ceil(self._idle_mb + footprint.measure_minimum()):.0f} MB. Give it that, "
                "or lower batch_size or width."
            )
        facts: dict[str, float] = {"blocks": len(blocks), "sites_that_fit_the_whole": len(self._sites_fitting_network)}
        return replace(
            self.run_federated_averaging(footprint.network, self.partition.sites, blocks, **schedule), facts=facts
        )

    def _run_all_small(self) -> MethodResult:
        """Run FedAvg on the widest network that the site with the least memory can train without blocks."""

        def is_too_wide(width: int) -> bool:
            footprint = Footprint(self.create_network(width=width), self.scenario.batch_size)
            return footprint.measure_block(footprint.full_block) > min(
                map(self._get_available_mb, self.partition.sites)
            )

        width = max(bisect_left(range(1, self.scenario.width + 1), True, key=is_too_wide), 1)
        return replace(
            self.run_federated_averaging(self.create_network(width=width), self.partition.sites), facts={"width": width}
        )
