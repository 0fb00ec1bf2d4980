"""The head and its cross-entropy, a chunk of positions at a time: whole logits would outweigh a small model."""

import math
from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_lm import compat
from composer_lm.models.network import IGNORE, Scores, TokenLosses
from composer_lm.models.ops.matmul import add_product, has_native_bf16, product

# Logits in a chunk. Each chunk costs a pass over the head and its gradient, so small ones are slow.
CPU_CHUNK_LOGITS = 2**26
GPU_CHUNK_LOGITS = 2**28
# A CPU takes a chunk this many tokens of the vocabulary at a time, so that it works within its cache.
CPU_TILE = 1536

# The loss scale arrives only in backward. Until then this keeps small probabilities within the range of fp16.
FP16_GAIN = 2.0**10

_LOG2_E = 1 / math.log(2)


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    chunk_size: int | None = None,
    by_token: TokenLosses | None = None,
) -> Scores:
    """The summed cross-entropy of `F.linear(hidden, weight, bias)`, taking `chunk_size` positions at a time.

    In training it fills in `by_token`, and the gradient of the result includes that of its z-loss.
    """
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    device = hidden.device.type
    dtype = _product_dtype(weight, device)
    if chunk_size is None:
        chunk_size = chunk_positions(len(weight), device)
    with torch.autocast(device, enabled=False):
        if torch.is_grad_enabled():
            z_weight = by_token.z_weight if by_token else 0.0
            nll, columns = _HeadLoss.apply(hidden, weight, bias, targets, chunk_size, dtype, z_weight)
            if by_token:
                by_token.nll, log_totals = columns.detach().unbind(1)
                by_token.z_loss = z_weight * log_totals.square().sum() if z_weight else None
            return Scores(nll, None)
        evaluate: Any = _compiled_evaluate if torch.compiler.is_compiling() else _evaluate
        return Scores(*evaluate(hidden.to(dtype), weight.to(dtype), bias, targets, chunk_size))


def head_log_probs(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None) -> Tensor:
    """The log-probability of each target, or 0 where it is `IGNORE`. Only the scored positions get logits."""
    is_scored, device = targets.flatten() != IGNORE, hidden.device.type
    is_scored[0] = True  # so that there is always one, and the head always has a gradient
    places = is_scored.nonzero()[:, 0]
    dtype = _product_dtype(weight, device)
    with torch.autocast(device, enabled=False):
        found = _HeadLogProbs.apply(hidden.flatten(0, -2)[places], weight, bias, targets.flatten()[places], dtype)
    return found.new_zeros(targets.numel()).index_put((places,), found).view_as(targets)


def logits_loss(logits: Tensor, targets: Tensor, by_token: TokenLosses | None = None) -> Tensor:
    """The summed cross-entropy of whole logits. In training it fills in `by_token`, whose z-loss has a gradient."""
    logits, targets = logits.flatten(0, -2), targets.flatten()
    losses = F.cross_entropy(logits, targets, reduction="none")
    if by_token and torch.is_grad_enabled():
        by_token.nll = losses.detach()
        if by_token.z_weight:
            by_token.z_loss = by_token.z_weight * (logits.logsumexp(1).square() * (targets != IGNORE)).sum()
    return losses.sum()


