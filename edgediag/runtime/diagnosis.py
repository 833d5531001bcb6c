"""What a Diagnoser returns for one window."""

import math
from collections.abc import Callable
from typing import Any, Final, Literal

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from edgediag.backends.records import NOT_CHECKED, NOVELTY
from edgediag.runtime.health import Finding
from edgediag.spec.clipping import is_clipped

Status = Literal["diagnosed", "unfamiliar", "no signal"]
DIAGNOSED: Final = "diagnosed"
UNFAMILIAR: Final = "unfamiliar"
NO_SIGNAL: Final = "no signal"


class RecordLayout(Struct, frozen=True):
    """The columns of a mode's records that a Diagnosis reads."""

    logits: slice
    clipped: slice
    sensors: dict[str, slice]  # each sensor's channels


class Diagnosis(Struct, gc=False, eq=False):
    """The result for one window. `label` and `confidence` are None unless `status` is "diagnosed".

    It owns a copy of its record, from which the properties are computed lazily to keep `predict` fast.
    """

    # `WindowRunner.create_predict` passes the first eight by position.
    status: Status
    label: str | None = None
    guess: str | None = None  # the likeliest class, also of an unfamiliar window
    mode: str | None = None
    _layout: RecordLayout | None = None
    _record: bytes = b""
    _window: bytes = b""  # the scaled samples, if clipping or the cause of novelty is yet to be determined
    _explain: Callable[[bytes], str] | None = None
    _reason: str | None = None
    findings: tuple[Finding, ...] = ()
    start: int | None = None  # in a recording or stream: the window's first sample, at the model's rate
    _confidence: float | None = None  # set if it was computed for a whole block

    @property
    def confidence(self) -> float | None:
        """The probability of `label`."""
        if self.label is None or self._layout is None:
            return None
        return self._confidence or 1 / sum(self._compute_exponentials(self._layout))

    @property
    def novelty(self) -> float | None:
        """How unlike the calibration set the window is; over 1 is unfamiliar.

        Without a novelty model it is None, unless the guess is the healthy class and a level is outside its limits.
        """
        if not self._record or math.isnan(novelty := memoryview(self._record).cast("f")[NOVELTY]):
            return None
        return novelty

    @property
    def probabilities(self) -> NDArray[np.float64] | None:
        """The probabilities in the order of `Diagnoser.classes`. For an unfamiliar window, only their argmax counts."""
        if self._layout is None:
            return None
        exponentials = self._compute_exponentials(self._layout)
        total = sum(exponentials)
        return np.array([exponential / total for exponential in exponentials])

    @property
    def reason(self) -> str | None:
        """Why there is no diagnosis, or explanation a live sensor was not used."""
        if explain := self._explain:
            explanation = explain(self._window)
            return f"{explanation} {self._reason}" if self._reason else explanation
        return self._reason

    @property
    def dead(self) -> tuple[str, ...]:
        """The sensors that were given and found dead."""
        return tuple(finding.sensor for finding in self.findings if finding.dead) if self.findings else ()

    @property
    def clipped(self) -> tuple[str, ...]:
        """The sensors of `mode` whose samples were clipped."""
        if self._layout is None or not any(flags := memoryview(self._record).cast("f")[self._layout.clipped]):
            return ()
        sensors = self._layout.sensors.items()
        if flags[0] != NOT_CHECKED:
            return tuple(name for name, rows in sensors if any(flags[rows]))
        samples = np.frombuffer(self._window, np.float32).reshape(len(flags), -1)
        return tuple(name for name, rows in sensors if is_clipped(samples[rows]))

    @property
    def notes(self) -> tuple[str, ...]:
        """`reason` and each finding, as sentences."""
        messages = tuple(finding.message for finding in self.findings) if self.findings else ()
        return (reason, *messages) if (reason := self.reason) else messages

    def _compute_exponentials(self, layout: RecordLayout) -> list[float]:
        logits = memoryview(self._record).cast("f")[layout.logits].tolist()
        max_logit = max(logits)
        return [math.exp(logit - max_logit) for logit in logits]

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in ("label", "confidence", "mode")}
        if self.status != DIAGNOSED:
            fields |= {name: getattr(self, name) for name in ("status", "guess", "novelty")}
        fields |= {name: value for name in ("clipped", "notes") if (value := getattr(self, name))}
        return f"Diagnosis({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    __rich_repr__ = None  # type: ignore[assignment]  # Struct's default would print the buffers

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the explanation as text, so that a copy does not reference the models."""
        return Diagnosis, structs.astuple(structs.replace(self, _explain=None, _reason=self.reason))


class Notes:
    """The first note of each kind in a sequence of windows."""

    def __init__(self) -> None:
        self.messages: dict[object, str] = {}

    def add(self, findings: tuple[Finding, ...], reason: str | None) -> list[str]:
        """Record one window's `findings` and `reason`, and return the messages whose kind was not seen before."""
        new_messages: dict[object, str] = {
            kind: finding.message
            for finding in findings
            if (kind := (finding.sensor, finding.state)) not in self.messages
        }
        if reason and reason not in self.messages:
            new_messages[reason] = reason
        self.messages |= new_messages
        return list(new_messages.values())
