"""Limits far above real use, so that a typo or a runaway alias is refused before it exhausts the machine."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from omegaconf.grammar_visitor import GrammarVisitor

from composer_lm.recipe.places import Place

FILE_BYTES = 1_000_000
VALUES = 20_000
CHARACTERS = 4_000_000
DEPTH = 32
INTERPOLATIONS = 5_000
EXTENDS = 32
OVERRIDES = 1_000

VOCABULARY = 1 << 24
SEQUENCE = 1 << 27
PARAMETERS = 10**13
BATCH_ROWS = 1 << 24
EPOCH_ROWS = 10**11
REPEATS = 10**6
WORKERS = 1024
# By the name of a key anywhere under `model`, so that Hugging Face's many spellings are covered too.
_MODEL_SIZES = {
    r"(n|num)_(\w+_)?(layers?|blocks|heads?|experts)|(en|de)coder_(layers|attention_heads)|expansion_ratio": 4096,
    r"d_(model|ff|kv|inner)|n_(embd|inner)|\w*(hidden|intermediate|embedding)_sizes?|\w*dim|r": 1 << 20,
    r"\w*vocab_size": VOCABULARY,
    r"max_seq_len|n_(positions|ctx)|max_position_embeddings": SEQUENCE,
}

# OmegaConf 2.4 has a lower limit of its own, which counts keys too.
os.environ.setdefault("OMEGACONF_MAX_YAML_EXPANDED_NODES", str(2 * VALUES + 1))


@dataclass
class Budget:
    """Counts a recipe as it is expanded, so that the work ends at the limit."""

    values: int = 0
    characters: int = 0
    interpolations: int = 0

    def spend(self, place: Place, text: str, depth: int) -> None:
        """Count one value. A list or a mapping has no text."""
        self.values += 1
        self.characters += len(place.key) + len(text)
        if "${" in text:  # the parser takes as long for 40 characters as for one interpolation
            self.interpolations += max(text.count("${"), len(text) // 40)
        for used, limit, what in (
            (depth, DEPTH, "levels of nesting"),
            (self.values, VALUES, "values"),
            (self.characters, CHARACTERS, "characters"),
            (self.interpolations, INTERPOLATIONS, "interpolations"),
        ):
            if used > limit:
                raise Place(place.key[:60], {"": place.origin}).error(_too_large(limit, what))

    def spend_on(self, tree: Any, place: Place, depth: int = 0) -> None:
        """Count every value. OmegaConf's containers resolve each as it is reached."""
        is_list = isinstance(tree, Sequence) and not isinstance(tree, str | bytes)
        is_section = is_list or isinstance(tree, Mapping)
        self.spend(place, "" if is_section else str(tree), depth)
        for name in range(len(tree)) if is_list else tree if is_section else ():
            self.spend_on(tree[name], place / name, depth + 1)


@contextmanager
def counting_interpolations() -> Iterator[None]:
    """Count interpolations while they are resolved. A value can double at each reference, so afterwards is too late."""
    visit, budget = GrammarVisitor.visitInterpolation, Budget()

    def counted(visitor: GrammarVisitor, context: Any) -> Any:
        budget.interpolations += 1
        if budget.interpolations > INTERPOLATIONS:
            raise OverflowError(_too_large(INTERPOLATIONS, "interpolations"))
        value = visit(visitor, context)
        budget.characters += len(str(value))
        if budget.characters > CHARACTERS:
            raise OverflowError(_too_large(CHARACTERS, "characters"))
        return value

    with patch.object(GrammarVisitor, "visitInterpolation", counted):
        yield


def check_model_sizes(options: Any, place: Place, name: str = "") -> None:
    if isinstance(options, dict):
        for key, value in options.items():
            check_model_sizes(value, place / key, str(key))
    elif limit := next((limit for pattern, limit in _MODEL_SIZES.items() if re.fullmatch(pattern, name)), None):
        sizes = options if isinstance(options, list) else [options]
        if max([len(sizes), *map(_as_number, sizes)]) > limit:
            raise place.error(f"this is over the limit of {limit:,}, which is far above any real model. Lower it.")


def _as_number(value: Any) -> float:
    with suppress(TypeError, ValueError):  # the model's own check reports those
        return value if isinstance(value, int) else float(value)
    return -math.inf


def _too_large(limit: int, what: str) -> str:
    return f"the recipe expands beyond the limit of {limit:,} {what}. Look for aliases or interpolations that multiply."
