"""Converts records to a Diagnosis per window."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from edgediag.backends.records import GUESS, NOVELTY
from edgediag.backends.window_runner import PredictConfig, PredictRoute
from edgediag.runtime.diagnosis import DIAGNOSED, NO_SIGNAL, UNFAMILIAR, Diagnosis
from edgediag.runtime.modes import Block, Modes, Signals
from edgediag.runtime.novelty import compute_softmax, explain_unfamiliar, explain_window
from edgediag.runtime.student import Student

Predict = Callable[..., Diagnosis]
_MIN_VECTORIZED_WINDOWS = 12  # from this block size on, NumPy computes the confidences faster than a Python loop
_EXPLANATION_WINDOWS = 32  # consecutive unfamiliar windows share one explanation for this many window lengths


def create_predict(modes: Modes, fallback: Predict) -> tuple[Predict, int]:
    """Return the backend's fast `predict`, and the Python stack frames between its caller and `fallback`."""
    if any(spec.name not in modes.auxiliary for spec in modes.manifest.auxiliary_inputs):
        return fallback, 0  # every call must give the missing values
    routes = [
        PredictRoute(student.runner, student.auxiliary, mode, student.layout, partial(explain_window, modes, student))
        for mode, student in modes.students.items()
    ]
    config = PredictConfig(Diagnosis, DIAGNOSED, UNFAMILIAR, modes.manifest.classes, modes.novelty_limit, fallback)
    runner_class = type(routes[0].runner)
    return runner_class.create_predict(routes, config), runner_class.PREDICT_FRAME_COUNT


class DiagnosisBuilder:
    """Converts the blocks of one stream to diagnoses. An unfamiliar window is explained only if its reason is read."""

    def __init__(self, modes: Modes) -> None:
        self._modes = modes
        self._explain: Callable[[bytes], str] | None = None
        self._explained_student: Student | None = None
        self._explanation_end = 0  # the sample at which `_explain` expires

    def build(self, block: Block) -> Iterator[Diagnosis]:
        """Yield the diagnosis of each window of `block`."""
        student, reason, findings = block.student, block.reason, block.findings or [()] * block.count
        starts = range(block.start, block.start + block.count * block.hop, block.hop)
        if student is None or block.records is None:
            self._explain = None
            for start, window_findings in zip(starts, findings, strict=True):
                yield Diagnosis(NO_SIGNAL, _reason=reason, findings=window_findings, start=start)
            return
        classes, novelty_limit = self._modes.manifest.classes, self._modes.novelty_limit
        mode, layout = student.mode, student.layout
        data, stride, record_bytes = block.records.tobytes(), block.records.strides[0], 4 * layout.logits.stop
        confidences = [None] * block.count
        if block.count >= _MIN_VECTORIZED_WINDOWS:
            confidences = compute_softmax(block.records[:, layout.logits]).max(axis=1).tolist()
        for index, header in enumerate(block.records[:, : NOVELTY + 1].tolist()):
            guess, record = classes[int(header[GUESS])], data[index * stride : index * stride + record_bytes]
            last_fields = reason, findings[index], starts[index], confidences[index]
            if header[NOVELTY] > novelty_limit:
                if (
                    self._explain is None
                    or student is not self._explained_student
                    or starts[index] >= self._explanation_end
                ):
                    self._refresh_explanation(block, student, index)
                yield Diagnosis(UNFAMILIAR, None, guess, mode, layout, record, b"", self._explain, *last_fields)
            else:
                self._explain = None
                yield Diagnosis(DIAGNOSED, guess, guess, mode, layout, record, b"", None, *last_fields)

    def _refresh_explanation(self, block: Block, student: Student, index: int) -> None:
        window = self._modes.manifest.window
        example = {name: np.array(samples) for name, samples in block.get_window(index, window).items()}
        modes = self._modes.with_auxiliary(dict(student.auxiliary))  # a stream's values may change before it is read
        self._explain = cache(partial(_explain_example, modes, student.mode, example))
        self._explained_student = student
        self._explanation_end = block.start + index * block.hop + _EXPLANATION_WINDOWS * window


def _explain_example(modes: Modes, mode: str, example: Signals, _: bytes) -> str:
    return explain_unfamiliar(modes, modes.students[mode], example)
