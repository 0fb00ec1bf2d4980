"""Data that LLM Foundry tokenizes as it trains. Here that is done once, before training, into a cache."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from composer_lm.data.foundry.shards import find_foreign
from composer_lm.data.index import read_index
from composer_lm.recipe.foundry.loaders import EXAMPLES, cache_folder
from composer_lm.recipe.loaders import Dataset, Stream
from composer_lm.recipe.schema import Recipe
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.output.manifest import FILENAME
from data_tools.tokenizing.special_tokens import bos_id
from data_tools.tokenizing.tokenizer import fingerprint, full_fingerprint, load_tokenizer

log = logging.getLogger(__name__)


def tokenized(dataset: Dataset, recipe: Recipe, as_released: bool = False) -> Dataset:
    """`dataset`, with shards of tokens in the place of examples or of shards of text.

    With `as_released`, they are those that the first release made, and nothing is tokenized: they may be absent.
    """

    def with_tokens(data: Any, split: str | None) -> Any:
        if options := recipe.variables.get(EXAMPLES, {}).get(Path(data.local or "").name):
            return data.model_copy(update={"local": _examples(options, Path(data.local), recipe, as_released)})
        return data.model_copy(update=_text(data, split, recipe, as_released))

    if not dataset.streams:
        return with_tokens(dataset, dataset.split)
    streams = {name: with_tokens(stream, stream.split or dataset.split) for name, stream in dataset.streams.items()}
    return dataset.model_copy(update={"streams": streams})


def _examples(options: dict[str, Any], folder: Path, recipe: Recipe, as_released: bool) -> str:
    from composer_lm.data.foundry.examples import Examples

    if not (recipe.tokenizer and recipe.max_seq_len):
        raise InputError("The finetuning loader needs the recipe's `tokenizer` and `max_seq_len`. Add them.")
    examples, tokenizer = Examples(**options), load_tokenizer(recipe.tokenizer)
    out = folder / _digest(examples.digest(), tokenizer, recipe.max_seq_len, as_released)
    return (
        str(out)
        if as_released
        else _write_once(out, partial(examples.write, tokenizer=tokenizer, seq_len=recipe.max_seq_len))
    )


def untokenized_bytes(dataset: Dataset, recipe: Recipe) -> int:
    """The size of the dataset's shards of text, if `tokenized` has yet to tokenize any of them. Otherwise 0."""
    parts: list[Any] = list(dataset.streams.values()) or [dataset]
    found = [text for part in parts if (text := _find_text(part, part.split or dataset.split, recipe))]
    is_done = all((copy.expanduser() / FILENAME).exists() for _, _, copy in found)
    return 0 if is_done else sum(shard["raw_data"]["bytes"] for _, shards, _ in found for shard in shards)


def _find_text(
    data: Dataset | Stream, split: str | None, recipe: Recipe, as_released: bool = False
) -> tuple[Store, list[Any], Path] | None:
    """If `data` is MDS shards of text: their folder, their index entries, and where their tokenized copy goes."""
    if not (recipe.tokenizer and recipe.max_seq_len):
        return None
    folder, index = find_foreign(Store(data.remote or data.local or ""), split)
    columns = read_index(index)[0]["column_names"] if index else []
    if "text" not in columns or "tokens" in columns:
        return None
    # The index may lack hashes, so on a disk the files' times stand for their content.
    times = [] if folder.is_remote else [(folder / file).path.stat().st_mtime_ns for file in sorted(folder.files())]
    digest = _digest((str(folder), index, times), load_tokenizer(recipe.tokenizer), recipe.max_seq_len, as_released)
    return folder, list(read_index(index)), cache_folder() / f"text-{digest}"


def _text(data: Dataset | Stream, split: str | None, recipe: Recipe, as_released: bool) -> dict[str, Any]:
    """The keys that point `data` to its tokenized copy, if it is MDS shards of text."""
    if not (found := _find_text(data, split, recipe, as_released)):
        return {}
    if as_released:
        return {"local": str(found[2]), "remote": None, "split": "train"}
    from data_tools.pipeline import convert

    assert recipe.tokenizer and recipe.max_seq_len
    (folder, _, out), name, seq_len = found, recipe.tokenizer, recipe.max_seq_len
    log.warning(
        f"{folder} holds text. Its documents are packed into full rows, with an EOS after each, where LLM Foundry "
        "cuts or pads each to one row. So a batch holds more text, and an epoch has another number of steps."
    )

    def write(to: Path) -> None:
        convert([folder.url], str(to), tokenizer=name, seq_len=seq_len, val_fraction=0, text_field="text")

    return {"local": _write_once(out, write), "remote": None, "split": "train"}


def _digest(content: object, tokenizer: Any, seq_len: int, as_released: bool) -> str:
    rules = () if as_released else (full_fingerprint(tokenizer), bos_id(tokenizer))
    parts = (content, fingerprint(tokenizer), tokenizer.chat_template, seq_len, *rules)
    return xxhash.xxh64_hexdigest(repr(parts).encode())


def _write_once(out: Path, write: Callable[[Path], None]) -> str:
    """Write the shards unless their manifest is there. The first rank to come does it, and the others wait."""
    out = out.expanduser()
    try:
        lock = FileLock(out.with_suffix(".lock")).acquire()
    except OSError as error:
        raise InputError(f"Cannot write to {out.parent}: {error.strerror}. Set XDG_CACHE_HOME to a folder.") from None
    with lock:
        if not (out / FILENAME).exists():
            log.info(f"Tokenizing into {out}")
            write(out)
    return str(out)
