"""Copies a training step's data to the device without blocking the host."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 256  # bytes: what CUDA's allocator guarantees, and its vectorized kernels expect


def transfer_tensors(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return `tensors`, which share one device, on `device`. From the host, this takes one non-blocking transfer."""
    if device.type == "cpu" or not tensors[0].is_cpu:
        return [tensor.to(device) for tensor in tensors]
    offsets = [0, *accumulate(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)]

    def split_buffer(buffer: Tensor) -> list[Tensor]:
        return [
            buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for tensor, offset in zip(tensors, offsets, strict=False)
        ]

    # CUDA copies asynchronously only from pinned memory. PyTorch does not reuse that before the copy has finished.
    host_buffer = torch.empty(offsets[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    for destination, tensor in zip(split_buffer(host_buffer), tensors, strict=True):
        destination.copy_(tensor)
    return split_buffer(host_buffer.to(device, non_blocking=True))
