"""The settings of `compress`, and their validation."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta

from edgediag.spec.model import ModelSpec
from edgediag.spec.names import split_names
from edgediag.spec.recorded import complete_settings
from edgediag.spec.settings import JobSettings, parse_settings_as, require_model_settings

PercentagePoints = Annotated[float, Meta(ge=0, le=100)]


class Settings(JobSettings, frozen=True, kw_only=True):
    modes: tuple[str, ...] | None = None  # None selects every mode
    rare: tuple[str, ...] = ()
    healthy: str | None = None
    max_accuracy_drop: PercentagePoints = 1.0
    max_recall_drop: PercentagePoints = 2.0
    target: str = "cpu"
    max_params: Annotated[int, Meta(gt=0)] | None = None
    max_latency: Annotated[float, Meta(gt=0)] | None = None  # ms
    recipe: Literal["default", "paper"] = "default"


def parse_settings(values: Mapping[str, Any], recorded_spec: ModelSpec | None = None) -> Settings:
    """Return `values` as validated `Settings`, or raise InputError.

    `recorded_spec` is the spec in the teacher's file, if it has one, and supplies the model's settings.
    """
    if isinstance(modes := values.get("modes"), str):
        values = {**values, "modes": split_names(modes)}
    return parse_settings_as(
        require_model_settings(complete_settings(recorded_spec, values) if recorded_spec else values), Settings
    )
