"""Requests in rows, so that a beginning that several of them share is read once.

A row is a tree of tokens, written depth first. Each token's position is its depth, and that alone gives the tree:
`a b c` and `a b d` become the ids `a b c d` at the positions `0 1 2 2`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix

import numpy as np

from composer_lm.data.benchmarks.requests import Request

# Attention costs each token as much as its row is long. So a row has this length, or its first request's and a half.
_ROW_TOKENS = 192


@dataclass
class _Row:
    room: int
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    scored: list[tuple[int, int, int]] = field(default_factory=list)  # a column, the token after it, and the option


@dataclass(frozen=True)
class Pass:
    """The input of one forward pass, and what is scored of its output."""

    input_ids: np.ndarray
    positions: np.ndarray
    places: np.ndarray  # where logits are needed, counted through all rows
    # For each scored token: its index in `places`, its id, and its option.
    place_of: np.ndarray
    targets: np.ndarray
    options: np.ndarray


def pack(
    requests: Sequence[Request], context: int, may_branch: bool, most_tokens: int, most_scored: int, most_rows: int
) -> list[Pass]:
    """Group requests into forward passes. Without `may_branch`, a row holds only texts that extend each other."""
    groups: list[list[_Row]] = []
    scored = 0
    for row in sorted(_rows(requests, context, may_branch), key=lambda row: -len(row.ids)):
        rows, scored = groups[-1] if groups else [], scored + len(row.scored)
        if 0 < len(rows) < most_rows and (len(rows) + 1) * len(rows[0].ids) <= most_tokens and scored <= most_scored:
            rows.append(row)
        else:
            groups.append([row])
            scored = len(row.scored)
    return list(map(_as_pass, groups))


def _rows(requests: Sequence[Request], context: int, may_branch: bool) -> Iterator[_Row]:
    row, path, previous = _Row(0), list[int](), ()  # `path` has the column of each token of the previous request
    for request in sorted(requests, key=lambda request: request.ids[:-1]):
        read = request.ids[:-1]
        shared = len(commonprefix([previous, read]))  # type: ignore[type-var]
        if len(row.ids) + len(read) - shared > row.room or not (may_branch or shared == len(previous)):
            if row.ids:
                yield row
            row, shared = _Row(min(context, max(_ROW_TOKENS, len(read) * 3 // 2))), 0
        path[shared:] = range(len(row.ids), len(row.ids) + len(read) - shared)
        row.ids += read[shared:]
        row.positions += range(shared, len(read))
        last = slice(-request.scored, None)
        row.scored += [(*each, request.option) for each in zip(path[last], request.ids[last], strict=True)]
        previous = read  # type: ignore[assignment]
    yield row


def _as_pass(rows: list[_Row]) -> Pass:
    """The first row is the longest. Padding is at position 0, so it sees only itself."""
    width = len(rows[0].ids)
    ids, positions = np.zeros((2, len(rows), width), np.int64)
    for number, row in enumerate(rows):
        ids[number, : len(row.ids)], positions[number, : len(row.ids)] = row.ids, row.positions
    scored = [(number * width + column, *rest) for number, row in enumerate(rows) for column, *rest in row.scored]
    columns, targets, options = np.array(scored, np.int64).T
    places, place_of = np.unique(columns, return_inverse=True)
    return Pass(ids, positions, places, place_of, targets.copy(), options)
