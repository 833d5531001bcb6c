"""A second torch device that computes on the CPU, enforces CUDA's rules for mixing devices, and logs transfers.

Its tensors report the device type `meta`, the only one besides `cpu` that autograd accepts with no registration. A
registered backend could not be removed again, whereas all of this ends with the `simulate_device` block.
"""

import contextlib
from unittest import mock

import torch
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

DEVICE_NAME = "meta"
DEVICE = torch.device(DEVICE_NAME)
HOST_TO_DEVICE, DEVICE_TO_HOST, SYNCHRONIZATION = "host to device", "device to host", "synchronization"

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs a value from the device: the result, or the size of the result.
_SYNCHRONIZING = {
    *(aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose),
    *(aten.nonzero, aten.masked_select, aten.bincount, aten._unique2),
}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.cpu_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise RuntimeError(f"{operator} got a tensor of the simulated device outside `simulate_device`.")

    def __repr__(self):
        return f"DeviceTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a tensor of the simulated device to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()


def _iterate_tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _iterate_tensors(value)


def _map_tensors(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _unwrap_tensor(tensor):
    return tensor.cpu_values if isinstance(tensor, DeviceTensor) else tensor


class SimulatedDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.blocking_transfers = []  # (kind, operator)
        self.non_blocking_transfers = []
        self.operation_count = 0  # on this device

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        has_device_input = DeviceTensor in types
        destination = kwargs.get("device")
        is_result_on_device = has_device_input if destination is None else destination == DEVICE
        if not has_device_input and not is_result_on_device:
            return operator(*args, **kwargs)

        self.operation_count += 1
        tensors = list(_iterate_tensors([*args, *kwargs.values()]))
        if operator is aten._to_copy.default:
            self._log_copy(operator, has_device_input, is_result_on_device, kwargs.get("non_blocking"))
        elif operator is aten.copy_.default:
            self._log_copy(operator, not args[1].is_cpu, not args[0].is_cpu, any(args[2:]))
        elif has_device_input:
            self._check_operands(operator, args, tensors)

        cpu_kwargs = {key: _map_tensors(_unwrap_tensor, value) for key, value in kwargs.items()}
        if destination is not None:
            cpu_kwargs["device"] = torch.device("cpu")
        result = operator(*_map_tensors(_unwrap_tensor, args), **cpu_kwargs)
        if torch.Tag.inplace_view in operator.tags:
            return return_and_correct_aliasing(operator, args, kwargs, DeviceTensor(result))
        if not is_result_on_device:
            return result
        operands = {id(_unwrap_tensor(tensor)): tensor for tensor in tensors if operator._schema.is_mutable}
        return _map_tensors(
            lambda values: operands[id(values)] if id(values) in operands else DeviceTensor(values), result
        )

    def _log_copy(self, operator, is_from_device, is_to_device, non_blocking):
        if is_from_device != is_to_device:
            log = self.non_blocking_transfers if non_blocking else self.blocking_transfers
            log.append((HOST_TO_DEVICE if is_to_device else DEVICE_TO_HOST, str(operator)))

    def _check_operands(self, operator, args, tensors):
        """CUDA accepts two kinds of CPU operand: an index into a device tensor, and a read-only 0-dim tensor."""
        is_indexing = operator.overloadpacket in _INDEXING and isinstance(args[0], DeviceTensor)
        indices = list(_iterate_tensors(args[1])) if is_indexing else []
        has_mask = any(index.dtype == torch.bool and not index.is_cpu for index in indices)
        if has_mask or operator.overloadpacket in _SYNCHRONIZING:
            self.blocking_transfers.append((SYNCHRONIZATION, str(operator)))
        for tensor in tensors:
            if isinstance(tensor, DeviceTensor):
                continue
            if any(tensor is index for index in indices) and tensor.is_cpu:
                self.blocking_transfers.append((HOST_TO_DEVICE, str(operator)))
            elif tensor.ndim or (operator._schema.is_mutable and tensor is args[0]):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {operator} got a {tensor.device} tensor of "
                    f"shape {tuple(tensor.shape)} and a tensor of the simulated device."
                )


@contextlib.contextmanager
def simulate_device():
    """Within the block, `DEVICE` is the simulated device. Yields its `SimulatedDevice`."""
    fused_types = [*_foreach_utils._get_fused_kernels_supported_devices(), DEVICE.type]
    foreach_types = [*_foreach_utils._get_foreach_kernels_supported_devices(), DEVICE.type]
    with (
        mock.patch.dict(
            torch.optim.Optimizer.step.__globals__, _get_fused_kernels_supported_devices=lambda: fused_types
        ),
        mock.patch.object(_foreach_utils, "_get_foreach_kernels_supported_devices", lambda: foreach_types),
        SimulatedDevice() as device,
    ):
        yield device
