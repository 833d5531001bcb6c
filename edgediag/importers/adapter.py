"""Detects the input layout that a user's model expects, and which of its outputs holds the logits."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from edgediag.evaluation.metrics import compute_confusion_matrix
from edgediag.graph.ir import iter_leaves
from edgediag.importers.capture import WRAPPER_HINT, summarize_error, suppress_output
from edgediag.importers.function_modes import InferenceMode
from edgediag.spec.errors import InputError, format_setting

# The rearrangements of (batch, channels, ...), in the order in which they are tried.
_LAYOUTS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x,
    lambda x: x.flatten(1, 2) if x.shape[1] == 1 else x,  # no channel axis
    lambda x: x.transpose(1, 2),  # time first, as in recurrent models
    lambda x: x.unsqueeze(1),  # one image whose rows are the channels
    lambda x: x.unsqueeze(2),  # images of height 1
    lambda x: x.movedim(1, -1),  # images with their channels last, as in Keras
    lambda x: x.flatten(1),  # one row, as in scikit-learn
    lambda x: x.unsqueeze(3),  # images of width 1, and then with the time ahead of the channels
    *(partial(lambda axis, x: x.transpose(1, 2).unsqueeze(axis), axis) for axis in (1, 2, 3)),
)
_PROBE_BATCH_SIZE = 7  # not a common channel count, so the batch axis is not mistaken for the channel axis


class Adapter(nn.Module):
    """Wraps `model` as a function from one preprocessed (batch, channels, ...) tensor per sensor to (batch, classes).

    If `stacked`, the sensors are concatenated into one input. `layout` rearranges each input, and `output_index`
    selects the logits among the results of `compute_outputs`.
    """

    def __init__(
        self, model: nn.Module, stacked: bool, layout: Callable[[Tensor], Tensor], output_index: int = 0
    ) -> None:
        super().__init__()
        self.model, self.stacked, self.layout, self.output_index = model, stacked, layout, output_index
        self.outputs_probability = self.marks_dropout = False

    def compute_outputs(self, prepared: Sequence[Tensor]) -> list[Tensor]:
        """Return each (batch, n) tensor that the model returns. One under the dictionary key "logits" comes first."""
        inputs = [torch.cat(list(prepared), 1)] if self.stacked and len(prepared) > 1 else prepared
        with InferenceMode(self.marks_dropout):
            result = self.model(*map(self.layout, inputs))
        if isinstance(result, dict):
            result = [result[key] for key in sorted(result, key=lambda key: str(key).lower() != "logits")]
        tensors = [leaf for leaf in iter_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        batched = [leaf for leaf in tensors if leaf.ndim and len(leaf) == len(prepared[0])]
        return [leaf.reshape(len(leaf), -1) for leaf in batched if leaf.shape[1:].numel() in (1, *leaf.shape[1:])]

    def forward(self, *prepared: Tensor) -> Tensor:
        output = self.compute_outputs(prepared)[self.output_index]
        if output.shape[1] > 1:
            return output
        # A single output is the score of the second of two classes.
        return torch.cat([1 - output if self.outputs_probability else output * 0, output], 1)

    @torch.no_grad()
    def compute_logits(self, prepared: Sequence[Tensor]) -> Tensor:
        """Return the logits for any number of windows in `prepared`.

        No batch holds a single window, since a bare `squeeze()` in the model would remove the batch axis.
        """
        window_count = len(prepared[0])
        batches = (
            torch.arange(max(window_count, 2)).clamp(max=window_count - 1).tensor_split(max(window_count // 24, 1))
        )
        with suppress_output():
            return torch.cat([self(*(windows[batch] for windows in prepared)) for batch in batches])[:window_count]


@torch.no_grad()
def adapt_model(
    model: nn.Module, prepared: Sequence[Tensor], labels: Tensor | None = None, class_count: int = 0
) -> Adapter:
    """Return an adapter with the first input layout for which `model` gives `class_count` outputs (any number if 0).

    `prepared` holds preprocessed windows per sensor. If several outputs qualify, `labels` select the most accurate.
    Raise InputError if no layout works.
    """
    probe = [windows[torch.arange(_PROBE_BATCH_SIZE) % len(windows)] for windows in prepared]
    errors, widths = [], []
    for layout, stacked in itertools.product(_LAYOUTS, (True, False) if len(prepared) > 1 else (True,)):
        adapter = Adapter(model, stacked, layout)
        try:
            with suppress_output():
                outputs = adapter.compute_outputs(probe)
        except Exception as error:  # the user's forward can raise anything
            errors.append(error)
            continue
        candidate_indices = [
            index for index, output in enumerate(outputs) if max(output.shape[1], 2) == class_count or not class_count
        ]
        widths += [output.shape[1] for output in outputs]
        if len(candidate_indices) > 1 and labels is not None:
            with suppress_output():
                outputs = adapter.compute_outputs(prepared)
            candidate_indices.sort(key=lambda index: -_count_matched_predictions(outputs[index], labels))
        elif not class_count:  # features are wider than logits
            candidate_indices.sort(key=lambda index: (outputs[index].shape[1] == 1, outputs[index].shape[1]))
        if candidate_indices:
            adapter.output_index = candidate_indices[0]
            if outputs[adapter.output_index].shape[1] == 1:
                scores = adapter.compute_logits(prepared)
                adapter.outputs_probability = bool(((scores >= 0) & (scores <= 1)).all())
            return adapter
    if widths:
        raise InputError(
            f"The model has {widths[0]} outputs, but there are {class_count} classes. It needs one output per class: "
            f"list all of them, in the model's order, with {format_setting('classes', 'a,b,c')}."
        )
    raise InputError(_describe_layout_failure(errors, probe))


def _count_matched_predictions(logits: Tensor, labels: Tensor) -> int:
    """Return the number of correct predictions under the best class permutation, since the order is checked later."""
    from scipy.optimize import linear_sum_assignment  # lazy: it would count against `train`'s memory budget

    confusion = compute_confusion_matrix(labels.numpy(), logits.argmax(1).numpy(), max(logits.shape[1], 2))
    return int(confusion[linear_sum_assignment(confusion, maximize=True)].sum())


def _describe_layout_failure(errors: list[Exception], probe: list[Tensor]) -> str:
    input_shapes = " and ".join(str(("batch", *windows.shape[1:])).replace("'", "") for windows in probe)
    if not errors:
        return f"The model returns no (batch, classes) tensor for inputs of shape {input_shapes}.\n{WRAPPER_HINT}"
    shape_errors = [error for error in errors if not isinstance(error, TypeError)]
    if shape_errors:
        return (
            f"The model fails on inputs of shape {input_shapes} with {summarize_error(shape_errors[0])}\n"
            f"Check {format_setting('window')}, "
            f"{format_setting('modality')} and {format_setting('normalize')} against its training. "
            f"If its forward needs labels, wrap it. {WRAPPER_HINT}"
        )
    return (
        f"The model's forward needs more than the windows ({errors[0]}). If it takes one input per sensor, "
        f"name each with {format_setting('modality')}. If it needs labels, wrap it. {WRAPPER_HINT}"
    )
