"""MATLAB files, v4 to v7 through SciPy and v7.3 through h5py. Structs and cells are opened to any depth."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import matlab

from edgediag.readers.columns import Column
from edgediag.readers.formats import check_size
from edgediag.readers.formats.variables import extract_variable_columns

# CWRU's healthy recordings are at 48 kHz. Mixed by mistake with its 12 kHz faults, they teach a model the rate.
CWRU_HEALTHY_NAME = re.compile(r"X(097|098|099|100)_(DE|FE)_time")
CWRU_HEALTHY_RATE = 48_000.0


def read(path: Path) -> list[Column]:
    if matlab.matfile_version(str(path))[0] == 2:
        contents = _load_hdf5(path)
    else:
        contents = matlab.loadmat(str(path), squeeze_me=True, struct_as_record=False, spmatrix=False)
    columns = extract_variable_columns(dict(_flatten_variables(contents, "")), path)
    return [
        replace(column, rate=CWRU_HEALTHY_RATE, rate_is_inferred=True)
        if column.rate is None and CWRU_HEALTHY_NAME.fullmatch(column.name)
        else column
        for column in columns
    ]


def _flatten_variables(value: Any, name: str) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield every array in `value` with its dotted name. Elements are numbered from 1 in column order, as in MATLAB."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.ravel(order="F"))
    elif isinstance(value, matlab.mat_struct):
        value = {key: item for key, item in vars(value).items() if key != "_fieldnames"}
    if isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _flatten_variables(item, f"{name}.{number}" if len(value) > 1 else name)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not key.startswith("__"):
                yield from _flatten_variables(item, f"{name}.{key}" if name else key)
    else:
        yield name, np.asarray(value)


def _load_hdf5(path: Path) -> Any:
    import h5py

    unpacked_bytes = 0

    def is_reference_array(node: Any) -> bool:
        return isinstance(node, h5py.Dataset) and bool(h5py.check_ref_dtype(node.dtype))

    def load_node(node: Any) -> Any:
        nonlocal unpacked_bytes
        if isinstance(node, h5py.Group):
            fields = {key: node[key] for key in node if not key.startswith("#")}
            loaded = {key: load_node(field) for key, field in fields.items()}
            # A struct array keeps each field as references, one per element. Unlike a cell, these have no class.
            if fields and all(
                is_reference_array(field) and "MATLAB_class" not in field.attrs for field in fields.values()
            ):
                return [dict(zip(loaded, element, strict=True)) for element in zip(*loaded.values(), strict=True)]
            return loaded
        if node.attrs.get("MATLAB_class") == b"logical" or node.attrs.get("MATLAB_empty"):
            return ""
        unpacked_bytes += node.nbytes
        check_size(path, unpacked_bytes)
        if node.attrs.get("MATLAB_class") == b"char":
            return "".join(map(chr, node[()].ravel()))
        if is_reference_array(node):  # HDF5 holds the transpose, so its order is MATLAB's
            return [load_node(node.file[reference]) for reference in node[()].ravel()]
        return node[()]

    with h5py.File(path, "r") as file:
        return load_node(file)
