"""Estimates the memory footprint of a mode's C. It uses no compiler, so a seed gives the same student everywhere."""

from edgediag.compiler.c.compact_novelty import count_compact_bytes
from edgediag.compiler.c.machine import SCALAR
from edgediag.compiler.c.network import render_network
from edgediag.compiler.c.operator_tables import get_implementation
from edgediag.compiler.plan import Plan
from edgediag.firmware.arm import CORES, Footprint
from edgediag.spec.model import FEATURES, LOGITS, SAMPLES
from edgediag.spec.target import Budgets

# Fitted to GCC 12 at -O2, and rounded up.
_SHARED_CODE_BYTES, _SOFT_FLOAT_LIBRARY_BYTES, _BASE_STACK_BYTES = 2700, 2200, 250


def estimate_footprint(plan: Plan, precision: str, core: str, gaussians: int | None = None) -> Footprint:
    """Return the flash and RAM that `plan` needs on `core`, with a novelty model of `gaussians` components.

    The default is the smallest novelty model, one Gaussian per class, so that the search rejects no student that fits.
    """
    network, feature_count = render_network(plan, SCALAR), plan.sizes.get(FEATURES, 0)
    gaussian_count = plan.sizes[LOGITS] if gaussians is None else gaussians
    if precision == "int16":
        novelty_bytes = count_compact_bytes(gaussian_count, feature_count)
    else:
        novelty_bytes = 2 * gaussian_count * feature_count * (feature_count + 3)
    code_bytes = _SHARED_CODE_BYTES + sum(get_implementation(step).estimate_code_bytes(step) for step in plan.steps)
    if "-mfloat-abi=soft" in CORES[core].flags:
        code_bytes += _SOFT_FLOAT_LIBRARY_BYTES + code_bytes // 6  # the second term is for the calls to the library
    kernel_stack_bytes = max(get_implementation(step).estimate_stack_bytes(step) for step in plan.steps)
    return Footprint(
        flash=network.weights.nbytes + network.table_bytes + novelty_bytes + code_bytes,
        samples=4 * plan.sizes[SAMPLES],
        scratch=4 * network.scratch_floats,
        stack=_BASE_STACK_BYTES + max(6 * feature_count, kernel_stack_bytes),
    )


def describe_budget_excess(footprint: Footprint, budgets: Budgets) -> str:
    """Return a description of each memory in which `footprint` exceeds its budget, or "" if there is none."""
    memories = zip(("flash", "RAM"), (footprint.flash, footprint.ram), budgets.memory, strict=True)
    return " and ".join(
        f"{size_bytes / 1024:,.1f} KiB of {name}, where the budget is {budget_kib:g}"
        for name, size_bytes, budget_kib in memories
        if budget_kib and size_bytes > 1024 * budget_kib
    )
