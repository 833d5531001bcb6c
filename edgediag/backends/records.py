"""The record: one window's results as a row of float32. Every backend's runner returns records."""

import math
from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise

from edgediag.spec.model import LOGITS, SAMPLES

# The first three columns. The guess is a class's index, or -1 if a logit is not finite. Without a novelty model, the
# novelty is NaN unless a level is outside the healthy limits. A window is suspect (1) if it has no guess, or if a
# channel's level may be outside its normal range.
GUESS, NOVELTY, SUSPECT = range(3)
CLIPPED = ""  # the key of one column per channel: 0, 1 or NOT_CHECKED. No output of a model can have this name.
NOT_CHECKED = -1.0
MAX_NOVELTY = 1e9  # also the novelty of a window whose features are not finite, since JSON has no infinity


def get_record_columns(shapes: Mapping[str, tuple[int, ...]], auxiliary_inputs: Collection[str]) -> dict[str, slice]:
    """Return the columns after the first three, by name: `CLIPPED`, the logits, and then the model's other outputs.

    `shapes` has the model's inputs and outputs. The samples and `auxiliary_inputs` get no columns.
    """
    input_names = {SAMPLES, *auxiliary_inputs}
    output_sizes = {name: math.prod(shape) for name, shape in shapes.items() if name not in input_names}
    sizes = {CLIPPED: shapes[SAMPLES][1], LOGITS: 0} | output_sizes
    edges = pairwise(accumulate(sizes.values(), initial=SUSPECT + 1))
    return {name: slice(*edge) for name, edge in zip(sizes, edges, strict=True)}


def get_record_width(columns: Mapping[str, slice]) -> int:
    return int(max(span.stop for span in columns.values()))
