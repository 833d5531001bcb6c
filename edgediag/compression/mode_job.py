"""The state that all modes of a `compress` run share, and the creation of each mode's search."""

from dataclasses import dataclass

import numpy as np
import torch

from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.backends.registry import get_backend_for_target
from edgediag.compression.candidate import Candidate, Evaluator
from edgediag.compression.data import CompressionData
from edgediag.compression.distillation import prepare_distillation
from edgediag.compression.novelty_inputs import NoveltyInputs
from edgediag.compression.recipes import SearchContext
from edgediag.compression.search import Search
from edgediag.compression.search_space import StudentBuilder
from edgediag.compression.settings import Settings
from edgediag.compression.teacher_validation import require_min_recall
from edgediag.evaluation.validation_set import ValidationSet, add_wider_sets, build_validation_set
from edgediag.export.onnx_model import to_onnx
from edgediag.importers.teacher import Teacher
from edgediag.progress import Reporter
from edgediag.spec.modalities import format_mode_name
from edgediag.spec.target import Target
from edgediag.training.batches import DistillationSet
from edgediag.training.loop import TrainingConfig

_FITTING_WINDOWS = 256  # for the least-squares initialization of each student
_MIN_HELD_OUT_RECALL = 0.2  # lower than on the calibration set, since a few recordings may be hard by chance


@dataclass(frozen=True)
class ModeJobs:
    teacher: Teacher
    full_teacher: Candidate  # with every sensor
    data: CompressionData
    validation_set: ValidationSet
    distillation_set: DistillationSet
    novelty_data: NoveltyInputs
    settings: Settings
    target: Target
    device: torch.device
    threads: int
    reporter: Reporter

    @classmethod
    def prepare(
        cls,
        teacher: Teacher,
        data: CompressionData,
        settings: Settings,
        target: Target,
        device: torch.device,
        threads: int,
        reporter: Reporter,
    ) -> "ModeJobs":
        """Run `teacher` on every window that the students will be trained or scored on, and return the results."""
        spec, graph = teacher.spec, teacher.graph()
        predict_logits = OnnxRuntimeBackend(to_onnx(graph)).compute_logits
        data = data.with_teacher_labels(predict_logits, spec)
        validation_set = build_validation_set(data.held_out, spec.window)
        validation_set = add_wider_sets(validation_set, predict_logits, data.held_out, data.unlabelled_held_out)
        full_teacher = Evaluator(validation_set, data.rules, spec.get_channel_indices(list(spec.channels))).score_graph(
            graph
        )
        require_min_recall(full_teacher.recalls, spec.classes, "held-out windows", _MIN_HELD_OUT_RECALL)
        rng = np.random.default_rng(settings.seed)
        distillation_set = prepare_distillation(
            graph, predict_logits, spec, data.fit, data.unlabelled_fit, settings.effort_factor, rng
        ).to(device)
        novelty_data = NoveltyInputs.prepare(data, validation_set)
        return cls(
            teacher,
            full_teacher,
            data,
            validation_set,
            distillation_set,
            novelty_data,
            settings,
            target,
            device,
            threads,
            reporter,
        )

    def create_search(self, sensors: tuple[str, ...]) -> Search:
        """Score the teacher with only `sensors`, and return the search for that mode's student."""
        name, spec = format_mode_name(sensors), self.teacher.spec
        targets_gpu = get_backend_for_target(self.target.backend).on_gpu
        evaluator = Evaluator(
            self.validation_set, self.data.rules, spec.get_channel_indices(sensors), simulate_int8=targets_gpu
        )
        with self.reporter.show_progress(f"{name}: scoring the teacher"):
            has_all_sensors = len(sensors) == len(spec.sensors)
            teacher = self.full_teacher if has_all_sensors else evaluator.score_graph(self.teacher.graph(sensors))
            builder = StudentBuilder(teacher.graph, self.distillation_set.sample_windows(sensors, _FITTING_WINDOWS))
        self.reporter.print_message(
            f"{name}: the teacher has {teacher.size.macs:,} MACs and scores {teacher.accuracy:.1%}"
        )
        # Each mode has its own generator, so its student does not depend on which other modes are built.
        rng = np.random.default_rng([self.settings.seed, *evaluator.rows])
        config = TrainingConfig(self.distillation_set, sensors, rng, self.device)
        context = SearchContext(
            name, builder, config, self.target, self.settings.effort_factor, self.threads, self.reporter
        )
        return Search(context, evaluator, self.settings, teacher, self.full_teacher)
