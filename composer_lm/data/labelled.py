"""Labelled shards as batches: for a classifier, or for a causal model that learns to write a text for a label."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from composer_lm.data.collation import Batch, Sequences
from composer_lm.data.order import FILLER
from composer_lm.data.shards import Shards
from composer_lm.models.generation import encode_prompt
from composer_lm.models.network import IGNORE


def label_prompt(label: str) -> str:
    return f"{label}\n"


def padded(rows: list[list[int]]) -> Batch:
    """The rows as one batch, padded to the longest of them."""
    lengths = torch.tensor(list(map(len, rows)))
    return {"input_ids": pad_sequence(list(map(torch.tensor, rows)), batch_first=True), "lengths": lengths}


class _Labelled(Sequences):
    def _examples(self, numbers: np.ndarray) -> tuple[list[tuple[list[int], int | None]], Batch]:
        """Ids and label, shortest first, so that a microbatch holds rows of like length. And the rows' streams."""
        examples = list(map(self._example, numbers))
        order = sorted(range(len(numbers)), key=lambda n: (numbers[n] != FILLER, len(examples[n][0])))
        return [examples[n] for n in order], self._streams(numbers[order])

    def _example(self, number: int) -> tuple[list[int], int | None]:
        if number == FILLER:
            return [0], None
        row = self.shards.get_item(int(number))
        return row["tokens"][: row["length"]].tolist(), int(row["label"])


class TextsWithLabels(_Labelled):
    def __init__(self, shards: Shards, seq_len: int, labels: list[str]) -> None:
        super().__init__(shards, seq_len)
        self.classes = [labels.index(label) for label in self.manifest.labels]  # the model's numbers for the shards'

    def _batch(self, numbers: np.ndarray) -> Batch:
        examples, streams = self._examples(numbers)
        texts, labels = zip(*examples, strict=True)
        targets = torch.tensor([IGNORE if label is None else self.classes[label] for label in labels])
        return padded(list(texts)) | {"targets": targets, "real": targets != IGNORE} | streams


class LabelsToTexts(_Labelled):
    """A row is its label, a line break, its text and an EOS. The last two are scored."""

    def __init__(self, shards: Shards, seq_len: int, tokenizer: Any) -> None:
        super().__init__(shards, seq_len)
        self.prompts = [encode_prompt(tokenizer, label_prompt(label)) for label in self.manifest.labels]
        self.added = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}

    def _batch(self, numbers: np.ndarray) -> Batch:
        inputs, targets, real = [], [], []
        examples, streams = self._examples(numbers)
        for text, label in examples:
            prompt = [0] if label is None else self.prompts[label]
            plain = (token for token in text if token not in self.added)
            answer = [IGNORE] if label is None else [*plain, self.manifest.tokenizer.eos_id]
            inputs.append([*prompt, *answer[:-1]][: self.seq_len])
            targets.append(torch.tensor([*[IGNORE] * (len(prompt) - 1), *answer][: self.seq_len]))
            real.append(label is not None)
        counts = dict.fromkeys(("real", "documents"), torch.tensor(real))
        return padded(inputs) | counts | streams | {"targets": pad_sequence(targets, True, IGNORE)}
