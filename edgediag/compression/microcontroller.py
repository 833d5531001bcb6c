"""Checks for microcontroller targets: the memory budgets, and the guards on a student's int16 code."""

from dataclasses import replace

import numpy as np

from edgediag.backends.native.toolchain import find_compiler
from edgediag.compression.candidate import Evaluator
from edgediag.evaluation.guards import Answers
from edgediag.evaluation.novelty import get_max_false_rejection_rates
from edgediag.export.c_files import measure_footprints
from edgediag.export.onnx_model import to_onnx
from edgediag.firmware.estimate import describe_budget_excess, estimate_footprint
from edgediag.firmware.host import HostBuild
from edgediag.firmware.model import Firmware, plan_for_c
from edgediag.graph import cost
from edgediag.graph.folding import fold_batch_norms
from edgediag.graph.ir import Graph
from edgediag.spec.errors import GuardError, UnsupportedError, format_setting
from edgediag.spec.target import Target
from edgediag.storage.probes import make_probe_windows


def require_host_compiler(target: Target) -> None:
    """Raise UnsupportedError if `target` needs a C compiler on this machine and there is none.

    The compiler is used only after the search, so this check runs first to fail early.
    """
    if "int16" in target.precisions:
        try:
            find_compiler()
        except UnsupportedError as error:
            raise UnsupportedError(
                f"For {target.name}, the guards run the exported C on this machine, which needs a C compiler. "
                "Install GCC or Clang, or run `pip install ziglang`. If CC is set, it must name one."
            ) from error


def describe_target_violation(graph: Graph, target: Target) -> str:
    """Return why `graph` cannot run on `target`, as a predicate such as "needs about ...", or "" if it can."""
    if not target.core:
        return ""
    precision, flash_kib = "int16" if "int16" in target.precisions else "fp32", target.budgets.flash_kib
    if flash_kib and 2 * cost.compute_size(graph).parameters > 1024 * flash_kib:  # avoids compiling a large teacher
        return f"has more weights than fit {flash_kib:g} KiB of flash"
    try:
        plan = plan_for_c(to_onnx(fold_batch_norms(graph), features=True), precision)
    except UnsupportedError:
        return "has an operator that cannot be written as C"
    overrun = describe_budget_excess(estimate_footprint(plan, precision, target.core), target.budgets)
    return overrun and f"needs about {overrun}"


def evaluate_int16_firmware(firmware: Firmware, evaluator: Evaluator) -> tuple[Firmware, Answers, bool]:
    """Compile and run the single mode of `firmware` on this machine.

    Return the firmware with its probe logits, its answers to the validation set, and whether each class's false
    rejection rate is within its limit.
    """
    (mode,), build, held_out = firmware.modes, HostBuild(firmware), evaluator.validation_set
    answers = Answers.from_classifier(held_out, lambda windows: build.run(0, windows[:, evaluator.rows])["logits"])
    records = build.run(0, held_out.windows[:, evaluator.rows])
    is_rejected = (records["guess"] == held_out.labels) & (records["label"] < 0)
    rejection_rates = np.bincount(held_out.labels, is_rejected) / np.bincount(held_out.labels)
    logits = build.run(0, make_probe_windows(mode.sensors, firmware.window))["logits"].tolist()
    passes_novelty_guard = bool((rejection_rates <= get_max_false_rejection_rates(evaluator.rules)).all())
    return replace(firmware, modes=[replace(mode, probe_logits=logits)]), answers, passes_novelty_guard


def require_within_budgets(firmware: Firmware, target: Target) -> None:
    """Raise GuardError if `firmware` exceeds the memory budgets of `target`.

    The search could only assume the smallest novelty model, and `firmware` has the fitted one.
    """
    assert target.core
    for name, footprint in measure_footprints(firmware, target.core)[0].items() if any(target.budgets.memory) else ():
        if overrun := describe_budget_excess(footprint, target.budgets):
            raise GuardError(
                f"In mode {name}, the {firmware.precision} student with its novelty model needs {overrun}. "
                f"Raise the budget in a copy of the target's file, or set {format_setting('max_params')} lower."
            )
