"""Shards of pairs or chats as prompts with reference answers, for a task that writes answers of its own."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from composer_lm.data.collation import Batch, Sequences
from composer_lm.models.network import IGNORE


class Problem(NamedTuple):
    key: tuple[int, int]  # the number of its row, and its place in that
    prompt: list[int]
    answer: list[int]  # with the token that ends it


class NumberedRows(Sequences):
    def _batch(self, numbers: np.ndarray) -> Batch:
        return super()._batch(numbers) | {"row": torch.from_numpy(numbers.copy())}


def problems_in(batch: Batch) -> Iterator[Problem]:
    """One for each dialogue of `NumberedRows`. Its last response is the answer, and all before that is the prompt."""
    columns = (batch[name].cpu().numpy() for name in ("row", "input_ids", "targets", "positions"))
    for row, ids, targets, positions in zip(*columns, strict=True):
        for place, (start, end) in enumerate(pairwise([*np.flatnonzero(positions == 0), len(ids)])):
            if len(scored := start + np.flatnonzero(targets[start:end] != IGNORE)):
                answer = np.split(scored, np.flatnonzero(np.diff(scored) > 1) + 1)[-1]
                yield Problem((int(row), place), ids[start : answer[0] + 1].tolist(), targets[answer].tolist())
