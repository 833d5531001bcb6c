"""The bounded queue that carries samples from a source's thread to the monitor's thread."""

import threading
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np

from edgediag.spec.model import Samples

_MAX_QUEUED_SECONDS = 8.0  # `put` blocks once this duration of signal is queued
_WAKE_SECONDS = 2.0  # this duration of queued signal wakes the monitor before its next poll


class Chunk(NamedTuple):
    """Contiguous samples of a machine's sensors, at `rate` Hz."""

    signals: dict[str, Samples]  # (channels, length) per sensor
    rate: float

    @property
    def length(self) -> int:
        return int(next(iter(self.signals.values())).shape[1])

    def slice(self, start: int, stop: int) -> "Chunk":
        """Return a view of the samples from index `start` up to `stop`."""
        return Chunk({name: samples[:, start:stop] for name, samples in self.signals.items()}, self.rate)


def concatenate_chunks(chunks: list[Chunk]) -> Chunk:
    first = chunks[0]
    if len(chunks) == 1:
        return first
    return Chunk(
        {name: np.concatenate([chunk.signals[name] for chunk in chunks], 1) for name in first.signals}, first.rate
    )


# None marks a gap in the signal. A callback is called once all earlier items have been diagnosed.
QueueItem = Chunk | Callable[[], None] | None


class SampleQueue:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake, self._not_full = wake, threading.Condition()
        self._items: list[QueueItem] = []
        self._queued_seconds, self._is_closed = 0.0, False

    @property
    def is_full(self) -> bool:
        return self._queued_seconds >= _MAX_QUEUED_SECONDS and not self._is_closed

    def put(self, item: QueueItem) -> None:
        """Append `item`. If it is a chunk, block while the queue is full.

        Chunks with no gap between them must have the same rate and sensors.
        """
        with self._not_full:
            if isinstance(item, Chunk):
                while self.is_full:
                    self._not_full.wait()
                previous_seconds = self._queued_seconds
                self._queued_seconds += item.length / item.rate
                if previous_seconds < _WAKE_SECONDS <= self._queued_seconds:
                    self._wake()
            self._items.append(item)

    def drain(self) -> Iterator[QueueItem]:
        """Remove and yield all queued items, with adjacent chunks concatenated."""
        with self._not_full:
            items, self._items, self._queued_seconds = self._items, [], 0.0
            self._not_full.notify_all()
        for are_chunks, group in groupby(items, lambda item: isinstance(item, Chunk)):
            grouped_items = list(group)
            yield from [concatenate_chunks(cast(list[Chunk], grouped_items))] if are_chunks else grouped_items

    def close(self) -> None:
        """Unblock the current and all future calls of `put`."""
        with self._not_full:
            self._is_closed = True
            self._not_full.notify_all()
