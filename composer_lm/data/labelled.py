"""Labelled shards as batches: for a classifier, or for a causal model that learns to write a text for a label."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from composer_lm.data.collation import Batch, Sequences
from composer_lm.data.order import FILLER
from composer_lm.data.shards import Shards
from composer_lm.models.generation import encode_prompt
from composer_lm.models.network import IGNORE
from data_tools.common.errors import InputError


def label_prompt(label: str) -> str:
    return f"{label}\n"


def padded(rows: list[list[int]]) -> Batch:
    """The rows as one batch, padded to the longest of them."""
    lengths = torch.tensor(list(map(len, rows)))
    return {"input_ids": pad_sequence(list(map(torch.tensor, rows)), batch_first=True), "lengths": lengths}


class _Example(NamedTuple):
    ids: list[int]
    label: int | None  # None for a filler
    first_length: int  # the tokens of the first text, in a pair


class _Labelled(Sequences):
    def _examples(self, numbers: np.ndarray) -> tuple[list[_Example], Batch]:
        """The rows and their streams, shortest first, so that a microbatch holds rows of like length."""
        examples = list(map(self._example, numbers))
        order = sorted(range(len(numbers)), key=lambda n: (numbers[n] != FILLER, len(examples[n].ids)))
        return [examples[n] for n in order], self._streams(numbers[order])

    def _example(self, number: int) -> _Example:
        if number == FILLER:
            return _Example([0], None, 1)
        row = self.shards.get_item(int(number))
        return _Example(row["tokens"][: row["length"]].tolist(), int(row["label"]), int(row.get("first_length", 0)))


class TextsWithLabels(_Labelled):
    def __init__(self, shards: Shards, seq_len: int, labels: list[str]) -> None:
        super().__init__(shards, seq_len)
        self.classes = [labels.index(label) for label in self.manifest.labels]  # the model's index of each

    def _batch(self, numbers: np.ndarray) -> Batch:
        examples, streams = self._examples(numbers)
        texts, labels, first_lengths = zip(*examples, strict=True)
        targets = torch.tensor([IGNORE if label is None else self.classes[label] for label in labels])
        segments = {"first_lengths": torch.tensor(first_lengths)} if self.manifest.text_pairs else {}
        return padded(list(texts)) | {"targets": targets, "real": targets != IGNORE} | segments | streams


class LabelsToTexts(_Labelled):
    """A row is its label, a line break, its text and an EOS. The last two are scored."""

    def __init__(self, shards: Shards, seq_len: int, tokenizer: Any) -> None:
        super().__init__(shards, seq_len)
        if self.manifest.text_pairs:
            raise InputError(
                "A causal model learns to write one text for a label, and these shards hold pairs. Use others."
            )
        has_bos = self.manifest.tokenizer.bos_id is not None
        self.prompts = [encode_prompt(tokenizer, label_prompt(label), has_bos) for label in self.manifest.labels]
        self.added = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}

    def _batch(self, numbers: np.ndarray) -> Batch:
        inputs, targets, real = [], [], []
        examples, streams = self._examples(numbers)
        for text, label, _ in examples:
            prompt = [0] if label is None else self.prompts[label]
            plain = (token for token in text if token not in self.added)
            answer = [IGNORE] if label is None else [*plain, self.manifest.tokenizer.eos_id]
            inputs.append([*prompt, *answer[:-1]][: self.seq_len])
            targets.append(torch.tensor([*[IGNORE] * (len(prompt) - 1), *answer][: self.seq_len]))
            real.append(label is not None)
        counts = dict.fromkeys(("real", "documents"), torch.tensor(real))
        return padded(inputs) | counts | streams | {"targets": pad_sequence(targets, True, IGNORE)}
