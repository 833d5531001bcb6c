"""Scores and times the models of one mode, exported to ONNX and run as a device would run them."""

from dataclasses import dataclass
from functools import cached_property, partial

from edgediag.backends.onnxruntime import OnnxRuntimeBackend, open_session
from edgediag.evaluation.guards import Answers, GuardRules, Values, compute_accuracy, compute_recalls
from edgediag.evaluation.validation_set import ValidationSet
from edgediag.export.onnx_model import to_onnx
from edgediag.graph import cost
from edgediag.graph.folding import fold_batch_norms
from edgediag.graph.ir import Graph
from edgediag.profiling.latency import measure_cpu_latency_ms, time_interleaved
from edgediag.spec.model import SAMPLES
from edgediag.storage.manifest import Size


@dataclass(frozen=True, eq=False)
class Candidate:
    """A teacher or student in one mode, with its results on the validation set."""

    graph: Graph
    model: bytes  # ONNX, FP32
    answers: Answers
    accuracy: float
    recalls: Values  # per class

    @cached_property
    def size(self) -> Size:
        return cost.compute_size(self.graph)


@dataclass(frozen=True)
class Evaluator:
    """Runs models on one mode's channels of the validation set."""

    validation_set: ValidationSet
    rules: GuardRules
    rows: list[int]  # indices of the mode's channels in the validation windows
    simulate_int8: bool = False  # for files that are written for a GPU; see `open_session`

    def score_graph(self, graph: Graph) -> Candidate:
        """Fold the batch norms of `graph`, export it, and return it with its scores."""
        graph = fold_batch_norms(graph)
        model = to_onnx(graph)
        answers = self.compute_answers(model)
        return Candidate(
            graph,
            model,
            answers,
            compute_accuracy(self.validation_set, answers),
            compute_recalls(self.validation_set, answers),
        )

    def open_backend(self, model: bytes) -> OnnxRuntimeBackend:
        return OnnxRuntimeBackend(model, simulate_int8=self.simulate_int8)

    def compute_answers(self, model: bytes) -> Answers:
        """Return the answers of the ONNX file `model` to the validation set."""
        backend = self.open_backend(model)
        return Answers.from_classifier(
            self.validation_set, lambda windows: backend.compute_logits(windows[:, self.rows])
        )

    def measure_latency(self, graph: Graph) -> float:
        """Return the median latency of `graph` in milliseconds, on the CPU backend that will run it."""
        return measure_cpu_latency_ms(to_onnx(graph, features=True), self.validation_set.windows[0, self.rows])

    def measure_onnxruntime_latencies(self, models: list[bytes]) -> list[float]:
        """Return the median latency of each ONNX file in `models` in milliseconds, with one thread."""
        feed = {SAMPLES: self.validation_set.windows[:1, self.rows]}
        calls = {index: partial(open_session(model, 1).run, None, feed) for index, model in enumerate(models)}
        return [latency.p50 for latency in time_interleaved(calls, warmup=20, runs=200, runs_per_batch=20).values()]
