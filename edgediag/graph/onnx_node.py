"""The operator `onnx`: a whole ONNX model as one node of a graph. ONNX Runtime runs it, and nothing trains it."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from edgediag.backends.onnxruntime import open_session

_open_cached_session = lru_cache(maxsize=4)(open_session)


@torch.library.custom_op("edgediag::onnx", mutates_args=())
def run_onnx(input: list[Tensor], model: Tensor, width: int, parameters: int, macs: int) -> Tensor:
    """Return the output (batch, `width`) of `model`, the bytes of an ONNX file that takes one window at a time."""
    session = _open_cached_session(model.cpu().numpy().tobytes(), 1)
    names = [input_info.name for input_info in session.get_inputs()]
    windows = zip(*(tensor.detach().cpu().contiguous().numpy()[:, None] for tensor in input), strict=True)
    outputs = [session.run(None, dict(zip(names, window, strict=True)))[0] for window in windows]
    return torch.from_numpy(np.concatenate(outputs)).to(input[0].device)


@run_onnx.register_fake
def _infer_result_shape(input: list[Tensor], model: Tensor, width: int, parameters: int, macs: int) -> Tensor:
    return input[0].new_empty(len(input[0]), width)
