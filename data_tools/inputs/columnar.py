"""Reads Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from data_tools.common.errors import InputError, import_extra
from data_tools.inputs.fields import columns_to_load
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.rows import Row
from data_tools.inputs.source import BLOCK, Source
from data_tools.inputs.values import Values, without_nulls

_BATCH = 256  # rows. It is small, since one row may be a whole book


def parquet_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {source.name}")
    with source.open_seekable() as stored, _checked(source):
        # Small reads would go back and forth between columns, which in an archive means decompressing again.
        file = parquet.ParquetFile(stored, buffer_size=0 if source.opener else BLOCK, pre_buffer=False)
        names = file.schema_arrow.names
        batches = file.iter_batches(_BATCH, columns=loaded_columns(names, source, options), use_threads=False)
        for number, row in enumerate(table_rows(_values(batches), names, source), start=1):
            if source.on_read and number % _BATCH == 0:
                source.on_read(source.size * _BATCH // file.metadata.num_rows)
            yield row


def arrow_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    ipc = import_extra("pyarrow.ipc", "parquet", f"Reading {source.name}")
    is_file = source.head(6) == b"ARROW1"  # or else Arrow's streaming format
    with source.open_seekable() if is_file else source.open() as file, _checked(source):
        reader = ipc.open_file(file) if is_file else ipc.open_stream(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        columns = loaded_columns(reader.schema.names, source, options)
        yield from table_rows(_values(batch.select(columns) for batch in batches), reader.schema.names, source)


def loaded_columns(names: list[str], source: Source, options: ReadOptions) -> list[str]:
    return names if source.loads_all_columns else columns_to_load(names, options)


def table_rows(rows: Iterable[Values], names: list[str], source: Source) -> Iterator[Row]:
    """The first row has all the `names`, with nulls for those that were not loaded, so that they can be reported."""
    for number, values in enumerate(rows, start=1):
        if not source.loads_all_columns:
            values = {name: without_nulls(value) for name, value in values.items()}
        yield f"row {number}", {**dict.fromkeys(names), **values} if number == 1 else values


def _values(batches: Iterable[Any]) -> Iterator[Values]:
    slices = (batch.slice(start, _BATCH) for batch in batches for start in range(0, len(batch), _BATCH))
    return (values for part in slices for values in part.to_pylist())


@contextmanager
def _checked(source: Source) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{source.name} cannot be read as {source.format.title()}: {str(error).rstrip('.')}. "
            "Copy or download it again, or say what it is with --format."
        ) from None
