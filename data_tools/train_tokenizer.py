"""Trains one tokenizer on several sources, without making shards."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from data_tools.common.cores import usable_cores
from data_tools.common.errors import InputError
from data_tools.common.options import TOKENIZER_FLAGS, ConvertOptions
from data_tools.common.progress import byte_progress
from data_tools.common.records import TokenFile, texts
from data_tools.common.storage import Store
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.fields import RowReading
from data_tools.inputs.options import ReadOptions, pop_read_flags
from data_tools.output.destination import output_folder
from data_tools.output.inventory import is_tokenizer_file
from data_tools.output.notes import report_reading
from data_tools.tokenizing.customizing import Customization
from data_tools.tokenizing.preparation import TokenizerMaker
from data_tools.tokenizing.tokenizer import FastTokenizer
from data_tools.tokenizing.vocabularies import TokenizerChoice


def train_tokenizer(inputs: Sequence[str], out: str, **flags: Any) -> FastTokenizer:
    """Train a tokenizer on an even sample of the inputs, which may mix text and chats, and save it at `out`."""
    read_flags = pop_read_flags(flags)
    if unknown := flags.keys() - TOKENIZER_FLAGS:
        raise TypeError(f"train_tokenizer() got an unexpected keyword argument '{unknown.pop()}'")
    options, folder = ConvertOptions(inputs, out, seq_len=2, **flags), output_folder(str(out))
    name = options.tokenizer or options.tokenizer_like or ""
    if options.tokenizer and TokenizerChoice.parse(name).kind in ("bytes", "pretrained"):
        raise InputError(f"--tokenizer {name} is not trained on text. Give bpe:N or chars, or use --tokenizer-like.")
    _check_folder(folder, options.overwrite)
    maker = TokenizerMaker(name, not options.tokenizer, Customization.of(options))
    with tempfile.TemporaryDirectory(prefix="composer-lm-") as scratch:
        reading = ReadOptions(**read_flags)
        corpus = Corpus.find({"train": inputs}, reading, lambda path: Store(str(path)).is_in(folder), Path(scratch))
        corpus.reading = RowReading(finds_preferences=True)
        size, alphabet = 0, set[str]()
        with byte_progress("Reading", corpus.size) as advance:
            for text in _texts(corpus, advance):
                size += len(text.encode())
                alphabet.update(text if maker.choice.kind == "chars" else "")
        report_reading(corpus, corpus.bad_count, corpus.bad_records)
        if not size:
            raise InputError(f"There is no text in {corpus.describe('train')}. Give files that hold some.")
        tokenizer = maker.train(_texts(corpus), size, alphabet, options.workers or usable_cores())
        _save(tokenizer, folder.patient(), Path(scratch, "tokenizer"))
    return tokenizer


def _texts(corpus: Corpus, on_read: Callable[[int], object] | None = None) -> Iterator[str]:
    for _, record in corpus.documents(on_read):
        if isinstance(record, TokenFile):
            raise InputError(f"{record.name} holds ids, and a tokenizer is trained on text. Leave it out.")
        yield from texts(record)


def _check_folder(folder: Store, overwrite: bool) -> None:
    files = folder.files()
    if others := [name for name in files if not is_tokenizer_file(name) and not name.startswith(".")]:
        raise InputError(f"{folder} holds other files, such as {others[0]}. Give the tokenizer a folder of its own.")
    if any(map(is_tokenizer_file, files)) and not overwrite:
        raise InputError(f"{folder} already holds a tokenizer. Add --overwrite to replace it, or choose another --out.")
    folder.check_writable()


def _save(tokenizer: FastTokenizer, folder: Store, scratch: Path) -> None:
    """Also removes an earlier tokenizer's other files, as its chat template would be taken for this one's."""
    tokenizer.save_pretrained(scratch)
    names = Store(str(scratch)).files()
    for name in names:
        (folder / name).upload(scratch / name)
    for name in filter(is_tokenizer_file, folder.files().keys() - names.keys()):
        (folder / name).remove()
