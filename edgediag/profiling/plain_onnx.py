"""Running an arbitrary ONNX file at batch size 1 on synthetic input, to measure its latency or memory."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgediag.spec.errors import InputError, format_setting

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}


def make_example_inputs(session: "InferenceSession", window: int | None) -> dict[str, NDArray[Any]]:
    """Return synthetic inputs for `session`, by name.

    A dynamic first axis is the batch and gets size 1. One further dynamic axis is allowed, and gets size `window`.
    """
    feeds: dict[str, NDArray[Any]] = {}
    for model_input in session.get_inputs():
        shape = [size if isinstance(size, int) and size > 0 else None for size in model_input.shape]
        description = f"The input {model_input.name} is a {model_input.type} of shape {model_input.shape}"
        if len(shape) > 1 and shape[0] is None:
            shape[0] = 1
        if model_input.type not in _DTYPES or not shape or shape.count(None) > 1:
            raise InputError(f"{description}. Export the model with float inputs whose channel count is fixed.")
        if None in shape and window is None:
            raise InputError(f"{description}, whose length is free. Give it with {format_setting('window')}.")
        sizes = [size or window or 1 for size in shape]
        feeds[model_input.name] = np.sin(np.arange(np.prod(sizes))).reshape(sizes).astype(_DTYPES[model_input.type])
    return feeds


def make_example_call(session: "InferenceSession", window: int | None) -> Callable[[], object]:
    """Return a function that runs `session` on synthetic inputs. Raise InputError if a trial run fails."""
    call = partial(session.run, None, make_example_inputs(session, window))
    try:
        call()
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(
            f"The model does not run at batch 1: {error}\nCheck {format_setting('window')}, or export it again."
        ) from error
    return call
