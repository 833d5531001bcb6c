"""The payloads that the server and the sites exchange. They are checksummed like a teacher file, and never pickled."""

from collections.abc import Mapping
from typing import Annotated, TypeVar

import torch
from msgspec import Meta, Struct
from torch import Tensor

from edgediag.federation.scenario import Megabytes
from edgediag.graph.storage import from_tensors, to_tensors
from edgediag.graph.tensor_file import Format
from edgediag.importers.network import TEACHER_FORMAT, Network
from edgediag.spec.model import Rate, Sensor
from edgediag.training.blockwise.rounds import Task, TaskConfig, Update
from edgediag.training.settings import TrainSettings

Card = TypeVar("Card")
_NETWORK_KEY = "teacher"


def create_format(kind: str, card: type[Card], max_bytes: int = TEACHER_FORMAT.max_bytes) -> Format[Card]:
    return Format(kind, 1, card, max_bytes, "flwr run")


class Request(Struct, frozen=True, kw_only=True):
    """A request for a site's knowledge or its resources. The payload may also hold a network."""

    training: TrainSettings  # its `modality` names the sensors to use, or is empty for all
    rate: Rate | None  # the sample rate to resample to
    sensors: tuple[Sensor, ...] = ()  # the global teacher's sensors, if the server knows them
    round: int = 0


class Memory(Struct, frozen=True):
    budget: Megabytes
    idle: Megabytes  # includes the recordings, and the libraries that the first training step loads
    peak: Megabytes  # the process's peak until `idle` was measured

    @property
    def available_mb(self) -> float:
        return self.budget - self.idle


class SiteResources(Struct, frozen=True, kw_only=True):
    """The properties of a site that are needed to plan block-wise training."""

    windows: Annotated[dict[str, Annotated[int, Meta(ge=1, le=10**9)]], Meta(min_length=1, max_length=1000)]
    sensors: Annotated[tuple[Sensor, ...], Meta(min_length=1, max_length=100)]
    rate: Rate | None
    memory: Memory | None


class _TaskCard(Struct, frozen=True):
    config: TaskConfig
    seed: tuple[int, ...]


class _UpdateCard(Struct, frozen=True):
    windows: int
    peak: Megabytes


RESOURCES = create_format("resources", SiteResources, 10**6)
_REQUEST = create_format("request", Request)
_TASK = create_format("task", _TaskCard)
_UPDATE = create_format("update", _UpdateCard)


def encode_network(network: Network | None) -> dict[str, Tensor]:
    """Return the teacher file of `network` as one byte tensor, so that reading it validates it like a teacher file."""
    return {_NETWORK_KEY: torch.frombuffer(bytearray(network.to_bytes()), dtype=torch.uint8)} if network else {}


def decode_network(tensors: Mapping[str, Tensor], name: str) -> Network | None:
    """Return the network that `encode_network` stored in `tensors`, or None. `name` identifies it in errors."""
    return Network.from_bytes(tensors[_NETWORK_KEY].numpy().tobytes(), name) if _NETWORK_KEY in tensors else None


def pack_request(request: Request, network: Network | None) -> bytes:
    return _REQUEST.pack(request, encode_network(network))


def unpack_request(data: bytes) -> tuple[Request, Network | None]:
    request, tensors = _REQUEST.unpack(data, "The server's request")
    return request, decode_network(tensors, "The server's network")


def pack_task(task: Task, seed: tuple[int, ...]) -> bytes:
    return _TASK.pack(_TaskCard(task.config, seed), to_tensors(task.graph))


def unpack_task(data: bytes) -> tuple[Task, tuple[int, ...]]:
    card, tensors = _TASK.unpack(data, "The server's task")
    return Task(card.config, from_tensors(tensors)), card.seed


def pack_update(update: Update, peak_mb: float) -> bytes:
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in update.tensors.items()}
    return _UPDATE.pack(_UpdateCard(update.windows, peak_mb), tensors)


def unpack_update(data: bytes) -> tuple[Update, float]:
    """Return the update in `data`, and the peak memory of the site's process in MB."""
    card, tensors = _UPDATE.unpack(data, "Its answer")
    return Update(tensors, card.windows), card.peak
