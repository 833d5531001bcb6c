"""Universal File Format: the time responses in its data sets of type 58, as text or binary."""

import os
import sys
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyuff

from edgediag.readers.columns import Column
from edgediag.readers.rates import convert_interval_to_rates, reconcile_rates
from edgediag.readers.time_columns import parse_time_column
from edgediag.spec.errors import InputError

FUNCTION_AT_NODE = 58
GENERAL, TIME_RESPONSE = 0, 1  # function types
TIME_AXIS = 17  # an abscissa data type
QUANTITIES = {12: "acceleration", 13: "force", 19: "rpm", 21: "sound pressure"}


def read(path: Path) -> list[Column]:
    with path.open("rb") as file:  # pyuff silently skips a data set that lacks its closing line
        file.seek(max(file.seek(0, os.SEEK_END) - 256, 0))
        is_closed = file.read().rstrip(b" \r\n\0\x1a").endswith(b"    -1")
    uff_file = pyuff.UFF(str(path))
    if sys.version_info >= (3, 13):
        dataset_types, read_dataset = uff_file.get_dataset_types(), uff_file.read_datasets
    else:  # pyuff 2.8, which has these names, needs Python 3.13
        dataset_types, read_dataset = uff_file.get_set_types(), uff_file.read_sets
    indices = [index for index, dataset_type in enumerate(dataset_types) if dataset_type == FUNCTION_AT_NODE]
    responses = [function for function in map(read_dataset, indices) if _is_time_response(function)]
    if not is_closed or any(len(response["data"]) < response["num_pts"] for response in responses):
        raise InputError(f"{path} is truncated: one of its data sets is incomplete. Copy or export it again.")
    if not responses:
        raise InputError(f"{path} holds no time response (data set 58). Export the time signals, not their spectra.")
    return [_convert_response(response, path) for response in responses]


def _is_time_response(function: dict[str, Any]) -> bool:
    function_type, axis_type = function["func_type"], function["abscissa_spec_data_type"]
    return (
        bool(function_type == TIME_RESPONSE or (function_type, axis_type) == (GENERAL, TIME_AXIS))
        and function["data"].dtype.kind == "f"
    )


def _convert_response(response: dict[str, Any], path: Path) -> Column:
    name = response["id1"]
    if name in ("", "NONE"):
        name = f"{response['rsp_ent_name']} {response['rsp_node']}:{response['rsp_dir']}"
    if quantity := QUANTITIES.get(response["ordinate_spec_data_type"]):
        name += f" ({quantity})"
    values = response["data"][: response["num_pts"]]  # the last line may be padded with zeros
    if response["abscissa_spacing"]:
        step = Decimal(f"{response['abscissa_inc']:.5e}")
        return Column(name, values, reconcile_rates(convert_interval_to_rates(step, "its time step"), path))
    rate, breaks = parse_time_column(Column("time (s)", response["x"][: len(values)]), path)
    return Column(name, values, rate, breaks=breaks)
