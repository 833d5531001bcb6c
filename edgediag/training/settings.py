"""The settings of `train`, which a federation shares."""

from typing import Annotated, Literal

from msgspec import Meta

from edgediag.spec.model import Window
from edgediag.spec.settings import (
    JobSettings,
)

Architecture = Literal["branches", "wide-kernel", "resnet"]
Width = Annotated[int, Meta(ge=1, le=1024)]
BatchSize = Annotated[int, Meta(ge=2, le=65_536)]
Steps = Annotated[int, Meta(ge=1, le=10**8)]

_MIN_STEPS, _MAX_STEPS, _EPOCHS = 600, 3000, 20


class TrainSettings(JobSettings, frozen=True, kw_only=True):
    window: Window = 2048
    normalize: str = "zscore"
    architecture: Architecture = "branches"
    width: Width = 32
    steps: Steps | None = None
    batch_size: BatchSize = 64
    memory_budget: Annotated[float, Meta(gt=0, le=1e9)] | None = None  # MB

    def get_step_count(self, window_count: int) -> int:
        """Return `steps` if it is set, or else the default step count for `window_count` training windows."""
        default_steps = min(max(_EPOCHS * window_count // self.batch_size, _MIN_STEPS), _MAX_STEPS)
        return self.steps or round(default_steps * self.effort_factor)
