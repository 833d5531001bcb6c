"""The server of a relation federation. Each round collects the sites' knowledge, and trains a global teacher."""

import contextlib

from msgspec import structs

from edgediag.datasets.dataset import load_optionally_labelled_dataset
from edgediag.federation.aggregation import Aggregation, aggregate_knowledge
from edgediag.federation.calibration import Calibration
from edgediag.federation.flower import envelope, wire
from edgediag.federation.flower.client_manager import ClientManager
from edgediag.federation.flower.config import RelationOptions, RunConfig
from edgediag.federation.flower.round_store import RoundStore, SavedRound
from edgediag.federation.fusion import KnowledgePool
from edgediag.federation.job import train_global_teacher
from edgediag.federation.knowledge import Knowledge
from edgediag.importers.network import Network
from edgediag.importers.teacher import Preprocessor
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import parse_modalities
from edgediag.spec.model import ModelSpec
from edgediag.training.data import build_sensors
from edgediag.training.initialization import build_network
from edgediag.training.loop import choose_device


class RelationServer:
    def __init__(self, run: RunConfig[RelationOptions], clients: ClientManager) -> None:
        self._run, self._clients = run, clients
        settings = run.training
        modalities = parse_modalities(run.training.modality)
        dataset, labelled = load_optionally_labelled_dataset(
            run.options.calibration, modalities, settings.sample_rate, None, not run.options.unlabelled
        )
        rate = run.start.spec.sample_rate if run.start else dataset.rate
        self._calibration = Calibration(dataset, labelled, settings.window, rate)
        self._spec = ModelSpec(
            classes=settings.classes or (dataset.classes if labelled or not run.start else run.start.spec.classes),
            sensors=build_sensors(dataset, modalities),
            window=settings.window,
            sample_rate=rate,
            normalize=settings.normalize,
        )
        # These calls raise for invalid settings now, instead of after the sites have trained.
        self._spec.list_modes()
        Preprocessor(self._spec)
        choose_device(settings.device)
        if run.start:
            build_network(self._spec, settings, start_network=run.start)
        self.store = RoundStore(run, calibration=self._calibration.compute_fingerprint_and_order(dataset.channels)[0])

    def train_teacher(self, saved: SavedRound | None) -> Network:
        """Run the rounds after `saved`, or all rounds if it is None, and return the last round's teacher."""
        rounds = self._run.options.rounds
        reporter = self._clients.reporter
        while saved is None or saved.round < rounds:
            round_number, previous_teacher = (saved.round + 1, saved.network) if saved else (1, None)
            aggregation = self._run_round(round_number, previous_teacher)
            previous_classes = previous_teacher.spec.classes if previous_teacher else ()
            if missing_classes := [name for name in previous_classes if name not in aggregation.spec.classes]:
                reporter.print_message(
                    f"No site of this round holds {', '.join(missing_classes)}, so the teacher loses that."
                )
            start_network = previous_teacher or self._run.start
            teacher = train_global_teacher(aggregation, self._run.training, reporter, None, start_network)
            saved = SavedRound(round_number, teacher)
            self.store.save(saved)
            reporter.print_message(f"Round {round_number} is saved, from {', '.join(aggregation.sites)}.")
        return saved.network

    def _run_round(self, round_number: int, previous_teacher: Network | None) -> Aggregation:
        clients = self._clients
        rate = self._spec.sample_rate
        sensors = self._spec.sensors
        shared_settings = structs.replace(self._run.training, modality=tuple(sensor.as_modality for sensor in sensors))
        request = wire.pack_request(
            wire.Request(training=shared_settings, rate=rate, sensors=sensors, round=round_number), previous_teacher
        )

        def try_round() -> Aggregation | None:
            sites_by_fingerprint: dict[str, dict[str, Knowledge]] = {}

            def parse_knowledge(site: int, data: bytes) -> Knowledge:
                knowledge = Knowledge.from_bytes(data, "Its answer")
                self._check_knowledge(knowledge, sites_by_fingerprint.get(knowledge.card.recordings, {}))
                sites_by_fingerprint[knowledge.card.recordings] = {clients.format_label(site): knowledge}
                return knowledge

            answers = clients.send_request(envelope.KNOWLEDGE, request, clients.list_online_sites(), parse_knowledge)
            return self._aggregate_consistent_sites(answers) if answers else None

        return clients.run_with_retries(f"Round {round_number} of {self._run.options.rounds}", try_round)

    def _check_knowledge(self, knowledge: Knowledge, same_recordings: dict[str, Knowledge]) -> None:
        """Raise InputError if `knowledge` does not match the run, or duplicates a site in `same_recordings`."""
        site_spec, spec = knowledge.card.spec, self._spec
        extra_sensors = set(site_spec.sensors) - set(spec.sensors)
        if (site_spec.window, site_spec.sample_rate) != (spec.window, spec.sample_rate) or extra_sensors:
            actual, expected = (
                f"{input_spec.channels} in windows of {input_spec.window:,} at {input_spec.sample_rate} Hz"
                for input_spec in (site_spec, spec)
            )
            raise InputError(f"It describes other inputs than the run has: {actual}, not {expected}.")
        unknown = [name for name in site_spec.classes if name not in spec.classes]
        if unknown and self._calibration.labelled and not self._run.training.classes:
            raise InputError(
                f"The calibration set has no recording of its {', '.join(unknown)}. Add some, or spell the name as "
                "there, or list the teacher's classes in classes."
            )
        KnowledgePool.from_sites({**same_recordings, "Its knowledge": knowledge}, site_spec.classes, self._calibration)

    def _aggregate_consistent_sites(self, answers: dict[int, Knowledge]) -> Aggregation:
        """Aggregate `answers`, and exclude one site if that resolves an inconsistency.

        Some errors, such as a class in another spelling, appear only when sites are compared.
        """
        try:
            return self._aggregate(answers)
        except InputError as error:
            for site in sorted(answers, key=lambda site: len(answers[site].counts)) if len(answers) > 1 else ():
                with contextlib.suppress(InputError):
                    aggregation = self._aggregate({other: answers[other] for other in answers if other != site})
                    self._clients.report_exclusion(site, error)
                    return aggregation
            raise

    def _aggregate(self, answers: dict[int, Knowledge]) -> Aggregation:
        """Aggregate `answers` with all the run's sensors, so that absent sites can also start from the teacher."""
        sites = {
            self._clients.format_label(site): answers[site] for site in sorted(answers, key=self._clients.format_label)
        }
        settings = structs.replace(self._run.training, modality=(), sample_rate=None)
        calibration = self._calibration
        return aggregate_knowledge(sites, calibration.dataset, calibration.labelled, settings, self._spec.sensors)
