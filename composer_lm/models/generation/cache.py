"""The keys and values of a batch of sequences, in memory that is allocated once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_lm.models.network import Network
from composer_lm.models.ops.attention import Documents, capped_attention

_ROW_TOKENS = 1024  # prompts are packed into rows of about this length


class BatchCache:
    """Serves any network whose attention is `Documents.attend`, and knows its layers by the order of their calls.

    Each layer has (keys or values, sequence, head, column, feature). All prompts end at the same column, so each step
    writes one column. The sequences that continue are always the first ones.
    """

    def __init__(self, network: Network, lengths: Sequence[int], new_tokens: int) -> None:
        """`lengths` are those of each sequence's prompt."""
        self.network, self.device = network, next(network.parameters()).device
        self.end = max(lengths)  # the first column that is not written yet
        self.starts = [self.end - length for length in lengths]
        self.columns = self.end + new_tokens
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.reach = 0  # the most tokens that a query of the present pass sees
        self._calls = 0
        self._writes: tuple[Tensor, Tensor, Tensor] | None = None  # for a prompt's token: its place, sequence, column
        self._masks: dict[tuple[int | None, int | None], Tensor | None] = {}

    @property
    def bytes_per_token(self) -> int:
        return sum(part[0, :, 0].nbytes for layer in self.layers for part in layer)

    def read_prompts(self, prompts: Sequence[list[int]], sequences: Sequence[Sequence[int]]) -> Tensor:
        """One pass, in which each prompt is read once for all its `sequences`. Returns the logits after each."""
        rows = _packed(list(map(len, prompts)), self.network.max_seq_len)
        width = max(sum(len(prompts[number]) for number in row) for row in rows)
        ids, positions = torch.zeros(2, len(rows), width, dtype=torch.long)
        last, writes = [0] * len(prompts), []
        for row, numbers in enumerate(rows):
            ends = list(accumulate(len(prompts[number]) for number in numbers))
            for number, end in zip(numbers, ends, strict=True):
                steps = torch.arange(length := len(prompts[number]))
                ids[row, end - length : end], positions[row, end - length : end] = torch.tensor(prompts[number]), steps
                last[number] = row * width + end - 1
                places, columns = last[number] + 1 - length + steps, self.end - length + steps
                writes += [torch.stack([places, torch.full_like(steps, each), columns]) for each in sequences[number]]
            positions[row, ends[-1] :] = torch.arange(width - ends[-1])  # the padding is a document of its own
        self._writes, self.reach = torch.cat(writes, 1).to(self.device).unbind(), width  # type: ignore[assignment]
        with self._in_use():
            return self.network.logits_at(*(each.to(self.device) for each in (ids, torch.tensor(last), positions)))

    def step(self, tokens: list[int]) -> Tensor:
        """Add a token to each sequence. Returns the logits after them."""
        ids, positions = torch.tensor([tokens, [self.end - start for start in self.starts]], device=self.device)
        self.end += 1
        self._writes, self._masks, self.reach = None, {}, self.end - min(self.starts)
        with self._in_use():
            return self.network.logits(ids[:, None], positions=positions[:, None])[:, 0]

    def keep(self, sequences: Sequence[int]) -> list[int]:
        """Drop all but these. Returns them in their new order: the last ones fill the gaps, so that few are copied."""
        kept, count = set(sequences), len(sequences)
        movers = (sequence for sequence in sequences if sequence >= count)
        order = [sequence if sequence in kept else next(movers) for sequence in range(count)]
        if gaps := [new for new, old in enumerate(order) if new != old]:
            new, old = torch.tensor([gaps, [order[gap] for gap in gaps]], device=self.device)
            for part in (part for layer in self.layers for part in layer):
                part[new, :, : self.end] = part[old, :, : self.end]
        self.starts = [self.starts[sequence] for sequence in order]
        return order

    def attend(
        self,
        documents: Documents,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        bias: Tensor | None,
        cap: float | None,
    ) -> Tensor | None:
        """Store one layer's keys and values. None for prompts, whose tokens attend as any documents' do."""
        if self._calls == len(self.layers):
            self.layers.append((self._allocate(k), self._allocate(v)))
        layer, self._calls = self.layers[self._calls], self._calls + 1
        if self._writes is not None:
            places, sequences, columns = self._writes
            for part, new in zip(layer, (k, v), strict=True):
                part[sequences, :, columns] = new.transpose(1, 2).flatten(0, 1)[places]
            return None
        for part, new in zip(layer, (k, v), strict=True):
            part[: len(q), :, self.end - 1] = new[:, :, 0]
        seen = min(self.reach, documents.window or self.reach)
        k, v = (part[: len(q), :, self.end - seen : self.end] for part in layer)
        mask = self._mask(documents, seen)
        if bias is not None:
            mask = bias[..., -seen:] if mask is None else bias[..., -seen:].where(mask, -torch.inf)
        if cap:
            return capped_attention(q, k, v, mask, 0.0, scale, cap)
        # The queries that share a head of keys stand in the place of time, so that no key is copied.
        by_key = (-1, k.size(1), q.size(1) // k.size(1))
        if mask is not None and mask.size(1) > 1:
            mask = mask.reshape(*by_key, seen)
        mixed = F.scaled_dot_product_attention(q.reshape(*by_key, q.size(3)), k, v, mask, scale=scale)
        return mixed.reshape(len(q), -1, 1, v.size(3))

    def _mask(self, documents: Documents, seen: int) -> Tensor | None:
        """Which of the last `seen` columns each sequence sees; None if all do."""
        if (key := (documents.window, documents.chunk)) not in self._masks:
            sees_all = not documents.chunk and self.end - max(self.starts) >= seen
            distances = torch.arange(seen - 1, -1, -1, device=self.device)
            self._masks[key] = None if sees_all else distances <= documents.positions[:, None, None]
        return self._masks[key]

    def _allocate(self, like: Tensor) -> Tensor:
        part = like.new_empty(len(self.starts), like.size(1), self.columns, like.size(3))
        part[:, :, : max(self.starts)] = 0  # no mask would hide a NaN before a short prompt
        return part

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        Documents.cache, self._calls = self, 0
        try:
            yield
        finally:
            Documents.cache = None


def _packed(lengths: list[int], context: int) -> list[list[int]]:
    """The numbers of the prompts in each row. The rows are few and about equally full, so they need little padding."""
    width = min(context, max(_ROW_TOKENS, *lengths))
    rows: list[list[int]] = [[] for _ in range(-(-sum(lengths) // width))]
    filled = [0] * len(rows)
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        row = filled.index(min(filled))
        if filled[row] + lengths[number] > width:
            rows, filled, row = [*rows, []], [*filled, 0], len(rows)
        rows[row].append(number)
        filled[row] += lengths[number]
    return [row for row in rows if row]
