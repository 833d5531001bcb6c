"""The two recipes that train a mode's candidate students, smallest first: the default one and the paper's."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from edgediag.backends.registry import get_backend_for_target
from edgediag.compression.channels import analyze_channels
from edgediag.compression.gates import BudgetGates, Gates
from edgediag.compression.search_space import SEARCH_SPACE, CandidateShape, StudentBuilder, compute_uniform_widths
from edgediag.compression.standard_student import find_spectrum_node_names
from edgediag.compression.time_model import estimate_latency_us
from edgediag.graph import cost
from edgediag.graph.ir import Graph
from edgediag.progress import Reporter
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.target import Target
from edgediag.training.loop import TrainingConfig, compute_cosine_decay, train_student, use_thread_count

_GATED_STEP_FRACTION = 0.25  # the gated steps, which run first at twice the width, relative to a shape's steps
_MAX_STEPS = 3500  # a tiny student has converged by then
MIN_WIDTH = 4
_MIN_STANDARD_SPEEDUP = 1.5  # a standard student is tried if the fastest pruned one is this much slower
_MACS_PER_THREAD = 8_000_000

_PAPER_GATED_STEPS, _PAPER_GATED_RATE = 200, 1e-3
_PAPER_TUNING_STEPS, _PAPER_TUNING_RATE = 300, 2e-3


@dataclass(frozen=True)
class SearchContext:
    """The inputs that a recipe needs to train the students of one mode."""

    mode: str
    builder: StudentBuilder
    config: TrainingConfig
    target: Target
    effort: float
    threads: int  # the maximum for training
    reporter: Reporter

    @contextlib.contextmanager
    def start_training(self, graph: Graph, steps: int) -> Iterator[TrainingConfig]:
        """Yield the config for training `graph` for `steps`, with a progress bar and a thread limit for its size."""
        size = cost.compute_size(graph)
        with (
            self.reporter.show_progress(f"{self.mode}: training {size.parameters:,} parameters", steps) as advance,
            use_thread_count(min(self.threads, 1 + size.macs // _MACS_PER_THREAD)),
        ):
            yield replace(self.config, on_step=advance)


def plan_shapes(
    context: SearchContext, fits_budget: Callable[[Graph], bool] | None, retrain: bool, must_shrink: bool
) -> list[CandidateShape]:
    """Return the shapes to try, cheapest first. Each is estimated to be faster than the teacher.

    With `retrain`, a shape as slow as the teacher also qualifies. If `fits_budget` is given, only shapes that satisfy
    it qualify, and the last of each kind is narrowed until it does. `must_shrink` means that the teacher exceeds the
    budget, so slower shapes qualify if no faster one does.
    """
    teacher = context.builder.teacher
    standard_shapes = [replace(shape, standard="cnn") for shape in SEARCH_SPACE if shape.depth]
    if teacher.is_opaque:  # it cannot be pruned, and its time cannot be estimated
        spectral_shapes = (
            [replace(shape, standard="mlp") for shape in standard_shapes] if find_spectrum_node_names(teacher) else []
        )
        times = _estimate_shape_times(context, standard_shapes, fits_budget)
        times |= _estimate_shape_times(context, spectral_shapes, fits_budget)
        return sorted(times, key=times.__getitem__)
    # On a GPU, fewer channels save almost no time, but they still save memory.
    max_time_ratio = 1.001 if retrain else 1.0 if get_backend_for_target(context.target.backend).on_gpu else 0.97
    max_time = estimate_latency_us(teacher, context.target) * max_time_ratio
    times_by_kind = _estimate_times_by_kind(context, standard_shapes, fits_budget, max_time)
    if must_shrink and not any(time < max_time for times in times_by_kind for time in times.values()):
        max_time = math.inf
    selected_times: dict[CandidateShape, float] = {}
    for times in times_by_kind:
        time_limit = max_time
        for shape in reversed(times):  # skip a shape that is no faster than a larger one
            if times[shape] < time_limit:
                selected_times[shape] = time_limit = times[shape]
    return sorted(selected_times, key=selected_times.__getitem__)


def _estimate_times_by_kind(
    context: SearchContext,
    standard_shapes: Sequence[CandidateShape],
    fits_budget: Callable[[Graph], bool] | None,
    max_time: float,
) -> list[dict[CandidateShape, float]]:
    """Return the estimated times of the pruned shapes, and of the standard shapes that complement them."""
    pruned_times = _estimate_shape_times(context, SEARCH_SPACE, fits_budget)
    min_standard_time = estimate_latency_us(
        context.builder.build_unfitted(standard_shapes[0], standard_shapes[0].width), context.target
    )
    is_pruning_effective = min(pruned_times.values(), default=math.inf) <= _MIN_STANDARD_SPEEDUP * min_standard_time
    # Fast pruned students of a very shallow teacher may be inaccurate, so larger standard students follow them.
    max_pruned_time = (
        max(time for time in (0, *pruned_times.values()) if time < max_time) if is_pruning_effective else 0
    )
    standard_times = _estimate_shape_times(context, standard_shapes, fits_budget)
    return [pruned_times, {shape: time for shape, time in standard_times.items() if time > max_pruned_time}]


def _estimate_shape_times(
    context: SearchContext, shapes: Sequence[CandidateShape], fits_budget: Callable[[Graph], bool] | None
) -> dict[CandidateShape, float]:
    """Return the estimated time of each of `shapes`, up to the first that must be narrowed to satisfy `fits_budget`."""
    times: dict[CandidateShape, float] = {}
    for shape in shapes:
        widths = [shape.width] if fits_budget is None else [*range(shape.width, 8, -8), 8, MIN_WIDTH]
        graphs_by_width = ((width, context.builder.build_unfitted(shape, width)) for width in widths)
        width, graph = next(
            ((width, graph) for width, graph in graphs_by_width if fits_budget is None or fits_budget(graph)), (0, None)
        )
        if graph is None:
            break
        times[replace(shape, width=width)] = estimate_latency_us(graph, context.target)
        if width < shape.width:
            break
    return times


def count_macs(context: SearchContext, shape: CandidateShape) -> int:
    """Return the MACs per window of a student of `shape`."""
    return cost.compute_size(context.builder.build_unfitted(shape, shape.width)).macs


def estimate_step_count(graph: Graph, seconds: float) -> int:
    """Return how many training steps of `graph` take about `seconds` on one core.

    The count is estimated and not timed, so that a seed always gives the same student.
    """
    step_milliseconds = 2.5 + 0.1 * len(graph.nodes) + cost.compute_size(graph).macs / 110_000
    return max(int(1000 * seconds / step_milliseconds), 80)


def _compute_warmup_factor(progress: float) -> float:
    """Return the learning rate factor of gated training at `progress`: a warm-up, and no decay."""
    return min(0.05 + 10 * progress, 1)


def prune_and_train_student(context: SearchContext, shape: CandidateShape, rebalance: bool) -> Graph:
    """Return the default recipe's student: built at twice the width of `shape`, pruned by gates, then trained.

    With `rebalance`, the gates may move width between layers at the same total latency.
    """
    untrained = context.builder.build_unfitted(shape, shape.width)
    steps = min(estimate_step_count(untrained, shape.seconds * context.effort), round(_MAX_STEPS * context.effort))
    gated_steps = int(steps * _GATED_STEP_FRACTION)
    with context.start_training(untrained, gated_steps + steps) as config:
        graph = context.builder.build_student(shape, 2 * shape.width)
        gates = BudgetGates(
            graph,
            compute_uniform_widths(analyze_channels(graph), shape.width),
            context.target,
            config.device,
            rebalance,
        )
        graph = train_student(graph, config, gated_steps, shape.learning_rate, _compute_warmup_factor, gates)
        return train_student(gates.remove_closed_units(graph), config, steps, shape.learning_rate)


def iter_paper_students(context: SearchContext) -> Iterator[Graph]:
    """Yield students by eq. 13 to 16: gates on the full teacher, then a threshold that falls from 0.5 by 0.05.

    The paper does not give the gates' initial value. It is 0.5 here: from any higher value, the binarizing term opens
    every gate.
    """
    if context.builder.teacher.is_opaque:
        raise InputError(f"An ONNX teacher cannot be pruned. Leave out {format_setting('recipe', 'paper')}.")
    graph = context.builder.build_unpruned()
    gates = Gates(graph, 0.5, context.config.device)

    def train_graph(graph: Graph, steps: int, learning_rate: float, active_gates: Gates | None = None) -> Graph:
        steps = round(steps * context.effort)
        with context.start_training(graph, steps) as config:
            schedule = _compute_warmup_factor if active_gates else compute_cosine_decay
            return train_student(graph, config, steps, learning_rate, schedule, active_gates, weight_decay=0.0)

    graph = train_graph(graph, _PAPER_GATED_STEPS, _PAPER_GATED_RATE, gates)
    unit_count = 0
    for twentieths in range(10, -1, -1):
        gates.close_gates_below(twentieths / 20)
        if gates.keep.sum() > unit_count:
            unit_count = int(gates.keep.sum())
            yield train_graph(gates.remove_closed_units(graph), _PAPER_TUNING_STEPS, _PAPER_TUNING_RATE)
