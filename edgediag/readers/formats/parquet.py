"""Parquet files."""

from pathlib import Path

import pyarrow.parquet

from edgediag.readers.columns import Column
from edgediag.readers.formats import check_column_count, check_size
from edgediag.readers.formats.arrow import extract_table_columns


def read(path: Path) -> list[Column]:
    with pyarrow.parquet.ParquetFile(path) as file:
        check_column_count(path, file.metadata.num_columns)
        check_size(path, 4 * file.metadata.num_rows * file.metadata.num_columns)
        table = file.read()
    # pandas stores its index last, as a column; only a time index is kept.
    names = ["time" if name.startswith("__index_level_") else name for name in table.column_names]
    column_indices = [
        index
        for index, field in enumerate(table.schema)
        if field.name == names[index] or not pyarrow.types.is_integer(field.type)
    ]
    return extract_table_columns(table.rename_columns(names).select(column_indices), path)
