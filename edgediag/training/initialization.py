"""The network that training starts from: a teacher file, the user's model or a built-in architecture."""

import os
import warnings
from typing import Any

from torch import nn

from edgediag.graph.run import use_seed
from edgediag.importers.network import (
    Network,
    adapt_network_to_spec,
    capture_network,
    compute_input_shapes,
    has_training_only_behavior,
    read_network,
)
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import ModelSpec
from edgediag.spec.recorded import complete_training_settings
from edgediag.spec.settings import (
    normalize_settings,
    parse_settings_as,
)
from edgediag.training.architectures import ARCHITECTURES
from edgediag.training.settings import TrainSettings


def resolve_start(
    model: nn.Module | None, start: str | os.PathLike[str] | None, settings: dict[str, Any]
) -> tuple[Network | None, TrainSettings]:
    """Return the network in the file `start`, or None, and `settings` completed with those that the file records.

    Raise InputError if more than one of `model`, `start` and the built-in network's settings selects the network.
    """
    if not isinstance(model, nn.Module | None):
        raise InputError("The model must be a torch.nn.Module. For a teacher's file, use start=PATH.")
    values = normalize_settings(settings)
    built_in = f"{format_setting('architecture')} or {format_setting('width')}"
    sources = {
        format_setting("model"): model,
        format_setting("start"): start,
        built_in: values.keys() & {"architecture", "width"},
    }
    if len(specified := [name for name, source in sources.items() if source not in (None, set())]) > 1:
        raise InputError(f"{specified[0]} already says which network to train. Leave out {specified[1]}.")
    if start is None:
        return None, parse_settings_as(values, TrainSettings)
    start_network = read_network(start)
    return start_network, parse_settings_as(complete_training_settings(start_network.spec, values), TrainSettings)


def build_network(
    spec: ModelSpec, settings: TrainSettings, model: nn.Module | None = None, start_network: Network | None = None
) -> Network:
    """Return a network for `spec`: `start_network` adapted to it, else a capture of `model`, else a built-in one."""
    if start_network:
        return adapt_network_to_spec(start_network, spec)
    with use_seed(settings.seed):
        if model is None:
            build = ARCHITECTURES[settings.architecture]
            return capture_network(build(compute_input_shapes(spec), len(spec.classes), settings.width), spec)
        network = capture_network(model, spec)
    if not network.parameter_count:
        raise InputError("No parameter of the model has requires_grad=True, so there is nothing to train. Set that.")
    if has_training_only_behavior(model, spec):
        warnings.warn(
            "In training mode the model does more than dropout and batch norm, such as stochastic depth or added "
            "noise. It is trained without that. If it matters, train it in PyTorch, and compress its checkpoint.",
            stacklevel=3,
        )
    return network
