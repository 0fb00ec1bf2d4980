"""Streams Hugging Face datasets: hf://NAME, or hf://NAME#SPLIT."""

from collections.abc import Iterator

from data_tools.common.errors import Failure, InputError, import_extra
from data_tools.inputs.columnar import loaded_columns, table_rows
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.rows import Row
from data_tools.inputs.source import Source

SCHEME = "hf://"


def with_split(url: str, split: str, options: ReadOptions) -> str:
    """The URL with `#SPLIT` added, for a dataset that is an input of our `split`."""
    if "#" not in url:
        theirs = {"train": options.hf_split or "train", "val": "validation"}
        return f"{url}#{theirs.get(split, split)}"
    if options.hf_split and split == "train":
        raise InputError(f"{url} and --hf-split both name a split. Give one of them.")
    return url


def dataset_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    datasets = import_extra("datasets", "hf", f"Reading {source.name}")
    name, _, split = source.name.removeprefix(SCHEME).rpartition("#")
    try:
        dataset = datasets.load_dataset(name.removeprefix("datasets/"), options.hf_config, split=split, streaming=True)
        if names := dataset.column_names or []:
            dataset = dataset.select_columns(loaded_columns(names, source, options))
        yield from table_rows(dataset, names, source)
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"Cannot load {source.name}: {error}. Check its name, --hf-config and --hf-split.") from None
    except Exception as error:  # the library passes on whatever its HTTP client and file readers raise
        raise Failure(f"Cannot stream {source.name}: {error}. Check the network, then run again.") from error