def chunk_positions(vocab_size: int, device: str) -> int:
    budget = CPU_CHUNK_LOGITS if device == "cpu" else GPU_CHUNK_LOGITS
    return 2 ** int(math.log2(max(64, budget // vocab_size)))


class _Tile(NamedTuple):
    """A stretch of the vocabulary, padded with tokens that are never predicted: products of an odd width are slow."""

    start: int
    size: int  # without the padding
    weight: Tensor
    bias: Tensor | None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = product(hidden, self.weight.T).float()
        if self.bias is not None:
            logits += self.bias
        if self.size < len(self.weight):
            logits[:, self.size :] = -math.inf
        return logits

    def find(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's column here, and whether it is here at all."""
        columns = (targets - self.start).clamp(0, self.size - 1)
        return columns, columns + self.start == targets


def _tiles(weight: Tensor, bias: Tensor | None, is_fused: bool = False) -> list[_Tile]:
    width, multiple = (CPU_TILE, 16) if weight.is_cpu and not is_fused else (len(weight), 128)
    tiles = []
    for start in range(0, len(weight), width):
        part = weight[start : start + width]
        padding = -len(part) % multiple
        padded_bias = None if bias is None else F.pad(bias[start : start + width], (0, padding))
        tiles.append(_Tile(start, len(part), F.pad(part, (0, 0, 0, padding)) if padding else part, padded_bias))
    return tiles


def _exponentiate(logits: Tensor, tile: _Tile, targets: Tensor) -> Tensor:
    """Make logits exp(logit - top), in place. Returns three columns: the top, the sum, and the target's logit or 0."""
    columns, is_here = tile.find(targets)
    top, chosen = logits.amax(1, keepdim=True), logits.gather(1, columns) * is_here
    # On some processors exp2 is twice as fast as exp, and the change of base costs no pass of its own.
    torch.add(top * -_LOG2_E, logits, alpha=_LOG2_E, out=logits)
    return torch.stack([top, logits.exp2_().sum(1, keepdim=True), chosen])


def _join(columns: list[Tensor], targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From each tile's columns: the losses, the logsumexps, and what turns each tile into probabilities.

    All are 0 at a position that is not scored.
    """
    tops, sums, chosen = torch.stack(columns, dim=1)
    top, scored = tops.amax(0), targets != IGNORE
    shares = (tops - top).exp()
    total = (shares * sums).sum(0)
    losses, log_totals = (torch.where(scored, total.log() + rest, 0) for rest in (top - chosen.sum(0), top))
    return losses, log_totals, shares * (scored / total)


def _chunks(hidden: Tensor, targets: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(hidden.split(size), targets.unsqueeze(1).split(size), strict=True)


def _evaluate(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, chunk_size: int
) -> tuple[Tensor, Tensor]:
    tiles = _tiles(weight, bias)
    nll, correct = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
    for rows, wanted in _chunks(hidden, targets, chunk_size):
        columns, guesses = [], []
        for tile in tiles:
            logits = tile.logits(rows)
            guesses.append(logits.argmax(1, keepdim=True) + tile.start)
            columns.append(_exponentiate(logits, tile, wanted))
        nll += _join(columns, wanted)[0].sum()
        best_tile = torch.stack(columns)[:, 0].argmax(0, keepdim=True)
        correct += (torch.stack(guesses).gather(0, best_tile) == wanted).sum()
    return nll, correct


class _HeadLoss(torch.autograd.Function):
    """The loss is a scalar, so forward can take the gradients while it has the logits, and backward just scales."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        chunk: int,
        dtype: torch.dtype,
        z_weight: float,
    ) -> tuple[Tensor, Tensor]:
        ctx.needed, ctx.gain = list(ctx.needs_input_grad[:3]), _gain(dtype)
        compute: Any = _compiled_loss_and_gradients if torch.compiler.is_compiling() else _loss_and_gradients
        nll, columns, *gradients = compute(
            hidden.to(dtype), weight.to(dtype), bias, targets, chunk, ctx.needed, z_weight
        )
        ctx.save_for_backward(*gradients)
        return nll, columns

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        scale, gradients = upstream / ctx.gain, list(ctx.saved_tensors)
        return *[gradients.pop(0) * scale if is_needed else None for is_needed in ctx.needed], None, None, None, None


class _HeadLogProbs(torch.autograd.Function):
    """Each position's weight is known only in backward, which therefore computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        hidden, tiles = hidden.to(dtype), _tiles(weight.to(dtype), bias)
        ctx.chunk_size = chunk_positions(len(weight), hidden.device.type)
        parts = [
            _join([_exponentiate(tile.logits(rows), tile, wanted) for tile in tiles], wanted)[:2]
            for rows, wanted in _chunks(hidden, targets, ctx.chunk_size)
        ]
        losses, log_totals = map(torch.cat, zip(*parts, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, log_totals)
        return -losses[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_totals = ctx.saved_tensors
        tiles, upstream = _tiles(weight.to(hidden.dtype), bias), upstream.where(targets != IGNORE, 0)[:, None]
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(like, dtype=torch.float32) if is_needed else None
            for like, is_needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        log_totals = log_totals.where(targets[:, None] != IGNORE, math.inf)
        for start in range(0, len(hidden), ctx.chunk_size):
            chunk = slice(start, start + ctx.chunk_size)
            for tile in tiles:
                columns, is_here = tile.find(targets[chunk, None])
                d_logits = tile.logits(hidden[chunk]).sub_(log_totals[chunk]).exp_().mul_(-upstream[chunk])
                d_logits = d_logits.scatter_add_(1, columns, is_here * upstream[chunk]).to(hidden.dtype)
                tokens, real = slice(tile.start, tile.start + tile.size), d_logits[:, : tile.size]
                if d_hidden is not None:
                    add_product(d_hidden[chunk], d_logits, tile.weight)
                if d_weight is not None:
                    add_product(d_weight[tokens], real.T, hidden[chunk])
                if d_bias is not None:
                    d_bias[tokens] += real.sum(0, dtype=torch.float32)
        return d_hidden, d_weight, d_bias, None, None


def _product_dtype(weight: Tensor, device: str) -> torch.dtype:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _gain(dtype: torch.dtype) -> float:
    return FP16_GAIN if dtype == torch.float16 else 1.0


def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    chunk_size: int,
    needed: list[bool],
    z_weight: float,
    is_fused: bool = False,
) -> list[Tensor]:
    """The loss, two columns with each position's loss and logsumexp, and then the gradients.

    They are those that are `needed` of hidden, weight and bias: in fp32, with the z-loss's, and times the gain.
    """
    tiles = _tiles(weight, bias, is_fused)
    padded = sum(len(tile.weight) for tile in tiles)
    shapes = hidden.shape, (padded, hidden.size(1)), (padded, 1)
    d_hidden, d_weight, d_bias = (
        hidden.new_zeros(shape, dtype=torch.float32) if is_needed else None
        for shape, is_needed in zip(shapes, needed, strict=True)
    )
    nll, columns = hidden.new_zeros((), dtype=torch.float32), []
    for number, (rows, wanted) in enumerate(_chunks(hidden, targets, chunk_size)):
        losses, log_totals, by_tile = (_fused_chunk if is_fused else _tiled_chunk)(rows, tiles, wanted, z_weight)
        nll += losses.sum()
        columns.append(torch.cat([losses, log_totals], dim=1))
        for tile in tiles:
            d_logits, tokens = next(by_tile), slice(tile.start, tile.start + len(tile.weight))
            if d_hidden is not None:
                add_product(d_hidden[number * chunk_size : (number + 1) * chunk_size], d_logits, tile.weight)
            if d_weight is not None:
                _sum_over_positions(d_weight[tokens], d_logits, rows.to(weight.dtype))
            if d_bias is not None:
                _sum_over_positions(d_bias[tokens], d_logits, torch.ones_like(wanted, dtype=rows.dtype))
            del d_logits
        del by_tile  # or it would hold this chunk's logits while the next are made
    d_weight = None if d_weight is None else d_weight[: len(weight)]
    d_bias = None if d_bias is None else d_bias[: len(weight), 0]
    return [nll, torch.cat(columns), *(gradient for gradient in (d_hidden, d_weight, d_bias) if gradient is not None)]


def _tiled_chunk(
    rows: Tensor, tiles: list[_Tile], targets: Tensor, z_weight: float
) -> tuple[Tensor, Tensor, Iterator[Tensor]]:
    """A chunk's losses and logsumexps, and the gradient of each tile's logits."""
    held, columns, gain = [], [], _gain(rows.dtype)
    for tile in tiles:
        held.append(tile.logits(rows))
        columns.append(_exponentiate(held[-1], tile, targets))
    losses, log_totals, factors = _join(columns, targets)
    if z_weight:
        factors *= 1 + 2 * z_weight * log_totals

    def gradient(tile: _Tile, factor: Tensor) -> Tensor:
        columns, is_here = tile.find(targets)
        return held.pop(0).mul_(factor).scatter_add_(1, columns, is_here * -gain).to(rows.dtype)

    return losses, log_totals, map(gradient, tiles, factors * gain)


def _sum_over_positions(total: Tensor, d_logits: Tensor, factor: Tensor) -> None:
    """total += d_logits.T @ factor, where `total` is fp32 and the others may not be."""
    if factor.dtype != torch.float16:
        add_product(total, d_logits.T, factor)
        return
    # The sum can overflow, and no lower loss scale would fix that. This bounds it by 2**15.
    shrink = factor.float().abs().sum(0).clamp_min(1e-6) * (FP16_GAIN / 2**15)
    total.addcmul_(d_logits.T @ (factor / shrink).half(), shrink)


# The compiler sees each loop over chunks as one operator. It would unroll it, and keep every chunk's logits at once.
_compiled_evaluate = torch.library.custom_op("composer_lm::head_scores", _evaluate, mutates_args=())
_compiled_evaluate.register_fake(
    lambda hidden, weight, bias, targets, size: (hidden.new_empty((), dtype=torch.float32), targets.new_empty(()))
)


@torch.library.custom_op("composer_lm::head_loss", mutates_args=())
def _compiled_loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    chunk_size: int,
    needed: list[bool],
    z_weight: float,
) -> list[Tensor]:
    if weight.is_cpu and weight.dtype == torch.bfloat16 and not has_native_bf16():
        weight = weight.float()  # the same arithmetic, as bf16 products are summed in fp32 anyway, and 20 times as fast
    with torch.autocast(hidden.device.type, enabled=False):
        return _loss_and_gradients(hidden, weight, bias, targets, chunk_size, needed, z_weight, is_fused=True)


@_compiled_loss_and_gradients.register_fake
def _output_shapes(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    chunk_size: int,
    needed: list[bool],
    z_weight: float,
) -> list[Tensor]:
    shapes = compress([hidden.shape, weight.shape, weight.shape[:1]], needed)
    return [hidden.new_empty(shape, dtype=torch.float32) for shape in ((), (hidden.size(0), 2), *shapes)]


def _fused_chunk(
    rows: Tensor, tiles: list[_Tile], targets: Tensor, z_weight: float
) -> tuple[Tensor, Tensor, Iterator[Tensor]]:
    """`_tiled_chunk` for one tile, with all that follows the product in one compiled kernel."""
    (tile,) = tiles
    logits, targets = product(rows, tile.weight.T), targets.clone()  # the graph would depend on what it is a view of
    bias = None if tile.bias is None else tile.bias.detach()
    with compat.one_graph_for(logits, targets):  # the last chunk may be shorter
        losses, log_totals, d_logits = _compiled_softmax(logits, bias, targets, tile.size, z_weight)
    return losses, log_totals, iter([d_logits])


def _softmax_loss(
    logits: Tensor, bias: Tensor | None, targets: Tensor, size: int, z_weight: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each position's loss and logsumexp, and the gradient of the logits. The columns from `size` on are padding."""
    columns, scored = torch.arange(logits.size(1), device=logits.device), targets != IGNORE
    wide = torch.where(columns < size, logits.float() if bias is None else logits.float() + bias, -math.inf)
    log_total, is_target = wide.logsumexp(1, keepdim=True), columns == targets
    losses = torch.where(scored, log_total - wide.gather(1, targets.clamp(min=0)), 0)
    pull = (wide - log_total).exp() * (1 + 2 * z_weight * log_total) if z_weight else (wide - log_total).exp()
    d_logits = (pull - is_target.float()) * (scored * _gain(logits.dtype))
    return losses, torch.where(scored, log_total, 0), d_logits.to(logits.dtype)


def compile_softmax_with(**options: Any) -> None:
    """Set the options of `torch.compile` for the kernel that a compiled model's loss runs on each chunk."""
    global _compiled_softmax
    _compiled_softmax = torch.compile(_softmax_loss, **options)


def _compiled_softmax(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A placeholder that compiles on first use, since even calling `torch.compile` takes a second."""
    compile_softmax_with()
    return _compiled_softmax(*arguments)
