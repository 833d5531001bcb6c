"""Recordings and labelled data sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from edgediag.spec.model import Samples


@dataclass(frozen=True)
class ColumnsRead:
    """The file columns that were read for one sensor. A column without a unique name is identified by its index."""

    selected: tuple[str | int, ...]
    signals: tuple[str | int, ...]  # every signal column of the file
    rate: float | None = None  # before resampling

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the selected columns, or () if any of them is unnamed."""
        names = tuple(name for name in self.selected if isinstance(name, str))
        return names if len(names) == len(self.selected) else ()

    @property
    def other_names(self) -> tuple[str, ...]:
        """The names of the file's signal columns that were not selected."""
        return tuple(name for name in self.signals if isinstance(name, str) and name not in self.selected)


@dataclass(frozen=True)
class Recording:
    """A contiguous span of samples. A window never spans two recordings."""

    signals: dict[str, Samples]  # per modality, (channels, length); all of one length
    rate: float | None
    source: str  # identifies the recording in messages
    label: str | None = None
    group: str | None = None  # the machine or file whose recordings a split keeps together
    columns: Mapping[str, ColumnsRead] = field(default_factory=dict)  # per modality
    condition: str | None = None  # the operating condition, such as a speed or a load; scores are reported per value
    auxiliary: Mapping[str, Samples] = field(default_factory=dict)  # per `AuxiliaryInput.name`, (size,)
    machine: str | None = None  # as the label table spells it; held out whole where possible, and scored separately

    @property
    def length(self) -> int:
        return int(next(iter(self.signals.values())).shape[1])

    def slice_samples(self, start: int, stop: int) -> "Recording":
        """Return a recording that views the samples from index `start` up to `stop`, with the same metadata."""
        return replace(self, signals={name: samples[:, start:stop] for name, samples in self.signals.items()})

    def stacked(self, modalities: Sequence[str]) -> Samples:
        """Return the channels of `modalities`, concatenated in that order, with shape (channels, length)."""
        return np.concatenate([self.signals[name] for name in modalities])


@dataclass(frozen=True)
class Dataset:
    """Labelled recordings at one sample rate. Each has every modality and is at least one window long."""

    recordings: tuple[Recording, ...]
    classes: tuple[str, ...]  # in the order of the model's outputs
    rate: float | None

    @property
    def channels(self) -> dict[str, int]:
        """Channel count per modality, in the order of the model's inputs."""
        return {name: len(signal) for name, signal in self.recordings[0].signals.items()}
