"""The embedding rows of a new tokenizer, by one of seven methods."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from composer_lm.models.embedding_init.extension import extended_rows
from composer_lm.models.embedding_init.fasttext import check_model_file, gensim
from composer_lm.models.embedding_init.focus import focus_mixes
from composer_lm.models.embedding_init.mixing import Mix
from composer_lm.models.embedding_init.options import Focus, Method, Wechsel
from composer_lm.models.embedding_init.spelling import Vocabulary, overlap, special_matches
from composer_lm.models.embedding_init.wechsel import read_dictionary, wechsel_mixes
from data_tools.common.errors import InputError
from data_tools.tokenizing.tokenizer import vocab_size

RANDOM_STD = 0.02


def check_files(method: Method, focus: Focus | None, wechsel: Wechsel | None) -> None:
    """Refuse what is wrong with the options, their files or the installation, before a model is loaded."""
    for name, options in (("focus", focus), ("wechsel", wechsel)):
        if options and method != name:
            raise InputError(f"model.{name} has no effect on embedding_init: {method}. Remove it, or choose {name}.")
    if method == "wechsel" and not wechsel:
        raise InputError("WECHSEL needs model.wechsel, with a dictionary and source_vectors or source_corpus.")
    if method in ("focus", "wechsel"):
        gensim()
    for key, path in vars(focus or wechsel or Focus()).items():
        if path and key.endswith("_vectors"):
            check_model_file(path, f"model.{method}.{key}")
        elif path and key.endswith(("_corpus", "dictionary")) and not Path(path).expanduser().is_file():
            raise InputError(f"model.{method}.{key}, {path}, is not a file. Give a UTF-8 text file on this machine.")
    if wechsel:
        read_dictionary(wechsel.dictionary)


def swap_rows(
    method: Method,
    matrices: list[Tensor],
    old_tokenizer: PreTrainedTokenizerFast,
    new_tokenizer: PreTrainedTokenizerFast,
    *,
    corpus: Callable[[], Iterable[np.ndarray]],
    seed: int,
    focus: Focus | None = None,
    wechsel: Wechsel | None = None,
) -> tuple[list[Tensor], dict[str, int]]:
    """Each matrix with a row for every new token, and how many of those were `copied`, `combined` and `drawn`.

    Args:
        method: How the rows are made. Special tokens are copied by every method.
        matrices: In fp32, with a row for each old token. Each result is made from its own matrix.
        old_tokenizer: The one that the matrices belong to.
        new_tokenizer: The one that the shards were made with.
        corpus: Gives the training ids, with EOS between documents. They are read only to train fastText vectors.
        seed: The same seed gives the same rows.
        focus: Options for `focus`.
        wechsel: Options for `wechsel`, which needs them.
    """
    check_files(method, focus, wechsel)
    if method == "extend":
        return extended_rows(matrices, old_tokenizer, new_tokenizer, seed)
    old, new = Vocabulary(old_tokenizer, rows=len(matrices[0])), Vocabulary(new_tokenizer)

    def chunks() -> Iterator[np.ndarray]:
        yield from corpus()

    copies: dict[int, int] = {}
    mixes: list[Mix] = []
    if method == "zipf":
        copies = {i: i for i in new.tokens if i in old.tokens}
    elif method == "heuristic":
        copies = overlap(old, new)
    elif method == "focus":
        focus = focus or Focus()
        copies = overlap(old, new, exact=focus.match_exact, symbols=focus.match_symbols)
        mixes = list(focus_mixes(new, copies, chunks(), focus, seed))
    elif wechsel:
        mixes = list(wechsel_mixes(old, new, chunks(), wechsel, seed))
    copies |= special_matches(old, new)

    size, generator = vocab_size(new_tokenizer), torch.Generator().manual_seed(seed)
    groups = _script_groups(old, new) if method == "heuristic" else []
    results = []
    for matrix in matrices:
        if method in ("random", "zipf"):
            rows = torch.randn(size, matrix.shape[1], generator=generator).mul_(RANDOM_STD)
        else:
            # Not the whole matrix: rows that only pad it were never trained.
            rows = _draw_like(matrix[list(old.tokens)], size, generator)
        for old_ids, new_ids in groups:
            rows[new_ids] = _draw_like(matrix[old_ids], len(new_ids), generator)
        for mix in mixes:
            rows[mix.new_ids] = mix.rows(matrix)
        rows[list(copies)] = matrix[list(copies.values())]
        results.append(rows)
    combined = sum(len(mix.new_ids) for mix in mixes)
    return results, {"copied": len(copies), "combined": combined, "drawn": size - len(copies) - combined}


def _draw_like(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    deviation, mean = torch.std_mean(rows, dim=0)
    return torch.randn(count, rows.shape[1], generator=generator).mul_(deviation).add_(mean)


def _script_groups(old: Vocabulary, new: Vocabulary) -> list[tuple[list[int], list[int]]]:
    """The old and the new ids of each script and word-start mark that has enough old tokens for a deviation."""
    groups: dict[tuple[str, bool], tuple[list[int], list[int]]] = {}
    for side, vocabulary in enumerate((old, new)):
        for i, spelling in vocabulary.spellings.items():
            groups.setdefault((spelling.script, spelling.starts_word), ([], []))[side].append(i)
    return [(old_ids, new_ids) for old_ids, new_ids in groups.values() if len(old_ids) >= 2 and new_ids]
