"""Exports a mode's selected student as the bundle's files, in the precisions that suit the target."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from edgediag.backends.registry import get_backend_for_target
from edgediag.compression.candidate import Candidate
from edgediag.compression.details import describe_search
from edgediag.compression.microcontroller import evaluate_int16_firmware, require_within_budgets
from edgediag.compression.novelty import ModeNovelty
from edgediag.compression.novelty_inputs import NoveltyInputs
from edgediag.compression.search import Search
from edgediag.compression.standard_student import is_standard_student
from edgediag.evaluation.guards import Answers
from edgediag.export.half import to_fp16
from edgediag.export.onnx_model import to_onnx
from edgediag.firmware.model import Firmware, ModeModel, plan_for_c
from edgediag.graph import storage
from edgediag.graph.cost import list_runtime_nodes
from edgediag.graph.ir import Graph
from edgediag.profiling.latency import SIGNIFICANT_LATENCY_RATIO
from edgediag.spec.errors import GuardError, format_setting
from edgediag.spec.model import SAMPLES
from edgediag.spec.sensors import CalibratedSensor
from edgediag.spec.target import Precision
from edgediag.storage.details import ModeDetails
from edgediag.storage.manifest import Mode, StudentFile
from edgediag.storage.portable import to_portable
from edgediag.storage.probes import make_probe_windows

_QUANTIZATION_WINDOWS = 256
MIN_MACS_FOR_VARIANTS = 500_000  # below this, per-node overhead dominates ONNX Runtime's latency


@dataclass(frozen=True)
class ExportedMode:
    mode: Mode  # its entry in the manifest
    files: dict[str, bytes]  # by path
    details: ModeDetails


def export_mode(
    search: Search, student: Candidate, sensors: Sequence[CalibratedSensor], novelty_data: NoveltyInputs
) -> ExportedMode | str:
    """Fit the novelty model of `student` on `novelty_data`, and return the mode's manifest entry, files and details.

    If the mode fails the guard on detection, return the reason why it is left out. Raise GuardError instead if the mode
    has every sensor, or if the `modes` setting names it.
    """
    name, config, target = search.context.mode, search.context.config, search.context.target
    model = to_onnx(student.graph, features=True)
    novelty = ModeNovelty.fit(model, novelty_data, search.evaluator, config.distillation_set.spec, config.sensors)
    if failure := novelty.describe_detection_failure():
        if len(sensors) < len(config.distillation_set.spec.sensors) and search.settings.modes is None:
            return failure
        raise GuardError(
            f"The mode {name} fails the guard on detection, because {failure}.\n"
            "Remove what is not steady, healthy running from the healthy class, record for longer in each condition, "
            f"or use a model with a larger {format_setting('window')}."
        )
    exported_student = replace(
        student, model=to_portable(model) if get_backend_for_target(target.backend).on_gpu else model
    )
    variants = {"fp32": (exported_student.model, student.answers)}
    find_variants = _find_faster_variants if target.this_machine else _find_passing_variants
    variants |= find_variants(search, exported_student, novelty)
    probes = make_probe_windows(sensors, student.graph.inputs[SAMPLES][-1])
    files, entries = {}, []
    preferred_precisions: tuple[Precision, ...] = ("int8",) if target.this_machine else target.precisions
    for precision in dict.fromkeys((*preferred_precisions, "fp32")):
        if precision not in variants:
            continue
        path = f"{name}.{precision}.onnx"
        files[path], answers = variants[precision]
        logits = tuple(map(tuple, search.evaluator.open_backend(files[path]).compute_logits(probes).tolist()))
        entries.append(StudentFile(path, precision, logits, search.reference.evaluate_guards(answers)))
    if target.core:
        entries += _make_int16_entries(search, entries[0], model, sensors, novelty)
    mode = Mode(
        sensors=tuple(sensor.name for sensor in sensors),
        files=tuple(entries),
        size=student.size,
        graph_path=(graph_path := f"{name}.safetensors"),
        teacher_path=(teacher_path := f"teacher/{name}.onnx"),
        teacher_size=search.teacher.size,
        teacher_accuracy=search.teacher.accuracy,
        channels=_count_kept_channels(student.graph, search.teacher.graph),
        novelty_path=(novelty_path := f"{name}.novelty.npz"),
        standard=is_standard_student(student.graph),
    )
    files |= {
        graph_path: storage.to_bytes(student.graph),
        teacher_path: search.teacher.model,
        novelty_path: novelty.model.to_bytes(),
    }
    return ExportedMode(mode, files, describe_search(search, student, *variants[entries[0].precision], novelty.details))


def _find_faster_variants(search: Search, student: Candidate, novelty: ModeNovelty) -> dict[str, tuple[bytes, Answers]]:
    """Return, by precision, the files that are faster than `student` and pass the guards with no less margin."""
    target, evaluator, reference = search.context.target, search.evaluator, search.reference
    if student.size.macs < MIN_MACS_FOR_VARIANTS or not any(node.op == "conv" for node in student.graph.nodes):
        return {}
    variants = {"fp32": to_onnx(student.graph, as_images=False, features=True)}
    if "int8" in target.precisions:
        variants["int8"] = _convert_precision(search, student, "int8")
    best_latency, *variant_latencies = evaluator.measure_onnxruntime_latencies([student.model, *variants.values()])
    max_tolerance_used, faster_variants = max(reference.compute_tolerance_used(student.answers), 1), {}
    for (precision, model), latency in zip(variants.items(), variant_latencies, strict=True):
        if latency < SIGNIFICANT_LATENCY_RATIO * best_latency:  # so that timing noise does not change a seed's result
            answers = evaluator.compute_answers(model)
            if (
                reference.passes_guards(answers)
                and reference.compute_tolerance_used(answers) <= max_tolerance_used
                and novelty.passes_guard(model)
            ):
                faster_variants[precision], best_latency = (model, answers), latency
    return faster_variants


def _find_passing_variants(
    search: Search, student: Candidate, novelty: ModeNovelty
) -> dict[str, tuple[bytes, Answers]]:
    """Return the target's reduced-precision files that pass the guards, for a target that cannot be timed here."""
    variants: dict[str, tuple[bytes, Answers]] = {}
    target = search.context.target
    for precision in sorted(set(target.precisions) - {"fp32", "int16"}):
        model = _convert_precision(search, student, precision)
        answers = search.evaluator.compute_answers(model)
        if search.reference.passes_guards(answers) and novelty.passes_guard(model):
            variants[precision] = model, answers
        else:
            _warn_precision_failed(search, precision)
    return variants


