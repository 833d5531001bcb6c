"""Lowers equivalent ATen operators to one canonical graph operator each.

A lowering rule takes a `Call`, and returns the value of the nodes it emitted, or None to keep the ATen call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from edgediag.graph.ir import Ref, Shape


@dataclass(frozen=True)
class Call:
    """One ATen call, with a callback that emits the nodes that replace it."""

    op_name: str  # without the namespace and overload, such as "conv1d"
    args: dict[str, Any]
    input_shape: Shape  # the first argument's, or its first element's if it is a list
    shape: Shape  # the result's, or its first element's if it is a tuple
    emit: Callable[..., Any]  # emit(op, **args) adds a node and returns its value

    @property
    def rank(self) -> int:
        return len(self.input_shape)

    def emit_on_input(self, op: str, **args: Any) -> Any:
        return self.emit(op, input=self.args["input"], **args)

    def emit_reshape(self, value: Any) -> Any:
        return self.emit("reshape", input=value, shape=list(self.shape))

    def get_per_axis(self, key: str, axis_count: int) -> list[int]:
        """Return the argument `key` as a list, with a single value repeated `axis_count` times."""
        sizes = self.args[key]
        sizes = [sizes] if isinstance(sizes, int) else list(sizes)
        return sizes * axis_count if len(sizes) == 1 else sizes


def _are_constant(*values: Any) -> bool:
    return not any(isinstance(value, Ref) for value in values)


def _get_bias(call: Call, weight: Tensor) -> Tensor:
    bias: Tensor | None = call.args.get("bias")
    return torch.zeros(len(weight)) if bias is None else bias


def _lower_conv(call: Call) -> Any:
    weight, source = call.args["weight"], call.args["input"]
    if not _are_constant(weight, call.args["bias"]) or call.args.get("transposed") or weight.ndim != call.rank:
        return None
    axis_count = weight.ndim - 2
    dilation, padding = call.get_per_axis("dilation", axis_count), [0] * axis_count
    if call.args["padding"] == "same":
        total_padding = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        padding = [total // 2 for total in total_padding]
        if any(total % 2 for total in total_padding):
            extra_padding = [side for total in reversed(total_padding) for side in (0, total % 2)]
            source = call.emit_on_input("aten.pad.default", pad=extra_padding, mode="constant", value=None)
    elif call.args["padding"] != "valid":
        padding = call.get_per_axis("padding", axis_count)
    geometry = {"stride": call.get_per_axis("stride", axis_count), "padding": padding, "dilation": dilation}
    return call.emit(
        "conv", input=source, weight=weight, bias=_get_bias(call, weight), **geometry, groups=call.args["groups"]
    )


def _lower_linear(call: Call) -> Any:
    weight = call.args["weight"]
    if not _are_constant(weight, call.args["bias"]) or weight.ndim != 2:
        return None
    return call.emit_on_input("linear", weight=weight, bias=_get_bias(call, weight))


def _emit_transpose(call: Call, matrix: Tensor) -> Any:
    """Transpose `matrix` through `emit`, so that training can trace the result to its parameter."""
    view = call.emit("permute", input=matrix, axes=[1, 0])
    return call.emit("aten.contiguous.default", input=view, memory_format=torch.contiguous_format)


def _lower_matmul(call: Call) -> Any:
    matrix = list(call.args.values())[1]
    if not _are_constant(matrix) or matrix.ndim != 2:
        return None
    return call.emit_on_input("linear", weight=_emit_transpose(call, matrix), bias=torch.zeros(matrix.shape[1]))


def _lower_addmm(call: Call) -> Any:
    bias, source, matrix, beta, alpha = call.args.values()
    if not _are_constant(bias, matrix) or bias.ndim != 1:
        return None
    weight = call.emit("aten.mul.Tensor", input=_emit_transpose(call, matrix), other=alpha)
    bias = call.emit("aten.mul.Tensor", input=bias, other=torch.full(call.shape[1:], float(beta)))
    return call.emit("linear", input=source, weight=weight, bias=bias)


def _lower_batch_norm(call: Call) -> Any:
    mean, weight = call.args["running_mean"], call.args["weight"]
    if mean is None or call.args.get("training") or not _are_constant(mean, weight, call.args["bias"]):
        return None
    affine = {"weight": torch.ones_like(mean) if weight is None else weight, "bias": _get_bias(call, mean)}
    return call.emit_on_input(
        "batch_norm", **affine, mean=mean, variance=call.args["running_var"], eps=call.args["eps"]
    )


def _lower_pool(call: Call) -> Any:
    axis_count = 1 if "1d" in call.op_name else 2
    if call.rank != axis_count + 2 or call.args.get("divisor_override"):
        return None
    kernel = call.get_per_axis("kernel_size", axis_count)
    geometry = {
        "kernel": kernel,
        "stride": call.get_per_axis("stride", axis_count) or kernel,
        "padding": call.get_per_axis("padding", axis_count),
        "ceil_mode": call.args["ceil_mode"],
    }
    reduction = "mean" if call.op_name.startswith("avg") else "amax"
    if reduction == "amax" and set(call.get_per_axis("dilation", axis_count)) != {1}:
        return None
    if tuple(kernel) == call.input_shape[2:] and not any(geometry["padding"]):
        return call.emit_on_input("reduce", how=reduction, axes=list(range(2, call.rank)))
    if reduction == "mean":
        return call.emit_on_input("avg_pool", **geometry, count_padding=call.args["count_include_pad"])
    return call.emit_on_input("max_pool", **geometry)


def _lower_adaptive_pool(call: Call) -> Any:
    axis_count, reduction = 1 if "1d" in call.op_name else 2, "mean" if "avg" in call.op_name else "amax"
    size = list(call.shape[-axis_count:])
    if set(size) == {1}:
        return call.emit_on_input("reduce", how=reduction, axes=list(range(call.rank - axis_count, call.rank)))
    return call.emit_on_input("adaptive_pool", size=size, how=reduction)


def _lower_reduce(call: Call) -> Any:
    if "other" in call.args or call.args.get("dim") in (None, []) or call.args.get("dtype"):
        return None
    reduction = {"max": "amax", "min": "amin"}.get(call.op_name, call.op_name)
    reduced = call.emit_on_input(
        "reduce", how=reduction, axes=sorted(axis % call.rank for axis in call.get_per_axis("dim", 1))
    )
    return reduced if call.args["keepdim"] else call.emit_reshape(reduced)


def _lower_reshape(call: Call) -> Any:
    return call.args["input"] if call.shape == call.input_shape else call.emit_reshape(call.args["input"])


def _lower_permute(call: Call) -> Any:
    axes = [axis % call.rank for axis in call.args.get("dims", range(call.rank))]
    if "dims" not in call.args:
        first, second = call.args.get("dim0", 0), call.args.get("dim1", -1)
        axes[first], axes[second] = axes[second], axes[first]
    return call.emit_on_input("permute", axes=axes)


def _emit_slice(call: Call, start: int | None, stop: int | None, step: int = 1) -> Any:
    axis = call.args["dim"] % call.rank
    stop = None if stop is not None and stop >= call.input_shape[axis] else stop
    if not start and stop is None and step == 1:
        return call.args["input"]
    return call.emit_on_input("slice", axis=axis, start=start or 0, stop=stop, step=step)


def _emit_select(call: Call, index: int) -> Any:
    # Counted from the end, the last time step stays the last when the resolution is lowered.
    is_last = index in (-1, call.input_shape[call.args["dim"]] - 1)
    return call.emit_reshape(_emit_slice(call, -1, None) if is_last else _emit_slice(call, index, index + 1))


def _lower_split(call: Call) -> Any:
    length, chunk_size = call.input_shape[call.args["dim"]], call.shape[call.args["dim"]]
    sizes = call.args.get("split_sizes") or [chunk_size] * -(-length // chunk_size)
    return tuple(_emit_slice(call, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0)))


def _lower_cat(call: Call) -> Any:
    tensors, axis = call.args["input"], call.args["dim"] % len(call.shape)
    if call.op_name == "stack":
        shape = [*call.shape[:axis], 1, *call.shape[axis + 1 :]]
        tensors = [call.emit("reshape", input=tensor, shape=shape) for tensor in tensors]
    return call.emit("cat", input=tensors, axis=axis)


def _lower_glu(call: Call) -> Any:
    half = call.shape[call.args["dim"]]
    gate = call.emit("aten.sigmoid.default", input=_emit_slice(call, half, None))
    return call.emit("aten.mul.Tensor", input=_emit_slice(call, 0, half), other=gate)


def _lower_prelu(call: Call) -> Any:
    slope = call.emit("reshape", input=call.args["weight"], shape=[-1] + [1] * (call.rank - 2))
    negative_branch = call.emit(
        "aten.mul.Tensor", input=call.emit_on_input("aten.clamp.default", min=None, max=0.0), other=slope
    )
    return call.emit("aten.add.Tensor", input=call.emit_on_input("aten.relu.default"), other=negative_branch, alpha=1)


def _lower_copy(call: Call) -> Any:
    """Lower `aten.copy`, which a slice assignment produces, to an addition. `aten.copy` has no gradient."""
    zeros = call.emit_on_input("aten.zeros_like.default")
    return call.emit("aten.add.Tensor", input=zeros, other=call.args["src"], alpha=1)


def _lower_dropout(call: Call) -> Any:
    return call.emit_on_input("aten.dropout.default", p=call.args["p"], train=False)


_RULES: dict[str, Callable[[Call], Any]] = {
    "conv1d conv2d conv3d convolution": _lower_conv,
    "linear": _lower_linear,
    "matmul mm": _lower_matmul,
    "addmm": _lower_addmm,
    "batch_norm _native_batch_norm_legit_no_training": _lower_batch_norm,
    "max_pool1d max_pool2d max_pool1d_with_indices max_pool2d_with_indices avg_pool1d avg_pool2d": _lower_pool,
    "adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d": _lower_adaptive_pool,
    "adaptive_max_pool1d adaptive_max_pool2d": _lower_adaptive_pool,
    "mean sum amax amin max min": _lower_reduce,
    "view _unsafe_view reshape flatten unflatten squeeze unsqueeze": _lower_reshape,
    "permute transpose t": _lower_permute,
    "slice": lambda call: _emit_slice(call, call.args["start"], call.args["end"], call.args["step"]),
    "select": lambda call: _emit_select(call, call.args["index"]),
    "unbind": lambda call: tuple(_emit_select(call, index) for index in range(call.input_shape[call.args["dim"]])),
    "split split_with_sizes chunk": _lower_split,
    "cat concat concatenate stack": _lower_cat,
    "glu": _lower_glu,
    "copy": _lower_copy,
    "prelu _prelu_kernel": _lower_prelu,
    "clone contiguous detach alias lift_fresh_copy": lambda call: call.args["input"],
    "native_dropout": _lower_dropout,
    "expand": lambda call: call.args["input"] if call.shape == call.input_shape else None,
}
_RULES_BY_OP_NAME = {op_name: rule for op_names, rule in _RULES.items() for op_name in op_names.split()}


def lower_call(call: Call) -> Any:
    """Return the value of `call` in graph operators, or None to keep the call.

    For a call that returns a tuple, the value is either its first element or the entire tuple.
    """
    rule = _RULES_BY_OP_NAME.get(call.op_name)
    return rule(call) if rule else None
