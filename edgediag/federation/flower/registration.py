"""Selects the sites that can train one network block-wise, and plans a spec and blocks that fit all of them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec import structs

from edgediag.datasets.listing import normalize_name
from edgediag.evaluation.guards import find_rare_classes
from edgediag.federation.flower import envelope, wire
from edgediag.federation.flower.client_manager import ClientManager
from edgediag.federation.flower.config import BlockwiseOptions, RunConfig
from edgediag.federation.flower.wire import Memory, SiteResources
from edgediag.importers.network import Network
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import DEFAULT_MODALITY, parse_modalities
from edgediag.spec.model import MAX_SENSORS, ModelSpec, Sensor
from edgediag.spec.normalization import select_channels
from edgediag.training.blockwise.footprint import JITTER_MB, MB, Footprint
from edgediag.training.blockwise.stages import Block
from edgediag.training.initialization import build_network

_COPIES_IN_TRANSIT = 4  # copies of the weights in Flower's message, its chunks, and the checksum computation


class Registration:
    """Tracks the resources of the sites that take part in a block-wise run."""

    def __init__(self, run: RunConfig[BlockwiseOptions], clients: ClientManager) -> None:
        self._run, self._clients = run, clients
        self.resources: dict[int, SiteResources] = {}  # the participating sites' resources, keyed by node ID
        self._rejected_sites: set[int] = set()
        self._footprint: Footprint | None = None

    def plan(self) -> tuple[Network, list[Block]] | None:
        """Return the network and the blocks that fit every eligible site's memory, or None if no site is eligible."""
        settings, start = self._run.training, self._run.start
        rate = start.spec.sample_rate if start else settings.sample_rate
        trial_spec = ModelSpec(
            classes=("a", "b"),
            sensors=(Sensor(DEFAULT_MODALITY.name, (), 1),),
            window=settings.window,
            sample_rate=rate,
            normalize=select_channels(settings.normalize, [0]),
        )
        self._rejected_sites.clear()
        self.resources = self._request_resources(
            self._clients.list_online_sites(), settings.modality, rate, start or build_network(trial_spec, settings)
        )
        # Rejecting a site can remove classes and sensors from the network, so plan again after each rejection.
        while self.resources:
            spec = self._build_majority_spec(rate)
            if self._reject_sites(self.resources, _make_spec_check(spec)):
                continue
            _check_classes(spec, self.resources)
            footprint = self._get_footprint(build_network(spec, settings, start_network=start))
            if not self._reject_sites(self.resources, _make_memory_check(footprint.network, footprint.measure_minimum)):
                available_mb = min(
                    _compute_available_mb(site_resources.memory, footprint.network)
                    for site_resources in self.resources.values()
                )
                blocks = footprint.plan_blocks(available_mb) if available_mb < math.inf else [footprint.full_block]
                assert blocks is not None  # every remaining site fits the minimum footprint
                self._report_unused_classes(self.resources, spec)
                return footprint.network, blocks
        return None

    def refresh_members(self, network: Network, blocks: Sequence[Block]) -> list[int]:
        """Return the node IDs of the eligible online sites. A new or reconnected site must fit the planned `blocks`."""
        online_sites = self._clients.list_online_sites()
        spec = network.spec
        self._rejected_sites.intersection_update(online_sites)
        self.resources = {site: self.resources[site] for site in online_sites if site in self.resources}
        if new_sites := [
            site for site in online_sites if site not in self.resources and site not in self._rejected_sites
        ]:
            resources = self._request_resources(new_sites, list(spec.channels), spec.sample_rate, network)
            footprint = self._get_footprint(network)
            self._reject_sites(resources, _make_spec_check(spec))
            self._reject_sites(
                resources, _make_memory_check(network, lambda: max(map(footprint.measure_block, blocks)))
            )
            self._report_unused_classes(resources, spec)
            self.resources |= resources
        return [site for site in online_sites if site in self.resources]

    def make_fit_predicate(self, site: int, network: Network) -> Callable[[Block], bool]:
        """Return a predicate for whether `site` has enough memory to train a block of `network`."""
        footprint = self._get_footprint(network)
        available_mb = _compute_available_mb(self.resources[site].memory, network)
        return lambda block: available_mb == math.inf or footprint.measure_block(block) <= available_mb

    def _get_footprint(self, network: Network) -> Footprint:
        """Return the footprint of `network`. It does not depend on the weights, so it is cached by spec."""
        if self._footprint is None or self._footprint.network.spec != network.spec:
            self._footprint = Footprint(network, self._run.training.batch_size)
        return self._footprint

    def _request_resources(
        self, sites: list[int], sensors: Sequence[str], rate: float | None, trial_network: Network
    ) -> dict[int, SiteResources]:
        def parse_resources(_: int, data: bytes) -> SiteResources:
            site_resources, _tensors = wire.RESOURCES.unpack(data, "Its answer")
            parse_modalities([sensor.as_modality for sensor in site_resources.sensors])
            return site_resources

        request = wire.Request(training=structs.replace(self._run.training, modality=tuple(sensors)), rate=rate)
        resources = self._clients.send_request(
            envelope.RESOURCES, wire.pack_request(request, trial_network), sites, parse_resources
        )
        return {site: resources[site] for site in sites if site in resources}

    def _reject_sites(
        self, resources: dict[int, SiteResources], find_problem: Callable[[SiteResources], str | None]
    ) -> bool:
        """Report and delete the sites in `resources` that `find_problem` rejects, and return whether there were any."""
        problems = {
            site: problem for site, site_resources in resources.items() if (problem := find_problem(site_resources))
        }
        for site, problem in problems.items():
            self._clients.report_exclusion(site, problem)
            self._rejected_sites.add(site)
            del resources[site]
        return bool(problems)

    def _report_unused_classes(self, resources: Mapping[int, SiteResources], spec: ModelSpec) -> None:
        for site, site_resources in resources.items():
            if unused := [name for name in site_resources.windows if name not in spec.classes]:
                label = self._clients.format_label(site)
                self._clients.reporter.print_message(
                    f"{label} does not train on {', '.join(unused)}: the teacher lacks that."
                )

    def _build_majority_spec(self, rate: float | None) -> ModelSpec:
        """Return a spec with the union of the sites' classes and sensors, unless the run config sets those.

        Where sites differ in spelling, channels, columns or sample rate, the most common value is used.
        """
        settings = self._run.training
        start = self._run.start
        resources = self.resources.values()
        spellings: dict[str, str] = {}
        for name, _ in Counter(name for site_resources in resources for name in site_resources.windows).most_common():
            spellings.setdefault(normalize_name(name), name)
        classes = settings.classes or tuple(sorted(spellings.values()))
        if start and not settings.classes and set(classes) == set(start.spec.classes):
            classes = start.spec.classes
        sensors: dict[str, Sensor] = {}
        sensor_counts = Counter(sensor for site_resources in resources for sensor in site_resources.sensors)
        channel_counts = Counter((sensor.name, sensor.channels) for sensor in sensor_counts.elements())
        for sensor in sorted(
            sensor_counts, key=lambda sensor: (-channel_counts[sensor.name, sensor.channels], -sensor_counts[sensor])
        ):
            if len(sensors) < MAX_SENSORS:
                sensors.setdefault(normalize_name(sensor.name), sensor)
        if settings.modality:
            channels = {sensor.name: sensor.channels for sensor in sensors.values()}
            teacher_channels = start.spec.channels if start else channels
            modalities = (modality for modality in parse_modalities(settings.modality) if modality.name in channels)
            sensors = {
                modality.name: Sensor(modality.name, modality.columns, teacher_channels[modality.name])
                for modality in modalities
            }
        rate_counts = Counter(site_resources.rate for site_resources in resources)
        windows = {name: sum(site_resources.windows.get(name, 0) for site_resources in resources) for name in classes}
        return ModelSpec(
            classes=classes,
            sensors=tuple(sensors.values()),
            window=settings.window,
            sample_rate=rate if rate or start else rate_counts.most_common(1)[0][0],
            normalize=settings.normalize,
            rare=find_rare_classes(windows),
        )


