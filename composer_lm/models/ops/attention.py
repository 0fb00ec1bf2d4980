"""Causal attention that stays inside each of a row's documents, or inside a sliding window."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

_BLOCK = 128
_NARROWEST_HEAD = 16  # that FlexAttention takes
_FEWEST_QUERIES = 16  # in a block of a sliding window, as smaller ones are slow


class Documents:
    """The documents of a batch, given each token's position in its own.

    A token sees at most `window` tokens, and only those of its own `chunk` of the document.
    """

    may_branch = False  # see `branching`
    cache: Any = None  # the `BatchCache` whose sequences the present pass begins or continues

    def __init__(self, positions: Tensor, window: int | None = None, chunk: int | None = None) -> None:
        self.positions = positions % chunk if chunk else positions  # a chunk is a document
        self.window, self.chunk = window, chunk
        self.branches = _ancestors(positions, window, chunk) if self.may_branch else None
        has_blocks = positions.is_cuda and not self.may_branch and self.cache is None
        self.blocks = block_mask(self.positions, window) if has_blocks else None

    def mask(self) -> Tensor:
        """Whether each query sees each key, as (batch, 1, query, key)."""
        return visible(self.positions, self.window) if self.branches is None else self.branches

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float = 0.0,
        scale: float | None = None,
        bias: Tensor | None = None,
        cap: float | None = None,
    ) -> Tensor:
        """All are (batch, head, time, feature). There may be fewer heads of keys and values than of queries.

        A `bias`, as (1, head, time, time), is added to each document's scores in the place of the causal mask.
        With a `cap`, each score becomes cap · tanh(score / cap).
        """
        if self.cache is not None and (mixed := self.cache.attend(self, q, k, v, scale, bias, cap)) is not None:
            return mixed
        # FlexAttention has no dropout, and on a CPU no backward pass.
        if self.branches is None and (self.blocks is None or bias is not None):
            return self._one_by_one(q, k, v, dropout, scale, bias, cap)
        if self.branches is not None or dropout or q.size(-1) < _NARROWEST_HEAD:
            if cap:
                return capped_attention(q, k, v, self.mask(), dropout, scale, cap)
            return self.attend_through_mask(q, k, v, dropout, scale, bias)
        options: dict[str, Any] = {"scale": scale, "enable_gqa": q.size(1) != k.size(1)}
        if cap:
            options["score_mod"] = lambda score, row, head, query, key: cap * torch.tanh(score / cap)
        flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex()
        return flex(q, k, v, block_mask=self.blocks, **options)

    def attend_through_mask(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, bias: Tensor | None = None
    ) -> Tensor:
        """Attend with a dense mask. That computes the hidden scores too, but the host need not wait for any lengths."""
        mask = self.mask()
        if bias is not None:
            by_position = bias[0][:, self.positions[:, :, None], self.positions[:, None, :]]
            mask = by_position.transpose(0, 1).masked_fill(~mask, -torch.inf)
        return fused_attention(q, k, v, mask, dropout, scale)

    @cached_property
    def _lengths(self) -> list[int]:
        starts = (self.positions.flatten() == 0).nonzero().flatten()
        return starts.diff(append=starts.new_tensor([self.positions.numel()])).tolist()

    @torch.compiler.disable  # every batch has other lengths, and would be compiled anew
    def _one_by_one(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        scale: float | None,
        bias: Tensor | None,
        cap: float | None,
    ) -> Tensor:
        parts = (x.transpose(1, 2).flatten(0, 1).split(self._lengths) for x in (q, k, v))
        mixed = []
        for document in zip(*parts, strict=True):
            queries, keys, values = (x[None].transpose(1, 2) for x in document)
            band = None if bias is None else bias[..., : queries.size(2), : queries.size(2)]
            if self.window and queries.size(2) > self.window:
                band = q.new_ones(queries.size(2), queries.size(2), dtype=torch.bool).tril().triu(1 - self.window)
            if cap:
                attended = capped_attention(queries, keys, values, band, dropout, scale, cap)
            else:
                attended = fused_attention(queries, keys, values, band, dropout, scale)
            mixed.append(attended.transpose(1, 2))
        return torch.cat(mixed, dim=1).view(*self.positions.shape, q.size(1), -1).transpose(1, 2)


@contextmanager
def branching() -> Iterator[None]:
    """In this context a position may fall back to any earlier one, and the text then branches off there.

    At the positions `0 1 2 2`, the last token follows the first two, and does not see the third.
    """
    Documents.may_branch = True
    try:
        yield
    finally:
        Documents.may_branch = False


def _ancestors(positions: Tensor, window: int | None, chunk: int | None) -> Tensor:
    """A key is seen until a later token has a position that is no higher than its own."""
    columns = torch.arange(positions.size(1), device=positions.device)
    queries, keys = positions[:, None, :, None], positions[:, None, None, :]
    is_ended, ends = ((columns[:, None] > columns) & (queries <= keys)).byte().max(2, keepdim=True)  # at the first
    seen = (columns[:, None] >= columns) & ((columns[:, None] < ends) | (is_ended == 0))
    if window:
        seen &= queries < keys + window
    return seen & (queries // chunk == keys // chunk) if chunk else seen


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    """SDPA, which is causal without a `mask`. There may be fewer heads of keys and values than of queries.

    Of its fused kernels only a GPU's FlashAttention shares heads. Elsewhere they are copied, or SDPA would silently
    fall back to plain attention, which keeps every score.
    """
    takes_flash = q.is_cuda and mask is None and q.dtype != torch.float32
    if (group := q.size(1) // k.size(1)) > 1 and not takes_flash:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": q.size(1) != k.size(1)}
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, **options)


def sliding_attention(q: Tensor, k: Tensor, v: Tensor, window: int, dropout: float, scale: float | None) -> Tensor:
    """A block of queries is given its own keys and the `window` before them, so the work is linear in the length.

    All are (batch, head, time, feature).
    """
    (rows, heads, length, _), size = q.shape, max(window, _FEWEST_QUERIES)
    padding = -length % size

    def blocks(x: Tensor, before: int = 0) -> Tensor:
        x = x if x.size(1) == heads else x.repeat_interleave(heads // x.size(1), dim=1)
        x = F.pad(x, (0, 0, before, padding)) if before or padding else x  # an empty pad does not compile
        return x.flatten(0, 1).unflatten(1, (-1, size))

    k, v = (torch.cat([x[:, :-1, -window:], x[:, 1:]], dim=2) for x in (blocks(k, size), blocks(v, size)))
    columns = torch.arange(-window, length + padding, device=q.device).unfold(0, window + size, size)
    queries, keys = columns[None, :, window:, None], columns[None, :, None, :]
    mask = (keys >= 0) & (keys <= queries) & (keys > queries - window)
    mixed = F.scaled_dot_product_attention(blocks(q), k, v, mask, dropout, scale=scale)
    return mixed.reshape(rows, heads, length + padding, -1)[:, :, :length]


def capped_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float | None, cap: float
) -> Tensor:
    """Attention with soft-capped scores, which SDPA lacks. `mask` is as for SDPA; without one, it is causal."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    scores = cap * torch.tanh(q @ k.mT * ((scale or q.size(-1) ** -0.5) / cap))
    if mask is None:
        mask = q.new_ones(q.size(2), k.size(2), dtype=torch.bool).tril(k.size(2) - q.size(2))
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return F.dropout(scores.softmax(-1, torch.float32).type_as(v), dropout) @ v


