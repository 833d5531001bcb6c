"""National Instruments TDMS files, with their scaling applied."""

from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from nptdms import TdmsChannel, TdmsFile, TdmsGroup
from nptdms.scaling import get_scaling

from edgediag.readers.columns import Column
from edgediag.readers.rates import convert_interval_to_rates, reconcile_rates
from edgediag.readers.time_columns import apply_time_columns
from edgediag.spec.errors import InputError


def read(path: Path) -> list[Column]:
    with path.open("rb") as stream:  # given a path, npTDMS would trust an index file beside it, stale or not
        file = TdmsFile.read(stream)
    if file.file_status.incomplete_final_segment:
        raise InputError(f"{path} is truncated: its last segment is incomplete. Copy or record it again.")
    groups = [group for group in file.groups() if any(map(len, group.channels()))]
    columns = []
    for group in groups:
        prefix = f"{group.name}/" if len(groups) > 1 else ""
        channels = [
            _convert_channel(channel, group, file, path)
            for channel in group.channels()
            if len(channel) and channel.dtype.kind in "fiuM"
        ]
        columns += [replace(column, name=prefix + column.name) for column in apply_time_columns(channels, path)]
    return columns


def _convert_channel(channel: TdmsChannel, group: TdmsGroup, file: TdmsFile, path: Path) -> Column:
    property_levels = (channel.properties, group.properties, file.properties)
    scale_types = {
        str(value)
        for properties in property_levels
        for key, value in properties.items()
        if key.endswith("]_Scale_Type")
        and properties.get("NI_Scaling_Status") != "scaled"
        and properties.get("NI_Number_Of_Scales") != 0
    }
    if scale_types and get_scaling(*property_levels) is None:  # npTDMS would give the raw counts
        raise InputError(
            f"{path} scales {channel.name} in a way that cannot be applied ({', '.join(sorted(scale_types))}). "
            "Save the file with scaled data."
        )
    step = Decimal(f"{channel.properties.get('wf_increment', 0):.9e}")
    return Column(
        channel.name, channel[:], reconcile_rates(convert_interval_to_rates(step, "wf_increment"), path), group.name
    )
