"""Loads a checkpoint into the user's model. Without `trust`, a checkpoint cannot run code."""

import argparse
import copy
import pickle
import pickletools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from edgediag.importers.capture import summarize_error, suppress_output
from edgediag.importers.source import build_module, import_source
from edgediag.spec.errors import InputError, format_setting

_WRAPPER_NAMES = ("module", "_orig_mod")  # added by DataParallel and torch.compile, at any depth
_PREFERRED_KEYS = ("state_dict", "model_state_dict", "model", "net", "model_state")
# State dict entries that are not weights: counters of thop, weight averaging and the training loop, and a loss's state.
_NON_WEIGHT_KEY = re.compile(
    r"(.*\.)?(total_ops|total_params|n_averaged|epoch|step|global_step)"
    r"|(.*[._])?(criterion|loss|metrics?|class_weights?)([._].*)?"
)
_KERAS_EXPORT_CODE = """\
model = keras.saving.load_model("{}")
model(keras.ops.zeros((1, *model.input_shape[1:])))
model.export("teacher.onnx", format="onnx")"""
_ONNX_EXPORT_HINTS = {
    **dict.fromkeys((".h5", ".hdf5", ".keras"), ("Keras", _KERAS_EXPORT_CODE)),
    ".tflite": ("TensorFlow Lite", 'python -m tf2onnx.convert --tflite "{}" --output teacher.onnx'),
    ".mat": ("MATLAB", 'exportONNXNetwork(net, "teacher.onnx")'),
}


def _format_model_setting() -> str:
    return format_setting("model", "FILE.py:NAME")


def _format_trust_hint() -> str:
    return (
        f"If you trust its source, add {format_setting('trust', True)}. Otherwise have it saved with "
        f"torch.save(model.state_dict(), ...), and name its class with {_format_model_setting()}."
    )


def load_model(weights: Path, source: str | None, arguments: Sequence[str] = (), trust: bool = False) -> nn.Module:
    """Return the model in the checkpoint `weights`.

    Unless the file holds a complete module, the model is built from `source` (`FILE.py:NAME`) and `arguments`. `trust`
    allows loading files that can run code, such as pickled modules.
    """
    if not weights.is_file():
        raise InputError(f"{weights} is not a file. Give the path of the checkpoint.")
    if weights.suffix.lower() == ".pt2":
        return _load_exported_program(weights, trust)
    if weights.suffix.lower() == ".onnx":
        from edgediag.importers.onnx_teacher import OnnxTeacher  # lazy: `train` does not need ONNX

        if source or arguments:
            raise InputError(f"{weights} holds the whole model. Leave out {format_setting('model')} and its arguments.")
        return OnnxTeacher(weights)
    with import_source(source):
        stored = _read_checkpoint(weights, trust)
    modules = [stored] if isinstance(stored, nn.Module) else []
    if isinstance(stored, Mapping):
        modules = [stored[key] for key in _PREFERRED_KEYS if isinstance(stored.get(key), nn.Module)]
    if modules:
        return modules[0]
    if source is None:
        raise InputError(
            f"{weights} holds weights only. Name the model's class or factory with {_format_model_setting()}."
        )
    model = build_module(source, arguments)
    _load_state_dict(model, _find_state_dict(stored, weights), weights)
    return model


def copy_for_inference(module: nn.Module) -> nn.Module:
    """Return an FP32 CPU copy of `module` in eval mode, without DataParallel or torch.compile wrappers."""
    while isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or hasattr(module, "_orig_mod"):
        module = module.get_submodule("_orig_mod" if hasattr(module, "_orig_mod") else "module")
    # deepcopy refuses computed tensors, such as those that weight_norm leaves on a module.
    computed = (
        value for submodule in module.modules() for value in vars(submodule).values() if isinstance(value, Tensor)
    )
    clone = copy.deepcopy(module, {id(value): value.detach().clone() for value in computed if not value.is_leaf})
    for submodule in clone.modules():
        submodule.training = False  # as eval() does, which an exported module refuses
    return clone.cpu().float()


