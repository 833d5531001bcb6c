"""Checking measurements against a target's budgets, which apply only on that target."""

from collections.abc import Mapping

from msgspec import Struct, structs

from edgediag.backends import sysfs
from edgediag.backends.registry import BACKENDS, get_backend_for_target
from edgediag.spec.target import Budgets, TargetDevice


class BudgetCheck(Struct, frozen=True):
    name: str
    limit: float
    measured: float | None  # None if this device has no meter for it
    passed: bool | None


def is_target_machine(target: TargetDevice, backend: str) -> bool:
    """Return whether measurements with `backend` on this machine count as measurements of `target`."""
    if target.core:
        return False
    if target.boards:
        return any(board in name for board in target.boards for name in sysfs.read_compatible_names())
    # A target that names no board is any CPU, or a PC's GPU.
    return not get_backend_for_target(target.backend).on_gpu or (
        BACKENDS[backend].on_gpu and not sysfs.read_compatible_names()
    )


def check_budgets(budgets: Budgets, measured: Mapping[str, float | None]) -> list[BudgetCheck]:
    """Return a check for each limit that is set in `budgets`. `measured` has the values by budget name."""
    return [
        BudgetCheck(name, limit, measured[name], None if (value := measured[name]) is None else value <= limit)
        for name, limit in structs.asdict(budgets).items()
        if limit is not None
    ]
