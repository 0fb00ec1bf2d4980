"""`generate --input`: a completion for each prompt or chat of a file."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from composer_lm.models.loading.trained import Trained
from composer_lm.workflows.generate import load_writer
from composer_lm.workflows.outputs import check_writable, refuse_as_output
from composer_lm.workflows.prediction_files import free_name, write_jsonl
from composer_lm.workflows.prompt_files import PromptRow, prompt_rows
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.options import ReadOptions
from data_tools.tokenizing.special_tokens import bos_id
from data_tools.tokenizing.templates import ChatTemplate

log = logging.getLogger(__name__)

_SAMPLES_IN_MEMORY = 1024


def answer(
    model: str,
    inputs: str,
    out: str,
    loading: dict[str, Any] | None = None,
    *,
    chat: bool = False,
    count: int = 1,
    stop: Sequence[str] = (),
    batch_size: int | None = None,
    **sampling: Any,
) -> int:
    """Write each row `count` times, each with a `completion`. Returns the number of rows. `out` appears when whole.

    `sampling` holds the fields of `Sampling`. With `chat`, a prompt that is text is a user's turn.
    """
    if Path(out).suffix.lower() != ".jsonl":
        raise InputError(f"--out {out} must be a JSONL file. Give a name such as answers.jsonl.")
    if sampling.get("temperature") == 0 and count > 1:
        raise InputError("At temperature 0 every completion of a prompt is the same. Raise --temperature.")
    refuse_as_output(out, model, [inputs])
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Corpus.find({"train": [inputs]}, ReadOptions(), lambda _: False, Path(scratch))
        refuse_as_output(out, model, [source.name for sources in corpus.sources.values() for source in sources])
        total = _count(prompt_rows(corpus, chat)) * count  # so a bad row is found before the model is loaded
        if not total:
            raise InputError(f'{inputs} holds no prompts. Give rows such as {{"prompt": "Once upon a time"}}.')
        check_writable(out)
        writer = _Writer(load_writer(model, **loading or {}), count, stop, batch_size, sampling)
        for row in prompt_rows(corpus, chat):  # and one that the tokenizer refuses before any is answered
            writer.ids(row)
        written = tqdm(writer.rows(prompt_rows(corpus, chat)), "Writing", total, False, disable=None)
        with Path(scratch, "out").open("w", encoding="utf-8", newline="") as file:
            write_jsonl(file, written)
        Store(out).upload(Path(scratch, "out"))
    writer.report()
    return total


def _count(rows: Iterator[PromptRow]) -> int:
    total = answered = empty = 0
    for row in rows:
        total, answered, empty = total + 1, answered + row.has_answer, empty + (not row.prompt)
    if answered:
        log.warning(f"Chats that end with an answer, which the model is not shown, but writes anew: {answered:,}")
    if empty:
        log.warning(f"Empty prompts, for which the model writes a text from its beginning: {empty:,}")
    return total


class _Writer:
    def __init__(
        self, trained: Trained, count: int, stop: Sequence[str], batch_size: int | None, sampling: dict[str, Any]
    ) -> None:
        from composer_lm.models.generation.batched import Generator
        from composer_lm.models.generation.prompts import ending_ids
        from composer_lm.models.generation.sampling import Sampling
        from composer_lm.models.generation.text import Decoder

        self.network, self.tokenizer, self.count = trained.network, trained.tokenizer, count
        endings = ending_ids(self.network, self.tokenizer)
        self.sampling, self.decoder = Sampling(**sampling), Decoder(self.tokenizer, endings, stop)
        self.generator = Generator(self.network, endings, bos_id(self.tokenizer), batch_size=batch_size)
        self.template = ChatTemplate(self.tokenizer) if self.tokenizer.chat_template else None
        self.too_long = self.unended = 0

    def ids(self, row: PromptRow) -> list[int]:
        from composer_lm.models.generation import encode_prompt

        try:
            if isinstance(row.prompt, str):
                return encode_prompt(self.tokenizer, row.prompt)
            if not self.template:
                raise InputError("the model has no chat template. Give a `prompt` that is text, without --chat.")
            return encode_prompt(self.tokenizer, self.template.prompt(row.prompt, row.variables), adds_bos=False)
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None

    def rows(self, rows: Iterator[PromptRow]) -> Iterator[dict[str, Any]]:
        numbered = enumerate(rows)
        while some := list(islice(numbered, max(1, _SAMPLES_IN_MEMORY // self.count))):
            texts = iter(self._texts({number: self.ids(row) for number, row in some}))
            for _, row in some:
                fields = {free_name(name, ("completion",), row.fields): value for name, value in row.fields.items()}
                yield from (fields | {"completion": text} for text in islice(texts, self.count))

    def _texts(self, prompts: dict[int, list[int]]) -> list[str]:
        from composer_lm.models.generation.batched import Request

        requests = [Request(ids, (number, copy)) for number, ids in prompts.items() for copy in range(self.count)]
        completions = self.generator.complete(
            requests, self.sampling, lambda number, tokens: self.decoder.has_stop(requests[number].prompt, tokens)
        )
        self.too_long += sum(len(ids) > self.network.max_seq_len for ids in prompts.values())
        self.unended += sum(not completion.is_ended for completion in completions)
        return [self.decoder.text(asked.prompt, got.tokens) for asked, got in zip(requests, completions, strict=True)]

    def report(self) -> None:
        if self.too_long:
            context = self.network.max_seq_len
            log.warning(f"Prompts of which only the last {context:,} tokens fit in the model: {self.too_long:,}")
        if self.unended:
            log.warning(f"Completions cut off by --max-new-tokens {self.sampling.max_new_tokens}: {self.unended:,}")