def _list_safe_globals() -> list[Any]:
    """Return the globals that training scripts commonly pickle with their weights, and that cannot run code."""
    scalar, array = np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]
    numpy_helpers = [
        (helper, f"numpy.{core}.multiarray.{name}")
        for helper, name in ((scalar, "scalar"), (array, "_reconstruct"))
        for core in ("core", "_core")
    ]
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefdUS"}
    return [argparse.Namespace, np.dtype, np.ndarray, *dtypes, *numpy_helpers]


def _read_checkpoint(weights: Path, trust: bool) -> Any:
    try:
        if weights.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(weights)
        if zipfile.is_zipfile(weights):
            with zipfile.ZipFile(weights) as archive:
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise InputError(f"{weights} is TorchScript, which cannot be pruned. Give the model's state dict.")
        with suppress_output(), torch.serialization.safe_globals(_list_safe_globals()):
            return torch.load(weights, map_location="cpu", weights_only=not trust)
    except InputError:
        raise
    except Exception as error:  # a damaged file can raise many exception types
        raise InputError(f"{weights} {_describe_read_error(weights, trust, error)}") from error


def _describe_read_error(weights: Path, trust: bool, error: Exception) -> str:
    """Return the cause of `error` and its fix, as a sentence that continues after the file's name."""
    save_hint = "Give a PyTorch checkpoint, as torch.save(model.state_dict(), ...) writes it."
    if export_hint := _ONNX_EXPORT_HINTS.get(weights.suffix.lower()):
        framework, code = export_hint
        return f"is a {framework} file. Export its model to ONNX, and give that file:\n{code.format(weights.name)}"
    if isinstance(error, OSError) and error.filename:
        return f"cannot be read: {error.strerror}. Check its permissions."
    if isinstance(error, (ModuleNotFoundError, AttributeError)):
        return f"needs its source: {error}. Name it with {_format_model_setting()}."
    if _is_intact(weights):
        if isinstance(error, pickle.UnpicklingError) and not trust:
            pickled = re.search(r"GLOBAL (\S+)", str(error))
            content = (
                f"a pickled {pickled[1]}" if pickled else "an object or a pickle protocol that needs full unpickling"
            )
            return f"holds {content}, and unpickling can run code. {_format_trust_hint()}"
        if zipfile.is_zipfile(weights) or "magic number" in str(error):
            return f"is not a checkpoint that PyTorch can load ({summarize_error(error)}). {save_hint}"
    return "is damaged, or is not a checkpoint or teacher. Copy or save it again."


def _is_intact(weights: Path) -> bool:
    """Return whether `weights` is an archive with valid checksums or starts with a complete pickle. No code is run."""
    try:
        if zipfile.is_zipfile(weights):
            with zipfile.ZipFile(weights) as archive:
                return archive.testzip() is None
        with weights.open("rb") as stream:
            return all(pickletools.genops(stream))
    except Exception:  # a damaged file can raise many exception types
        return False


def _load_exported_program(weights: Path, trust: bool) -> nn.Module:
    if not trust:
        raise InputError(f"{weights} is an exported program, and loading one can run code. {_format_trust_hint()}")
    try:
        with suppress_output():
            program = torch.export.load(weights)
            module = program.module(check_guards=False)
    except Exception as error:
        raise InputError(f"{weights} cannot be loaded ({summarize_error(error)}). Export it again.") from error
    module = torch.fx.GraphModule(module, module.graph)  # without the hooks that refuse another batch size
    batch = next(node for node in module.graph.nodes if node.op == "placeholder").meta["val"].shape[0]
    for node in module.graph.nodes:
        if str(node.target) in ("aten.view.default", "aten.reshape.default") and isinstance(batch, int):
            shape = tuple(node.meta["val"].shape)
            if shape[0] == batch:
                node.args = (node.args[0], [-1, *shape[1:]])
        if str(node.target) == "aten.batch_norm.default" and node.args[5] and node.args[3] is not None:
            raise InputError(f"{weights} was exported in training mode. Call model.eval(), and export it again.")
    module.recompile()
    return module


