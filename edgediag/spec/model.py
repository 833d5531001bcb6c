"""A model's inputs and outputs. Importers produce it, stored files record it, and everything else reads it."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, combinations, pairwise
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import NDArray

from edgediag.spec import normalization
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.preprocessing import Distortion, Operator, SignalFormat

Samples = NDArray[np.float32]

MAX_WINDOW = 65_536
MAX_CHANNELS = 1024
MAX_SENSORS = 4  # each set of sensors gets a student of its own: 15 of them
Window = Annotated[int, Meta(ge=16, le=MAX_WINDOW)]
Rate = Annotated[float, Meta(gt=0, le=1e12)]

# The input and the outputs of a bundle's ONNX files. docs/bundle.md gives their shapes.
SAMPLES, LOGITS, INVERSE_LEVELS, FEATURES = "samples", "logits", "inverse_levels", "features"
OPSET = 18  # within the limits of ONNX Runtime 1.18 and TensorRT 10
PREPROCESSING = "preprocessing"  # starts the names of the nodes that stay in FP32
CAST, FP16_SUFFIX = "cast/", ".fp16"  # in an FP16 file: how a conversion's name starts, and an FP16 tensor's ends


class Sensor(Struct, frozen=True):
    name: str
    columns: tuple[str, ...]  # as the user chose them in the `modality` setting
    channels: Annotated[int, Meta(ge=1, le=MAX_CHANNELS)]

    @property
    def as_modality(self) -> str:
        return f"{self.name}={','.join(self.columns)}" if self.columns else self.name


class AuxiliaryInput(Struct, frozen=True):
    """A model input that describes a window and is not sampled, such as the shaft speed.

    In an ONNX file it is the float32 input `name`, of shape (1, size).
    """

    name: Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]*$")]
    size: Annotated[int, Meta(ge=1, le=MAX_CHANNELS)] = 1
    default: tuple[float, ...] | None = None  # `size` values; if None, the caller must supply them


class ModelSpec(Struct, frozen=True, kw_only=True):
    """The model reads raw windows (channels, window), with every sensor's channels stacked in order."""

    classes: Annotated[tuple[str, ...], Meta(min_length=1)]
    sensors: Annotated[tuple[Sensor, ...], Meta(min_length=1)]
    window: Window
    sample_rate: Rate | None
    normalize: str
    rare: tuple[str, ...] = ()  # the classes with little training data
    auxiliary_inputs: tuple[AuxiliaryInput, ...] = ()

    @property
    def channels(self) -> dict[str, int]:
        return {sensor.name: sensor.channels for sensor in self.sensors}

    @property
    def total_channels(self) -> int:
        return sum(sensor.channels for sensor in self.sensors)

    @property
    def operators(self) -> tuple[Operator, ...]:
        """The preprocessing operators of `normalize`, bound to this model's windows."""
        signal = SignalFormat(self.total_channels, self.window, self.sample_rate)
        return normalization.parse_operators(self.normalize, signal)

    @property
    def ignores_gain(self) -> bool:
        """Whether the model gives the same answer to the same signal in other units."""
        return normalization.is_invariant(self.normalize, Distortion.GAIN)

    @property
    def ignores_offset(self) -> bool:
        return normalization.is_invariant(self.normalize, Distortion.OFFSET)

    def get_channel_slices(self, sensors: Sequence[str] | None = None) -> dict[str, slice]:
        """Return each sensor's channel slice in windows that hold only `sensors`, by default all."""
        channels = self.channels
        names = list(sensors or channels)
        edges = accumulate((channels[name] for name in names), initial=0)
        return {name: slice(*edge) for name, edge in zip(names, pairwise(edges), strict=True)}

    def get_channel_indices(self, sensors: Sequence[str]) -> list[int]:
        """Return the channel indices of `sensors` in windows that hold every sensor."""
        spans = self.get_channel_slices()
        return [row for name in sensors for row in range(spans[name].start, spans[name].stop)]

    def select_sensors(self, sensors: Sequence[str]) -> "ModelSpec":
        """Return the spec of a model of only `sensors`, in that order."""
        by_name = {sensor.name: sensor for sensor in self.sensors}
        normalize = normalization.select_channels(self.normalize, self.get_channel_indices(sensors))
        return structs.replace(self, sensors=tuple(by_name[name] for name in sensors), normalize=normalize)

    def list_modes(self) -> list[tuple[str, ...]]:
        """Return every non-empty subset of the sensors, the largest first."""
        if len(self.sensors) > MAX_SENSORS:
            raise InputError(
                f"There are {len(self.sensors)} modalities, and the limit is {MAX_SENSORS}. "
                "Join those that are present or absent together, "
                f"as in {format_setting('modality', 'vibration=0,1,2')}."
            )
        return [mode for size in range(len(self.sensors), 0, -1) for mode in combinations(self.channels, size)]

    def check_channels(self, channels: Mapping[str, int]) -> None:
        """Raise InputError if a sensor's count in `channels` differs from the model's."""
        expected = self.channels
        if mismatched := {name: count for name, count in channels.items() if count != expected.get(name)}:
            raise InputError(
                f"The recordings have the channels {mismatched}, and the model takes {expected}. "
                f"Choose the columns with {format_setting('modality', 'NAME=COLUMNS')}."
            )
