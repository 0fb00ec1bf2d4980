"""`embedding_init: extend`: the rows of a tokenizer that has gained tokens. Every trained row stays as it is."""

from typing import Any

import torch
from torch import Tensor

from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import vocab_size

_NOISE = 0.01  # of the old rows' deviation. It tells the new tokens apart, and leaves the predictions as they were


def extends(old_tokenizer: Any, new_tokenizer: Any) -> bool:
    return old_tokenizer.get_vocab().items() <= new_tokenizer.get_vocab().items()


def extended_rows(
    matrices: list[Tensor], old_tokenizer: Any, new_tokenizer: Any, seed: int
) -> tuple[list[Tensor], dict[str, int]]:
    """A new token's row is near the mean of the trained ones, so at first it is no likelier than an average token."""
    if not extends(old_tokenizer, new_tokenizer):
        raise InputError(
            "embedding_init: extend needs a tokenizer that has all the model's tokens, under the same ids. Convert "
            "with the model's own and --special-tokens, or choose heuristic or focus."
        )
    trained = sorted(i for i in old_tokenizer.get_vocab().values() if i < len(matrices[0]))
    new = sorted(set(new_tokenizer.get_vocab().values()) - set(trained))
    size, generator = max(vocab_size(new_tokenizer), len(matrices[0])), torch.Generator().manual_seed(seed)
    results = []
    for matrix in matrices:
        deviation, mean = torch.std_mean(matrix[trained], dim=0)
        rows = torch.cat([matrix, mean.expand(size - len(matrix), -1)])
        rows[new] = mean + _NOISE * deviation * torch.randn(len(new), matrix.size(1), generator=generator)
        results.append(rows)
    return results, {"copied": len(trained), "combined": 0, "drawn": len(new)}