def _find_state_dict(stored: Any, weights: Path) -> dict[str, Tensor]:
    """Return the state dict nested in `stored`. Raise InputError if there is none, or if the choice is ambiguous."""

    def iter_state_dicts(value: Any, key: str) -> Iterator[tuple[str, dict[str, Tensor]]]:
        if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
            tensors = {name: item for name, item in value.items() if isinstance(item, Tensor)}
            if any(tensor.ndim > 1 for tensor in tensors.values()):
                yield key, tensors
            for name, item in value.items():
                yield from iter_state_dicts(item, name)

    state_dicts = dict(iter_state_dicts(stored, ""))
    keys = [key for key in _PREFERRED_KEYS if key in state_dicts][:1] or list(state_dicts)
    if len(keys) != 1:
        content = f"several sets of weights ({', '.join(keys)})" if keys else "no weights"
        raise InputError(f"{weights} holds {content}. Save the one model with torch.save(model.state_dict(), ...).")
    return state_dicts[keys[0]]


def _apply_pruning_masks(state: dict[str, Tensor], required_keys: Collection[str]) -> dict[str, Tensor]:
    """Merge each `_orig` and `_mask` pair of `torch.nn.utils.prune`, unless the model's `required_keys` have both."""
    state = dict(state)
    for name in [key.removesuffix("_mask") for key in state if key.endswith("_mask")]:
        if f"{name}_orig" in state and not any(
            f".{name}_mask".endswith(f".{required_key}") for required_key in required_keys
        ):
            state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
    return state


def _join_truncated(items: Sequence[str], separator: str, max_count: int = 4) -> str:
    return separator.join(items[:max_count]) + f"{separator}and {len(items) - max_count} more" * (
        len(items) > max_count
    )


def _load_state_dict(model: nn.Module, state: dict[str, Tensor], weights: Path) -> None:
    """Load `state` into `model`, ignoring wrapper names and a common prefix. Raise InputError on any mismatch."""

    def strip_wrappers(key: str) -> str:
        return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)

    model_state = model.state_dict()
    required_keys = {strip_wrappers(key): key for key in model_state if not key.endswith("num_batches_tracked")}
    state = {strip_wrappers(key): tensor for key, tensor in state.items() if not key.endswith("num_batches_tracked")}
    state = _apply_pruning_masks(state, required_keys)
    prefixes = sorted(
        {key.removesuffix(name) for key in state for name in required_keys if f".{key}".endswith(f".{name}")}
    )
    match_counts = {prefix: sum(prefix + name in state for name in required_keys) for prefix in prefixes or [""]}
    best_prefixes = [prefix for prefix, count in match_counts.items() if count == max(match_counts.values())]
    if (
        len(best_prefixes) > 1
        and match_counts[best_prefixes[0]] == len(required_keys)
        and not {"", "model."} & set(best_prefixes)
    ):
        raise InputError(
            f"{weights} holds the model under each of {', '.join(best_prefixes)}. Save the one that you mean."
        )
    prefix = "model." if "model." in best_prefixes and "" not in best_prefixes else best_prefixes[0]
    ignored = [key for key in state if not key.startswith(prefix)]
    state = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
    extra = [name for name in state if name not in required_keys]
    # Any other tensor may be the weight of a layer that this model lacks, and ignoring it would change the outputs.
    unused = [name for name in extra if state[name].is_floating_point() and not _NON_WEIGHT_KEY.fullmatch(name)]
    problems = [f"{name} is missing" for name in required_keys if name not in state]
    problems += [f"{name} is not in the model" for name in unused]
    problems += [
        f"{name} is {tuple(state[name].shape)} in the file and {tuple(model_state[key].shape)} in the model"
        for name, key in required_keys.items()
        if name in state and not nn.parameter.is_lazy(model_state[key]) and state[name].shape != model_state[key].shape
    ]
    if problems:
        hint = " If only training used those, save the state dict without them." * (len(problems) == len(unused))
        raise InputError(
            f"{weights} does not fit {type(model).__name__}: {_join_truncated(problems, '; ')}. "
            f"Check {format_setting('model')} and {format_setting('model_arg')}.{hint}"
        )
    if ignored := ignored + [prefix + name for name in extra]:
        # thop's counters occur once per layer, so they go last to keep the other names in the truncated list.
        names = sorted(ignored, key=lambda name: (".total_" in name, name))
        listing = _join_truncated(names, ", ", 8)
        warnings.warn(f"Ignored in {weights}, because the model does not use them: {listing}.", stacklevel=3)
    model.load_state_dict({key: state[name] for name, key in required_keys.items()}, strict=False)
