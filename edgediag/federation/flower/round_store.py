"""Stores the server's last finished round in `OUT.round`, so that an interrupted run can resume."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from edgediag.federation.flower.config import RunConfig
from edgediag.federation.flower.wire import create_format, decode_network, encode_network
from edgediag.graph.ir import Graph, Node
from edgediag.graph.storage import from_tensors, to_tensors
from edgediag.importers.network import TEACHER_FORMAT, Network
from edgediag.spec.errors import InputError
from edgediag.storage.checksum import compute_checksum
from edgediag.storage.migrations.knowledge import migrate_round_settings
from edgediag.training.blockwise.stages import Block

_MUTABLE_KEYS = ("out", "force", "sites", "timeout", "device")  # these may change when a run is resumed


class _Card(Struct, frozen=True, kw_only=True):
    settings: dict[str, Any]
    round: Annotated[int, Meta(ge=1)]
    blocks: tuple[Block, ...]
    module_sizes: tuple[Annotated[int, Meta(ge=0)], ...]  # in nodes; the tensors hold them all as one graph
    unseen: tuple[str, ...]


ROUND = create_format("round", _Card)


@dataclass(frozen=True)
class SavedRound:
    round: int  # the number of finished rounds
    network: Network
    blocks: tuple[Block, ...] = ()
    modules: tuple[tuple[Node, ...], ...] = ()
    unseen: tuple[str, ...] = ()  # the classes that no update has covered yet


class RoundStore:
    def __init__(self, run: RunConfig[Any], **fingerprints: str) -> None:
        """Validate the output paths of `run`. `fingerprints` replace the paths of input files in the saved settings."""
        self._out = run.options.out
        self._force = run.training.force
        TEACHER_FORMAT.check_destination(self._out, self._force)
        self.path = Path(f"{Path(self._out)}.round")
        ROUND.check_destination(self.path, force=True)
        if run.options.start:
            fingerprints["start"] = compute_checksum(TEACHER_FORMAT.read(run.options.start))
        federation = {"federation": run.federation}
        settings = federation | msgspec.to_builtins(run.options) | msgspec.to_builtins(run.training) | fingerprints
        self._settings = msgspec.json.decode(
            msgspec.json.encode({key: settings[key] for key in settings if key not in _MUTABLE_KEYS})
        )

    def load(self) -> SavedRound | None:
        """Return the saved round, or None. Raise InputError if it is damaged, or was saved with other settings."""
        if not self.path.exists():
            return None
        card, tensors = ROUND.unpack(ROUND.read(self.path), str(self.path))
        for key, saved in migrate_round_settings(card.settings, self._settings).items():
            if (current := self._settings.get(key)) != saved:
                raise InputError(
                    f"{self.path} is round {card.round} of a run with {key.replace('_', '-')} {saved}, and this one "
                    f"has {current}. Give the same settings to resume it. Otherwise delete it, or choose another out."
                )
        if (network := decode_network(tensors, str(self.path))) is None:
            raise ROUND.make_corrupt_file_error(str(self.path), "it holds no network")
        nodes = iter(from_tensors(tensors).nodes)
        modules = tuple(tuple(islice(nodes, size)) for size in card.module_sizes)
        return SavedRound(card.round, network, card.blocks, modules, card.unseen)

    def save(self, saved: SavedRound) -> None:
        sizes = tuple(map(len, saved.modules))
        card = _Card(
            settings=self._settings, round=saved.round, blocks=saved.blocks, module_sizes=sizes, unseen=saved.unseen
        )
        modules = Graph({}, tuple(node for module in saved.modules for node in module), "")
        tensors = encode_network(saved.network)
        decode_network(tensors, f"The teacher of round {saved.round}")  # raises on NaN, to keep the last valid round
        ROUND.write(self.path, ROUND.pack(card, tensors | to_tensors(modules)), force=True)

    def finish(self, network: Network) -> None:
        """Write `network` as the teacher file, and delete the saved round."""
        TEACHER_FORMAT.write(self._out, network.to_bytes(), self._force)
        if ROUND.is_file(self.path):
            self.path.unlink()
