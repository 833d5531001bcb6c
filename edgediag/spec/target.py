"""The target device that a student is optimised for."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from edgediag.spec.errors import InputError
from edgediag.spec.settings import normalize_keys, read_toml

Precision = Literal["fp32", "fp16", "int8", "int16"]
# A target's `backend` key names a family of model files, not an engine. Each entry in `backends/registry.py` declares
# the family whose files it runs, and takes its precisions from here.
TargetFamily = Literal["cpu", "tensorrt", "c"]
FAMILY_PRECISIONS: dict[TargetFamily, tuple[Precision, ...]] = {
    "cpu": ("fp32", "int8"),
    "tensorrt": ("fp32", "fp16", "int8"),
    "c": ("fp32", "int16"),
}
PositiveFloat = Annotated[float, Meta(gt=0, le=1e15)]


class Budgets(Struct, frozen=True, forbid_unknown_fields=True):
    """The upper limits on each mode's student on the target."""

    latency_ms: PositiveFloat | None = None  # the median
    peak_memory_mib: PositiveFloat | None = None
    energy_mj: PositiveFloat | None = None  # per inference, above idle
    flash_kib: PositiveFloat | None = None  # the exported C's code and constants
    ram_kib: PositiveFloat | None = None  # with a window of floats, the scratch memory and the stack

    @property
    def memory(self) -> tuple[float | None, float | None]:
        return self.flash_kib, self.ram_kib


class TargetDevice(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The fields of a target that a bundle stores. docs/devices.md explains each field."""

    name: str = "cpu"
    backend: TargetFamily = "cpu"
    core: Literal["cortex-m3", "cortex-m4", "cortex-m7", "cortex-m55"] | None = None  # if the backend is "c"
    this_machine: bool = True
    boards: tuple[str, ...] = ()
    budgets: Budgets = Budgets()


class Target(TargetDevice, frozen=True, kw_only=True):
    """The content of a target file. docs/devices.md explains each field."""

    this_machine: bool = False
    precisions: tuple[Precision, ...]
    channel_multiple: Annotated[int, Meta(ge=1, le=128)]
    node_us: PositiveFloat
    macs_per_us: PositiveFloat
    elements_per_us: PositiveFloat

    def __post_init__(self) -> None:
        is_microcontroller, budgets = self.backend == "c", self.budgets
        if is_microcontroller != bool(self.core):
            raise ValueError('core must be set if backend = "c", and only then')
        for precision in self.precisions:
            if precision not in FAMILY_PRECISIONS[self.backend]:
                families = (f'"{family}"' for family, supported in FAMILY_PRECISIONS.items() if precision in supported)
                raise ValueError(f'{precision} needs backend = {" or ".join(families)}, got "{self.backend}"')
        if not is_microcontroller and any(budgets.memory):
            raise ValueError('the budgets flash_kib and ram_kib need backend = "c"')
        if is_microcontroller and budgets != Budgets(None, None, None, *budgets.memory):
            raise ValueError('backend = "c" has only the budgets flash_kib and ram_kib')
        if self.backend != "cpu" and self.this_machine:
            raise ValueError('this_machine = true needs backend = "cpu", since compress times only the CPU')

    @property
    def device(self) -> TargetDevice:
        return TargetDevice(**{key: getattr(self, key) for key in TargetDevice.__struct_fields__})


def load_target(name: str) -> Target:
    """Load the built-in target called `name`, or else the TOML file at that path. Raise InputError if it is invalid."""
    package = Path(__file__).parents[1]
    # The wheel holds the profiles inside the package; a checkout holds them beside it.
    builtin_paths = {path.stem: path for root in (package.parent, package) for path in root.glob("profiles/*.toml")}
    if not (path := builtin_paths.get(name.lower(), Path(name))).is_file():
        raise InputError(f"No target {name!r}. Choose {', '.join(sorted(builtin_paths))}, or give a TOML file.")
    values = {
        key: normalize_keys(value) if isinstance(value, dict) else value for key, value in read_toml(path).items()
    }
    try:
        return msgspec.convert({"name": path.stem} | values, Target, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path} is not a valid target: {error}. Start from a copy of {builtin_paths['cpu']}. "
            f"Its keys are: {', '.join(Target.__struct_fields__)}."
        ) from error