def _make_int16_entries(
    search: Search, fp32_entry: StudentFile, model: bytes, sensors: Sequence[CalibratedSensor], novelty: ModeNovelty
) -> list[StudentFile]:
    """Return the int16 manifest entry, or no entry if it fails the guards. Raise GuardError if over the memory budget.

    The entry points to the FP32 file, from which `export` derives the int16 code.
    """

    def make_firmware(precision: str) -> Firmware:
        mode = ModeModel(sensors, plan_for_c(model, precision), novelty.model, fp32_entry.probe_logits)
        return Firmware(search.evaluator.rules.classes, [mode], precision, healthy=search.evaluator.rules.healthy)

    target = search.context.target
    if "int16" in target.precisions:
        int16_firmware, answers, passes_novelty_guard = evaluate_int16_firmware(
            make_firmware("int16"), search.evaluator
        )
        if not passes_novelty_guard and novelty.evaluator.validation_set is not search.evaluator.validation_set:
            # The held-out outliers are rightly unfamiliar, so the false rejection rates are measured without them.
            passes_novelty_guard = evaluate_int16_firmware(int16_firmware, novelty.evaluator)[2]
        if passes_novelty_guard and search.reference.passes_guards(answers):
            require_within_budgets(int16_firmware, target)
            logits = tuple(map(tuple, int16_firmware.modes[0].probe_logits))
            return [StudentFile(fp32_entry.path, "int16", logits, search.reference.evaluate_guards(answers))]
        _warn_precision_failed(search, "int16")
    require_within_budgets(make_firmware("fp32"), target)
    return []


def _warn_precision_failed(search: Search, precision: Precision) -> None:
    warnings.warn(f"In mode {search.context.mode}, {precision} fails the guards, so the bundle lacks it.", stacklevel=3)


def _convert_precision(search: Search, student: Candidate, precision: Precision) -> bytes:
    if precision == "fp16":
        return to_fp16(student.model)
    from edgediag.export.quantize import to_int8  # imported here: it loads ONNX Runtime without checking the cores

    config = search.context.config
    windows = config.distillation_set.sample_windows(config.sensors, _QUANTIZATION_WINDOWS)
    return to_int8(student.model, windows.numpy(), search.context.target.backend)


def _count_kept_channels(student: Graph, teacher: Graph) -> dict[str, tuple[int, int]]:
    """Return the student's and the teacher's width for each layer of the teacher, by the layer's title."""

    def get_widths(graph: Graph) -> dict[str, int]:
        return {
            node.name.removesuffix(".raw"): len(node["weight"]) for node in list_runtime_nodes(graph) if node.is_layer
        }

    student_widths = get_widths(student)
    return {teacher.titles[name]: (student_widths.get(name, 0), width) for name, width in get_widths(teacher).items()}
