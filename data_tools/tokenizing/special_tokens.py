"""A tokenizer's special tokens: whether it begins a text with one, and where a text spells one out."""

import re

from data_tools.tokenizing.tokenizer import FastTokenizer


def added_before_text(tokenizer: FastTokenizer) -> list[int]:
    """The ids that `tokenizer(text)` puts in front."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    ids, are_added = encoding["input_ids"], encoding["special_tokens_mask"]
    if 0 in are_added:
        return ids[: are_added.index(0)]
    return [token for token in ids[:1] if token == tokenizer.bos_token_id]  # its vocabulary has no "a"


def bos_id(tokenizer: FastTokenizer) -> int | None:
    """The BOS with which the tokenizer begins a text. Many name one, and never add it."""
    return tokenizer.bos_token_id if added_before_text(tokenizer) == [tokenizer.bos_token_id] else None


class SpecialTokens:
    def __init__(self, tokenizer: FastTokenizer) -> None:
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.all = sorted({*added, *tokenizer.all_special_tokens}, key=lambda token: (-len(token), token))
        self.pattern = re.compile("|".join(map(re.escape, self.all)))
        self._beginnings = {token[:2] for token in self.all}

    def spelled_in(self, text: str) -> list[str]:
        for beginning in self._beginnings:  # many times faster than the pattern
            if beginning[0] in text and beginning in text:
                return self.pattern.findall(text)
        return []
