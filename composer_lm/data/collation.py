"""Turning rows of shards, or whole documents, into a batch of inputs and targets."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from composer_lm.data.order import FILLER
from composer_lm.data.shards import Shards
from composer_lm.models.network import IGNORE
from data_tools.common.errors import Failure, InputError
from data_tools.tokenizing.dialogues import SCORED, STARTS_DOCUMENT
from data_tools.tokenizing.special_tokens import bos_id

Batch = dict[str, Tensor]


class Sequences(Dataset):
    """An array of sequence numbers -> a batch. With `isolate`, it has positions, and no target crosses documents."""

    def __init__(self, shards: Shards, seq_len: int, isolate: bool = False) -> None:
        self.isolate = isolate
        self.shards = shards
        self.seq_len = seq_len
        self.pieces = shards.mixture.first.pieces(seq_len)
        self.manifest = shards.mixture.first.manifest
        self._starts_at_bos = self.manifest.settings.get("starts_at_bos", False)

    def __len__(self) -> int:
        return self.shards.epoch_size * self.pieces

    def __getitem__(self, numbers: np.ndarray) -> Batch | Failure:
        try:
            return self._batch(numbers)
        except Failure as failure:
            return failure  # raised in a worker, it would come back wrapped in a traceback

    def _batch(self, numbers: np.ndarray) -> Batch:
        input_ids = np.zeros((len(numbers), self.seq_len), np.int64)
        targets = np.full_like(input_ids, IGNORE)
        starts = np.zeros((len(numbers), self.seq_len + 1), bool)  # of documents; the last column is past the sequence
        documents = np.zeros(len(numbers), np.int64)
        for slot in np.flatnonzero(numbers != FILLER):
            row_number, piece = divmod(int(numbers[slot]), self.pieces)
            row = self.shards.get_item(row_number)
            if "length" not in row:
                row = self._checked(row["tokens"])
            start = piece * self.seq_len
            input_ids[slot] = row["tokens"][start : start + self.seq_len]
            following = slice(start + 1, min(start + self.seq_len + 1, row["length"]))
            tokens = row["tokens"][following]
            scored = row["flags"][following] & SCORED > 0 if "flags" in row else True
            np.copyto(targets[slot, : len(tokens)], tokens, where=scored)
            documents[slot] = self._count_documents(row, slice(start, min(start + self.seq_len, row["length"])))
            if self.isolate:
                starts[slot, 1 : len(tokens) + 1] = self._starts(row)[following]
        arrays = {"input_ids": input_ids, "targets": targets, "real": numbers != FILLER, "documents": documents}
        if self.isolate:
            targets[starts[:, 1:]] = IGNORE
            columns = np.arange(self.seq_len)
            arrays["positions"] = columns - np.maximum.accumulate(columns * starts[:, :-1], axis=1)
        return {name: torch.from_numpy(array) for name, array in arrays.items()} | self._streams(numbers)

    def _streams(self, numbers: np.ndarray) -> Batch:
        """In a mixture, a batch says which stream each row is from."""
        mixture = self.shards.mixture
        return {"stream": torch.from_numpy(mixture.spans.of(numbers.clip(0) // self.pieces))} if mixture.names else {}

    def _count_documents(self, row: dict[str, Any], part: slice) -> int:
        if "flags" in row or self._starts_at_bos:
            return np.count_nonzero(self._starts(row)[part])
        return np.count_nonzero(row["tokens"][part] == self.manifest.tokenizer.eos_id)

    def _starts(self, row: dict[str, Any]) -> np.ndarray:
        """Where documents start: by the row's flags, since a chat may hold an EOS, or else at a BOS or after an EOS."""
        if "flags" in row:
            return row["flags"] & STARTS_DOCUMENT > 0
        if self._starts_at_bos:
            return row["tokens"] == self.manifest.tokenizer.bos_id
        return np.roll(row["tokens"] == self.manifest.tokenizer.eos_id, 1)

    def _checked(self, tokens: np.ndarray) -> dict[str, Any]:
        """Check and pad a row from another converter, whose shards have no manifest that vouches for them."""
        length, row_length, tokenizer = len(tokens), self.manifest.seq_len, self.manifest.tokenizer
        if length > row_length:
            raise InputError(f"A row has {length} tokens, and the first had {row_length}. Convert the corpus again.")
        if tokens.min() < 0 or tokens.max() >= tokenizer.vocab_size:
            raise InputError(
                f"The shards hold ids outside the {tokenizer.vocab_size} of {tokenizer.name}. "
                "Set `tokenizer` to the one that made them."
            )
        return {"tokens": np.pad(tokens, (0, row_length - length)), "length": length}


def count_rows(batch: Batch) -> int:
    return int(batch["real"].sum())


def count_tokens(batch: Batch) -> dict[str, float]:
    """Composer weights each microbatch by `loss_generating`, and divides by their sum, which must not be zero."""
    if "lengths" in batch:  # its padding depends on which rows share a batch, and microbatches drop most of it
        total = int(batch["lengths"][batch["real"]].sum())
    else:
        total = batch["input_ids"].numel() if "weights" in batch else count_rows(batch) * batch["input_ids"].shape[1]
    scored = batch["weights"] if "weights" in batch else batch["targets"] != IGNORE
    return {"total": total, "loss_generating": float(scored.sum()) or 1e-9}


def document_batches(texts: Iterable[str], tokenizer: Any, seq_len: int, rows: int) -> Iterator[Batch]:
    """A document follows the BOS that the tokenizer adds, or else an EOS. Cutting one into rows loses no target."""
    first = tokenizer.eos_token_id if (bos := bos_id(tokenizer)) is None else bos
    pieces = (piece for text in texts for piece in _pieces(text, tokenizer, first, seq_len))
    while some := sorted(islice(pieces, 64 * rows), key=lambda piece: len(piece[0])):
        for start in range(0, len(some), rows):
            ids, sizes = zip(*some[start : start + rows], strict=True)
            padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, ids)), True, IGNORE)
            text_bytes, documents = torch.tensor(sizes).T
            inputs, targets = padded[:, :-1].clamp(min=0), padded[:, 1:]
            yield {"input_ids": inputs, "targets": targets, "bytes": text_bytes, "documents": documents}


def _pieces(text: str, tokenizer: Any, first: int, seq_len: int) -> Iterator[tuple[list[int], tuple[int, int]]]:
    """Each row's ids. The first row counts for the document and its bytes."""
    body = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    ids = [first, *body, tokenizer.eos_token_id]
    for start in range(0, len(ids) - 1, seq_len):
        yield ids[start : start + seq_len + 1], (0, 0) if start else (len(text.encode()), 1)