def _check_classes(spec: ModelSpec, resources: Mapping[int, SiteResources]) -> None:
    site_classes = {name for site_resources in resources.values() for name in site_resources.windows}
    if not site_classes.issuperset(spec.classes) or not 2 <= len(set(spec.classes)) == len(spec.classes):
        raise InputError(
            f"The teacher needs two or more classes, each named once and held by a site. It would have "
            f"{', '.join(spec.classes)}, and the sites hold {', '.join(sorted(site_classes))}. "
            "Correct classes, or add a site."
        )


def _make_spec_check(spec: ModelSpec) -> Callable[[SiteResources], str | None]:
    """Return a function that gives the reason why a site's resources do not match `spec`, or None."""
    spellings = {normalize_name(name): name for name in spec.classes}
    channels = spec.channels

    def find_mismatch(site_resources: SiteResources) -> str | None:
        site_channels = {sensor.name: sensor.channels for sensor in site_resources.sensors}
        if site_resources.rate != spec.sample_rate:
            return (
                f"Its rate is {site_resources.rate} Hz, and the teacher's {spec.sample_rate}. "
                "With sample-rate in the run config, every site resamples to that."
            )
        if not site_channels.items() <= channels.items():
            return f"It has the channels {site_channels}, and the teacher takes {channels}. Correct its modality."
        for name in site_resources.windows:
            if name not in spec.classes and normalize_name(name) in spellings:
                return f"Is its {name!r} the same class as {spellings[normalize_name(name)]!r}? Spell it one way."
        return None if site_resources.windows.keys() & spec.classes else "It holds none of the teacher's classes."

    return find_mismatch


def _compute_available_mb(memory: Memory | None, network: Network) -> float:
    """Return the MB that a site with `memory` has for training `network`, which is infinite without a budget."""
    return (
        memory.available_mb - JITTER_MB - _COPIES_IN_TRANSIT * 4 * network.parameter_count / MB if memory else math.inf
    )


def _make_memory_check(network: Network, get_required_mb: Callable[[], float]) -> Callable[[SiteResources], str | None]:
    """Return a function that gives the reason why a site's budget is too small for `get_required_mb()`, or None."""

    def find_shortage(site_resources: SiteResources) -> str | None:
        if (memory := site_resources.memory) is None:
            return None
        required_budget = max(memory.budget + get_required_mb() - _compute_available_mb(memory, network), memory.peak)
        if required_budget <= memory.budget:
            return None
        min_budget = math.ceil(required_budget + JITTER_MB)
        return (
            f"Its memory-budget of {memory.budget:g} MB cannot be met. The smallest that can is {min_budget} MB. "
            "Give it that, or lower batch-size or width."
        )

    return find_shortage
