"""Rewrites a tokenizer.json so that gigatoken loads it, and gives the ids that Hugging Face does."""

import unicodedata
from functools import lru_cache
from typing import Any

import orjson
from tokenizers.pre_tokenizers import ByteLevel

_LAST_NUMERAL = 0x1FFFF
_PLAIN_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}


@lru_cache(maxsize=1)
def for_gigatoken(description: str) -> tuple[bytes, int | None]:
    """The new description, and the first id of its stand-ins, if it has any.

    A stand-in is a token for a rare character that cannot be emulated. A text that has one is left to Hugging Face.
    """
    fields = orjson.loads(description)
    vocabulary, steps = fields["model"].get("vocab"), (fields["pre_tokenizer"] or {}).get("pretokenizers", [])
    first = count = 1 + max([*_ids(vocabulary), *(token["id"] for token in fields["added_tokens"])], default=0)
    # It would match special tokens in a document's text.
    added = [token for token in fields["added_tokens"] if not token["special"]]
    if fields["model"]["type"] == "BPE" and "ByteLevel" in (
        step["type"] for step in steps or [fields["pre_tokenizer"] or {"type": ""}]
    ):
        for byte in sorted(set(ByteLevel.alphabet()) - vocabulary.keys()):  # SmolLM2 lacks 21
            vocabulary[byte], count = count, count + 1
        if _splits_digits(steps) and not fields["normalizer"]:
            fields["pre_tokenizer"] = steps[1]
            for digit in _numerals():  # an added token is split off before the words are, as such a digit is
                added.append({"id": vocabulary[digit] if digit.isascii() else count, "content": digit, **_PLAIN_TOKEN})
                count += not digit.isascii()
    fields |= {"added_tokens": added, "truncation": None, "padding": None}
    return orjson.dumps(fields), first if count > first else None


def _ids(vocabulary: Any) -> Any:
    return vocabulary.values() if isinstance(vocabulary, dict) else ()


def _splits_digits(steps: list[dict[str, Any]]) -> bool:
    """As SmolLM2's and StarCoder's tokenizers do."""
    is_pair = [step["type"] for step in steps] == ["Digits", "ByteLevel"]
    return is_pair and steps[0]["individual_digits"] and not steps[1]["add_prefix_space"]


def _numerals() -> list[str]:
    return [each for each in map(chr, range(_LAST_NUMERAL)) if unicodedata.category(each)[0] == "N"]
