"""A mode's novelty model: Gaussians over the student's `features` output, and a distance limit per class."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgediag.spec.model import Samples

# A recording is scored on the mean features of runs of this many windows, at a hop of half a window.
RUN_WINDOWS = 8
RUN_SPAN = (RUN_WINDOWS + 1) / 2  # in window lengths
_MAX_FILTER_DISTANCE_RATIO = 0.7  # of the distance to the healthy class; noise or hum gives a higher ratio


@dataclass(frozen=True)
class NoveltyModel:
    """A window's novelty is its distance to the nearest Gaussian of its guess, divided by that class's limit.

    A window whose novelty exceeds 1 is unfamiliar.
    """

    classes: NDArray[np.int32]  # (components,), ascending; every class has at least one component
    means: Samples  # (components, features)
    whiteners: Samples  # (components, features, features), lower triangular
    run_limits: Samples  # (classes,), as a fraction of `limits`: the mean of a run scatters less than one window
    limits: NDArray[np.float64]  # (classes,), the distance above which a window is unfamiliar
    feature_names: tuple[str, ...]  # see `spec/features.py`
    # Runs of faulty windows that resemble the healthy class behind a filter. Only explanations use them.
    filtered_means: Samples | None = None  # (runs, features)
    filter_names: tuple[str, ...] = ()  # per run, as in "a high-pass filter on acoustic"

    @property
    def scaled_whiteners(self) -> Samples:
        """The whiteners divided by their class's limit, so that a backend needs no division."""
        return (self.whiteners / self.limits[self.classes, None, None]).astype(np.float32)

    def compute_distances(self, features: Samples, guesses: NDArray[np.intp]) -> Samples:
        """Return the Mahalanobis distance from each row of `features` to the nearest Gaussian of its class.

        `guesses` has each row's class. The distance is infinite for a row that is not finite.
        """
        distances = np.full(len(features), np.inf, np.float32)
        with np.errstate(all="ignore"):
            for component in np.flatnonzero(np.isin(self.classes, guesses)):
                rows = guesses == self.classes[component]
                whitened = (features[rows] - self.means[component]) @ self.whiteners[component].T
                distances[rows] = np.fmin(distances[rows], np.linalg.norm(whitened, axis=1))
        return distances

    def score_windows(self, features: Samples, guesses: NDArray[np.intp]) -> Samples:
        """Return the novelty of each row of `features`, whose classes are `guesses`."""
        return np.asarray(self.compute_distances(features, guesses) / self.limits[guesses], np.float32)

    def score_runs(self, features: Samples, guesses: NDArray[np.intp], span: float = RUN_SPAN) -> Samples:
        """Return the novelty of runs, from their mean `features`. Each run covers `span` window lengths.

        A span below `RUN_SPAN` averages out less of the scatter, so it gets a wider limit.
        """
        averaged_fraction = (1 - 1 / min(max(span, 1), RUN_SPAN)) / (1 - 1 / RUN_SPAN)
        limits = np.sqrt(1 - averaged_fraction * (1 - self.run_limits[guesses] ** 2))
        return np.asarray(self.score_windows(features, guesses) / limits, np.float32)

    def find_similar_filter(self, features: Samples, healthy_index: int) -> str | None:
        """Return the filter behind which a fault resembles `features`, the mean of a run that is guessed healthy.

        Return None unless `features` is clearly nearer to a row of `filtered_means` than to the healthy class.
        """
        if self.filtered_means is None or not np.isfinite(features).all():
            return None
        components = np.flatnonzero(self.classes == healthy_index)
        distances = [np.linalg.norm(self.whiteners[index] @ (features - self.means[index])) for index in components]
        whitener = self.whiteners[components[np.argmin(distances)]]
        filtered_distances = np.linalg.norm((self.filtered_means - features) @ whitener.T, axis=1)
        if filtered_distances.min() > _MAX_FILTER_DISTANCE_RATIO * min(distances):
            return None
        return self.filter_names[int(filtered_distances.argmin())]

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        arrays: dict[str, Any] = {
            name: np.array(value, np.str_) if isinstance(value, tuple) else value for name, value in vars(self).items()
        }
        if self.filtered_means is None:
            del arrays["filtered_means"], arrays["filter_names"]
        np.savez_compressed(buffer, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "NoveltyModel":
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return cls(
                classes=arrays["classes"],
                means=arrays["means"],
                whiteners=arrays["whiteners"],
                run_limits=arrays["run_limits"],
                limits=arrays["limits"],
                feature_names=tuple(arrays["feature_names"].tolist()),
                filtered_means=arrays.get("filtered_means"),
                filter_names=tuple(map(str, arrays.get("filter_names", ()))),
            )
