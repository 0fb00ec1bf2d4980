"""Trying a model on a few tokens, to refuse one that would train wrongly."""

from typing import Any

import torch
from torch import Tensor

from composer_lm.models.network import Network, evaluating
from composer_lm.models.ops.attention import branching
from data_tools.common.errors import InputError

FAILURES = (RuntimeError, ValueError, TypeError, LookupError, AssertionError, AttributeError, StopIteration)
_SHORT = 5  # tokens in a probe's first document. No chunk is that long, so the second starts inside one


@torch.no_grad()
def check_attention(network: Network, name: str, isolates: bool) -> None:
    """No token may see a later one. If it `isolates`, packed documents must give the logits of each alone."""
    if _sees_later_tokens(network):
        raise InputError(f"{name} lets a token see later ones, so it cannot learn to predict them. Use a causal one.")
    if isolates and not can_isolate(network):
        cause = network.isolation_obstacle() or "its attention is of a kind that we cannot confine"
        raise InputError(
            f"{name} cannot keep packed documents apart: {cause}. "
            "Set model.isolate_documents=false to let a row's documents see each other, as in plain pretraining."
        )


def _sees_later_tokens(network: Network) -> bool:
    """Tried near the start and past the first chunk, as some models leak only between chunks or in a longer text."""
    with network.narrow_windows() as widest:
        length = min(2 * max(widest + _SHORT, 16), network.max_seq_len)
        text, other = random_documents(network, length, length)
        whole = network.eval().logits(text)
        for cut in {min(_SHORT, length // 2), length // 2}:
            changed = network.logits(torch.cat([text[:, :cut], other[:, cut:]], 1))
            if distance(whole[:, :cut], changed[:, :cut]) > _rounding(whole) / 100:
                return True
    return False


@torch.no_grad()
def can_isolate(network: Network) -> bool:
    """The second document of the probe is longer than every window and chunk, which are narrowed for that."""
    if network.isolation_obstacle():
        return False
    with network.narrow_windows() as widest:
        short = min(_SHORT, network.max_seq_len // 2)
        length = min(widest + 2 * _SHORT, network.max_seq_len - short)
        first, other, second = random_documents(network, short, short, length)
        positions = torch.cat([torch.arange(short), torch.arange(length)]).expand(len(first), -1)
        alone = network.eval().logits(second)
        try:
            rows = (torch.cat([earlier, second], 1) for earlier in (first, other))
            packed, beside_another = (network.logits(row, positions=positions)[:, short:] for row in rows)
        except FAILURES:
            return False
    return distance(packed, beside_another) <= _rounding(alone) / 100 and agree(packed, alone)


@torch.no_grad()
def can_branch(network: Network, device: str) -> bool:
    """Whether a text has the logits that it has alone, if another text and another ending of its own come first."""
    if network.isolation_obstacle():
        return False
    with network.narrow_windows() as widest:
        short = min(_SHORT, network.max_seq_len // 4)
        rest = min(widest + _SHORT, network.max_seq_len - 3 * short)
        *leads, start, other, another, end = (ids.to(device) for ids in random_documents(network, *[short] * 5, rest))
        spans = [(0, short), (0, 2 * short), (short, short + rest)]
        positions = torch.cat([torch.arange(*span, device=device) for span in spans]).expand(len(start), -1)
        alone = network.logits(torch.cat([start, end], 1))[:, short:]
        rows = (torch.cat([lead, start, middle, end], 1) for lead, middle in zip(leads, (other, another), strict=True))
        try:
            with branching():
                packed, beside_others = (network.logits(row, positions=positions)[:, -rest:] for row in rows)
        except FAILURES:
            return False
    return distance(packed, beside_others) <= _rounding(alone) / 100 and agree(packed, alone)


def is_cache_exact(network: Network, cache: Any) -> bool:
    """Whether a text that is continued token by token, past every window, has the logits that it has as a whole."""
    with evaluating(network), network.narrow_windows() as widest:
        device = next(network.parameters()).device
        ids = random_documents(network, min(widest + 4, network.max_seq_len))[0][:1].to(device)
        pieces = ids.tensor_split(list(range(max(1, ids.size(1) - _SHORT), ids.size(1))), dim=1)
        try:
            whole = network.logits(ids)
            return agree(whole, torch.cat([network.logits(piece, cache) for piece in pieces], 1))
        except FAILURES:
            return False


def random_documents(network: Network, *lengths: int) -> tuple[Tensor, ...]:
    """For each length, a batch of two random documents."""
    ids = torch.randint(network.vocab_size, (2, sum(lengths)), generator=torch.Generator().manual_seed(0))
    return ids.split(list(lengths), dim=1)


def agree(one: Tensor, other: Tensor) -> bool:
    """Whether two sets of logits differ only by rounding."""
    return distance(one, other) <= _rounding(one)


def _rounding(logits: Tensor) -> float:
    """The relative error that summing in another order can cause."""
    return 1e-3 if logits.dtype == torch.float32 else 0.1


def distance(one: Tensor, other: Tensor) -> float:
    """How far apart two sets of logits are, as a share of their spread."""
    one, other = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (one, other))
    return float((one - other).norm() / one.norm().clamp(min=1e-12))
