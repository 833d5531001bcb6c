"""The interface between a backend and the runtime: from samples to records, and from one window to a diagnosis."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from edgediag.spec.model import Samples
from edgediag.spec.sensors import HealthyLimits
from edgediag.storage.novelty import NoveltyModel

AuxiliaryValues = Mapping[str, Samples]  # per auxiliary input's name, a (size,) array


class RunnerConfig(NamedTuple):
    """What a runner needs besides the model."""

    sensors: dict[str, slice]  # each sensor's channels
    scale_factors: Samples  # (channels,), by which the samples are multiplied first
    inverse_level_bounds: Samples  # (channels, 2); a normal inverse level lies strictly between them
    novelty: NoveltyModel | None = None
    ignores_offset: bool = False  # whether a constant may be subtracted from the samples without changing the outputs
    healthy_limits: HealthyLimits | None = None


class PredictRoute(NamedTuple):
    """One mode of a `predict` function."""

    runner: Any  # an instance of the class whose `create_predict` is called
    auxiliary: AuxiliaryValues  # constant; it has every auxiliary input of the model
    # `predict` only passes the remaining fields on to its results.
    mode: str
    layout: object
    explain: Callable[[bytes], str]


class PredictConfig(NamedTuple):
    """How a `predict` function builds its results.

    It calls `result_type(status, label, guess, mode, layout, record[, window[, explain]])`. `record` is the bytes of
    the record up to the logits, and `window` is the bytes of the scaled samples.
    """

    result_type: Callable[..., Any]
    diagnosed_status: str
    unfamiliar_status: str
    classes: tuple[str, ...]
    novelty_limit: float
    fallback: Callable[..., Any]  # takes the same arguments as `predict`, and handles every case


class WindowRunner(ABC):
    """Runs one model and the checks of `runtime/verdict.py` on windows. Several threads may share one."""

    PREDICT_FRAME_COUNT: ClassVar[int]  # the Python stack frames that `predict` adds, for a warning's `stacklevel`

    @abstractmethod
    def run(self, signals: Sequence[Samples], hop: int, count: int, auxiliary: AuxiliaryValues) -> Samples:
        """Compute the records of consecutive windows.

        Args:
            signals: Each sensor's unscaled (channels, length) samples, in the order of `RunnerConfig.sensors`.
            hop: The number of samples from one window's start to the next.
            count: The number of windows. The first starts at sample 0.
            auxiliary: The values of the model's auxiliary inputs, for all the windows.

        Returns:
            A new (count, record width) array, as `records.py` describes it.
        """

    @classmethod
    @abstractmethod
    def create_predict(cls, routes: Sequence[PredictRoute], config: PredictConfig) -> Callable[..., Any]:
        """Create the fast path of `Diagnoser.predict`.

        Args:
            routes: One per mode, starting with the mode that has the most sensors.
            config: How to build a result.

        Returns:
            `predict(**sensors)`. It calls `config.fallback` unless the keywords are exactly one mode's sensors, the
            values are arrays that it can read directly, and the window is not suspect.
        """
