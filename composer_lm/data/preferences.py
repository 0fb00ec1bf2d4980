"""Shards of preference pairs as batches, in which the two answers of a pair branch off one reading of its prompt."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from composer_lm.data.collation import Batch, Sequences
from composer_lm.data.order import FILLER
from composer_lm.data.source import Source
from composer_lm.models.network import IGNORE
from data_tools.tokenizing.dialogues import SCORED

_PADDING = {"input_ids": 0, "targets": IGNORE, "positions": 0, "is_rejected": False}


def source_key(source: Source) -> int:
    """Names a split by its content, in a number that a batch can hold."""
    return int(source.fingerprint, 16) >> 1


class Preferences(Sequences):
    """A row is the chosen dialogue and then the rejected answer, whose `positions` fall back to the prompt's end.

    The shortest come first, so that a microbatch holds rows of like length. Each is named by `source` and `row`.
    """

    def _batch(self, numbers: np.ndarray) -> Batch:
        rows = list(map(self._row, numbers))
        order = sorted(range(len(rows)), key=lambda n: len(rows[n]["input_ids"]))
        rows, numbers, mixture = [rows[n] for n in order], numbers[order], self.shards.mixture
        batch = {name: pad_sequence([row[name] for row in rows], True, value) for name, value in _PADDING.items()}
        places = [mixture.spans[int(number)] for number in numbers.clip(0)]
        batch["source"], batch["row"] = torch.tensor([(source_key(mixture.sources[n]), row) for n, row in places]).T
        real, lengths = torch.from_numpy(numbers != FILLER), torch.tensor([len(row["input_ids"]) for row in rows])
        return batch | {"real": real, "weights": real.long(), "lengths": lengths} | self._streams(numbers)

    def _row(self, number: int) -> dict[str, Tensor]:
        if number == FILLER:
            return {name: torch.tensor([value]) for name, value in _PADDING.items()}
        row = self.shards.get_item(int(number))
        (chosen, chosen_targets), (rejected, rejected_targets) = _side(row, ""), _side(row, "rejected_")
        # The branch begins at the prompt's last token, which so stands twice: once for each answer's first token.
        n = min(len(chosen), len(rejected))
        is_own = (chosen[:n] != rejected[:n]) | (chosen_targets[:n] != IGNORE) | (rejected_targets[:n] != IGNORE)
        shared = int(is_own.argmax())
        columns = {
            "input_ids": (chosen, rejected[shared:]),
            "targets": (chosen_targets, rejected_targets[shared:]),
            "positions": (np.arange(len(chosen)), np.arange(shared, len(rejected))),
            "is_rejected": (np.zeros(len(chosen), bool), np.ones(len(rejected) - shared, bool)),
        }
        return {name: torch.from_numpy(np.concatenate(parts)) for name, parts in columns.items()}


def _side(row: dict[str, Any], prefix: str) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and the targets of one dialogue, up to its last target."""
    is_scored = row[f"{prefix}flags"] & SCORED > 0
    end = np.flatnonzero(is_scored)[-1]
    tokens = row[f"{prefix}tokens"][: end + 1].astype(np.int64)
    return tokens[:-1], np.where(is_scored[1 : end + 1], tokens[1:], IGNORE)


def unbranched(batch: Batch) -> tuple[Tensor, Tensor]:
    """The inputs and targets of every chosen dialogue, and then of every rejected one, each in a row of its own."""
    positions, is_rejected = batch["positions"], batch["is_rejected"]
    is_token = torch.arange(positions.size(1), device=positions.device) < batch["lengths"][:, None]
    ids = positions.new_zeros(2, len(positions), int(positions.max()) + 1)
    targets = torch.full_like(ids, IGNORE)
    for side, is_its in enumerate((is_token & ~is_rejected, is_rejected)):
        places = is_its.nonzero()[:, 0], positions[is_its]
        ids[side:, places[0], places[1]] = batch["input_ids"][is_its]  # the rejected answer overwrites the chosen
        targets[side][places] = batch["targets"][is_its]
    return ids.flatten(0, 1), targets.flatten(0, 1)
