"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

from edgediag.backends.records import get_record_columns
from edgediag.backends.slot import SlotRunner
from edgediag.backends.window_runner import AuxiliaryValues, RunnerConfig, WindowRunner
from edgediag.spec.model import Samples

ModelLoader = Callable[[bytes], "Backend"]


class Backend(ABC):
    """One ONNX file of a bundle, loaded into an inference engine.

    Attributes:
        shapes: The shape of each tensor by name: the samples, then the auxiliary inputs, then the outputs.
        auxiliary_inputs: The names of the auxiliary inputs.
    """

    shapes: dict[str, tuple[int, ...]]
    auxiliary_inputs: tuple[str, ...]

    @classmethod
    @abstractmethod
    def create_loader(cls, threads: int) -> ModelLoader:
        """Check that the engine is available on this machine, and set up what all its models share.

        Args:
            threads: The CPU threads per inference. An engine without such a setting ignores it.

        Returns:
            A function from the bytes of an ONNX file to an instance of this class. That function raises
            UnsupportedError if the engine lacks one of the model's operators, and InputError for any other failure.

        Raises:
            InputError: The engine is not available. The message says what to install.
        """

    @abstractmethod
    def compute_logits(self, windows: Samples, auxiliary: AuxiliaryValues | None = None) -> Samples:
        """Run the model on a batch of windows, without any checks.

        Args:
            windows: Raw samples of shape (count, channels, window).
            auxiliary: The auxiliary inputs, for all the windows. One that is left out is filled with ones.

        Returns:
            The logits, of shape (count, classes).
        """

    @abstractmethod
    def bind(self, tensors: Mapping[str, Samples]) -> Callable[[], object]:
        """Bind the model to preallocated arrays.

        Args:
            tensors: For each name in `shapes`, a contiguous float32 array of that tensor's size.

        Returns:
            A function that runs the model once: it reads the input arrays and overwrites the output arrays. Functions
            that are bound to different arrays may run in different threads at the same time.
        """

    def create_runner(self, config: RunnerConfig) -> WindowRunner:
        """Create the runner through which the runtime uses the model.

        By default, it calls the model through `bind` and does the checks in Python. Override this to do them in the
        engine.

        Args:
            config: The sensors, their scale factors and level bounds, and the novelty model.
        """
        return SlotRunner(self.shapes, self.auxiliary_inputs, self.bind, config)

    @property
    def record_columns(self) -> dict[str, slice]:
        """The columns of this model's records, by name."""
        return get_record_columns(self.shapes, self.auxiliary_inputs)

    def allocate_tensors(self) -> dict[str, Samples]:
        """Return an array per input and output, for `bind`. The auxiliary inputs are ones, and the others zeros."""
        return {name: np.full(shape, name in self.auxiliary_inputs, np.float32) for name, shape in self.shapes.items()}

    def fill_auxiliary(self, auxiliary: AuxiliaryValues | None) -> dict[str, Samples]:
        """Return the values of each of the model's auxiliary inputs: those in `auxiliary`, or else ones."""
        values = auxiliary or {}
        return {
            name: np.asarray(values[name], np.float32) if name in values else np.ones(self.shapes[name][1], np.float32)
            for name in self.auxiliary_inputs
        }