def visible(positions: Tensor, window: int | None = None) -> Tensor:
    """Whether each query sees each key, as (batch, 1, query, key)."""
    if Documents.may_branch:
        return _ancestors(positions, window, None)
    columns = torch.arange(positions.size(1), device=positions.device)
    distance = columns[:, None] - columns
    reach = positions.clamp(max=window - 1) if window else positions
    return (distance >= 0) & (distance <= reach[:, None, :, None])


def block_mask(positions: Tensor, window: int | None = None) -> BlockMask:
    """Each block of queries sees the blocks from the earliest token that its first one sees, up to itself."""
    length = positions.size(1)
    begins = torch.arange(length, device=positions.device) - (positions.clamp(max=window - 1) if window else positions)
    first = begins[:, ::_BLOCK] // _BLOCK
    numbers = torch.arange(first.size(1), device=positions.device)
    begins = F.pad(begins, (0, -length % _BLOCK))
    return BlockMask.from_kv_blocks(
        (numbers - first + 1)[:, None].int(),
        ((first[..., None] + numbers) % len(numbers))[:, None].int(),
        BLOCK_SIZE=_BLOCK,
        mask_mod=lambda row, head, query, key: (key <= query) & (key >= begins[row, query]),
        seq_lengths=(length, length),
    )


@cache
def _compiled_flex() -> Any:
    """Uncompiled, FlexAttention computes every score."""
    return torch.compile(flex_attention)
