"""The server of a block-wise federation. Each round sends a block to the sites, and averages their updates."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from edgediag.federation.flower import envelope, wire
from edgediag.federation.flower.client_manager import ClientManager
from edgediag.federation.flower.config import BlockwiseOptions, RunConfig
from edgediag.federation.flower.registration import Registration
from edgediag.federation.flower.round_store import RoundStore, SavedRound
from edgediag.importers.network import Network
from edgediag.training.blockwise.rounds import RoundState, Schedule, UpdateAverage, sample_sites


class BlockwiseServer:
    def __init__(self, run: RunConfig[BlockwiseOptions], clients: ClientManager) -> None:
        self._run = run
        self._clients = clients
        self._registration = Registration(run, clients)
        self._members: list[int] = []
        self._site_samples: Iterator[list[int]] = iter(())
        self.store = RoundStore(run)

    def train_teacher(self, saved: SavedRound | None) -> Network:
        """Run the rounds after `saved`, or all rounds if it is None, and return the trained network."""
        options, clients = self._run.options, self._clients
        schedule = Schedule(
            sweeps=options.sweeps, local_steps=options.local_steps, batch_size=self._run.training.batch_size
        )
        if saved:
            state = RoundState(saved.network, saved.blocks, saved.modules, schedule, saved.round)
            unseen = saved.unseen
        else:
            state = RoundState.create_initial(
                *clients.run_with_retries("Requesting the sites' resources", self._registration.plan), schedule
            )
            unseen = state.network.spec.classes
        clients.reporter.print_message(f"Blocks: {len(state.blocks)}. Rounds: {state.rounds}.")
        while state.round < state.rounds:
            average, sites = self._run_round(state)
            state = state.advance(average)
            resources = self._registration.resources
            unseen = tuple(name for name in unseen if not any(name in resources[site].windows for site in sites))
            self.store.save(SavedRound(state.round, state.network, state.blocks, state.modules, unseen))
            clients.reporter.print_message(
                f"Round {state.round} is saved, from {', '.join(sorted(map(clients.format_label, sites)))}."
            )
        if unseen:
            clients.reporter.print_message(
                f"No round had a site that holds {', '.join(unseen)}: the teacher has not learned that."
            )
        return state.network

    def _run_round(self, state: RoundState) -> tuple[UpdateAverage, list[int]]:
        """Return the average of the updates for the next round of `state`, and the node IDs of the sites in it."""
        clients, average = self._clients, UpdateAverage()
        get_task = cache(lambda site: state.create_task(self._registration.make_fit_predicate(site, state.network)))

        def build_request(site: int) -> bytes:
            return wire.pack_task(get_task(site), (self._run.training.seed, state.round))

        def add_update(site: int, data: bytes) -> None:
            update, peak = wire.unpack_update(data)
            average.add(get_task(site), update, "this site")
            if (memory := self._registration.resources[site].memory) and peak > memory.budget:
                clients.reporter.print_message(
                    f"{clients.format_label(site)} took {peak:.0f} MB, over its budget of {memory.budget:g}."
                )

        def try_round() -> list[int] | None:
            replies = clients.send_request(envelope.UPDATE, build_request, self._select_sites(state), add_update)
            return list(replies) or None

        return average, clients.run_with_retries(f"Round {state.round + 1} of {state.rounds}", try_round)

    def _select_sites(self, state: RoundState) -> list[int]:
        members = self._registration.refresh_members(state.network, state.blocks)
        if members != self._members:
            sites_per_round = max(round(self._run.options.share * len(members)), 1)
            rng = np.random.default_rng([self._run.training.seed, state.round])
            self._members = members
            self._site_samples = sample_sites(members, sites_per_round, rng)
        return sorted(next(self._site_samples, []))
