"""The results of the guards, as a bundle stores them."""

from typing import Literal

from msgspec import Struct

Kind = Literal["accuracy", "rare", "healthy", "other"]
# Held-out labelled windows as they are; widely varied copies of them; held-out windows that the teacher labelled.
Subset = Literal["labelled", "varied", "unlabelled"]
ReferenceName = Literal["teacher", "best candidate", "none"]  # a baseline has no guards
Verdict = Literal["passed", "passed on thin evidence", "failed", "untested on faults"]


class Guard(Struct, frozen=True):
    """One guard in one mode. Rates are fractions."""

    kind: Kind
    label: str | None  # the class whose recall is guarded; None for accuracy
    reference: float
    student: float
    allowed_drop: float
    windows: int  # non-overlapping
    drop_bound: float  # the largest drop that the interval does not rule out
    windows_needed: int  # further windows with which `drop_bound` would be within `allowed_drop`; 0 if it is
    subset: Subset = "labelled"

    @property
    def margin(self) -> float:
        return self.allowed_drop - (self.reference - self.student)

    @property
    def passed(self) -> bool:
        return self.margin > -1e-9


class Evidence(Struct, frozen=True):
    """Every guard of one exported file."""

    reference: ReferenceName
    guards: tuple[Guard, ...]  # on the labelled windows
    wider_guards: tuple[Guard, ...] = ()  # on the other subsets: they pass or fail, and need no minimum of windows

    @property
    def every_guard(self) -> tuple[Guard, ...]:
        return self.guards + self.wider_guards

    @property
    def tightest(self) -> Guard:
        return min(self.every_guard, key=lambda guard: guard.margin)

    @property
    def verdict(self) -> Verdict:
        if not all(guard.passed for guard in self.every_guard):
            return "failed"
        return "passed on thin evidence" if any(guard.windows_needed for guard in self.guards) else "passed"
