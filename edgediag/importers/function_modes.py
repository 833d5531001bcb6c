"""Torch function modes that run a user's `forward` as CPU inference, and that record the sizes it uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from edgediag.graph.ir import iter_leaves

# PyTorch's dropout functions, each with its ATen operator.
_DROPOUTS = {
    **{name: name for name in ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")},
    **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d"), "feature_dropout"),
}


@torch.library.custom_op("edgediag::dropout", mutates_args=())
def _mark_dropout(input: Tensor, p: float, op: str) -> Tensor:
    """Record a dropout and its rate `p` in a trace. Export removes or decomposes PyTorch's dropout operators."""
    return input.clone()


_mark_dropout.register_fake(lambda input, p, op: torch.empty_like(input))
MARKED_DROPOUT = "edgediag.dropout.default"


class InferenceMode(TorchFunctionMode):
    """Disables dropout that ignores eval mode, and keeps tensors on the CPU when `forward` moves them to a GPU.

    It also rewrites access to a parameter's `.data`, which cannot be traced, as traceable operators. With
    `marks_dropout`, each dropout is recorded in the trace as `MARKED_DROPOUT`.
    """

    def __init__(self, marks_dropout: bool = False) -> None:
        super().__init__()
        self._marks_dropout = marks_dropout

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if dropout := _DROPOUTS.get(name.rstrip("_")):
            rate = float(args[1] if len(args) > 1 else kwargs["p"])
            return _mark_dropout(args[0], rate, f"aten.{dropout}.default") if self._marks_dropout else args[0]
        if name == "multi_head_attention_forward":  # a function mode does not intercept its internal dropout
            kwargs = {**kwargs, "training": self._marks_dropout and torch.compiler.is_exporting()}
        if getattr(func, "__self__", None) is Tensor.data and _is_parameter(args[0]):
            with torch.no_grad():
                return args[0].detach() if name == "__get__" else args[0].copy_(args[1])
        if name == "cuda":
            return args[0]
        if name == "to":
            args = tuple(map(_replace_device_with_cpu, args))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _replace_device_with_cpu(kwargs["device"])}
        return func(*args, **kwargs)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor)


def _replace_device_with_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, (str, torch.device)) else value


class SizeRecorder(TorchFunctionMode):
    """Collects every integer argument and every tensor size that a `forward` uses."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in iter_leaves([args, kwargs, result]):
            if isinstance(leaf, (Tensor, int)):
                self.sizes.update(leaf.shape if isinstance(leaf, Tensor) else [leaf])
        return result
